//! Uploads finish: a stop restarts a daemon that is down so that it can flush, and pending uploads are reported.

use crate::rig::*;

const REPORT: &str = "/var/scratch/report";

/// Mounts a unit whose flush command writes through the mount. Its daemon fails to start while the gate is open.
fn mount_flushing(node: &Node, options: &str, before_flush: &str) -> Volume {
    let volume = node.volume("a");
    let _ = fs::remove_file(format!("{}/flushed", volume.store));
    let flush = format!("sh -c '{before_flush} echo yes > {}'", volume.path("flushed"));
    let mut mount =
        node.command(&volume.mount_words(&format!("--bind {} {options} --flush", node.directory("bind"))));
    Ran::of(mount.args([&flush, "--"]).args(volume.daemon("--fail-while GATE").split_whitespace()))
        .succeeds();
    volume
}

fn take_down(node: &Node, volume: &Volume) {
    volume.open_gate();
    volume.tell("exit=1");
    node.wait("a", "to fail again", |unit| unit.last_ending.as_ref().is_some_and(|ending| ending.run > 1));
}

#[track_caller]
fn assert_flushed(node: &Node, volume: &Volume, stop: Process) {
    assert_contains(stop.finish().succeeds(), "clean");
    assert_eq!(read(format!("{}/flushed", volume.store)), "yes");
    volume.assert_bare();
    node.assert_empty();
}

#[test]
fn a_daemon_that_is_down_at_its_stop_is_started_again_and_flushed() {
    let mut node = Node::new();
    // First a unit that is backing off, then a unit that the agent has given up on.
    for options in ["", "--max-restarts 1"] {
        let volume = mount_flushing(&node, &format!("--stop-when-unbound {options}"), "");
        take_down(&node, &volume);
        if !options.is_empty() {
            node.wait_state("a", v1::State::Failed);
        }
        let unbind = format!("unbind --target {}/bind", Node::ROOT);
        let first = node.begin(&unbind);
        let run = node.wait_state("a", v1::State::Stopping).run;
        node.wait("a", "to be tried again", |unit| unit.run > run);
        node.kill_agent();
        drop(first);
        node.serve();
        let calls = || read(Node::LOG).matches("Unbind").count();
        let (before, last) = (calls(), node.begin(&unbind));
        wait_until("the call", || calls() > before);
        volume.close_gate();
        assert_flushed(&node, &volume, last);
    }
}

#[test]
fn a_daemon_that_crashes_during_its_flush_is_started_again_and_flushed() {
    let node = Node::new();
    let crash = "/var/lib/kubelet/a/!exit=7";
    // The flush command may hang, or may fail before the agent has seen the crash.
    for afterwards in ["sleep 1000", "exit 1"] {
        let once = format!("if mkdir /var/scratch/crashed; then test -e {crash}; {afterwards}; fi;");
        let volume = mount_flushing(&node, "", &once);
        assert_flushed(&node, &volume, node.begin("stop a"));
        fs::remove_dir("/var/scratch/crashed").unwrap();
    }
}

#[test]
fn a_stop_gives_up_on_a_daemon_at_its_deadline_and_at_once_if_nothing_is_pending() {
    let node = Node::new();
    for (pending, grace, outcome) in [(1, "4s", "forced"), (0, "1h", "clean")] {
        fs::write(REPORT, format!("#!/bin/sh\necho '{{\"pending_files\": {pending}}}'")).unwrap();
        sh(&format!("chmod +x {REPORT}"));
        let volume = mount_flushing(&node, &format!("--grace {grace} --report {REPORT}"), "");
        take_down(&node, &volume);
        let (found, why) = node.stop("a");
        assert_eq!((found.as_str(), why.contains("did not come back")), (outcome, pending > 0), "{why}");
        volume.close_gate();
        volume.assert_bare();
        node.assert_empty();
    }
}

fn mount_reporting(node: &Node, volume: &Volume, options: &str, script: &str) -> Ran {
    let mut mount = node.command(&volume.mount_words(&format!("--cache --expand {options} --report")));
    Ran::of(mount.args([&format!("cat {REPORT}"), "--", "sh", "-c", script]))
}

#[test]
fn a_start_that_works_through_pending_uploads_outlasts_its_timeout_and_no_other_does() {
    let node = Node::new();
    let volume = node.volume("a");
    let work = "for step in $(seq 30); do echo $step > $(MOUNTWARDEN_CACHE)/file; sleep 0.4; done";
    let cases = [("5", work, true), ("0", work, false), ("unknown", work, false), ("5", "sleep 1000", false)];
    for (pending, before, mounts) in cases {
        fs::write(REPORT, format!(r#"{{"pending_files": {pending}}}"#)).unwrap();
        let script = format!("{before}; exec {}", volume.daemon(""));
        let ran = mount_reporting(&node, &volume, "--start-timeout 4s", &script);
        assert_eq!(ran.code, Some(if mounts { 0 } else { Code::DeadlineExceeded as i32 }), "{ran:?}");
        node.stop("a");
        node.assert_empty();
    }
}

#[test]
fn pending_uploads_show_in_status_and_metrics_and_so_does_a_report_that_fails() {
    let address = free_address();
    let mut node = Node::with(&format!("--probe-interval 200ms --metrics-address {address}"));
    let volume = node.volume("a");
    fs::write(REPORT, r#"{"pending_files": 2, "pending_bytes": 2048, "waiting_seconds": 7, "more": 1}"#)
        .unwrap();
    let script =
        format!("cd $(MOUNTWARDEN_CACHE); mkdir set-aside; touch set-aside/file; exec {}", volume.daemon(""));
    mount_reporting(&node, &volume, "--cache-size 1Mi", &script).succeeds();
    node.kill_agent();
    node.serve();
    node.wait("a", "its report", |unit| unit.uploads.is_some());
    assert_contains(node.cli("status a").succeeds(), "2 files pending, 2Ki");
    assert_eq!(node.cli("status a -o json").json()["uploads"]["pending_bytes"], 2048);
    let metrics = Metrics::scrape(&address);
    let shown = [
        "pending_upload_files",
        "pending_upload_bytes",
        "upload_waiting_seconds",
        "set_aside_files",
        "cache_size_bytes",
        "cache_enforced",
    ];
    assert_eq!(
        shown.map(|name| metrics.of_unit("a", name)),
        [2.0, 2048.0, 7.0, 1.0, 1048576.0, 0.0].map(Some)
    );
    assert_eq!(metrics.get("left_over_caches"), Some(0.0));
    metrics.assert_promtool_accepts();

    let await_problem = |part: &str| {
        let has_it = |uploads: &v1::Uploads| uploads.problem.contains(part) && uploads.pending_files == 2;
        node.wait("a", part, |unit| unit.uploads.as_ref().is_some_and(has_it));
    };
    fs::write(REPORT, noise(1 << 20)).unwrap();
    await_problem("must print JSON");
    fs::remove_file(REPORT).unwrap();
    await_problem("exited with code 1");
    let metrics = Metrics::scrape(&address);
    assert_eq!(
        ["pending_upload_files", "report_failing"].map(|name| metrics.of_unit("a", name)),
        [None, Some(1.0)]
    );
    assert_contains(node.cli("list").succeeds(), " ? ");
    // A report command that hangs does not delay a stop.
    sh(&format!("mkfifo {REPORT}"));
    wait_until("a report", || node.run_cgroups().iter().any(|cgroup| cgroup.ends_with("-report")));
    node.stop_cleanly("a");
    node.assert_empty();
    assert_eq!(Metrics::scrape(&address).get("left_over_caches"), Some(1.0));
}
