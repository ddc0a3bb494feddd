//! When a daemon dies, the agent reports the real reason and restarts the daemon with a back-off.

use crate::rig::*;
use v1::{EventKind, Reason, State};

fn next_ending(node: &Node, events: &mut tonic::Streaming<v1::WatchResponse>) -> v1::Ending {
    loop {
        let event = node.call(async { events.message().await.map(tonic::Response::new) }).unwrap().unwrap();
        if event.kind() == EventKind::Ended {
            return event.unit.unwrap().last_ending.unwrap();
        }
    }
}

#[test]
fn status_and_events_give_the_true_reason_within_a_second() {
    let node = Node::new();
    let mut events = node.call(node.client().watch(v1::WatchRequest::default())).unwrap();
    let cases = [
        ("exit=2", (Reason::Exited, Some(2), None), State::Failed),
        ("exit=0", (Reason::Exited, Some(0), None), State::Failed),
        ("unmount-and-exit=3", (Reason::Exited, Some(3), None), State::Failed),
        ("segv", (Reason::Signalled, None, Some(11)), State::Failed),
        ("eat", (Reason::Oom, None, None), State::Failed),
        ("unmount", (Reason::Unmounted, None, None), State::Exited),
    ];
    for flags in ["", "--fork"] {
        for (order, expected, state) in cases {
            let volume = node.mount("a", "--memory 32Mi --restart no", flags);
            let daemon = node.pid("a");
            if order == "unmount" {
                unmount(&volume.target)
            } else {
                volume.tell(order)
            }
            wait_until("the daemon's end", || !is_alive(daemon));
            let (ended, ending) = (Instant::now(), next_ending(&node, &mut events));
            assert!(ended.elapsed() < Duration::from_secs(1));
            assert_eq!((ending.reason(), ending.exit_code, ending.signal), expected, "{order} {flags}");
            assert_eq!(node.wait_state("a", state).last_ending, Some(ending));
            node.stop_cleanly("a");
            node.assert_empty();
        }
    }
}

#[test]
fn a_daemon_that_dies_under_a_living_wrapper_is_noticed_without_a_probe() {
    let node = Node::with("--probe-interval 24h");
    let volume = node.volume("a");
    node.script(&volume.mount_words(""), &format!("{}; sleep 1000", volume.daemon(""))).succeeds();
    let first = format!("/sys/fs/cgroup{}", node.unit("a").cgroup);
    volume.tell("exit=2");
    assert_eq!(node.wait_ready("a", 2).last_ending.unwrap().reason(), Reason::DeadMount);
    assert!(!exists(&first));
    volume.assert_works();
}

#[test]
fn an_unmount_from_outside_ends_the_unit_even_while_a_consumer_holds_it() {
    let node = Node::with("--probe-interval 24h");
    let volume = node.mount("a", "", "");
    let container = Container::of(&volume.target);
    unmount(&volume.target);
    assert_eq!(node.wait_state("a", State::Stopping).last_ending.unwrap().reason(), Reason::Unmounted);
    assert_eq!(container.read("/data/name"), "a");
    drop(container);
    assert_eq!(node.wait_state("a", State::Exited).run, 1);
    node.assert_nothing_runs();
}

#[test]
fn restarts_back_off_and_stop_at_the_cap() {
    let node = Node::new();
    node.script("run a --restart on-failure --max-restarts 5", "date +%s.%N >> /var/scratch/starts; exit 1")
        .succeeds();
    assert_eq!(node.wait_state("a", State::Failed).run, 6);
    let starts: Vec<f64> = read("/var/scratch/starts").lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(starts.len(), 6);
    for (pair, least) in starts.windows(2).zip([0.1, 0.2, 0.4, 0.8, 1.6]) {
        assert!(pair[1] - pair[0] >= least, "{starts:?}");
    }
    node.assert_nothing_runs();
}

