//! What the agent costs a node.

use crate::rig::*;

fn agent(node: &Node) -> [u32; 2] {
    [node.supervisor_pid(), node.keeper_pid()]
}

fn wakes(pid: u32) -> u64 {
    number(&format!("/proc/{pid}/status"), "voluntary_ctxt_switches:")
}

#[test]
fn sixty_mounts_cost_at_most_seven_mebibytes() {
    let node = Node::new();
    for index in 0..60 {
        node.mount(&format!("v{index}"), "--keep-open-files", "");
    }
    node.cli("list").succeeds();
    let kibibytes: u64 = node.pss_kibibytes().iter().sum();
    println!("supervisor, keeper and prober: {kibibytes} KiB");
    assert!(kibibytes <= 7 << 10, "{kibibytes} KiB");
}

#[test]
fn the_checks_of_many_mounts_share_their_wakes() {
    let node = Node::with("--probe-interval 1s");
    for index in 0..48 {
        node.mount(&format!("v{index}"), "", "");
    }
    // Each interval has 16 checks.
    wait_until("five intervals with fewer than ten wakes each", || {
        let before = wakes(node.supervisor_pid());
        std::thread::sleep(Duration::from_secs(5));
        wakes(node.supervisor_pid()) - before < 50
    });
}

#[test]
fn with_no_units_the_agent_never_wakes() {
    let node = Node::with("--probe-interval 100ms");
    node.mount("a", "", "");
    node.crash("a");
    node.stop_cleanly("a");
    node.assert_empty();
    let wakes = || agent(&node).map(wakes);
    // A cancelled timer may still fire once. After that, nothing may wake the agent.
    let mut quiet_since = (wakes(), Instant::now());
    wait_until("twelve seconds without a wake", || {
        mount_tmpfs("/var/scratch/unrelated", c"");
        unmount("/var/scratch/unrelated");
        if wakes() != quiet_since.0 {
            quiet_since = (wakes(), Instant::now());
        }
        quiet_since.1.elapsed() > Duration::from_secs(12)
    });
    for pid in agent(&node) {
        assert_eq!(names(&format!("/proc/{pid}/task")).len(), 1);
        // The fourth argument of epoll_wait and the third of ppoll is the timeout.
        let call = read(format!("/proc/{pid}/syscall"));
        let call: Vec<&str> = call.split(' ').collect();
        assert!(if call[0] == "271" { call[3] == "0x0" } else { call[4].ends_with("ffffffff") }, "{call:?}");
    }
}
