//! Mounts that the agent makes with no program, and mounts that a mount helper makes.

use crate::rig::*;
use std::os::unix::fs::MetadataExt;

const SOURCES: &str = "/var/scratch/sources";

fn mount(node: &Node, what: &str) -> Ran {
    node.cli(&format!("mount a --target {} --type {what}", node.directory("a")))
}

#[test]
fn a_tmpfs_has_its_options_outlives_the_agent_and_takes_no_budget() {
    let mut node = Node::new();
    let (target, words) = (node.directory("a"), "tmpfs --source tmpfs --options size=8m,mode=1770,noexec");
    mount(&node, words).succeeds();
    let made = the_mount_at(&target);
    assert_eq!((made.kind.as_str(), made.options.as_str()), ("tmpfs", "rw,nosuid,nodev,noexec,relatime"));
    assert_contains(&made.super_options, "size=8192k,mode=1770");
    fs::write(format!("{target}/file"), noise(9 << 20)).unwrap_err();

    node.kill_agent();
    node.serve();
    mount(&node, words).succeeds();
    assert_eq!((the_mount_at(&target), node.run_cgroups()), (made, vec![]));
    assert_eq!(
        (
            &node.cli("stats a -o json").json()["used_bytes"],
            &node.cli("info -o json").json()["memory_requested_bytes"]
        ),
        (&(8 << 20).into(), &0.into())
    );
    node.stop_cleanly("a");
    node.assert_empty();

    mount(&node, words).succeeds();
    unmount(&target);
    assert_eq!(node.wait_state("a", v1::State::Exited).last_ending.unwrap().reason(), v1::Reason::Unmounted);
}

