//! Killing the agent at any step of a start, stop, restart or repair leaves the unit either intact or fully removed.
//!
//! The agent has no test hooks for this. strace kills the supervisor just before its n-th call of each kind that
//! changes state, for every n that the operation reaches. strace counts calls per process. So helpers are stopped after
//! each such call instead, and the test counts the calls of all helpers together.

use crate::rig::*;
use std::collections::BTreeSet;

/// The supervisor's calls that save a record, send the keeper an order, or create or remove a cgroup or a file.
const SUPERVISOR_CALLS: [&str; 5] = ["rename", "sendmsg", "mkdir", "rmdir", "unlink"];
/// The calls with which helpers change mounts, flags and the journal.
const HELPER_CALLS: &str =
    "move_mount,umount2,mount_setattr,ioctl,rename,mkdir,mkdirat,unlink,unlinkat,rmdir,symlink";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Victim {
    Supervisor,
    /// Kill the supervisor, and right after it the keeper and its helpers.
    Everything,
    /// Kill a helper, and right after it the supervisor and the keeper.
    Helper,
}

type IsDone<'a> = &'a dyn Fn(&Node) -> bool;

/// Runs `attempt` once for each kill point. `attempt` gets the node and a function. That function arms the kill, starts
/// the operation, and returns when a new agent is running. Each call in `expected` must be a kill point at least once.
fn at_every_point(
    victim: Victim,
    expected: &str,
    attempt: impl Fn(&mut Node, &mut dyn FnMut(&mut Node, &str, IsDone<'_>)),
) {
    let (mut node, mut met) = (Node::with("--probe-interval 24h"), BTreeSet::new());
    for calls in if victim == Victim::Helper { &[HELPER_CALLS][..] } else { &SUPERVISOR_CALLS } {
        for count in 1.. {
            println!("{victim:?} at {calls} {count}");
            let mut killed_at = None;
            attempt(&mut node, &mut |node, command, is_done| {
                killed_at = match victim {
                    Victim::Helper => kill_after_helpers_call(node, count, command, is_done),
                    _ => kill_before_call(node, calls, count, command, is_done),
                };
                if victim == Victim::Supervisor {
                    node.supervisor = None
                } else {
                    node.kill_agent()
                }
                node.serve();
            });
            node.assert_empty();
            let Some(call) = killed_at else { break };
            met.insert(call);
        }
    }
    assert!(expected.split(' ').all(|call| met.contains(call)), "it was killed only at {met:?}");
}

fn begin(command: &str) -> Process {
    Process::capture(Command::new("sh").args(["-c", &format!("exec {command}")]))
}

fn kill_before_call(
    node: &Node,
    call: &str,
    count: usize,
    command: &str,
    is_done: IsDone<'_>,
) -> Option<String> {
    let tracer =
        trace(node.supervisor_pid(), &format!("-e trace={call} -e inject={call}:signal=KILL:when={count}"));
    let _operation = begin(command);
    // In the trace, an interrupted call is the last line of its process and has no result.
    let was_killed = || read(TRACE).lines().any(|line| line.contains(call) && line.ends_with("= ?"));
    wait_until("the kill or the end", || was_killed() || is_done(node));
    signal(tracer.pid(), Signal::TERM);
    tracer.finish();
    was_killed().then(|| call.to_owned())
}

/// Returns the name of the call.
fn kill_after_helpers_call(
    node: &mut Node,
    count: usize,
    command: &str,
    is_done: IsDone<'_>,
) -> Option<String> {
    let tracer = trace(
        node.keeper_pid(),
        &format!("-f -b execve -e trace={HELPER_CALLS} -e inject={HELPER_CALLS}:signal=STOP"),
    );
    let (_operation, mut continued) = (begin(command), 0);
    let last_call = poll_for("the kill or the end", Duration::from_millis(2), PATIENCE, || {
        let trace = read(TRACE);
        if let Some(line) = trace.lines().filter(|line| line.ends_with("= 0")).nth(count - 1) {
            let mut words = line.split([' ', '(']);
            return Some(
                words.find(|word| HELPER_CALLS.split(',').any(|call| call == *word)).map(str::to_owned),
            );
        }
        let stops: Vec<&str> =
            trace.lines().filter(|line| line.ends_with("stopped by SIGSTOP ---")).collect();
        for stop in &stops[continued..] {
            signal(stop.split(' ').next().unwrap().parse().unwrap(), Signal::CONT);
        }
        (std::mem::replace(&mut continued, stops.len()) == stops.len() && is_done(node)).then_some(None)
    });
    node.kill_agent();
    signal(tracer.pid(), Signal::TERM);
    tracer.finish();
    last_call
}

/// Returns the unit's state, and does not fail if the agent has just been killed.
fn state(node: &Node) -> Option<(v1::State, u32)> {
    match node.call(node.client().get(v1::GetRequest { name: "a".into() })) {
        Ok(reply) => reply.unit.map(|unit| (unit.state(), unit.run)),
        Err(status) => (status.code() == Code::NotFound).then_some((v1::State::Stopped, 0)),
    }
}

pub fn start(victim: Victim) {
    at_every_point(victim, "rename sendmsg mkdir", |node, kill_during| {
        let volume = node.volume("a");
        kill_during(node, &format!("{AGENT} {}", volume.words("", "")), &|node| {
            state(node) == Some((v1::State::Ready, 1))
        });
        let settled = [v1::State::Ready, v1::State::Failed, v1::State::Stopped];
        if wait_for("the unit to settle", || state(node).filter(|(state, _)| settled.contains(state))).0
            == v1::State::Ready
        {
            volume.assert_works();
            assert_eq!(read(format!("{}/memory.max", cgroup_of(node.pid("a")))), "2147483648");
        } else {
            node.assert_nothing_runs();
        }
        node.cli(&volume.words("", "")).succeeds();
        volume.assert_works();
        assert_eq!(node.run_cgroups().len(), 1);
        node.stop_cleanly("a");
    });
}

pub fn stop(victim: Victim) {
    at_every_point(
        victim,
        if victim == Victim::Helper { "umount2" } else { "rename sendmsg mkdir rmdir unlink" },
        |node, kill_during| {
            fs::create_dir_all("/var/scratch/cache").unwrap();
            sh(
                "rm -f /var/scratch/flushed; echo '#!/bin/sh\ntouch /var/scratch/flushed' > /var/scratch/flush; chmod +x /var/scratch/flush",
            );
            let options = format!("--flush /var/scratch/flush --bind {}", node.directory("bind"));
            let volume = node.mount("a", &options, "--cache /var/scratch/cache --linger-ms 100");
            fs::write(volume.path("file"), "uploaded late").unwrap();
            kill_during(node, &format!("{AGENT} stop a"), &|node| {
                state(node) == Some((v1::State::Stopped, 0))
            });
            let settled = [v1::State::Ready, v1::State::Stopped];
            if wait_for("the unit to settle", || state(node).filter(|(state, _)| settled.contains(state))).0
                == v1::State::Ready
            {
                assert_eq!(read(volume.path("file")), "uploaded late");
                node.stop_cleanly("a");
            }
            assert_eq!(read(format!("{}/file", volume.store)), "uploaded late");
            assert!(exists("/var/scratch/flushed"));
            fs::remove_file(format!("{}/file", volume.store)).unwrap();
            volume.assert_bare();
        },
    );
}

pub fn restart(victim: Victim) {
    let of_helpers = "move_mount umount2 mount_setattr ioctl rename mkdir unlink rmdir";
    at_every_point(
        victim,
        if victim == Victim::Helper { of_helpers } else { "rename sendmsg mkdir rmdir unlink" },
        |node, kill_during| {
            let bind = node.directory("bind");
            let volume = node.mount("a", &format!("--bind {bind}"), "");
            let containers =
                [Container::of(&volume.target), Container::with(&[format!("{}:/data:ro", volume.target)])];
            let (size, is_back) = (mounts().len(), |node: &Node| {
                state(node).is_some_and(|(state, run)| state == v1::State::Ready && run > 1)
            });
            kill_during(node, &format!("kill -9 {}", node.pid("a")), &is_back);
            let unit = node.wait_ready("a", 2);
            volume.assert_works();
            assert_eq!(read(format!("{bind}/name")), "a");
            for container in &containers {
                assert_eq!((container.read("/data/name").as_str(), container.mounts().len()), ("a", 2));
            }
            assert_eq!(
                (mounts().len(), node.run_cgroups().len(), unit.last_repair.unwrap().failed),
                (size, 1, 0),
                "{}",
                read("/proc/self/mountinfo")
            );
            drop(containers);
            node.stop_cleanly("a");
            volume.assert_bare();
        },
    );
}

/// A crash or a planned restart, under a reader.
pub fn pause(victim: Victim, is_planned: bool) {
    let expected =
        if victim == Victim::Helper { "move_mount umount2" } else { "rename sendmsg mkdir rmdir unlink" };
    at_every_point(victim, expected, |node, kill_during| {
        let volume = node.mount("a", "--keep-open-files=80s", "");
        let mut reader = Caller::after(&[&format!("open {}", volume.path("name"))]);
        let command =
            if is_planned { format!("{AGENT} restart a") } else { format!("kill -9 {}", node.pid("a")) };
        kill_during(node, &command, &|node| {
            state(node).is_some_and(|(state, run)| state == v1::State::Ready && run > 1)
        });
        node.wait_ready("a", if is_planned { 1 } else { 2 });
        let result = reader.call("read");
        assert!(result == "ok a" || victim != Victim::Supervisor && result == "ENOTCONN", "{result}");
        volume.assert_works();
        drop(reader);
        wait_until("the stand-in to leave", || node.run_cgroups().len() == 1);
        node.stop_cleanly("a");
        volume.assert_bare();
    });
}

pub fn bind_and_unbind(victim: Victim) {
    for is_bind in [true, false] {
        at_every_point(victim, "rename sendmsg", |node, kill_during| {
            let (target, has_bind) = (format!("{}/made", Node::ROOT), |node: &Node| {
                node.find("a").is_some_and(|unit| !unit.binds.is_empty())
            });
            let (bind, unbind) =
                (format!("bind a --target {target} --create-target"), format!("unbind --target {target}"));
            node.mount("a", "", "");
            if !is_bind {
                node.cli(&bind).succeeds();
            }
            let command =
                format!("sh -c '{AGENT} {}; touch /var/scratch/done'", if is_bind { &bind } else { &unbind });
            kill_during(node, &command, &|_| fs::remove_file("/var/scratch/done").is_ok());
            let _ = fs::remove_file("/var/scratch/done");
            assert!(has_bind(node) || !exists(&target), "a bind is not recorded");
            node.cli(&bind).succeeds();
            assert_eq!((mounts_at(&target).len(), read(format!("{target}/name")).as_str()), (1, "a"));
            node.cli(&unbind).succeeds();
            assert!(!exists(&target));
            node.stop_cleanly("a");
        });
    }
}

#[test]
fn a_start_survives_a_kill_of_the_whole_agent_at_every_step() {
    start(Victim::Everything);
}

#[test]
fn a_stop_survives_a_kill_of_the_whole_agent_at_every_step() {
    stop(Victim::Everything);
}

#[test]
fn a_restart_survives_a_kill_of_the_whole_agent_at_every_step() {
    restart(Victim::Everything);
}

#[test]
fn a_restart_and_repair_survive_a_kill_inside_every_helper() {
    restart(Victim::Helper);
}

#[test]
fn a_reader_is_served_through_a_kill_of_the_supervisor_at_every_step_of_a_pause() {
    pause(Victim::Supervisor, false);
}

#[test]
fn a_reader_is_served_or_fails_after_a_kill_of_the_whole_agent_at_every_step_of_a_planned_restart() {
    pause(Victim::Everything, true);
}

#[test]
fn a_reader_is_served_or_fails_after_a_kill_inside_every_helper_of_a_pause() {
    pause(Victim::Helper, false);
}