#[test]
fn a_requested_stop_and_a_clean_exit_are_no_failures() {
    let node = Node::new();
    node.cli("run clean --restart on-failure -- true").succeeds();
    assert_eq!(node.wait_state("clean", State::Exited).run, 1);

    node.cli("run a --restart on-failure -- sleep 1000").succeeds();
    let mut events =
        node.call(node.client().watch(v1::WatchRequest { name: "a".into(), all_owners: false })).unwrap();
    let mut next = || node.runtime.block_on(events.message()).unwrap().unwrap();
    assert_eq!([next().kind(), next().kind()], [EventKind::Current, EventKind::Synced]);
    node.stop_cleanly("a");
    let (stopping, removed) = (next(), next());
    assert_eq!([stopping.kind(), removed.kind()], [EventKind::Stopping, EventKind::Removed]);
    assert_eq!(removed.unit.unwrap().last_ending, None);
}

#[test]
fn a_repeated_start_never_answers_from_memory() {
    let node = Node::with("--probe-interval 24h --probe-timeout 1s");
    let volume = node.mount("a", "", "");
    signal(node.pid("a"), Signal::STOP);
    assert_contains(node.cli(&volume.words("", "")).fails(Code::Unavailable), "unresponsive");

    // Aborting the connection leaves the daemon's process alive and its mount dead.
    mount_fusectl();
    fs::write(format!("{}/abort", connection_of(&volume.target)), "1").unwrap();
    node.cli(&volume.words("", "")).succeeds();
    volume.assert_works();
}

#[test]
fn a_dead_mount_with_open_files_does_not_block_the_next_start() {
    let node = Node::new();
    for (flags, name_again) in [("", "a"), ("--user 1000", "a"), ("", "other")] {
        let volume = node.mount("a", "--restart no", flags);
        let user = if flags.is_empty() { "0" } else { "1000" };
        let as_user = ["--reuid", user, "--regid", user, "--clear-groups"];
        let holder = Process::spawn(Command::new("setpriv").args(as_user).args([
            "env",
            "-C",
            &volume.target,
            "sleep",
            "1000",
        ]));
        wait_until("the holder", || {
            command_line(holder.pid()).first().is_some_and(|program| program == "sleep")
        });
        signal(node.pid("a"), Signal::KILL);
        node.wait_state("a", State::Failed);
        assert!(fs::write(volume.path("stray"), "").is_err(), "the bare directory took a write");

        node.cli(&volume.words("--restart no", flags).replace("mount a", &format!("mount {name_again}")))
            .succeeds();
        the_mount_at(&volume.target);
        assert_eq!(
            Ran::of(Command::new("setpriv").args(as_user).args(["ls", &volume.target])).succeeds(),
            "name\n"
        );
        node.stop_cleanly(name_again);
        node.assert_empty();
    }
}

#[test]
fn between_failed_restarts_a_dead_mount_covers_the_target_until_a_driver_removes_it() {
    let node = Node::new();
    for max_restarts in [2, 100] {
        let volume = node.mount("a", &format!("--max-restarts {max_restarts}"), "--fail-while GATE");
        volume.open_gate();
        volume.tell("exit=1");
        if max_restarts == 2 {
            assert_eq!(node.wait_state("a", State::Failed).run, 3);
        } else {
            node.wait("a", "a long back-off", |unit| {
                unit.last_ending.as_ref().is_some_and(|ending| ending.run == 6)
            });
        }
        wait_until("the cover", || {
            is_dead(&volume.target) && names("/var/lib/mountwarden/guards").is_empty()
        });
        assert_eq!(mounts().iter().filter(|mount| mount.point.contains("/pins/")).count(), 1);
        unmount(&volume.target);
        volume.assert_bare();
        wait_until("the pins to go", || names(&format!("{}/tmpfs/pins", Node::STATE)).is_empty());
        node.wait_state("a", if max_restarts == 2 { State::Failed } else { State::Exited });
        node.assert_nothing_runs();
        volume.close_gate();
    }
}

#[test]
fn a_unit_that_ran_out_of_memory_comes_back_with_more_and_its_consumers_are_repaired() {
    let node = Node::new();
    let volume = node.mount("a", "--memory 16Mi --restart no", "");
    let container = Container::of(&volume.target);
    volume.tell("eat");
    node.wait_state("a", State::Failed);
    node.cli(&volume.words("--memory 64Mi", "")).succeeds();
    assert_eq!(read(format!("{}/memory.max", cgroup_of(node.pid("a")))), "67108864");
    assert_eq!(container.read("/data/name"), "a");
}