/// The guest has no SELinux policy, so the test checks only that the option reaches the system call.
#[test]
fn a_quoted_selinux_context_reaches_the_kernel_intact() {
    let node = Node::new();
    let tracer = trace(node.keeper_pid(), "-f -s 300 -e trace=fsconfig");
    let error = mount(
        &node,
        r#"tmpfs --source tmpfs --options size=1m,context="system_u:object_r:container_file_t:s0:c1,c2""#,
    )
    .fails(Code::FailedPrecondition);
    assert_contains(error, "Unknown parameter 'context'");
    signal(tracer.pid(), Signal::TERM);
    tracer.finish();
    assert_contains(read(TRACE), r#""context", "system_u:object_r:container_file_t:s0:c1,c2""#);
    node.assert_nothing_runs();
}

#[test]
fn a_block_device_is_mounted_only_from_a_source_root() {
    let mut node = Node::stopped("");
    let disks = sh(
        "modprobe loop; cd /var/scratch; mkdir tree; echo on-disk > tree/file; for d in one two; do truncate -s 16M $d; mke2fs -qt ext4 -d tree $d; losetup -f --show $d; done",
    );
    let [listed, unlisted]: [&str; 2] = disks.lines().collect::<Vec<_>>().try_into().unwrap();
    sh(&format!("mkdir {SOURCES}; ln -s {unlisted} {SOURCES}/link; touch {SOURCES}/file"));
    node.flags = vec![format!("--source-root={listed}:{SOURCES}")];
    node.serve();
    let refusals = [
        (format!("ext4 --source {unlisted}"), Code::PermissionDenied, "--source-root"),
        (format!("ext4 --source {SOURCES}/link"), Code::PermissionDenied, "--source-root"),
        (format!("ext4 --source {SOURCES}/file"), Code::InvalidArgument, "not a block device"),
        (format!("ext4 --source {SOURCES}/missing"), Code::FailedPrecondition, "does not exist"),
        (
            format!("ext4 --source {listed} --options journal_path={unlisted}"),
            Code::InvalidArgument,
            "journal_path",
        ),
        (format!("ext4 --source {listed} --options suid"), Code::PermissionDenied, "--allow-mount-flag"),
        (
            format!("ext4 --source {listed} --options nonsense"),
            Code::FailedPrecondition,
            "Unknown parameter 'nonsense'",
        ),
        (format!("ext4 --source {listed} --memory 32Mi"), Code::InvalidArgument, "spec.resources"),
        (
            format!("ext4 --source {listed} --max-restarts 3"),
            Code::InvalidArgument,
            "spec.restart.max_restarts",
        ),
        (
            format!("proc --source {listed}"),
            Code::FailedPrecondition,
            "no proc file system for block devices",
        ),
    ];
    for (what, code, cause) in refusals {
        assert_contains(mount(&node, &what).fails(code), cause);
        node.assert_nothing_runs();
    }
    mount(&node, &format!("ext4 --source {listed} --options ro,noatime,errors=continue")).succeeds();
    let made = the_mount_at(&node.directory("a"));
    assert_eq!(
        (made.options.as_str(), &made.super_options[..2], read(format!("{}/file", made.point)).as_str()),
        ("ro,nosuid,nodev,noatime", "ro", "on-disk")
    );
    node.stop_cleanly("a");
    mount(&node, &format!("ext4 --source {listed}")).succeeds();
    let container = Container::of(&made.point);
    assert_contains(node.stop("a").1, &format!("the device is still mounted by pid {}", container.pid()));
    drop(container);
    sh(&format!("e2fsck -n {listed}; losetup -d {listed} {unlisted}"));
}

#[test]
fn a_local_directory_is_shown_as_it_is_and_a_missing_one_is_never_made() {
    let node = Node::with(&format!("--source-root {SOURCES}"));
    sh(&format!(
        "mkdir -p {SOURCES}/pool/child; chown 7:8 {SOURCES}/pool; chmod 710 {SOURCES}/pool; ln -s /etc {SOURCES}/link"
    ));
    mount_tmpfs(&format!("{SOURCES}/pool/child"), c"");
    fs::write(format!("{SOURCES}/pool/child/file"), "below").unwrap();
    let refusals = [
        ("missing", Code::FailedPrecondition),
        ("pool --require-mount-point", Code::FailedPrecondition),
        ("link", Code::PermissionDenied),
        ("..", Code::PermissionDenied),
    ];
    for (source, code) in refusals {
        mount(&node, &format!("directory --source {SOURCES}/{source}")).fails(code);
        node.assert_nothing_runs();
    }
    assert_eq!(names(SOURCES), ["link", "pool"]);

    let pod = node.directory("pod");
    mount(&node, &format!("directory --source {SOURCES}/pool")).succeeds();
    node.cli(&format!("bind a --target {pod} --read-only")).succeeds();
    let shown = fs::metadata(&pod).unwrap();
    assert_eq!(
        (shown.uid(), shown.gid(), shown.mode() & 0o777, read(format!("{pod}/child/file")).as_str()),
        (7, 8, 0o710, "below")
    );
    fs::write(format!("{pod}/child/file"), "").unwrap_err();
    node.stop_cleanly("a");
    node.assert_empty();
    assert_eq!(read(format!("{SOURCES}/pool/child/file")), "below");
    mount(&node, &format!("directory --source {SOURCES}/pool/child --require-mount-point")).succeeds();
}

#[test]
fn nfs_is_mounted_by_name_with_no_program_and_through_its_helper() {
    let node = Node::new();
    let (_server, target) = (Nfs::start(), node.directory("a"));
    let own = format!("mount a --target {target} --type nfs --source localhost:/ --options hard,rsize=65536");
    let helped = format!(
        "mount a --target {target} --helper --memory 32Mi -- mount.nfs4 localhost:/ {target} -o rsize=65536"
    );
    for (words, length) in [(own, 100_000), (helped, 100_001)] {
        node.cli(&words).succeeds();
        let made = the_mount_at(&target);
        assert_eq!((made.kind.as_str(), made.options.as_str()), ("nfs4", "rw,nosuid,nodev,relatime"));
        assert_contains(made.super_options, "rsize=65536");
        fs::write(format!("{target}/file"), noise(length)).unwrap();
        assert!(fs::read(format!("{}/file", Nfs::EXPORT)).unwrap() == noise(length));
        node.stop_cleanly("a");
        node.assert_empty();
    }
    assert_contains(
        mount(&node, "nfs --source localhost:/missing").fails(Code::FailedPrecondition),
        "No such file",
    );
}

#[test]
fn nfs_takes_the_newest_version_that_is_served_and_the_options_of_mount_nfs() {
    let node = Node::new();
    let version_with = |source: &str, options: &str| {
        mount(&node, &format!("nfs --source {source} --options={options}")).succeeds();
        let made = the_mount_at(&node.directory("a"));
        fs::write(format!("{}/file", made.point), options).unwrap();
        assert_eq!(read(format!("{}/file", Nfs::EXPORT)), options);
        node.stop_cleanly("a");
        made.super_options.split(',').find_map(|option| option.strip_prefix("vers=")).unwrap().to_owned()
    };
    let server = Nfs::start();
    let cases = [
        ("", "4.2"),
        ("nfsvers=4", "4.2"),
        ("vers=4,minorversion=1", "4.1"),
        ("bg,retry=0,nonesuch,sloppy", "4.2"),
    ];
    for (options, version) in cases {
        assert_eq!(version_with("localhost:/", options), version, "{options}");
    }
    assert_contains(
        mount(&node, "nfs --source localhost:/ --options nonesuch").fails(Code::FailedPrecondition),
        "nonesuch",
    );
    drop(server);

    let _server = Nfs::start_version_3();
    let source = format!("localhost:{}", Nfs::EXPORT);
    for options in ["", "hard,mounthost=localhost,nolock"] {
        assert_eq!(version_with(&source, options), "3");
    }
    for what in [format!("nfs4 --source {source}"), format!("nfs --source {source} --options vers=4")] {
        assert_contains(mount(&node, &what).fails(Code::FailedPrecondition), "not supported");
    }
    node.assert_nothing_runs();
}

#[test]
fn a_disk_and_a_directory_are_given_to_a_group_through_no_link_and_no_other_mount() {
    let mut node = Node::stopped(&format!("--source-root {SOURCES} --source-root /dev/loop7"));
    let tree = format!("{SOURCES}/tree");
    sh(&format!(
        "mkdir -p {tree}/sub {tree}/mounted; cd {tree}; touch sub/file ../outside; chmod 4700 sub/file; ln -s ../outside link
         modprobe loop; truncate -s 16M ../disk; mke2fs -qt ext4 -d . ../disk; losetup /dev/loop7 ../disk"
    ));
    mount_tmpfs(&format!("{tree}/mounted"), c"mode=700");
    node.serve();
    for what in ["ext4 --source /dev/loop7".to_owned(), format!("directory --source {tree}")] {
        mount(&node, &format!("{what} --owning-group 2000")).succeeds();
        let pod = "setpriv --reuid=1000 --regid=1000 --groups=2000";
        let shown = sh(&format!(
            "cd {}; {pod} sh -ec 'echo more >> sub/file; touch sub/new'; stat -c '%g %a' . sub/file; stat -c %g sub/new",
            node.directory("a")
        ));
        assert_eq!(shown, "2000 2775\n2000 760\n2000\n");
        node.stop_cleanly("a");
    }
    assert_eq!(sh(&format!("losetup -d /dev/loop7; stat -c %g {SOURCES}/outside {tree}/mounted")), "0\n0\n");
    mount(&node, "tmpfs --source tmpfs --owning-group 2000").fails(Code::InvalidArgument);
}

#[test]
fn a_mount_call_that_hangs_blocks_nothing_else_and_ends_at_its_deadline() {
    let node = Node::new();
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let what = format!(
        "--type nfs --source 127.0.0.1:/ --options port={} --start-timeout 8s",
        silent.local_addr().unwrap().port()
    );
    let mut hanging = node.begin(&format!("mount hangs --target {} {what}", node.directory("hangs")));
    let _call = silent.accept().unwrap();
    mount(&node, "tmpfs --source tmpfs").succeeds();
    node.stop_cleanly("a");
    assert!(hanging.is_running());
    hanging.finish().fails(Code::DeadlineExceeded);
    node.stop_cleanly("hangs");
    node.assert_empty();
}

#[test]
fn a_helper_runs_under_limits_and_its_mount_is_supervised_after_it_exits() {
    let node = Node::with("--probe-interval 200ms");
    let volume = node.volume("a");
    let words = volume.mount_words("--helper --memory 32Mi");
    let limit = "cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/memory.max";
    node.script(&words, &format!("mount -t tmpfs none {0}; {limit} > {0}/limit", volume.target)).succeeds();
    assert_eq!(read(volume.path("limit")), "33554432");
    node.cli("stats a").succeeds();
    assert!(members(&node.run_cgroups()[0]).is_empty());
    unmount(&volume.target);
    assert_eq!(node.wait_state("a", v1::State::Exited).last_ending.unwrap().reason(), v1::Reason::Unmounted);

    // A mount helper that leaves a FUSE daemon behind is run again when the daemon dies.
    node.cli(&format!("{words} -- bindfs {} {}", volume.store, volume.target)).succeeds();
    let container = Container::of(&volume.target);
    node.crash("a");
    assert_eq!(container.read("/data/name"), "a");
    drop(container);
    node.stop_cleanly("a");

    for (script, code) in
        [("true".to_owned(), 0), (format!("mount -t tmpfs none {}; exit 32", volume.target), 32)]
    {
        assert_contains(
            node.script(&words, &script).fails(Code::Internal),
            &format!("exited with code {code}"),
        );
        node.assert_nothing_runs();
    }
}

#[test]
fn mounts_are_nosuid_and_nodev_unless_the_operator_allows_otherwise() {
    for (flags, expected) in
        [("", "rw,nosuid,nodev,relatime"), ("--allow-mount-flag suid", "rw,nodev,relatime")]
    {
        let node = Node::with(flags);
        assert_eq!(the_mount_at(&node.mount("daemon", "", "--suid-and-dev").target).options, expected);
        let ran = mount(&node, "tmpfs --source tmpfs --options suid");
        if flags.is_empty() {
            ran.fails(Code::PermissionDenied);
        } else {
            assert_eq!(the_mount_at(&node.directory("a")).options, expected);
        }
    }
}
