//! When the agent itself is in trouble and cannot check a daemon, it does not treat the daemon as failed.

use crate::rig::*;

const WATCHFUL: &str = "--probe-interval 100ms --probe-timeout 1s";
const STRICT: &str = "--unresponsive-after 1s";

fn limit_descriptors(node: &Node, limit: u32) {
    sh(&format!("prlimit --pid {} --nofile={limit}:", node.supervisor_pid()));
}

/// Sleeps for several times the limit in `STRICT`. Only waiting can show that nothing happens.
fn outwait_the_limit() {
    std::thread::sleep(Duration::from_secs(5));
}

#[track_caller]
fn assert_unharmed(node: &Node, volume: &Volume, daemon: u32) {
    let unit = node.wait("a", "to be healthy", |unit| unit.health() == v1::Health::Ok);
    assert_eq!((unit.run, node.pid("a")), (1, daemon), "{:?}", unit.last_ending);
    volume.assert_works();
}

#[test]
fn a_supervisor_that_is_out_of_descriptors_kills_no_daemon_and_later_learns_of_a_real_death() {
    let node = Node::with(WATCHFUL);
    let (volume, _other) = (node.mount("a", STRICT, ""), node.mount("other", "", ""));
    let [daemon, other] = ["a", "other"].map(|name| node.pid(name));
    limit_descriptors(&node, 3);
    // Each write changes cgroup.events, which makes the supervisor read that file.
    for state in ["1", "0"] {
        fs::write(format!("{}/cgroup.freeze", cgroup_of(daemon)), state).unwrap();
        wait_until("the change", || {
            field(&format!("{}/cgroup.events", cgroup_of(daemon)), "frozen") == state
        });
    }
    signal(other, Signal::KILL);
    outwait_the_limit();
    limit_descriptors(&node, 1024);
    assert_eq!(node.wait_ready("other", 2).last_ending.unwrap().signal, Some(9));
    assert_unharmed(&node, &volume, daemon);
    assert_contains(read(Node::LOG), "the agent is held up");
}

#[test]
fn a_stop_that_meets_a_shortage_still_flushes_and_leaves_no_mount() {
    let node = Node::new();
    let volume =
        node.mount("a", &format!("--flush /var/scratch/flush --bind {}", node.directory("bind")), "");
    let script =
        format!("#!/bin/sh\nprlimit --pid {} --nofile=3:\ntouch /var/scratch/flushed", node.supervisor_pid());
    fs::write("/var/scratch/flush", script).unwrap();
    sh("chmod +x /var/scratch/flush");
    let stop = node.begin("stop a");
    wait_until("the flush", || exists("/var/scratch/flushed"));
    outwait_the_limit();
    limit_descriptors(&node, 1024);
    assert_contains(stop.finish().succeeds(), "clean");
    volume.assert_bare();
    node.assert_empty();
}

#[test]
fn a_keeper_that_does_not_answer_gets_no_daemon_killed() {
    let node = Node::with(WATCHFUL);
    let volume = node.mount("a", STRICT, "");
    let (daemon, keeper) = (node.pid("a"), node.keeper_pid());
    signal(keeper, Signal::STOP);
    node.kill_helpers();
    assert_contains(node.cli("stats a").fails(Code::Unavailable), "gives no statistics");
    assert_eq!(node.unit("a").health(), v1::Health::Ok);
    signal(keeper, Signal::CONT);
    assert_unharmed(&node, &volume, daemon);
}

#[test]
fn a_hang_on_the_way_to_a_mount_gets_its_daemon_not_killed() {
    let node = Node::with(WATCHFUL);
    let (outer, mut volume) = (node.volume("outer"), node.volume("a"));
    let words = outer.daemon("");
    let foreign = Process::capture(Command::new("/payload/testfs").args(words.split_whitespace().skip(1)));
    wait_until("the outer mount", || exists(&outer.path("name")));
    volume.target = outer.path("a");
    fs::create_dir(format!("{}/a", outer.store)).unwrap();
    node.cli(&volume.words(STRICT, "")).succeeds();
    let daemon = node.pid("a");
    signal(foreign.pid(), Signal::STOP);
    node.wait("a", "to be unresponsive", |unit| unit.health() != v1::Health::Ok);
    outwait_the_limit();
    signal(foreign.pid(), Signal::CONT);
    assert_unharmed(&node, &volume, daemon);
    node.stop_cleanly("a");
}

#[test]
fn a_helper_that_keeps_crashing_is_reported_and_not_sent_for_ever() {
    let node = Node::with("--probe-interval 100ms --probe-timeout 30s");
    let volume = node.mount("a", STRICT, "");
    let daemon = node.pid("a");
    let tracer = trace(node.keeper_pid(), "-f -e trace=fstatfs -e inject=fstatfs:signal=KILL");
    node.kill_helpers();
    let unit = node.wait("a", "to say so", |unit| unit.health() != v1::Health::Ok);
    assert_contains(unit.problem, "the agent's helper for Probe failed 5 times");
    assert_contains(read(Node::LOG), "a helper failed");
    drop(tracer);
    assert_unharmed(&node, &volume, daemon);
}

#[test]
fn the_mount_table_is_watched_again_after_a_failure() {
    let node = Node::with("--probe-interval 24h");
    let target = node.directory("a");
    let _tracer = trace(
        node.supervisor_pid(),
        "-P /proc/self/mountinfo -e trace=open -e inject=open:error=EMFILE:when=1",
    );
    node.cli(&format!("mount a --target {target} --type tmpfs --source tmpfs --options size=1m")).succeeds();
    wait_until("the failure", || read(TRACE).contains("INJECTED"));
    unmount(&target);
    node.wait_state("a", v1::State::Exited);
}

#[test]
fn a_unit_is_not_forgotten_while_its_mount_is_left_under_another_name() {
    let node = Node::new();
    let [target, bind] = ["old/a", "old/bind"].map(|name| node.directory(name));
    node.cli(&format!(
        "mount a --target {target} --bind {bind} --type tmpfs --source tmpfs --options size=1m"
    ))
    .succeeds();
    fs::rename(node.directory("old"), node.directory("new")).unwrap();
    node.stop("a");
    // Before Linux 6.8, a moved mount cannot be told from a new mount.
    if !is_old_kernel() {
        node.assert_empty();
    }
}
