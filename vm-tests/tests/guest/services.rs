//! What the agent adds to a unit that was requested in systemd's terms. The behaviour that the agent shares with
//! systemd is tested in vm-tests/peers.

use crate::rig::*;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

const BUS: &str = "/run/mountwarden/systemd/private";

fn with_policy(policy: &str, flags: &str) -> Node {
    let mut node = Node::stopped(&format!("--policy /var/scratch/policy.yaml {flags}"));
    fs::write("/var/scratch/policy.yaml", format!("version: 1\n{policy}")).unwrap();
    node.serve();
    node
}

/// Does not wait for the end of the output, because a scope's daemon keeps the output open.
fn start(node: &Node, flags: &str, volume: &Volume, daemon_flags: &str) {
    let words = format!("--quiet --unit {} {flags} -- {}", volume.name, volume.daemon(daemon_flags));
    assert!(systemd_run(&words).stdout(Stdio::null()).status().unwrap().success());
    node.wait(&volume.name, "to have its target", |unit| unit.target == volume.target);
}

#[test]
fn a_discovered_mount_is_restarted_and_the_binds_that_its_driver_made_are_repaired() {
    let node = Node::new();
    for (name, flags, daemon_flags) in [
        ("simple.service", "", ""),
        ("forking.service", "--service-type=forking", "--fork"),
        ("daemon.scope", "--scope -E KEY=made-up-key", "--fork"),
    ] {
        let (volume, bind) = (node.volume(name), node.directory("bind"));
        start(&node, flags, &volume, daemon_flags);
        sh(&format!("mount --bind -o ro {} {bind}", volume.target));
        let container = Container::of(&bind);
        assert_eq!(read(format!("{}/memory.max", cgroup_of(node.pid(name)))), "2147483648");

        assert_eq!(node.crash(name).last_repair.unwrap().failed, 0);
        assert_eq!([read(format!("{bind}/name")), container.read("/data/name")], [name; 2]);
        assert_contains(the_mount_at(&bind).options, "ro,");
        if name == "daemon.scope" {
            assert_eq!(variable(node.pid(name), "KEY"), "made-up-key");
        }
        drop(container);
        unmount(&bind);
        node.stop_cleanly(name);
        node.assert_empty();
    }
}

#[test]
fn the_driver_may_unmount_and_remove_its_target_while_the_daemon_serves_hangs_or_is_down() {
    let node = Node::with("--probe-interval 100ms --probe-timeout 200ms");
    let take_away = |volume: &Volume| {
        rustix::mount::unmount(&volume.target, rustix::mount::UnmountFlags::empty()).unwrap();
        fs::remove_dir(&volume.target).unwrap();
    };
    let await_collection = |name| wait_until("the unit to go", || node.find(name).is_none());

    let (volume, bind) = (node.volume("serves.service"), node.directory("bind"));
    start(&node, "-p TimeoutStopSec=1ms", &volume, "");
    sh(&format!("mount --bind {} {bind}", volume.target));
    unmount(&volume.target);
    fs::remove_dir(&volume.target).unwrap();
    node.wait_state(&volume.name, v1::State::Stopping);
    let writer = Writer::begin(&format!("{bind}/records"));
    (0..5).for_each(|_| writer.assert_advances());
    writer.finish(&format!("{}/records", volume.store));
    unmount(&bind);
    await_collection("serves.service");

    let volume = node.volume("hangs.service");
    start(&node, "", &volume, "");
    volume.tell("freeze");
    node.wait(&volume.name, "to be unresponsive", |unit| unit.health() == v1::Health::Unresponsive);
    take_away(&volume);
    node.stop("hangs.service --grace 1s");

    let volume = node.volume("killed.service");
    start(&node, "", &volume, "--leave-after GATE");
    let daemon = node.pid(&volume.name);
    unmount(&volume.target);
    signal(daemon, Signal::KILL);
    await_collection("killed.service");
    volume.assert_bare();

    let volume = node.volume("down.service");
    start(&node, "-p Restart=on-failure -p RestartSec=1h", &volume, "");
    volume.tell("exit=1");
    node.wait(&volume.name, "to back off", |unit| unit.last_ending.is_some() && unit.cgroup.is_empty());
    assert!(is_dead(&volume.target));
    unmount(&volume.target);
    fs::remove_dir(&volume.target).unwrap();
    await_collection("down.service");
    node.assert_empty();
}

