//! `mountwarden restart`.

use super::*;

#[test]
fn readers_meet_no_error_in_a_planned_restart_even_without_the_flag() {
    let node = Node::new();
    sh(
        "echo '#!/bin/sh\necho flushed >> /var/scratch/flushes' > /var/scratch/flush; chmod +x /var/scratch/flush",
    );
    let volume = mount_bindfs(&node, "--flush /var/scratch/flush --restart no", "");
    fill_for_readers(&volume.store);
    // Linux 6.1 fails the calls that are under way.
    let mut readers = Readers::begin("", &volume.target, &volume.store);
    for run in [2, 3] {
        let (daemon, idle) = (node.pid("a"), is_old_kernel().then(|| readers.freeze()));
        let unit = node.cli("restart a -o json").json();
        drop(idle);
        assert_eq!(
            (&unit["state"], &unit["run"], &unit["last_ending"]),
            (&json!("ready"), &json!(run), &Value::Null)
        );
        assert_eq!(
            (&unit["last_pause"]["planned"], &unit["last_pause"]["broken_files"]),
            (&json!(true), &json!(0))
        );
        assert!(!is_alive(daemon) && unit["stop_result"]["outcome"] == "clean");
        readers.assert_advance();
    }
    assert_eq!(read("/var/scratch/flushes"), "flushed\nflushed");
    drop(readers);
    assert_nothing_is_left_of_pauses(&node, &volume);
    assert_eq!(read("/var/scratch/flushes").lines().count(), 3);
}

#[test]
fn a_planned_restart_waits_for_writers_and_locks_and_then_refuses_unless_forced() {
    let node = Node::new();
    let volume = mount_bindfs(&node, KEEP, "");
    let (open, daemon) = (format!("open-to-write {}", volume.path("name")), node.pid("a"));
    for (calls, how) in
        [([&*open, "read"], "open for writing"), ([&*open.replace("-to-write", ""), "flock"], "locked")]
    {
        let mut holder = Caller::after(&calls);
        let refusal = node.cli("restart a --wait 300ms").fails(Code::FailedPrecondition);
        assert_contains(
            refusal,
            &format!("after 300ms, pid {} (caller) has {:?} {how}", holder.pid(), volume.path("name")),
        );
        assert_eq!((holder.call("read").as_str(), node.pid("a")), ("ok a", daemon));
    }

    let mut writer = Caller::after(&[&open]);
    let mut restarts = [(); 2].map(|()| node.begin("restart a --wait 80s"));
    let refused = wait_for("one of the two to be refused", || {
        restarts.iter_mut().position(|restart| !restart.is_running())
    });
    assert_eq!(["write b", "close"].map(|call| writer.call(call)), ["ok"; 2]);
    let mut codes = restarts.map(|restart| restart.finish().code);
    codes.swap(0, refused);
    assert_eq!((codes, node.unit("a").run), ([Some(Code::Aborted as i32), Some(0)], 2));

    assert_eq!(writer.call(&open), "ok");
    assert_contains(
        node.cli("restart a --force").succeeds(),
        "0 kept, 1 broken\nthe old daemon's end was forced",
    );
    assert_eq!(writer.call("write c"), "EIO");
}

#[test]
fn a_planned_restart_brings_a_new_program_and_goes_back_if_that_fails() {
    let node = Node::new();
    let volume = node.mount("a", "", "");
    let mut old = reader(&volume);
    let failure = node.script("restart a", "echo no such flag; exit 2").fails(Code::Internal);
    assert_contains(&failure, "its former program serves again");
    assert_contains(&failure, "no such flag");
    assert_eq!(
        (old.call("read").as_str(), command_line(node.pid("a"))[0].as_str()),
        ("ok a", "/payload/testfs")
    );

    node.cli(&format!("restart a -- bindfs -f {} {}", volume.store, volume.target)).succeeds();
    assert_eq!(old.call("read"), "ok a");
    // The caller's repeated start still finds its own spec, and a crash does not bring the old program back.
    node.cli(&volume.words("", "")).succeeds();
    node.crash("a");
    assert_eq!(command_line(node.pid("a"))[0], "bindfs");
    drop(old);
    assert_nothing_is_left_of_pauses(&node, &volume);
}

#[test]
fn a_planned_restart_moves_to_the_current_version_of_a_runtime_or_to_another() {
    let node = Node::new();
    let import = |name: &str, version: u32| {
        sh(&format!(
            "cd /var/scratch; pack bindfs > tar; mkdir -p store; echo {version} > store/version
             echo same > store/name; touch -d @5 store/name; tar -rf tar store"
        ));
        node.cli(&format!("runtime import {name} /var/scratch/tar")).succeeds();
    };
    import("tools", 1);
    let target = node.directory("a");
    node.cli(&format!("mount a --target {target} --runtime tools -- bindfs -f /store {target}")).succeeds();
    let mut old = Caller::after(&[&format!("open {target}/name")]);
    for (name, version, words) in
        [("tools", 2, "restart a"), ("other", 3, "restart a --runtime other"), ("other", 4, "restart a")]
    {
        import(name, version);
        node.cli(words).succeeds();
        assert_eq!(read(format!("/proc/{}/root/store/version", node.pid("a"))), version.to_string());
        assert_eq!(old.call("read"), "ok same");
    }
    assert_contains(
        node.cli("restart a --runtime missing").fails(Code::FailedPrecondition),
        "import it first",
    );
}

#[test]
fn a_planned_restart_is_refused_if_the_flush_fails_or_there_is_no_daemon() {
    let node = Node::new();
    node.mount("a", "--flush false", "");
    assert_contains(
        node.cli("restart a").fails(Code::FailedPrecondition),
        "the flush command exited with code 1",
    );
    assert_contains(node.cli("restart a --runtime tools").fails(Code::InvalidArgument), "runs on the host");
    assert_eq!(node.unit("a").run, 1);
    node.cli(&format!("mount b --target {} --type tmpfs --source tmpfs", node.directory("b"))).succeeds();
    assert_contains(node.cli("restart b").fails(Code::InvalidArgument), "has no FUSE daemon");
    node.cli("restart c").fails(Code::NotFound);
}
