//! Limits apply from a daemon's first instruction, and a unit that exceeds its limits harms no other unit.

use crate::rig::*;
use futures_util::future::join_all;

fn settings(cgroup: &str) -> [String; 6] {
    ["memory.max", "memory.swap.max", "memory.oom.group", "cpu.max", "cpu.weight", "pids.max"]
        .map(|file| read(format!("{cgroup}/{file}")))
}

#[test]
fn limits_are_in_the_kernel_before_the_program_runs() {
    let node = Node::new();
    let trace = trace(node.keeper_pid(), "-e trace=clone3");
    node.cli("run a --memory 32Mi --cpu 500m --pids 20 --open-files 100 -- sleep 1000").succeeds();
    wait_until("the trace", || read(TRACE).contains("CLONE_INTO_CGROUP"));
    drop(trace);

    let daemon = node.pid("a");
    assert!(cgroup_of(daemon).starts_with(Node::SUBTREE));
    assert_eq!(settings(&cgroup_of(daemon)), ["33554432", "0", "1", "50000 100000", "50", "20"]);
    assert_eq!(
        field(&format!("/proc/{daemon}/limits"), "Max open files").split_whitespace().collect::<Vec<_>>(),
        ["100", "100", "files"]
    );

    node.cli("run b --memory 1G --memory-request 1M --swap 8Mi --cpu-request 2 -- sleep 1000").succeeds();
    assert_eq!(
        settings(&cgroup_of(node.pid("b"))),
        ["999997440", "8388608", "1", "max 100000", "200", "4096"]
    );
}

#[test]
fn a_unit_without_limits_gets_the_operators_defaults() {
    let mut node = Node::stopped("");
    node.serve_by(Command::new(AGENT).env("MOUNTWARDEN_DEFAULT_CPU_LIMIT", "1.5"));
    node.cli("run a -- sleep 1000").succeeds();
    assert_eq!(settings(&cgroup_of(node.pid("a"))), ["2147483648", "0", "1", "150000 100000", "10", "4096"]);
    let quarter = number("/proc/meminfo", "MemTotal:") * 1024 / 4;
    assert!(quarter - number(&format!("{}/memory.max", Node::SUBTREE), "") <= 4 << 20);
}

#[test]
fn a_daemon_that_overruns_is_killed_whole_and_nothing_else_is() {
    let node = Node::new();
    let (greedy, quiet) = (node.volume("greedy"), node.mount("quiet", "--memory 128Mi", ""));
    node.script(
        &greedy.mount_words("--memory 128Mi --cpu 500m --restart no"),
        &format!("sleep 1000 & {}; sleep 1000", greedy.daemon("")),
    )
    .succeeds();
    let family = members(&format!("/sys/fs/cgroup{}", node.unit("greedy").cgroup));
    let others = [node.pid("quiet"), node.keeper_pid(), node.supervisor_pid()];
    let writer = Writer::begin(&quiet.path("records"));

    greedy.tell("spin");
    greedy.tell("eat");
    let ending = node.wait_state("greedy", v1::State::Failed).last_ending.unwrap();
    assert_eq!(ending.reason(), v1::Reason::Oom);
    assert_contains(node.cli("status greedy").succeeds(), "OOM");
    assert_eq!(number(&format!("{}/memory.events", Node::SUBTREE), "oom_group_kill "), 1);
    assert_eq!((family.len(), family.into_iter().any(is_alive)), (3, false));
    assert!(others.into_iter().all(is_alive));
    writer.assert_advances();
    writer.finish(&format!("{}/records", quiet.store));
}

#[test]
fn a_daemon_that_makes_itself_immune_is_still_ended() {
    let mut node = Node::stopped("");
    node.serve_by(Command::new("choom").args(["-n", "-1000", "--", AGENT]));
    let volume = node.mount("a", "--memory 32Mi --restart no", "");
    let (daemon, began) = (node.pid("a"), Instant::now());
    assert_eq!(read(format!("/proc/{daemon}/oom_score_adj")), "-998");
    volume.tell("eat-immune");
    wait_until("the daemon's end", || !is_alive(daemon));
    assert!(began.elapsed() < Duration::from_secs(10));
    assert_eq!(node.wait_state("a", v1::State::Failed).last_ending.unwrap().reason(), v1::Reason::Oom);
    assert_eq!(number(&format!("{}/memory.events", Node::SUBTREE), "oom_kill "), 0, "the kernel did it");
}

