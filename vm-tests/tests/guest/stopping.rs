//! The order of a stop's steps, and what a stop reports about uploads.

use crate::rig::*;

/// Mounts a daemon that has one file to upload after its unmount, once the gate is open.
fn uploading(node: &Node, options: &str) -> Volume {
    fs::create_dir("/var/scratch/cache").unwrap();
    let volume = node.mount("a", options, "--cache /var/scratch/cache --leave-after GATE");
    fs::write(volume.path("file"), noise(100_000)).unwrap();
    volume
}

fn impatient_stop(node: &Node, name: &str) -> tonic::Status {
    let mut request = tonic::Request::new(v1::StopRequest { name: name.into(), ..Default::default() });
    request.set_timeout(Duration::from_millis(300));
    node.call(node.client().stop(request)).unwrap_err()
}

#[test]
fn a_stop_waits_for_a_late_upload_however_impatient_its_callers() {
    let node = Node::new();
    let volume = uploading(&node, "");
    let daemon = node.pid("a");
    for _ in 0..3 {
        impatient_stop(&node, "a");
    }
    wait_until("the unmount", || mounts_at(&volume.target).is_empty());
    assert!(is_alive(daemon) && node.unit("a").state() == v1::State::Stopping);
    node.cli(&volume.words("", "")).fails(Code::Aborted);
    node.cli(&volume.words("", "").replace("mount a", "mount b")).fails(Code::Aborted);

    volume.open_gate();
    node.stop_cleanly("a");
    assert_eq!(fs::read(format!("{}/file", volume.store)).unwrap(), noise(100_000));
    node.assert_empty();
}

#[test]
fn a_stop_that_cuts_an_upload_says_forced_even_to_a_late_caller() {
    let mut node = Node::new();
    uploading(&node, "--grace 2s");
    impatient_stop(&node, "a");
    wait_until("the unit to go", || node.find("a").is_none());
    node.kill_agent();
    node.serve();
    let (outcome, message) = node.stop("a");
    assert_eq!(outcome, "forced");
    assert_contains(message, "signalled");
    assert!(exists("/var/scratch/cache/file"));
    node.assert_empty();
}

#[test]
fn a_daemon_that_crashes_while_it_uploads_makes_the_stop_forced() {
    let node = Node::new();
    let volume = uploading(&node, "");
    let (daemon, stop) = (node.pid("a"), node.begin("stop a"));
    wait_until("the unmount", || mounts_at(&volume.target).is_empty());
    signal(daemon, Signal::KILL);
    assert_contains(
        stop.finish().succeeds(),
        "forced, so an upload may have been cut short: the daemon was killed by signal 9",
    );
}

#[test]
fn a_stop_flushes_then_unmounts_then_terminates_then_kills() {
    let node = Node::new();
    let volume = node.volume("a");
    let note =
        |what: &str| format!("echo {what} $(grep -c {} /proc/mounts) >> /var/scratch/order", volume.target);
    let script = format!(
        "trap '{}' TERM; {}; {}; while :; do sleep 1000 & wait; done",
        note("terminated"),
        volume.daemon(""),
        note("left")
    );
    let mut command = node.command(&volume.mount_words("--grace 5s --flush"));
    Ran::of(command.arg(format!("sh -c '{}'", note("flushed"))).args(["--", "sh", "-c", &script])).succeeds();
    let began = Instant::now();
    assert_eq!(node.stop("a").0, "forced");
    assert!(began.elapsed() >= Duration::from_secs(5));
    assert_eq!(read("/var/scratch/order"), "flushed 1\nleft 0\nterminated 0");
    node.assert_empty();
}

#[test]
fn a_flush_that_fails_hangs_or_cannot_run_makes_the_stop_forced() {
    let node = Node::new();
    let volume = node.volume("a");
    for (flush, why) in [
        ("false", "exited with code 1"),
        ("sleep 1000", "did not finish"),
        ("missing", "could not be started"),
    ] {
        Ran::of(
            node.command(&volume.mount_words("--grace 3s --flush"))
                .arg(flush)
                .arg("--")
                .args(volume.daemon("").split_whitespace()),
        )
        .succeeds();
        assert_contains(node.stop("a").1, &format!("the flush command {why}"));
        node.assert_empty();
    }
    let crash = format!("sh -c 'test -e {}; sleep 1000'", volume.path("!exit=7"));
    let mut mount = node.command(&volume.mount_words("--grace 1h --restart no --flush"));
    Ran::of(mount.args([&crash, "--"]).args(volume.daemon("").split_whitespace())).succeeds();
    assert_contains(node.stop("a").1, "was cut short, because the daemon exited with code 7");
    node.mount("a", "--flush true --restart no", "").tell("exit=1");
    node.wait_state("a", v1::State::Failed);
    assert_contains(node.stop("a").1, "the flush command could not run");
    unmount(&node.mount("a", "--flush true", "").target);
    assert_contains(
        node.wait_state("a", v1::State::Exited).stop_result.unwrap().message,
        "the flush command could not run",
    );
}

