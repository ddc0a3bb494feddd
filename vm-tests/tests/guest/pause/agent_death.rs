//! Any of the agent's processes may die. Readers are then served or fail, and never hang.

use super::waiting::assert_dead_mounts_error;
use super::*;

#[test]
fn the_connection_outlasts_the_supervisor_and_an_upgrade_and_so_does_a_stand_in() {
    let mut node = Node::new();
    let volume = mount_bindfs(&node, &format!("{KEEP}=10m"), "");
    let (mut old, daemon, keeper) = (reader(&volume), node.pid("a"), node.keeper_pid());
    node.end_supervisor(Signal::KILL);
    signal(daemon, Signal::KILL);
    wait_until("the daemon's end", || !is_alive(daemon));
    old.begin_to_wait("read");
    fs::copy(AGENT, "/var/scratch/next").unwrap();
    node.serve_by(&mut Command::new("/var/scratch/next"));
    assert_eq!(old.result(), "ok a");
    assert_eq!(fs::read_link(format!("/proc/{keeper}/exe")).unwrap().to_str(), Some("/var/scratch/next"));

    node.wait_ready("a", 2);
    node.kill_agent();
    assert_eq!(old.call("read"), "ok a");
    node.serve();
    wait_until("new copies", || has_connection(node.keeper_pid()));
    assert_eq!((files(&node.crash("a")), old.call("read").as_str()), ((1, 0), "ok a"));
    drop(old);
    assert_nothing_is_left_of_pauses(&node, &volume);
}

#[test]
fn if_the_keeper_dies_the_daemon_is_untouched_and_the_next_keeper_takes_copies() {
    let node = Node::new();
    let volume = mount_bindfs(&node, KEEP, "");
    let (mut old, daemon, keeper) = (reader(&volume), node.pid("a"), node.keeper_pid());
    signal(keeper, Signal::KILL);
    wait_until("new copies", || node.keeper_pid() != keeper && has_connection(node.keeper_pid()));
    assert_eq!((old.call("read").as_str(), node.pid("a")), ("ok a", daemon));
    node.crash("a");
    assert_eq!(old.call("read"), "ok a");
}

#[test]
fn without_a_supervisor_the_keeper_keeps_the_deadline() {
    let mut node = Node::new();
    let volume = mount_bindfs(&node, &format!("{KEEP}=1s"), "");
    let (mut old, daemon) = (reader(&volume), node.pid("a"));
    node.end_supervisor(Signal::KILL);
    signal(daemon, Signal::KILL);
    wait_until("the daemon's end", || !is_alive(daemon));
    assert_dead_mounts_error(&old.call("read"));
    node.serve();
    assert_contains(node.wait_ready("a", 2).last_pause.unwrap().problem, "the agent was down");
    assert_eq!(reader(&volume).call("read"), "ok a");
}

#[test]
fn a_stand_in_that_is_killed_or_frozen_fails_its_callers() {
    let node = Node::new();
    let volume = mount_bindfs(&node, &format!("{KEEP}=3s"), "");
    for (fault, problem) in [(Signal::KILL, "the stand-in was killed"), (Signal::STOP, "not back within")] {
        let mut old = reader(&volume);
        pause(&node, &volume);
        old.begin_to_wait("read");
        signal(stand_ins(&node)[0], fault);
        volume.open_gate();
        assert_dead_mounts_error(&old.result());
        assert_contains(node.wait_state("a", v1::State::Ready).last_pause.unwrap().problem, problem);
    }
    assert_nothing_is_left_of_pauses(&node, &volume);
}
