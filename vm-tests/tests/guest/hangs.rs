//! A daemon that hangs harms no other mount, and never the agent.

use crate::rig::*;

fn is_unresponsive(unit: &v1::Unit) -> bool {
    unit.health() == v1::Health::Unresponsive
}

#[test]
fn a_frozen_mount_is_marked_and_nothing_is_killed() {
    let node = Node::with("--probe-interval 100ms --probe-timeout 1s");
    let volume = node.mount("a", "", "");
    let daemon = node.pid("a");
    signal(daemon, Signal::STOP);
    node.wait("a", "unresponsive", is_unresponsive);
    assert_contains(node.cli("list").succeeds(), "unresponsive");
    signal(daemon, Signal::CONT);
    assert_eq!(node.wait("a", "healthy", |unit| unit.health() == v1::Health::Ok).run, 1);
    assert_eq!(node.pid("a"), daemon);
    volume.assert_works();
}

#[test]
fn restarting_a_hung_daemon_is_opt_in() {
    let node = Node::with("--probe-interval 100ms --probe-timeout 1s");
    let volume = node.mount("a", "--unresponsive-after 2s", "");
    let container = Container::of(&volume.target);
    let frozen = Instant::now();
    volume.tell("freeze");
    assert_eq!(node.wait_ready("a", 2).last_ending.unwrap().reason(), v1::Reason::Unresponsive);
    assert!(frozen.elapsed() > Duration::from_secs(2));
    assert_eq!(container.read("/data/name"), "a");
}

#[test]
fn ten_frozen_mounts_cost_one_helper_each_through_calls_and_restarts() {
    let mut node = Node::with("--probe-interval 200ms --probe-timeout 1s");
    mount_fusectl();
    let frozen: Vec<Volume> = (0..10).map(|index| node.mount(&format!("v{index}"), "", "")).collect();
    // Half of the daemons never read a probe. The others read it and never answer, which makes the helper unkillable.
    for (index, volume) in frozen.iter().enumerate() {
        if index % 2 == 0 {
            volume.tell("freeze")
        } else {
            fs::write(format!("{}/swallow-statfs", volume.store), "").unwrap()
        }
    }
    for round in 0..3 {
        frozen.iter().for_each(|volume| _ = node.wait(&volume.name, "unresponsive", is_unresponsive));
        let mut client = node.client();
        for volume in frozen.iter().cycle().take(if round == 0 { 10_000 } else { 100 }) {
            assert!(is_unresponsive(
                &node.call(client.get(v1::GetRequest { name: volume.name.clone() })).unwrap().unit.unwrap()
            ));
        }
        node.cli(&frozen[0].words("", "")).fails(Code::Unavailable);
        node.mount("healthy", "", "").assert_works();
        node.crash("healthy");
        node.stop_cleanly("healthy");

        wait_until("one helper for each", || node.helpers_at_work() == frozen.len());
        assert_eq!(names(&format!("/proc/{}/task", node.supervisor_pid())).len(), 1);
        assert!(
            frozen.iter().all(|volume| read(format!("{}/waiting", connection_of(&volume.target))) == "1")
        );
        if round == 1 {
            signal(node.keeper_pid(), Signal::KILL);
        }
        node.end_supervisor(Signal::KILL);
        node.serve();
    }
    node.cli("drain --timeout 1s").succeeds();
    node.assert_nothing_runs();
    wait_until("the helpers to end", || node.keeper_family().len() == 1);
}

#[test]
fn stopping_a_frozen_mount_frees_its_callers_and_aborts_no_other_connection() {
    for fusectl in [false, true] {
        let node = Node::new();
        if fusectl {
            mount_fusectl();
        }
        let (volume, other) = (
            node.mount("a", "--grace 2s", "--ignore-sigterm --share-connection"),
            node.mount("other", "", ""),
        );
        let container = Container::of(&volume.target);
        // A descriptor of the connection outside the unit's cgroup survives any kill. Only an abort ends the
        // connection.
        let cgroup = format!("/sys/fs/cgroup{}", node.unit("a").cgroup);
        let holder = members(&cgroup)
            .into_iter()
            .find(|pid| command_line(*pid).contains(&"--idle".to_owned()))
            .unwrap();
        fs::write("/sys/fs/cgroup/cgroup.procs", holder.to_string()).unwrap();

        let output = format!("of={}", container.path("/data/swallowed"));
        let writer = Process::capture(Command::new("dd").args(["if=/dev/zero", "count=1", &output]));
        let call = || read(format!("/proc/{}/syscall", writer.pid()));
        wait_until("the write to hang", || call().starts_with("1 0x1 "));

        let began = Instant::now();
        assert_eq!(node.stop("a").0, "forced");
        assert_contains(writer.finish().stderr, "connection abort");
        assert!(began.elapsed() < Duration::from_secs(2 + 5));
        assert!(!exists(&cgroup));
        other.assert_works();
        signal(holder, Signal::KILL);
    }
}