#[test]
fn a_mount_that_a_service_did_not_serve_is_left_alone() {
    let node = Node::new();
    let (volume, bind) = (node.mount("theirs", "", ""), node.directory("bind"));
    let script = "mount --bind $0 $1; exec sleep 1000";
    Ran::of(systemd_run("--unit binder --service-type=forking setsid -f sh -c").args([
        script,
        &volume.target,
        &bind,
    ]))
    .succeeds();
    wait_until("the bind", || exists(&format!("{bind}/name")));
    // This service starts after the bind appeared. Once it is ready, the agent has checked the bind for `binder` too.
    start(&node, "", &node.volume("later.service"), "");
    assert_eq!(node.unit("binder.service").target, "");
    node.stop_cleanly("binder.service");
    assert_eq!(read(format!("{bind}/name")), "theirs");

    // A service that does hold /dev/fuse must not get another unit's bind as its target either.
    let named = node.directory("named");
    Ran::of(systemd_run("--unit holder sh -c").args(["exec sleep 1000 3<>/dev/fuse", &named])).succeeds();
    wait_until("the device", || exists(&format!("/proc/{}/fd/3", node.pid("holder.service"))));
    node.cli(&format!("bind theirs --target {named}")).succeeds();
    wait_until("its helper to end", || node.helpers_at_work() == 0);
    node.stop_cleanly("holder.service");
    assert_eq!(read(format!("{named}/name")), "theirs");
}

#[test]
fn a_scope_from_a_container_is_limited_and_never_started_on_the_host() {
    let node = with_policy("rules: [{name: '*', restart: on-failure, memory: 64Mi}]", "");
    let volume = node.volume("contained.scope");
    std::os::unix::fs::symlink(AGENT, "/var/scratch/systemd-run").unwrap();
    let call = format!("/var/scratch/systemd-run --scope --unit contained {}", volume.daemon("--fork"));
    sh(&format!("unshare --mount --propagation unchanged {call} >/dev/null 2>&1"));
    node.wait(&volume.name, "to have its target", |unit| unit.target == volume.target);
    assert_eq!(read(format!("{}/memory.max", cgroup_of(node.pid(&volume.name)))), "67108864");
    volume.tell("eat");
    let unit = node.wait_state(&volume.name, v1::State::Failed);
    assert_eq!(
        (unit.run, unit.last_ending.unwrap().reason(), is_dead(&volume.target)),
        (1, v1::Reason::Oom, true)
    );
}

#[test]
fn the_first_rule_that_matches_overrules_the_caller_within_the_budget() {
    let rules = "rules:
  - {name: 'big-*.service', memory: 200Mi}
  - {program: testfs, memory: 96Mi, memoryRequest: 16Mi, cpu: 250m, pids: 50, restart: no}";
    let node = with_policy(rules, "--memory-budget 256Mi");
    let limits = |name| {
        ["memory.max", "cpu.max", "pids.max"]
            .map(|file| read(format!("{}/{file}", cgroup_of(node.pid(name)))))
    };
    let [big, small] = ["big-a.service", "small.service"].map(|name| node.volume(name));
    start(&node, "-p TasksMax=30", &big, "");
    start(&node, "-p MemoryMax=1G -p Restart=always", &small, "");
    assert_eq!(limits(&big.name), ["209715200", "max 100000", "30"]);
    assert_eq!(limits(&small.name), ["100663296", "25000 100000", "50"]);

    let refused = Ran::of(&mut systemd_run("--unit big-b true"));
    assert_eq!(refused.code, Some(1));
    assert_contains(refused.stderr, "--memory-budget");
    small.tell("exit=1");
    assert_eq!(node.wait_state(&small.name, v1::State::Failed).run, 1);
}

#[test]
fn a_services_cpu_weight_stands_until_a_cpu_request_is_set() {
    let node = Node::new();
    let volume = node.volume("a.service");
    let weight = || read(format!("{}/cpu.weight", cgroup_of(node.pid(&volume.name))));
    start(&node, "-p CPUWeight=700", &volume, "");
    node.cli("set-limits a.service --memory 100Mi").succeeds();
    assert_eq!(weight(), "700");
    node.cli("set-limits a.service --cpu-request 500m").succeeds();
    assert_eq!(weight(), "50");
    node.crash(&volume.name);
    assert_eq!(weight(), "50");
}

#[test]
fn a_stop_command_with_a_dash_may_fail() {
    let node = Node::new();
    for (name, command, outcome) in
        [("a.service", "-/bin/false", "clean"), ("b.service", "/bin/false", "forced")]
    {
        start(&node, &format!("-p ExecStop={command}"), &node.volume(name), "");
        assert_contains(node.cli(&format!("stop {name}")).succeeds(), outcome);
    }
}

