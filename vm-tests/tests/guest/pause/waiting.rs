//! Callers wait for the restart, and never for ever.

use super::*;

#[test]
fn calls_by_path_that_begin_during_the_restart_reach_the_new_mount() {
    let node = Node::new();
    let bind = node.directory("bind");
    let volume = mount_bindfs(&node, &format!("{KEEP}=80s --bind {bind}"), "");
    let (_container, prefix) = container(&volume, "");
    let mut callers = Vec::new();
    for (index, (prefix, root)) in
        [("", &*volume.target), ("", &bind), (&*prefix, "/mnt")].into_iter().enumerate()
    {
        fs::write(format!("{}/old{index}", volume.store), "").unwrap();
        let calls =
            ["stat R/name", "open R/name", "put R/fileN x", "mkdir R/folderN", "rename R/oldN R/newN"];
        let call = |call: &str| call.replace('R', root).replace('N', &index.to_string());
        callers.extend(calls.map(|words| (Caller::through(prefix, &[]), call(words))));
    }
    let mut mover = Caller::after(&[]);
    let mut repeater = Caller::after(&[]);
    fs::create_dir(format!("{}/there", volume.store)).unwrap();
    pause(&node, &volume);
    mover.begin_to_wait(&format!("cd {}", volume.path("there")));
    repeater.begin_to_wait(&format!("mkdir {}", volume.path("there")));
    callers.iter_mut().for_each(|(caller, call)| caller.begin_to_wait(call));
    resume(&node, &volume);
    callers.iter_mut().for_each(|(caller, call)| assert!(caller.result().starts_with("ok"), "{call}"));
    assert_eq!(
        names(&volume.store).join(" "),
        "file0 file1 file2 folder0 folder1 folder2 name new0 new1 new2 there"
    );
    assert_eq!([mover.result(), mover.call("put file x"), repeater.result()], ["ok", "ok", "EEXIST"]);
    // The files that were opened meanwhile are on the new mount.
    node.wait("a", "to have no stand-in", |unit| unit.stand_ins == 0);
    assert_eq!(callers[1].0.call("read"), "ok a");
}

#[test]
fn a_waiting_process_can_be_killed_and_a_harmless_signal_changes_nothing() {
    let node = Node::new();
    let volume = mount_bindfs(&node, &format!("{KEEP}=10m"), "");
    let [mut victim, mut opener, mut patient] = [(); 3].map(|()| reader(&volume));
    pause(&node, &volume);
    victim.begin_to_wait("read");
    opener.begin_to_wait(&format!("cat {}", volume.path("missing")));
    patient.begin_to_wait(&format!("cat {}", volume.path("name")));
    [Signal::STOP, Signal::CONT].into_iter().for_each(|harmless| signal(patient.pid(), harmless));
    signal(victim.pid(), Signal::KILL);
    signal(opener.pid(), Signal::TERM);
    wait_until("both to die", || !is_alive(victim.pid()) && !is_alive(opener.pid()));
    resume(&node, &volume);
    assert_eq!(patient.result(), "ok a");
}

#[track_caller]
pub fn assert_dead_mounts_error(result: &str) {
    assert!(["ENOTCONN", "ECONNABORTED"].contains(&result), "{result}");
}

#[test]
fn at_the_deadline_callers_fail_and_the_restart_goes_on() {
    let node = Node::new();
    let volume = mount_bindfs(&node, &format!("{KEEP}=2s"), "");
    let mut old = reader(&volume);
    pause(&node, &volume);
    assert_dead_mounts_error(&old.call("read"));
    let unit = node.wait("a", "to give up", |unit| unit.last_pause.is_some());
    assert_eq!(files(&unit), (0, 1));
    assert_contains(unit.last_pause.unwrap().problem, "not back within 2s");
    assert!(is_dead(&volume.target));
    resume(&node, &volume);
    assert_eq!([old.call("read"), reader(&volume).call("read")], ["ENOTCONN", "ok a"]);
    drop(old);
    assert_nothing_is_left_of_pauses(&node, &volume);
}

#[test]
fn a_stop_or_a_drain_ends_the_wait_and_the_stand_ins() {
    let node = Node::new();
    for (is_resumed, command) in [(false, "stop a"), (true, "stop a"), (false, "drain")] {
        let volume = mount_bindfs(&node, &format!("{KEEP}=10m"), "");
        let mut old = reader(&volume);
        pause(&node, &volume);
        old.begin_to_wait("read");
        if is_resumed {
            resume(&node, &volume);
            assert_eq!(old.result(), "ok a");
            node.stop_cleanly("a");
            old.begin("read");
        } else {
            node.cli(command).succeeds();
        }
        assert_dead_mounts_error(&old.result());
        drop(old);
        node.assert_nothing_runs();
        volume.assert_bare();
    }
}

#[test]
fn readers_wait_through_starts_that_fail_and_fail_when_the_unit_does() {
    let node = Node::new();
    let volume = node.mount("a", &format!("{KEEP}=10m --max-restarts 5"), "--fail-while GATE");
    let mut old = reader(&volume);
    volume.open_gate();
    let daemon = node.pid("a");
    signal(daemon, Signal::KILL);
    await_reaped(daemon);
    old.begin_to_wait("read");
    node.wait("a", "to fail twice", |unit| unit.run > 3);
    volume.close_gate();
    assert_eq!(old.result(), "ok a");

    node.wait_state("a", v1::State::Ready);
    volume.open_gate();
    signal(node.pid("a"), Signal::KILL);
    assert_dead_mounts_error(&old.call("read"));
    node.wait("a", "to fail", |unit| unit.state() == v1::State::Failed && unit.stand_ins == 0);
    assert!(is_dead(&volume.target));
    node.stop_cleanly("a");
    node.assert_empty();
}
