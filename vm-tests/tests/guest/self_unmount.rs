//! A daemon that removes its own mount has failed. The agent must not mistake that for an unmount from outside.

use crate::rig::*;

/// The pod's writes must fail or reach the store, from the fault until the restart.
fn assert_restarts(node: &Node, bind: &str, fault: impl FnOnce()) -> v1::Ending {
    let (container, run) = (Container::of(bind), node.unit("a").run);
    fault();
    let unit = wait_for("the restart", || {
        assert_eq!(mounts_at(bind).first().map(|mount| &mount.kind[..4]), Some("fuse"), "the bind is gone");
        Some(node.unit("a")).filter(|unit| unit.run > run && unit.state() == v1::State::Ready)
    });
    assert_eq!([container.read("/data/name"), read(format!("{bind}/name"))], ["a"; 2]);
    assert_eq!(counts(&unit), (2, 0));
    unit.last_ending.unwrap()
}

/// Retries on old kernels. Before Linux 6.5 a repair leaves a bind bare for an instant, which must not fail
/// `assert_restarts`.
fn mounts_at(point: &str) -> Vec<Mount> {
    (0..if is_old_kernel() { 20 } else { 1 })
        .map(|_| crate::rig::mounts_at(point))
        .find(|found| !found.is_empty())
        .unwrap_or_default()
}

#[test]
fn a_daemon_that_exits_a_second_after_its_unmount_is_restarted_for_its_true_reason() {
    let node = Node::new();
    let bind = node.directory("bind");
    let volume = node.mount("a", &format!("--bind {bind}"), "");
    for code in [1, 0] {
        let ending = assert_restarts(&node, &bind, || volume.tell(&format!("unmount-and-exit-later={code}")));
        assert_eq!((ending.reason(), ending.exit_code), (v1::Reason::Exited, Some(code)));
    }
    node.stop_cleanly("a");
    volume.assert_bare();
    node.assert_empty();
}

#[test]
fn the_bare_target_takes_no_write_while_its_daemon_is_leaving_and_a_late_failure_is_restarted() {
    let node = Node::new();
    let volume = node.mount("a", "", "--leave-after GATE --fail-at-end");
    volume.tell("unmount");
    wait_until("the guard", || mounts_at(&volume.target).is_empty() && is_immutable(&volume.target));
    node.wait_state("a", v1::State::Stopping);
    assert!(!is_immutable(&volume.target), "whoever has unmounted cannot remove the directory");
    volume.open_gate();
    assert_eq!(node.wait_ready("a", 2).last_ending.unwrap().exit_code, Some(1));
    volume.assert_works();
}

#[test]
fn real_daemons_that_get_sigterm_or_unmount_at_their_death_are_restarted_and_flushed() {
    let node = Node::new();
    let (store, bind) = (node.volume("a").store, node.directory("bind"));
    sh("printf '#!/bin/sh\ntouch /var/scratch/flushed' > /var/scratch/flush; chmod +x /var/scratch/flush");
    let cases = [
        (format!("bindfs -f {store} $(MOUNTWARDEN_TARGET)"), Signal::TERM),
        (format!("bindfs -f -o auto_unmount {store} $(MOUNTWARDEN_TARGET)"), Signal::KILL),
        (format!("rclone mount {store} $(MOUNTWARDEN_TARGET) --config="), Signal::TERM),
    ];
    for (daemon, with) in cases {
        node.cli(&format!(
            "mount a --expand --bind {bind} --stop-when-unbound --flush /var/scratch/flush -- {daemon}"
        ))
        .succeeds();
        let ending = assert_restarts(&node, &bind, || signal(node.pid("a"), with));
        assert_ne!(ending.reason(), v1::Reason::Unmounted, "{daemon}");
        assert_eq!(
            node.cli(&format!("unbind --target {bind} -o json")).json()["stop_result"]["outcome"],
            "clean"
        );
        fs::remove_file("/var/scratch/flushed").unwrap();
        node.assert_empty();
    }
}

#[test]
fn the_last_unbind_says_that_an_unmount_from_outside_kept_the_flush_from_running() {
    let node = Node::new();
    let bind = node.directory("bind");
    let volume = node.mount("a", &format!("--bind {bind} --stop-when-unbound --flush true"), "");
    unmount(&volume.target);
    node.wait_state("a", v1::State::Exited);
    assert_contains(
        node.cli(&format!("unbind --target {bind}")).succeeds(),
        "the flush command could not run",
    );
}

#[test]
fn undoing_a_drain_repairs_the_containers_that_ran_through_it() {
    let mut node = Node::new();
    let bind = node.directory("bind");
    let volume = node.mount("a", &format!("--bind {bind}"), "");
    let containers = [Container::of(&bind), Container::of(&volume.target)];
    node.cli("drain --timeout 5s").succeeds();
    assert!(is_dead(&containers[0].path("/data")));
    node.kill_agent();
    node.serve();
    node.cli("drain --undo").succeeds();
    assert_eq!(containers.each_ref().map(|container| container.read("/data/name")), ["a"; 2]);
    assert_eq!(counts(&node.unit("a")), (2, 0));

    // Stopping the unit instead of undoing the drain leaves no pin.
    node.cli("drain --timeout 5s").succeeds();
    node.stop("a");
    node.assert_empty();
}

#[test]
fn a_service_that_exits_with_an_error_a_second_after_its_unmount_is_restarted() {
    let node = Node::new();
    let volume = node.volume("a");
    Ran::of(&mut systemd_run(&format!("--unit a -p Restart=on-failure {}", volume.daemon("")))).succeeds();
    node.wait("a.service", "to be discovered", |unit| unit.target == volume.target);
    volume.tell("unmount-and-exit-later=1");
    assert_eq!(node.wait_ready("a.service", 2).last_ending.unwrap().exit_code, Some(1));
    volume.assert_works();
}

#[test]
fn a_daemon_that_is_silent_after_its_unmount_keeps_its_binds_until_it_ends() {
    let node = Node::with("--probe-timeout 500ms");
    let bind = node.directory("bind");
    let volume = node.mount("a", &format!("--bind {bind}"), "");
    let daemon = node.pid("a");
    assert_restarts(&node, &bind, || {
        volume.tell("unmount");
        wait_until("the guard", || mounts_at(&volume.target).is_empty() && is_immutable(&volume.target));
        signal(daemon, Signal::STOP);
        // Wait past the time that the daemon gets to exit, and past the probe of its bind.
        std::thread::sleep(Duration::from_secs(8));
        signal(daemon, Signal::KILL);
    });
}