#[test]
fn an_owners_services_are_held_to_its_rules_after_their_variables_are_expanded() {
    let owner = "owners:
  - name: s3
    programs: [{path: /payload/testfs, env: [FLAG], forbiddenFlags: [--cache]}]";
    let node = with_policy(owner, "");
    let call = |words: &str| {
        Ran::of(systemd_run(words).env("MOUNTWARDEN_SOCKET", "/run/mountwarden/owners/s3/v1.sock"))
    };
    for (words, rule) in [
        ("/bin/true", "programs"),
        ("-p ExecStopPost=/bin/true /payload/testfs", "programs"),
        ("-E FLAG=--cache /payload/testfs $FLAG", "programs.forbiddenFlags"),
        ("-E LD_PRELOAD=x /payload/testfs", "programs.env"),
        ("--scope /payload/testfs", "scopes"),
    ] {
        assert_contains(call(words).stderr, &format!("(rule: {rule} of"));
    }
    call("--unit a -E FLAG=--idle /payload/testfs $FLAG - -").succeeds();
    assert_eq!(command_line(node.pid("s3/a.service"))[1], "--idle");
    fs::write("/var/scratch/flag", "--cache").unwrap();
    node.cli_as("s3", "set-secrets a.service --secret FLAG=@/var/scratch/flag").fails(Code::InvalidArgument);
}

#[test]
fn a_collected_service_leaves_its_last_words_in_the_agents_log_without_its_variables() {
    let _node = Node::new();
    let ran = Ran::of(
        systemd_run("--wait --collect -E KEY=made-up-key -E N=1 sh -c").arg("echo error 1 with $KEY; exit 3"),
    );
    assert_eq!(ran.code, Some(3));
    wait_until("the unit to go", || names("/run/mountwarden/state/units").is_empty());
    assert_contains(read(Node::LOG), "exited with code 3; its last lines:\\nerror 1 with ***********");
}

#[test]
fn bad_messages_get_an_error_or_a_closed_connection_and_harm_no_other_caller() {
    let node = Node::with(&format!("--systemd-socket {BUS}"));
    let volume = node.mount("a", "", "");
    let _idle = UnixStream::connect(BUS).unwrap();
    let greeting = &b"\0AUTH EXTERNAL 30\r\nBEGIN\r\n"[..];
    let huge = [&b"l\x01\x00\x01"[..], &(100_u32 << 20).to_le_bytes(), &[1, 0, 0, 0, 0, 0, 0, 0]].concat();
    let lie = b"\0AUTH EXTERNAL 31\r\nBEGIN\r\n".repeat(16);
    for bytes in [
        noise(100_000),
        [b"\0", &[b'A'; 9000][..]].concat(),
        lie,
        [greeting, &noise(999)].concat(),
        [greeting, &huge].concat(),
    ] {
        let (mut connection, mut replies) = (UnixStream::connect(BUS).unwrap(), Vec::new());
        let _ = connection.write_all(&bytes);
        let _ = connection.read_to_end(&mut replies);
        assert_eq!(replies.starts_with(b"OK "), bytes.starts_with(greeting));
    }

    let bomb = json!({ "name": "b.service", "argv": ["/bin/true", "${A}".repeat(20_000)], "variables": [format!("A={}", "x".repeat(60_000))] });
    for (message, error) in [
        (noise(1000), "malformed"),
        (vec![b' '; 205_000], "the most is 200000"),
        (b"{}".to_vec(), "is not like NAME.service"),
        (br#"{"name": "b.service"}"#.to_vec(), "names no program"),
        (bomb.to_string().into_bytes(), "longer than 1 MiB"),
    ] {
        assert_contains(exchange("/run/mountwarden/api/systemd-run.sock", &message), error);
    }
    assert_contains(exchange("/run/mountwarden/bin/fuse.sock", &noise(1000)), "refused");
    Ran::of(&mut systemd_run("--wait true")).succeeds();
    volume.assert_works();
}

#[test]
fn the_agent_takes_no_socket_that_another_program_listens_on() {
    let node = Node::stopped("");
    let _systemd = std::os::unix::net::UnixListener::bind("/var/scratch/private").unwrap();
    assert_contains(
        node.cli("serve --systemd-socket /var/scratch/private").stderr,
        "another program listens on",
    );
    UnixStream::connect("/var/scratch/private").unwrap();
}
