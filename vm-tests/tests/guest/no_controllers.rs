//! The agent on a kernel that was booted without the memory and cpu controllers.

use crate::rig::*;

#[test]
fn serve_says_which_controllers_are_missing_and_exits() {
    let node = Node::stopped("");
    for (command, output) in [("serve", node.cli("serve").stderr), ("doctor", node.cli("doctor").stdout)] {
        assert_eq!(node.cli(command).code, Some(1));
        assert_contains(&output, "lacks the memory and the cpu controller");
        assert_contains(&output, "cgroup_disable=");
    }
    assert!(!exists("/run/mountwarden") && !exists(Node::SUBTREE));
}
