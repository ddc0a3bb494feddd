//! The main life cycle on arm64. The suite also has the tests of `bare`, with the driver image's daemons.

use super::workload::*;
use crate::rig::*;

#[test]
fn a_mount_lives_its_whole_life_on_arm64() {
    assert_eq!(rustix::system::uname().machine(), c"aarch64");
    let mut agent = Node::new();
    let node = Node::of_host();
    let workload = Workload::mount(&node, "/mountwarden");
    workload.assert_heals();
    workload.assert_survives(|| {
        agent.kill_agent();
        agent.serve();
    });
    assert_eq!(assert_self_test_passes(node.cli("self-test -o json")), "");
    workload.assert_drained_by(|| _ = node.cli("drain").succeeds());
    assert_contains(Ran::of(Command::new("/payload/mountwarden-csi").arg("--help")).stderr, "-kubelet-dir");
}
