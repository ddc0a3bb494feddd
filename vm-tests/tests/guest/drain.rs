//! Draining a node, and undoing a drain.

use crate::rig::*;

#[test]
fn fifty_mounts_are_drained_in_parallel_within_one_deadline() {
    let node = Node::new();
    // Each odd-numbered daemon hangs, and would use its whole grace period of a minute.
    let flags = |index: usize| if index.is_multiple_of(2) { "" } else { "--ignore-sigterm" };
    let volumes: Vec<Volume> =
        (0..50).map(|index| node.mount(&format!("v{index:02}"), "", flags(index))).collect();
    for volume in volumes.iter().skip(1).step_by(2) {
        fs::write(volume.path("unsent"), "data").unwrap();
        volume.tell("freeze");
    }
    let began = Instant::now();
    let drained = node.cli("drain --timeout 20s -o json").json();
    assert!(began.elapsed() < Duration::from_secs(20), "{:?}", began.elapsed());
    for (index, volume) in volumes.iter().enumerate() {
        let outcome = if flags(index).is_empty() { "clean" } else { "forced" };
        assert_eq!(
            (&drained[index]["name"], &drained[index]["stop_result"]["outcome"]),
            (&volume.name.as_str().into(), &outcome.into())
        );
    }
    node.assert_nothing_runs();
}

#[test]
fn a_drain_refuses_new_units_and_outlasts_the_agent_until_it_is_undone() {
    let mut node = Node::new();
    let (volume, removed) = (node.mount("a", "--memory 32Mi", ""), node.mount("removed", "", ""));
    node.cli("run process -- sleep 1000").succeeds();
    node.mount("failed", "--restart no", "").tell("exit=1");
    node.wait_state("failed", v1::State::Failed);

    assert_contains(node.cli("drain").succeeds(), "drained  clean");
    node.assert_nothing_runs();
    node.kill_agent();
    node.serve();
    assert_contains(node.cli("run new -- true").fails(Code::Unavailable), "drain --undo");
    node.cli(&volume.words("--memory 32Mi", "")).fails(Code::Unavailable);
    node.stop_cleanly("removed");

    node.cli("drain --undo").succeeds();
    volume.assert_works();
    removed.assert_bare();
    assert_eq!(read(format!("{}/memory.max", cgroup_of(node.pid("a")))), "33554432");
    assert_eq!(
        (command_line(node.pid("process"))[0].as_str(), node.unit("failed").state()),
        ("sleep", v1::State::Failed)
    );
    node.cli("run new -- true").succeeds();
}

#[test]
fn a_unit_that_begins_anew_after_a_drain_reports_no_earlier_repair() {
    let node = Node::new();
    node.mount("a", "", "");
    assert!(node.crash("a").last_repair.is_some());
    node.cli("drain").succeeds();
    node.cli("drain --undo").succeeds();
    assert_eq!(node.unit("a").last_repair, None);
}

#[test]
fn undoing_a_drain_reports_a_unit_whose_target_has_gone() {
    let node = Node::new();
    let (gone, kept) = (node.mount("gone", "", ""), node.mount("kept", "", ""));
    node.cli("drain").succeeds();
    fs::remove_dir(&gone.target).unwrap();
    let undone = node.cli("drain --undo");
    assert_contains(&undone.stdout, "No such file");
    undone.fails(Code::FailedPrecondition);
    kept.assert_works();
}