#[test]
fn a_forced_stop_names_the_consumers_that_held_the_mount() {
    let node = Node::new();
    let volume = node.mount("a", "--grace 1s", "");
    let container = Container::of(&volume.target);
    let (outcome, message) = node.stop("a");
    assert_eq!(outcome, "forced");
    assert_contains(message, &format!("pid {} (container) at \"/data\"", container.pid()));
    assert!(is_dead(&container.path("/data")));
    node.assert_empty();
}

#[test]
fn a_process_gets_sigterm_first_and_sigkill_at_the_deadline() {
    let node = Node::new();
    node.script(
        "run polite",
        "trap 'touch /var/scratch/polite; exit' TERM; touch /var/scratch/up; sleep 1000 & wait",
    )
    .succeeds();
    wait_until("the trap", || exists("/var/scratch/up"));
    node.stop_cleanly("polite");
    assert!(exists("/var/scratch/polite"));

    node.cli("run deaf -- /payload/testfs --idle --ignore-sigterm - -").succeeds();
    let status = format!("/proc/{}/status", node.pid("deaf"));
    wait_until("SIGTERM to be blocked", || field(&status, "SigBlk:").ends_with("4000"));
    assert_eq!(node.stop("deaf --grace 1s").0, "forced");
    node.assert_empty();
}

#[test]
fn stopping_what_is_already_gone_succeeds_and_touches_nothing() {
    let node = Node::new();
    let [removed, plain, reused] = ["removed", "plain", "reused"].map(|name| node.mount(name, "", ""));
    // The supervisor is paused, so it learns of these changes only when it is asked to stop the units.
    signal(node.supervisor_pid(), Signal::STOP);
    [&removed, &plain, &reused].iter().for_each(|volume| unmount(&volume.target));
    fs::remove_dir(&removed.target).unwrap();
    let _stranger = Process::spawn(
        Command::new("/payload/testfs").args([&reused.target, &reused.store]).stdout(Stdio::null()),
    );
    let theirs = wait_for("the stranger's mount", || mounts_at(&reused.target).pop());
    signal(node.supervisor_pid(), Signal::CONT);

    for name in ["unknown", "removed", "plain", "reused"] {
        node.stop_cleanly(name);
        node.stop_cleanly(name);
    }
    assert_eq!(the_mount_at(&reused.target), theirs);
    reused.assert_works();
    assert!(exists(&plain.target) && node.run_cgroups().is_empty());
}

#[test]
fn starts_racing_stops_never_get_a_mount_that_is_going_away() {
    let node = Node::new();
    let volume = node.volume("a");
    let (request, stop) =
        (volume.request("--linger-ms 20"), v1::StopRequest { name: "a".into(), ..Default::default() });
    let (mut stopper, mut starter, mut aborted) = (node.client(), node.client(), 0);
    for round in 0..200 {
        node.start(request.clone()).unwrap();
        let daemon = node.pid("a");
        let (stopped, started) = node.runtime.block_on(async {
            tokio::join!(stopper.stop(stop.clone()), async {
                // If the agent received the start before the stop, the stop would rightly end that start.
                let name = || v1::GetRequest { name: "a".into() };
                while starter
                    .get(name())
                    .await
                    .is_ok_and(|reply| reply.get_ref().unit.as_ref().unwrap().state() == v1::State::Ready)
                {
                }
                tokio::time::sleep(Duration::from_millis(round % 20 * 6)).await;
                starter.start(request.clone()).await
            })
        });
        stopped.unwrap();
        assert!(!is_alive(daemon));
        match started {
            Ok(_) => volume.assert_works(),
            Err(status) => {
                assert_eq!(status.code(), Code::Aborted, "{status}");
                assert_eq!(mounts_at(&volume.target), []);
                aborted += 1;
            }
        }
    }
    assert!(aborted > 0, "no start met a stop");
    node.stop_cleanly("a");
    node.assert_empty();
}

#[test]
fn a_mount_that_cannot_be_removed_is_stuck_and_nothing_under_it_is_deleted() {
    let node = Node::with("--probe-interval 200ms");
    let volume = node.mount("a", "--grace 1s", "");
    (0..1000).for_each(|index| fs::write(format!("{}/{index}", volume.store), "").unwrap());
    mount_tmpfs(&volume.target, c"");
    fs::write(volume.path("theirs"), "").unwrap();
    assert_contains(
        node.wait("a", "degraded", |unit| unit.health() == v1::Health::Degraded).problem,
        "hides",
    );

    assert_contains(node.cli("stop a").fails(Code::FailedPrecondition), "a is stuck: another mount hides");
    assert_eq!(node.unit("a").state(), v1::State::Stuck);
    assert!(exists(&volume.path("theirs")));
    unmount(&volume.target);
    wait_until("the stop to finish by itself", || node.find("a").is_none());
    assert_eq!(names(&volume.store).len(), 1001);
    node.assert_empty();
}

#[test]
fn once_its_mounts_are_gone_the_agent_keeps_no_file_system_busy() {
    let node = Node::new();
    mount_tmpfs(Node::ROOT, c"");
    let volume = node.mount("a", "", "");
    let container = Container::of(&volume.target);
    node.crash("a");
    drop(container);
    node.cli("drain").succeeds();
    rustix::mount::unmount(Node::ROOT, rustix::mount::UnmountFlags::empty()).unwrap();
}
