//! `mountwarden uninstall`, on the host.

use crate::rig::*;

const FEATURES: &str = "--feature-file /var/scratch/features";

#[test]
fn an_uninstall_loses_nothing_unasked_and_then_leaves_nothing() {
    let before = mounts();
    let mut node = Node::with(FEATURES);
    sh("tar -cf /var/scratch/runtime.tar -C /payload testfs");
    node.cli("runtime import r /var/scratch/runtime.tar").succeeds();
    let refusal = |node: &Node| Some(node.cli("uninstall")).filter(|ran| ran.code == Some(1)).unwrap().stderr;
    assert_contains(refusal(&node), "another agent is already running");

    node.script("run keeps --cache --expand", "echo unsent > $(MOUNTWARDEN_CACHE)/file").succeeds();
    node.wait_state("keeps", v1::State::Exited);
    let late = node.directory("late");
    let volume = node.mount("a", "", &format!("--cache {late}"));
    fs::write(volume.path("new"), "data").unwrap();
    node.end_supervisor(Signal::TERM);
    assert_contains(refusal(&node), "still has units (a)");
    assert_eq!(read(volume.path("new")), "data");
    node.serve();
    node.cli("drain").succeeds();
    node.end_supervisor(Signal::TERM);
    assert_contains(refusal(&node), "never uploaded (keeps)");

    node.serve();
    node.cli("drain --undo").succeeds();
    fs::write(volume.path("last"), "data").unwrap();
    node.end_supervisor(Signal::TERM);
    assert!(exists("/var/scratch/features"));
    for _ in 0..2 {
        node.cli(&format!("uninstall --force {FEATURES}")).succeeds();
        assert_eq!(mounts(), before);
        let places = ["/run/mountwarden", "/var/lib/mountwarden", Node::SUBTREE, "/var/scratch/features"];
        assert_eq!(places.map(exists), [false; 4]);
    }
    assert_eq!(read(format!("{}/last", volume.store)), "data");
}

#[test]
fn an_uninstall_deletes_only_the_agents_own_files() {
    let mut node = Node::new();
    node.end_supervisor(Signal::TERM);
    sh(
        "mkdir -p /var/lib/mountwarden; echo theirs | tee /var/lib/mountwarden/x.trash > /run/mountwarden/file",
    );
    mount_tmpfs("/run/mountwarden/api/theirs", c"");
    fs::write("/run/mountwarden/api/theirs/file", "theirs").unwrap();
    assert_contains(node.cli("uninstall --force").stderr, "someone else's mount");
    assert_eq!(read("/run/mountwarden/api/theirs/file"), "theirs");
    unmount("/run/mountwarden/api/theirs");
    node.cli("uninstall").succeeds();
    assert_eq!([names("/run/mountwarden"), names("/var/lib/mountwarden")], [["file"], ["x.trash"]]);
}