#[test]
fn a_spinning_daemon_stays_within_its_quota_and_shows_as_degraded() {
    let node = Node::with("--probe-interval 1s");
    let volume = node.mount("a", "--cpu 200m", "");
    let stat = format!("{}/cpu.stat", cgroup_of(node.pid("a")));
    volume.tell("spin");
    let (used, began) = (number(&stat, "usage_usec "), Instant::now());
    let unit = node.wait("a", "degraded", |unit| unit.health() == v1::Health::Degraded);
    let share = Duration::from_micros(number(&stat, "usage_usec ") - used).div_duration_f64(began.elapsed());
    assert!(share < 0.22 && number(&stat, "nr_throttled ") > 50, "{share}");
    assert_contains(unit.problem, "CPU limit");
    assert_eq!(unit.run, 1);
}

#[test]
fn a_fork_bomb_stops_at_the_pids_limit() {
    let node = Node::new();
    node.script("run a --pids 8 --grace 1s", "(while :; do sleep 1000 & done); exec sleep 1000").succeeds();
    let cgroup = format!("/sys/fs/cgroup{}", node.unit("a").cgroup);
    wait_until("a refused fork", || number(&format!("{cgroup}/pids.events"), "max ") > 0);
    assert!(members(&cgroup).len() <= 8);
    node.stop_cleanly("a");
    node.assert_empty();
}

#[test]
fn requests_are_admitted_against_the_budget() {
    let node = Node::with("--memory-budget 1Gi");
    let request = |index| {
        let volume = node.volume(&format!("v{index}"));
        let resources = Some(v1::Resources { memory_limit_bytes: Some(256 << 20), ..Default::default() });
        v1::StartRequest::new(&volume.name, v1::Spec { resources, ..volume.spec("") })
    };
    let starts = (0..10).map(|index| {
        let (mut client, request) = (node.client(), request(index));
        async move { client.start(request).await }
    });
    let (admitted, refused): (Vec<_>, Vec<_>) =
        node.runtime.block_on(join_all(starts)).into_iter().partition(Result::is_ok);
    assert_eq!((admitted.len(), node.run_cgroups().len()), (4, 4));
    for status in refused.into_iter().map(Result::unwrap_err) {
        assert_eq!(status.code(), Code::ResourceExhausted);
        assert_contains(status.message(), "requests 256Mi of memory, but 0 of the budget of 1Gi is left");
    }
    assert_eq!(read(format!("{}/memory.max", Node::SUBTREE)), "1073741824");
    node.stop_cleanly(&admitted[0].as_ref().unwrap().get_ref().unit.as_ref().unwrap().name);
    node.start(request(10)).unwrap();
}

#[test]
fn when_the_budget_runs_out_no_unit_whose_request_is_its_limit_dies() {
    let node = Node::with("--memory-budget 256Mi");
    let large = node.mount("large", "--memory 200Mi", "");
    large.tell("hold=180");
    large.assert_works();
    let daemon = node.pid("large");
    for order in ["eat", "eat-immune"] {
        let bursting = node.mount("bursting", "--memory-request 16Mi --memory 1Gi --restart no", "");
        bursting.tell(order);
        assert_eq!(
            node.wait_state("bursting", v1::State::Failed).last_ending.unwrap().reason(),
            v1::Reason::Oom,
            "{order}"
        );
        assert!(is_alive(daemon), "{order}");
    }
    large.assert_works();
}

