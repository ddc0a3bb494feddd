//! A kill at any step of a start, stop, restart or repair leaves the unit whole or gone.
//!
//! The agent has no hooks for this. strace kills it just before its n-th call of a kind that changes
//! anything, for every n that the operation reaches.

use crate::rig::*;

/// The supervisor's calls that save a record, give an order, or make or remove a cgroup or a file.
const SUPERVISOR_CALLS: [&str; 5] = ["rename", "sendmsg", "mkdir", "rmdir", "unlink"];
/// The calls with which helpers change mounts, flags and the journal.
const HELPER_CALLS: [&str; 7] = ["move_mount", "umount2", "ioctl", "rename", "unlink", "rmdir", "symlink"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Victim {
    Supervisor,
    /// The supervisor, and at once the keeper and its helpers.
    Everything,
    /// A helper, and at once the supervisor and the keeper.
    Helper,
}

/// Runs `attempt` once for each kill point. It gets the node and a function that arms the kill, sets
/// the operation going, and returns with a new agent running.
fn at_every_point(
    victim: Victim,
    attempt: impl Fn(&mut Node, &mut dyn FnMut(&mut Node, &str, &dyn Fn(&Node) -> bool)),
) {
    let (mut node, mut kills) = (Node::with("--probe-interval 24h"), 0);
    for call in if victim == Victim::Helper { &HELPER_CALLS[..] } else { &SUPERVISOR_CALLS } {
        for count in 1.. {
            println!("{victim:?} before {call} {count}");
            let mut killed = false;
            attempt(&mut node, &mut |node, command, is_done| {
                let (pid, follow) = if victim == Victim::Helper {
                    (node.keeper_pid(), "-f ")
                } else {
                    (node.supervisor_pid(), "")
                };
                let tracer =
                    trace(pid, &format!("{follow}-e trace={call} -e inject={call}:signal=KILL:when={count}"));
                let _operation =
                    Process::capture(Command::new("sh").args(["-c", &format!("exec {command}")]));
                // A call that was cut off is the last line of its process, with no result.
                let was_killed =
                    || read(TRACE).lines().any(|line| line.contains(call) && line.ends_with("= ?"));
                wait_until("the kill or the end", || was_killed() || is_done(node));
                signal(tracer.pid(), Signal::TERM);
                tracer.finish();
                killed = was_killed();
                if victim == Victim::Supervisor {
                    node.supervisor = None
                } else {
                    node.kill_agent()
                }
                node.serve();
            });
            node.assert_empty();
            if !killed {
                break;
            }
            kills += 1;
        }
    }
    assert!(kills > 0);
}

/// Asks without failing when the agent has just been killed.
fn state(node: &Node) -> Option<(v1::State, u32)> {
    match node.call(node.client().get(v1::GetRequest { name: "a".into() })) {
        Ok(reply) => reply.unit.map(|unit| (unit.state(), unit.run)),
        Err(status) => (status.code() == Code::NotFound).then_some((v1::State::Stopped, 0)),
    }
}

pub fn start(victim: Victim) {
    at_every_point(victim, |node, kill_during| {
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
    at_every_point(victim, |node, kill_during| {
        fs::create_dir_all("/var/scratch/cache").unwrap();
        sh(
            "rm -f /var/scratch/flushed; echo '#!/bin/sh\ntouch /var/scratch/flushed' > /var/scratch/flush; chmod +x /var/scratch/flush",
        );
        let options = format!("--flush /var/scratch/flush --bind {}", node.directory("bind"));
        let volume = node.mount("a", &options, "--cache /var/scratch/cache --linger-ms 100");
        fs::write(volume.path("file"), "uploaded late").unwrap();
        kill_during(node, &format!("{AGENT} stop a"), &|node| state(node) == Some((v1::State::Stopped, 0)));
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
    });
}

pub fn restart(victim: Victim) {
    at_every_point(victim, |node, kill_during| {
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
            (size, 1, 0)
        );
        drop(containers);
        node.stop_cleanly("a");
        volume.assert_bare();
    });
}

pub fn bind_and_unbind(victim: Victim) {
    for is_bind in [true, false] {
        at_every_point(victim, |node, kill_during| {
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