#[test]
fn a_process_that_will_not_die_is_reported_stuck_and_never_stopped() {
    let node = Node::new();
    let other = node.mount("other", "--restart no", "");
    node.cli(&format!("run a --grace 1s -- stat {}", other.path("!swallow"))).succeeds();
    let process = node.pid("a");
    wait_until("its call to hang", || read(format!("/proc/{process}/wchan")) == "request_wait_answer");

    assert_contains(
        node.cli("stop a").fails(Code::FailedPrecondition),
        "a is stuck: processes remain after SIGKILL",
    );
    assert!(is_alive(process) && node.unit("a").state() == v1::State::Stuck);
    signal(node.pid("other"), Signal::KILL);
    wait_until("the stop to finish by itself", || node.find("a").is_none());
    assert!(!is_alive(process));
}

#[test]
fn a_target_or_a_program_behind_a_frozen_mount_blocks_only_its_own_start() {
    let node = Node::new();
    let theirs = node.volume("theirs");
    let stranger = Process::spawn(
        Command::new("/payload/testfs")
            .args([&theirs.target, &theirs.store, "--never-answer"])
            .stdout(Stdio::null()),
    );
    wait_until("the stranger's mount", || !mounts_at(&theirs.target).is_empty());
    let mut starts = [
        format!("mount a --target {} -- true", theirs.path("dir")),
        format!("run b -- {}", theirs.path("program")),
    ]
    .map(|words| node.begin(&words));
    wait_until("both to hang", || node.helpers_at_work() == 1 && node.run_cgroups().len() == 1);

    node.mount("healthy", "", "").assert_works();
    node.stop_cleanly("healthy");
    assert!(starts.iter_mut().all(Process::is_running));
    drop(stranger);
    let [mount, run] = starts.map(Process::finish);
    mount.fails(Code::InvalidArgument);
    run.fails(Code::FailedPrecondition);
}

#[test]
fn among_many_mounts_a_frozen_one_is_found_by_the_patrol_and_costs_one_helper() {
    // With more than 16 units, each unit gets its own health check only every few rounds.
    let node = Node::with("--probe-interval 1s --probe-timeout 1s");
    let volumes: Vec<Volume> = (0..33).map(|index| node.mount(&format!("v{index}"), "", "")).collect();
    let tracer = trace(node.keeper_pid(), "-f -e trace=fstatfs,recvmsg");
    node.kill_helpers();
    wait_until("one job to probe many mounts", || {
        read(TRACE).split("recvmsg").any(|job| job.matches("FUSE").count() > 8)
    });
    signal(tracer.pid(), Signal::TERM);
    tracer.finish();

    volumes[20].tell("freeze");
    node.wait("v20", "to be unresponsive", is_unresponsive);
    wait_until("one helper", || node.helpers_at_work() == 1);
    mount_tmpfs(&volumes[21].target, c"");
    assert_contains(
        node.wait("v21", "to be degraded", |unit| !unit.problem.is_empty()).problem,
        "another mount hides it",
    );
    assert_eq!(node.unit("v22").health(), v1::Health::Ok);
}

#[test]
fn one_prober_serves_until_it_hangs_and_ends_with_the_last_unit() {
    let node = Node::with("--probe-interval 24h --probe-timeout 1s");
    let the_prober = || {
        wait_until("one idle prober", || node.helpers().len() == 1 && node.helpers_at_work() == 0);
        node.helpers()[0]
    };
    let frozen = node.mount("frozen", "", "");
    let first = the_prober();
    node.mount("a", "", "");
    node.cli("stats a").succeeds();
    assert_eq!(node.helpers(), [first]);
    // An idle prober must keep no mount busy, and no lock.
    assert_eq!(names(&format!("/proc/{first}/fd")).len(), 4);

    frozen.tell("freeze");
    node.cli("stats frozen").fails(Code::Unavailable);
    node.cli("stats a").succeeds();
    wait_until("a second prober", || node.helpers().len() == 2 && node.helpers_at_work() == 1);
    node.cli("stop frozen --grace 1s");
    assert_ne!(the_prober(), first);

    node.kill_helpers();
    wait_until("its end", || node.helpers().is_empty());
    node.cli("stats a").succeeds();
    assert!(!read(Node::LOG).contains("a helper failed"));
    node.stop_cleanly("a");
    node.assert_empty();
}

#[test]
fn a_daemon_that_has_not_mounted_yet_holds_no_helper() {
    let node = Node::new();
    let slow = node.volume("slow");
    let _start = node.begin(&slow.words("", "--mount-after GATE"));
    node.mount("a", "", "");
    wait_until("both daemons", || node.run_cgroups().len() == 2);
    wait_until("no helper at work", || node.helpers_at_work() == 0);
    assert_eq!(node.unit("slow").state(), v1::State::Starting);
}
