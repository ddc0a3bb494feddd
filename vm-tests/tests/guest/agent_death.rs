//! Stopping, killing or upgrading the agent stops no mount.

use crate::logs::{flood, log_bytes};
use crate::rig::*;

fn enter_cgroup(name: &str) -> (String, Command) {
    let cgroup = format!("/sys/fs/cgroup/kubepods.slice/{name}");
    fs::create_dir_all(&cgroup).unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", &format!("echo $$ > {cgroup}/cgroup.procs; exec \"$@\""), "sh"]);
    (cgroup, command)
}

#[test]
fn twenty_busy_mounts_outlive_every_death_of_the_agent_and_an_upgrade() {
    let mut node = Node::new();
    let volumes: Vec<Volume> =
        (0..20).map(|index| node.mount(&format!("v{index}"), "--memory 32Mi", "--chatty")).collect();
    let look = |node: &Node| -> Vec<_> {
        let facts = |volume: &Volume| {
            (node.pid(&volume.name), the_mount_at(&volume.target), node.unit(&volume.name).resources)
        };
        volumes.iter().map(facts).collect()
    };
    let before = (look(&node), mounts().len());
    let writers: Vec<Writer> = volumes.iter().map(|volume| Writer::begin(&volume.path("records"))).collect();
    let check = |node: &mut Node| {
        writers.iter().for_each(Writer::assert_advances);
        if node.supervisor.is_none() {
            node.serve();
        }
        assert_eq!((look(node), mounts().len()), before);
    };

    for with in [Signal::TERM, Signal::KILL] {
        node.end_supervisor(with);
        check(&mut node);
        let keeper = node.keeper_pid();
        signal(keeper, with);
        wait_until("a new keeper", || node.keeper_pid() != keeper);
        check(&mut node);
        let keeper = node.keeper_pid();
        node.end_supervisor(with);
        signal(keeper, with);
        check(&mut node);
    }

    // The old agent's container is torn down, and its binary with it.
    for version in ["old", "new"] {
        node.supervisor = None;
        let (binary, (cgroup, mut command)) = (format!("{}/{version}", Node::SCRATCH), enter_cgroup("agent"));
        fs::copy(AGENT, &binary).unwrap();
        let keeper = node.keeper_pid();
        node.serve_by(command.arg(&binary));
        assert_eq!(fs::read_link(format!("/proc/{keeper}/exe")).unwrap().to_str(), Some(binary.as_str()));
        check(&mut node);
        if version == "old" {
            kill_cgroup(&cgroup);
            fs::remove_file(binary).unwrap();
        }
    }

    writers
        .into_iter()
        .zip(&volumes)
        .for_each(|(writer, volume)| writer.finish(&format!("{}/records", volume.store)));
    assert_eq!(read(format!("{}/memory.max", cgroup_of(node.pid("v0")))), "33554432");
    assert_contains(node.cli("logs v0 --tail 1").succeeds(), "a request for inode");
    // The exit status was lost with the first keeper. Later runs have an exit status again.
    assert_eq!(node.crash("v0").last_ending.unwrap().reason(), v1::Reason::Unknown);
    assert_eq!(node.crash("v0").last_ending.unwrap().signal, Some(9));
    volumes.iter().for_each(|volume| node.stop_cleanly(&volume.name));
    node.assert_empty();
}

#[test]
fn a_daemon_may_log_without_end_while_no_agent_runs() {
    let mut node = Node::new();
    let volume = node.mount("a", "--memory 32Mi", "");
    let (daemon, writer) = (node.pid("a"), Writer::begin(&volume.path("records")));
    node.kill_agent();
    flood(&volume, daemon, 200, || assert!(log_bytes() <= 16 << 20));
    writer.assert_advances();
    writer.finish(&format!("{}/records", volume.store));
    node.serve();
    assert!(log_bytes() < 600 << 10);
    assert_eq!(node.pid("a"), daemon);
}

#[test]
fn what_happens_while_the_supervisor_is_away_is_known_at_its_return() {
    let mut node = Node::new();
    let [crashed, unmounted] = ["crashed", "unmounted"].map(|name| node.mount(name, "", ""));
    node.script("run failed", "echo why; exit 3").succeeds();
    node.wait_state("failed", v1::State::Failed);
    let container = Container::of(&crashed.target);
    node.end_supervisor(Signal::KILL);
    crashed.tell("exit=5");
    unmount(&unmounted.target);
    wait_until("both to end", || node.run_cgroups().iter().all(|cgroup| members(cgroup).is_empty()));

    node.serve();
    assert_eq!(node.wait_ready("crashed", 2).last_ending.unwrap().exit_code, Some(5));
    assert_eq!(container.read("/data/name"), "crashed");
    assert_eq!(
        node.wait_state("unmounted", v1::State::Exited).last_ending.unwrap().reason(),
        v1::Reason::Unmounted
    );
    assert_eq!(node.cli("logs failed").succeeds(), "why\n");
}

#[test]
fn an_exit_status_that_was_lost_with_the_keeper_counts_as_a_failure() {
    let node = Node::new();
    node.script(
        "run a --restart on-failure",
        "while [ ! -e /var/scratch/go ]; do sleep 0.1; done; rm /var/scratch/go",
    )
    .succeeds();
    signal(node.keeper_pid(), Signal::KILL);
    fs::write("/var/scratch/go", "").unwrap();
    assert_eq!(node.wait_ready("a", 2).last_ending.unwrap().reason(), v1::Reason::Unknown);
    assert_contains(node.cli("status a").succeeds(), "unknown");
}

#[test]
fn a_mount_outlives_its_driver_and_the_next_driver_gets_the_same_one() {
    let node = Node::new();
    let volume = node.volume("a");
    let (cgroup, mut command) = enter_cgroup("driver");
    let _driver = Process::capture(command.args([
        "sh",
        "-c",
        &format!("{AGENT} {}; sleep 1000", volume.words("", "")),
    ]));
    node.wait_ready("a", 1);
    let container = Container::of(&volume.target);
    let (before, writer) =
        ((node.pid("a"), the_mount_at(&volume.target)), Writer::begin(&container.path("/data/records")));
    kill_cgroup(&cgroup);
    node.cli(&volume.words("", "")).succeeds();
    writer.assert_advances();
    writer.finish(&format!("{}/records", volume.store));
    assert_eq!((node.pid("a"), the_mount_at(&volume.target)), before);
}

#[test]
fn the_keeper_leaves_when_it_has_neither_units_nor_a_supervisor() {
    let mut node = Node::new();
    let keeper = node.keeper_pid();
    node.end_supervisor(Signal::TERM);
    wait_until("the keeper to leave", || !is_alive(keeper));

    node.serve();
    let (volume, keeper) = (node.mount("a", "", ""), node.keeper_pid());
    node.end_supervisor(Signal::TERM);
    volume.assert_works();
    assert!(is_alive(keeper));
    unmount(&volume.target);
    wait_until("the keeper to leave", || !is_alive(keeper));
}
