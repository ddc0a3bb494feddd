//! Daemons that run as an ordinary user, for which the agent mounts.

use crate::rig::*;

#[test]
fn a_libfuse_daemon_gets_its_connection_as_a_descriptor_and_is_repaired() {
    let node = Node::new();
    let (target, image) = (node.directory("a"), squash_image());
    let options = format!("--target {target} --user 1000:2000 --fuse-fd=ro,fsname=image,subtype=squashfuse");
    node.cli(&format!("mount a {options} -- squashfuse -f {image} /dev/fd/3")).succeeds();
    assert_unprivileged(node.pid("a"), 1000);
    let mount = the_mount_at(&target);
    assert_eq!((mount.kind.as_str(), &mount.options[..15]), ("fuse.squashfuse", "ro,nosuid,nodev"));
    assert_contains(mount.super_options, "user_id=1000,group_id=2000,allow_other");

    let container = Container::of(&target);
    node.crash("a");
    assert_eq!(container.read("/data/file"), "squashed");
    drop(container);
    node.stop_cleanly("a");
    node.assert_empty();
}

#[test]
fn a_go_daemon_mounts_through_fusermount_and_reads_its_own_secrets_and_cache() {
    let node = Node::new();
    let bind = node.directory("bind");
    sh(
        "mkdir -m 777 /var/scratch/store; printf '[store]\\ntype = alias\\nremote = /var/scratch/store' > /var/scratch/config",
    );
    let options = format!(
        "--bind {bind} --user 1000 --expand --cache --cache-disposable --secret config=@/var/scratch/config"
    );
    let flags = "--config $(MOUNTWARDEN_SECRETS)/config --cache-dir $(MOUNTWARDEN_CACHE) --vfs-cache-mode writes --vfs-write-back 0s";
    node.cli(&format!("mount a {options} -- rclone mount store: $(MOUNTWARDEN_TARGET) {flags}")).succeeds();
    let daemon = node.pid("a");
    assert_unprivileged(daemon, 1000);
    assert_eq!(the_mount_at(&bind).kind, "fuse.rclone");
    fs::write(format!("{bind}/file"), "written").unwrap();
    wait_until("the upload", || {
        fs::read_to_string("/var/scratch/store/file").is_ok_and(|text| text == "written")
    });

    let secrets = variable(daemon, "MOUNTWARDEN_SECRETS");
    let as_another = |script: &str| {
        Ran::of(Command::new("setpriv").args([
            "--reuid=5",
            "--regid=5",
            "--clear-groups",
            "sh",
            "-c",
            script,
        ]))
    };
    for path in
        [&secrets, &format!("{secrets}/config"), "/run/mountwarden/state", "/run/mountwarden/state/units"]
    {
        assert_contains(as_another(&format!("cat {path}")).stderr, "Permission denied");
    }
    node.crash("a");
    assert_eq!(read(format!("{bind}/file")), "written");
    node.stop_cleanly("a");
    node.assert_empty();
}

#[test]
fn a_daemon_in_a_runtime_can_be_an_ordinary_user_too() {
    let mut node = Node::new();
    sh("cd /var/scratch; pack /payload/testfs > runtime.tar");
    node.cli("runtime import tools /var/scratch/runtime.tar").succeeds();
    let target = node.directory("a");
    let daemon = format!("/payload/testfs {target} /payload --fusermount");
    node.cli(&format!("mount a --target {target} --runtime tools --user 1000 -- {daemon}")).succeeds();
    assert_unprivileged(node.pid("a"), 1000);
    assert_eq!(names(&target), ["testfs"]);

    // The daemon can still reach the socket after the agent is replaced.
    node.kill_agent();
    node.serve();
    let unmount = "/run/mountwarden/bin/fusermount3 -u /elsewhere";
    let (daemon, cgroup) = (node.pid("a"), cgroup_of(node.pid("a")));
    let script =
        format!("echo 0 > {cgroup}/cgroup.procs; exec nsenter -m -t {daemon} -S 1000 -G 1000 {unmount}");
    assert_contains(
        Ran::of(Command::new("sh").args(["-c", &script])).stderr,
        "is not the target of its unit",
    );
}

#[test]
fn a_daemon_chooses_neither_its_target_nor_an_unsafe_option() {
    let node = Node::new();
    let (target, other) = (node.directory("a"), node.directory("other"));
    for (arguments, error) in [
        (other.clone(), "is not the target of its unit"),
        (format!("-o suid {target}"), "suid and dev are not allowed"),
        (format!("-o context=x {target}"), "is not allowed"),
    ] {
        let script = format!("_FUSE_COMMFD=1 exec fusermount3 {arguments}");
        assert_contains(
            node.script(&format!("mount a --target {target} --user 1000"), &script).fails(Code::Internal),
            error,
        );
    }
    let refused = node.cli(&format!("mount a --target {target} --fuse-fd=dev -- true"));
    assert_contains(refused.fails(Code::InvalidArgument), "spec.program.fuse.options");
    node.assert_nothing_runs();
}
