//! A cache's size is enforced where the file system has project quotas, and measured elsewhere.

use crate::rig::*;

const DATA: &str = "/var/lib/mountwarden";
const XFS: &str = "mkfs.xfs -q";

fn node_on(mkfs: &str, options: &str) -> Node {
    let mut node = Node::stopped("--probe-interval 200ms");
    sh(&format!(
        "modprobe -a loop quota_v2; cd /var/scratch; truncate -s 400M disk; {mkfs} disk; mkdir {DATA}; mount -o loop{options} disk {DATA}"
    ));
    node.serve();
    node
}

/// Mounts a daemon that keeps its files in its cache.
fn mount(node: &Node, name: &str, options: &str) -> String {
    let target = node.directory(name);
    let daemon = format!("/payload/testfs {target} $(MOUNTWARDEN_CACHE)");
    node.cli(&format!("mount {name} --target {target} --cache --expand {options} -- {daemon}")).succeeds();
    target
}

fn fill(folder: &str, mebibytes: usize) -> bool {
    fs::write(format!("{folder}/filler"), vec![1; mebibytes << 20]).is_ok()
}

#[test]
fn on_xfs_and_ext4_a_writer_at_the_size_gets_an_error_and_harms_no_other_cache() {
    for mkfs in [XFS, "mkfs.ext4 -q -O quota,project"] {
        let node = node_on(mkfs, ",prjquota");
        // Files count even if they were written by an earlier unit that had no size limit.
        fs::write(format!("{}/old", mount(&node, "a", "")), noise(5 << 20)).unwrap();
        node.stop("a");
        let [limited, other] = ["a", "b"].map(|name| mount(&node, name, "--cache-size 8Mi --flush true"));
        assert!(!fill(&limited, 5) && fill(&other, 5), "{mkfs}");
        let usage =
            node.wait("a", "to be full", |unit| unit.cache.is_some_and(|cache| cache.used_bytes > 7 << 20));
        assert_eq!(usage.cache.map(|cache| (cache.enforced, cache.size_bytes)), Some((true, Some(8 << 20))));
        node.crash("a");
        assert!(!fill(&limited, 5), "the start's room was kept");
        assert!(fs::read(format!("{limited}/old")).unwrap() == noise(5 << 20));

        mount(&node, "greedy", "--cache-size 1Ti --cache-disposable");
        let size = node.wait("greedy", "its usage", |unit| unit.cache.is_some()).cache.unwrap().size_bytes();
        assert!((100 << 20..=200 << 20).contains(&size), "{size}");
        ["a", "b", "greedy"].iter().for_each(|name| node.stop_cleanly(name));
        wait_until("the caches to go", || names(&format!("{DATA}/caches")).is_empty());
        if mkfs == XFS {
            let limits = sh(&format!("xfs_quota -x -c 'report -pN' {DATA} | awk '$4 > 0'"));
            assert_eq!(limits, "");
        }
    }
}

#[test]
fn without_project_quotas_a_cache_is_measured_with_its_nameless_files_and_says_so() {
    let node = node_on(XFS, "");
    let script =
        "cd $(MOUNTWARDEN_CACHE); exec 3> file; rm file; head -c 3145728 /dev/zero >&3; exec sleep 1000";
    node.script("run a --cache --cache-size 1Mi --expand", script).succeeds();
    node.wait("a", "to be measured", |unit| unit.cache.is_some_and(|cache| cache.used_bytes >= 3 << 20));
    assert_contains(node.cli("status a").succeeds(), "of 1Mi, not enforced");
}

/// Mounts an rclone that uploads only when it is flushed.
fn mount_rclone(node: &Node, s3: &S3) -> String {
    sh("mkdir -p /usr/libexec/mountwarden; ln -sf /payload/rclone-mount /usr/libexec/mountwarden/rclone");
    let (target, helper) = (node.directory("a"), "/payload/rclone-helper");
    let options = format!("--cache --cache-size 8Mi --memory 256Mi --expand {}", s3.rclone_options());
    let mut mount = node.command(&format!("mount a --target {target} {options}"));
    let [flush, report] = ["flush", "report"].map(|verb| format!("{helper} {verb} $(MOUNTWARDEN_CACHE)"));
    let daemon = format!(
        "{helper} mount store:bucket {target} --cache-dir=$(MOUNTWARDEN_CACHE) --vfs-cache-mode=writes \
             --vfs-cache-max-size=1M --vfs-write-back=1h"
    );
    Ran::of(mount.args(["--flush", &flush, "--report", &report, "--"]).args(daemon.split_whitespace()))
        .succeeds();
    target
}

#[test]
fn an_overwrite_that_fills_the_cache_is_set_aside_and_leaves_its_object() {
    let node = node_on(XFS, ",prjquota");
    let s3 = S3::start();
    let object = format!("{}/file", s3.bucket);
    fs::write(&object, "old").unwrap();
    let file = format!("{}/file", mount_rclone(&node, &s3));
    assert_eq!(fs::write(file, vec![1; 9 << 20]).unwrap_err().kind(), std::io::ErrorKind::StorageFull);
    node.stop_cleanly("a");
    assert!(read(object) == "old");
    assert_contains(node.cli("set-aside list").succeeds(), "/cache-full/bucket/file");
}

#[test]
fn rclone_loses_no_pending_file_in_a_full_cache_even_through_a_crash() {
    let node = node_on(XFS, ",prjquota");
    let s3 = S3::start();
    let target = mount_rclone(&node, &s3);
    let closed: Vec<String> = (0..5).map(|index| format!("closed-{index}")).collect();
    closed.iter().for_each(|name| fs::write(format!("{target}/{name}"), name).unwrap());
    let mut open = fs::File::create(format!("{target}/open")).unwrap();
    let error = std::io::Write::write_all(&mut open, &vec![1; 9 << 20]).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
    // rclone saves a file's metadata at each open, and deletes the cached file if the save fails.
    for name in &closed {
        let _ = std::io::Write::write_all(&mut open, &[1; 1 << 16]);
        assert_eq!(&read(format!("{target}/{name}")), name);
    }
    node.wait("a", "its report", |unit| {
        unit.uploads.as_ref().is_some_and(|uploads| uploads.pending_files == 6)
    });

    node.crash("a");
    drop(open);
    node.stop_cleanly("a");
    assert_eq!(names(&s3.bucket), closed);
    assert_contains(node.cli("set-aside list").succeeds(), "/not-closed/bucket/open");
}