#[test]
fn the_units_cgroup_weighs_as_much_as_a_pod_with_their_cpu_requests() {
    let mut node = Node::new();
    let weight = || read(format!("{}/cpu.weight", Node::SUBTREE));
    assert_eq!(weight(), "4");
    node.cli("run a --cpu-request 1 -- sleep 1000").succeeds();
    node.cli("run b --cpu-request 1500m -- sleep 1000").succeeds();
    assert_eq!(weight(), "98");
    node.cli("set-limits b --cpu-request 3").succeeds();
    node.end_supervisor(Signal::KILL);
    node.serve();
    assert_eq!(weight(), "157");
    node.stop_cleanly("b");
    assert_eq!(weight(), "39");
}

#[test]
fn units_go_under_kubepods_once_it_exists() {
    let node = Node::new();
    node.cli("run early -- sleep 1000").succeeds();
    fs::create_dir("/sys/fs/cgroup/kubepods").unwrap();
    node.cli("run pod-late --memory 32Mi -- sleep 1000").succeeds();
    assert!(cgroup_of(node.pid("early")).starts_with(Node::SUBTREE));
    let cgroup = cgroup_of(node.pid("pod-late"));
    assert!(!cgroup.strip_prefix("/sys/fs/cgroup/kubepods/mountwarden/").unwrap().contains("pod"));
    assert_eq!(read(format!("{cgroup}/memory.max")), "33554432");
}

#[test]
fn a_limit_that_cannot_be_set_fails_the_start() {
    let node = Node::new();
    // A cgroup that holds a process cannot enable controllers for its children.
    fs::create_dir("/sys/fs/cgroup/kubepods").unwrap();
    let squatter = Process::spawn(Command::new("sleep").arg("1000"));
    fs::write("/sys/fs/cgroup/kubepods/cgroup.procs", squatter.pid().to_string()).unwrap();
    let error = node.cli("run a -- touch /var/scratch/ran").fails(Code::FailedPrecondition);
    assert_contains(error, "/sys/fs/cgroup/kubepods/cgroup.subtree_control");
    assert!(!exists("/var/scratch/ran"));
}

#[test]
fn a_daemon_that_thrashes_at_its_memory_limit_shows_as_degraded() {
    let node = Node::with("--probe-interval 1s");
    sh("head -c 11M /dev/zero > /var/scratch/large; sync");
    let script = "dd if=/var/scratch/large iflag=nocache count=0; while :; do cat /var/scratch/large > /dev/null; done";
    node.script("run a --memory 8Mi", script).succeeds();
    assert_contains(
        node.wait("a", "degraded", |unit| unit.health() == v1::Health::Degraded).problem,
        "waiting for memory",
    );
}

#[test]
fn limits_change_without_a_restart_and_stay_changed() {
    let mut node = Node::with("--memory-budget 256Mi");
    let volume = node.mount("a", "--memory 32Mi --cpu 500m", "");
    let daemon = node.pid("a");
    node.cli("set-limits a --memory 128Mi --cpu 2 --pids 50 --open-files 200").succeeds();
    let changed = ["134217728", "0", "1", "200000 100000", "200", "50"];
    assert_eq!(settings(&cgroup_of(daemon)), changed);
    assert!(field(&format!("/proc/{daemon}/limits"), "Max open files").starts_with("200 "));
    volume.tell("hold=64");
    volume.assert_works();

    assert_contains(node.cli("set-limits a --memory 32Mi").fails(Code::FailedPrecondition), "holds 6");
    node.cli("set-limits a --memory 257Mi").fails(Code::ResourceExhausted);
    node.cli("set-limits a --memory-request 200Mi").fails(Code::InvalidArgument);
    node.cli("set-limits a --pids 60 --open-files 1000000000").fails(Code::FailedPrecondition);
    node.cli("run b --memory 129Mi -- true").fails(Code::ResourceExhausted);
    // The stored spec is unchanged, so repeating the original start is no conflict.
    node.cli(&volume.words("--memory 32Mi --cpu 500m", "")).succeeds();
    assert_eq!((node.pid("a"), settings(&cgroup_of(daemon))), (daemon, changed.map(str::to_owned)));

    node.kill_agent();
    node.serve();
    node.crash("a");
    assert_eq!(settings(&cgroup_of(node.pid("a"))), changed);
}
