//! A start returns only when the mount answers. A failed start says why and leaves nothing behind.

use crate::rig::*;
use futures_util::future::join_all;

#[test]
fn foreground_and_forking_daemons_mount_and_stop() {
    let node = Node::new();
    for flags in ["", "--fork", "--fusermount", "--fork --fusermount"] {
        let volume = node.mount("a", "", flags);
        volume.assert_works();
        let daemon = node.pid("a");
        assert_eq!(parent_of(daemon), Some(node.keeper_pid()));
        node.stop_cleanly("a");
        assert!(!exists(&format!("/proc/{daemon}")));
        node.assert_empty();
    }
}

#[test]
fn a_plain_process_is_executing_when_run_returns() {
    let node = Node::new();
    node.cli("run a -- sleep 1000").succeeds();
    assert_eq!(fs::read_link(format!("/proc/{}/exe", node.pid("a"))).unwrap().file_name().unwrap(), "sleep");
    node.stop_cleanly("a");
    node.assert_empty();

    node.cli("run a -- true").succeeds();
    assert_eq!(node.wait_state("a", v1::State::Exited).last_ending.unwrap().exit_code, Some(0));
    node.assert_nothing_runs();
}

#[test]
fn retries_that_time_out_join_one_start_and_none_succeeds_early() {
    let node = Node::new();
    let volume = node.volume("a");
    let request = volume.request("--mount-after GATE");
    for _ in 0..5 {
        let mut impatient = tonic::Request::new(request.clone());
        impatient.set_timeout(Duration::from_millis(300));
        let status = node.call(node.client().start(impatient)).unwrap_err();
        assert!(matches!(status.code(), Code::Cancelled | Code::DeadlineExceeded), "{status}");
    }
    let daemon = node.pid("a");
    assert_eq!((node.run_cgroups().len(), node.unit("a").state()), (1, v1::State::Starting));

    volume.open_gate();
    assert_eq!(node.start(request).unwrap().run, 1);
    volume.assert_works();
    assert_eq!(node.pid("a"), daemon);
    node.stop_cleanly("a");
    volume.assert_bare();
}

#[test]
fn the_same_request_again_changes_nothing_and_another_is_refused() {
    let node = Node::new();
    let volume = node.volume("a");
    let starts = (0..20).map(|_| {
        let (mut client, request) = (node.client(), volume.request(""));
        async move { client.start(request).await.unwrap() }
    });
    node.runtime.block_on(join_all(starts));
    let (mount, daemon) = (the_mount_at(&volume.target), node.pid("a"));

    node.start(v1::StartRequest::new("a", volume.spec("").on(volume.path("")))).unwrap();
    assert_eq!(node.start(volume.request("--chatty")).unwrap_err().code(), Code::AlreadyExists);
    // Specs are compared as sent, so spelling out a default makes a different spec.
    node.cli(&volume.words("--grace 60s", "")).fails(Code::AlreadyExists);
    assert_eq!((the_mount_at(&volume.target), node.pid("a")), (mount, daemon));
}

#[test]
fn a_failed_start_gives_the_exit_status_and_last_lines_within_a_second() {
    let node = Node::new();
    let volume = node.volume("a");
    for tail in ["", "sleep 1000 &"] {
        let script =
            format!("seq 100; echo 'bad certificate' >&2; {tail} date +%s.%N > {}; exit 7", volume.gate);
        let error = node.script(&volume.mount_words(""), &script).fails(Code::Internal);
        let exited = std::time::UNIX_EPOCH + Duration::from_secs_f64(read(&volume.gate).parse().unwrap());
        assert!(exited.elapsed().unwrap() < Duration::from_secs(1));
        assert_contains(&error, "exited with code 7");
        assert_contains(&error, "99\n100\nbad certificate");
        node.assert_nothing_runs();
    }
    assert_eq!(node.unit("a").state(), v1::State::Failed);
    assert_contains(node.cli("logs a").succeeds(), "1\n2\n3\n");
    assert_eq!(node.cli("info -o json").json()["memory_requested_bytes"], 0);
    // The name is free again, even for a different spec.
    node.mount("a", "", "").assert_works();
}

#[test]
fn a_daemon_that_exits_0_without_mounting_has_failed() {
    let node = Node::new();
    let volume = node.volume("a");
    assert_contains(
        node.script(&volume.mount_words(""), "exit 0").fails(Code::Internal),
        "exited with code 0 before its mount answered",
    );
    volume.assert_bare();
}

#[test]
fn a_forked_daemons_failure_is_reported_and_not_its_parents_success() {
    let node = Node::new();
    let volume = node.volume("a");
    volume.open_gate();
    let error = node.cli(&volume.words("", "--fork --fail-while GATE")).fails(Code::Internal);
    assert_contains(&error, "exited with code 1");
    assert_contains(&error, "the store refused the key");
}

#[test]
fn a_daemon_that_never_mounts_or_never_answers_is_removed_at_the_deadline() {
    let node = Node::new();
    let volume = node.volume("a");
    for flags in ["--mount-after GATE", "--never-answer"] {
        assert_contains(
            node.cli(&volume.words("--start-timeout 1s", flags)).fails(Code::DeadlineExceeded),
            "starting",
        );
        node.assert_nothing_runs();
        volume.assert_bare();
    }
    // Cleaning up after the failed attempts does not touch the mount of a later unit.
    node.cli(&volume.words("", "").replace("mount a ", "mount b ")).succeeds();
    node.stop_cleanly("a");
    volume.assert_works();
}

#[test]
fn a_mount_for_another_user_is_probed_as_that_user() {
    let node = Node::new();
    let volume = node.volume("a");
    // A statfs by root would succeed at once, without reaching the daemon.
    node.cli(&volume.words("--start-timeout 1s", "--user 1000 --never-answer")).fails(Code::DeadlineExceeded);
    node.cli(&volume.words("", "--user 1000")).succeeds();
    assert_eq!(
        sh(&format!("setpriv --reuid 1000 --regid 1000 --clear-groups ls {}", volume.target)),
        "name\n"
    );
    node.stop_cleanly("a");
    node.assert_empty();
}

#[test]
fn a_program_that_cannot_be_executed_is_named() {
    let node = Node::new();
    sh(
        "echo 'touch /var/scratch/ran' > /var/scratch/no-hashbang; echo '#!/missing' > /var/scratch/no-interpreter; chmod +x /var/scratch/no-*",
    );
    let cases = [
        ("missing", "cannot find \"missing\""),
        ("/etc/passwd", "Permission denied"),
        ("/var/scratch/no-hashbang", "Exec format error"),
        ("/var/scratch/no-interpreter", "its interpreter or its dynamic loader is missing"),
    ];
    for (program, cause) in cases {
        assert_contains(node.cli(&format!("run a -- {program}")).fails(Code::FailedPrecondition), cause);
        node.assert_nothing_runs();
    }
    assert!(!exists("/var/scratch/ran"));
}

#[test]
fn a_stop_aborts_a_start_in_flight() {
    let node = Node::new();
    let volume = node.volume("a");
    let start = node.begin(&volume.words("", "--mount-after GATE"));
    node.wait_state("a", v1::State::Starting);
    node.stop_cleanly("a");
    start.finish().fails(Code::Aborted);
    node.assert_empty();
}
