//! The directories that callers make and delete below their source roots.

use crate::rig::*;

const ROOT: &str = "/var/scratch/sources";

fn node() -> Node {
    let node = Node::with(&format!("--source-root {ROOT}"));
    fs::create_dir_all(ROOT).unwrap();
    node
}

fn at(root: &str, path: &str) -> v1::SourceDirectory {
    v1::SourceDirectory { root: root.to_owned(), path: path.to_owned(), require_mount_point: false }
}

fn make(
    node: &Node,
    directory: v1::SourceDirectory,
    size_bytes: u64,
    must_exist: bool,
) -> Result<v1::MakeDirectoryResponse, tonic::Status> {
    let request = v1::MakeDirectoryRequest { directory: Some(directory), size_bytes, must_exist };
    node.call(node.client().make_directory(request))
}

fn delete(node: &Node, directory: v1::SourceDirectory) -> Result<(), tonic::Status> {
    let request = v1::DeleteDirectoryRequest { directory: Some(directory) };
    node.call(node.client().delete_directory(request)).map(drop)
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, tonic::Status>, code: Code, why: &str) {
    let status = result.unwrap_err();
    assert_eq!(status.code(), code, "{status}");
    assert_contains(status.message(), why);
}

/// Writes as a user, because ext4 lets root exceed a quota.
fn fits(path: &str, mebibytes: u32) -> bool {
    let script = format!("head -c {mebibytes}M /dev/zero > {ROOT}/{path}/filler");
    Ran::of(Command::new("setpriv").args(["--reuid=1000", "sh", "-c", &script])).code == Some(0)
}

#[test]
fn on_xfs_and_ext4_a_size_is_enforced_and_can_be_raised() {
    for mkfs in ["mkfs.xfs -q", "mkfs.ext4 -q -O quota,project"] {
        let node = node();
        sh(&format!(
            "modprobe -a loop quota_v2; cd /var/scratch; truncate -s 400M disk; {mkfs} disk; mount -o loop,prjquota disk {ROOT}"
        ));
        for path in ["team/a", "team/b"] {
            let made = make(&node, at(ROOT, path), 4 << 20, false).unwrap();
            assert!(made.size_enforced && made.root_is_mount_point, "{mkfs}");
        }
        assert!(!fits("team/a", 6) && fits("team/b", 3), "{mkfs}");
        make(&node, at(ROOT, "team/a"), 8 << 20, true).unwrap();
        assert!(fits("team/a", 6) && !fits("team/a", 10) && !fits("team/b", 6), "{mkfs}");
        let nested = make(&node, at(ROOT, "team/a/inner"), 99 << 20, false);
        assert_refused(nested, Code::FailedPrecondition, "inside a directory that has a size");

        ["team/a", "team/b"].iter().for_each(|path| delete(&node, at(ROOT, path)).unwrap());
        assert_eq!(names(&format!("{ROOT}/team")), [""; 0]);
        if mkfs.contains("xfs") {
            assert_eq!(sh(&format!("xfs_quota -x -c 'report -pN' {ROOT} | awk '$4 > 0'")), "");
        }
    }
}

#[test]
fn a_root_is_never_made_or_deleted_and_no_path_leaves_it() {
    let node = node();
    sh(&format!(
        "mkdir /var/scratch/outside /var/scratch/outside/kept; ln -s /var/scratch/outside {ROOT}/link"
    ));
    let missing = format!("{ROOT}/missing");
    let unmounted = v1::SourceDirectory { require_mount_point: true, ..at(ROOT, "a") };
    for (directory, code, why) in [
        (at(&missing, "a"), Code::FailedPrecondition, "does not exist"),
        (unmounted, Code::FailedPrecondition, "is not a mount point"),
        (at("/var/scratch/outside", "kept"), Code::PermissionDenied, "is not under"),
        (at(&format!("{ROOT}/link"), "kept"), Code::PermissionDenied, "is not under"),
        (at(ROOT, "../outside/kept"), Code::InvalidArgument, "directory.path"),
        (at(ROOT, "/var/scratch/outside/kept"), Code::InvalidArgument, "directory.path"),
        (at(ROOT, "./"), Code::InvalidArgument, "directory.path"),
        (at(ROOT, ""), Code::InvalidArgument, "directory.path"),
    ] {
        assert_refused(make(&node, directory.clone(), 0, false), code, why);
        assert_refused(delete(&node, directory), code, why);
    }
    assert_refused(make(&node, at(ROOT, "link/new"), 0, false), Code::FailedPrecondition, "symbolic link");
    assert_refused(make(&node, at(ROOT, "gone"), 1 << 20, true), Code::FailedPrecondition, "is missing");
    delete(&node, at(ROOT, "link/kept")).unwrap();
    assert_eq!(names(ROOT), ["link"]);
    assert_eq!(names("/var/scratch/outside"), ["kept"]);
}

#[test]
fn a_deletion_enters_no_mount_follows_no_link_and_waits_for_units() {
    let node = node();
    for path in ["team/a", "team/a2", "team/a"] {
        assert!(!make(&node, at(ROOT, path), 1 << 20, false).unwrap().size_enforced);
    }
    assert_eq!(sh(&format!("cd {ROOT}; stat -c %a team team/a")), "711\n777\n");
    let (own, sibling) = (format!("{ROOT}/team/a"), format!("{ROOT}/team/a2"));
    sh(&format!("echo kept > {sibling}/file; mkdir -p {own}/deep/bind; ln -s {sibling} {own}/link"));

    let source =
        v1::spec::Source::LocalDirectory(v1::LocalDirectory { path: own.clone(), ..Default::default() });
    let target =
        v1::Target { location: Some(v1::target::Location::ChosenByAgent(true)), ..Default::default() };
    let spec = v1::Spec { source: Some(source), target: Some(target), ..Default::default() };
    node.start(v1::StartRequest { name: "user".into(), spec: Some(spec), ..Default::default() }).unwrap();
    assert_refused(delete(&node, at(ROOT, "team/a")), Code::FailedPrecondition, "user mounts it");
    assert_eq!(names(&own), ["deep", "link"]);
    node.stop("user");

    // A bind of the same file system has the same device number.
    for point in [format!("{own}/deep/bind"), own.clone()] {
        sh(&format!("mount --bind {sibling} {point}"));
        assert_refused(delete(&node, at(ROOT, "team/a")), Code::FailedPrecondition, "unmount that first");
        sh(&format!("umount {point}"));
    }
    (0..2).for_each(|_| delete(&node, at(ROOT, "team/a")).unwrap());
    assert_eq!(names(&format!("{ROOT}/team")), ["a2"]);
    assert_eq!(read(format!("{sibling}/file")), "kept");
}
