//! One tenant's input cannot harm or slow down other tenants.

use crate::rig::*;

#[test]
fn a_container_whose_volume_is_nested_in_one_that_hangs_delays_no_other() {
    let node = Node::new();
    let (outer, volume) = (node.mount("outer", "", ""), node.mount("a", "", ""));
    fs::create_dir(format!("{}/a", outer.store)).unwrap();
    let nesting = Container::with(&[format!("{}:/data", outer.target), format!("{}:/data/a", volume.target)]);
    let (plain, hung) = (Container::of(&volume.target), node.pid("outer"));
    signal(hung, Signal::STOP);
    for round in 0..2 {
        let unit = node.crash("a");
        assert_eq!((counts(&unit), plain.read("/data/name").as_str()), ((1 + round, 1), "a"));
        assert_contains(
            unit.last_repair.unwrap().message,
            &format!("when it answers: pid {}", nesting.pid()),
        );
        node.cli(&format!("bind a --target {}", node.directory(&format!("bind-{round}")))).succeeds();
    }
    signal(hung, Signal::CONT);
    node.wait("a", "to repair the last", |unit| counts(unit) == (3, 0));
    assert_eq!(nesting.read("/data/a/name"), "a");
    drop((nesting, plain));
    ["a", "outer"].iter().for_each(|name| node.stop_cleanly(name));
    node.assert_empty();
}

#[test]
fn a_daemon_on_a_chosen_target_restarts_with_the_disk_full() {
    let mut node = Node::stopped("");
    mount_tmpfs("/var/lib/mountwarden", c"size=64k");
    node.serve();
    let bind = node.directory("bind");
    node.cli(&node.volume("a").shared_words(&format!("--bind {bind} --cache"), "")).succeeds();
    let container = Container::of(&bind);
    fs::write("/var/lib/mountwarden/filler", vec![1; 1 << 20]).unwrap_err();
    assert_eq!(node.crash("a").run, 2);
    assert_eq!(container.read("/data/name"), "a");
}

#[test]
fn a_name_that_is_not_utf_8_is_kept_and_too_many_nested_mounts_cost_only_their_consumer() {
    let node = Node::new();
    let volume = node.mount("a", "", "");
    let (target, name) = (&volume.target, "$(printf 'caf\\351')");
    sh(&format!("cd {}; mkdir {name} $(seq 257) ../config; echo kept > ../config/file", volume.store));
    let odd = Container::after("", &format!("mount --bind /var/scratch/config {target}/{name}"));
    let perl =
        r#"my $kind = "tmpfs"; syscall(165, $kind, "$ARGV[0]/$_", $kind, 0, 0) == 0 or die $! for 1..257"#;
    let (crowded, plain) =
        (Container::after("", &format!("perl -e '{perl}' {target}")), Container::of(target));
    let unit = node.crash("a");
    assert_eq!((counts(&unit), plain.read("/data/name").as_str()), ((2, 1), "a"));
    assert_eq!(sh(&format!("cat {}/{name}/file", odd.path(target))), "kept\n");
    assert_contains(unit.last_repair.unwrap().message, &format!("pid {} (sh)", crowded.pid()));
}

#[test]
fn masking_costs_no_more_for_a_large_secret_and_a_single_letter_is_not_masked() {
    let node = Node::new();
    sh(
        "cd /var/scratch; seq -f 'k%07.0f' 7281 > large; head -1 large > small; printf u > letter; seq -f 'request %g of key k0000001' 20000 > log",
    );
    let [small, large] = ["small", "large"].map(|name| {
        node.cli(&format!("run {name} --secret key=@/var/scratch/{name} -- cat /var/scratch/log")).succeeds();
        node.wait_state(name, v1::State::Exited);
        let before = cpu_ticks(node.supervisor_pid());
        let log = node.cli(&format!("logs {name}")).succeeds();
        assert!(log.ends_with("request 20000 of key ********\n") && !log.contains("k0"));
        cpu_ticks(node.supervisor_pid()) - before
    });
    assert!(large < 5 * small + 50, "{large} ticks against {small}");

    let words = node.volume("a").mount_words("--secret key=@/var/scratch/letter");
    assert_contains(
        node.script(&words, "echo directory not found; exit 1").fails(Code::Internal),
        "directory not found",
    );
}

#[test]
fn an_archive_with_a_huge_header_is_refused_and_takes_no_units_memory() {
    let node = Node::with("--memory-budget 96Mi");
    node.mount("a", "", "").tell("hold=40");
    for kind in [tar::EntryType::XHeader, tar::EntryType::GNULongName, tar::EntryType::XGlobalHeader] {
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(kind);
        header.set_size(150 << 20);
        header.set_cksum();
        fs::write("/var/scratch/header", header.as_bytes()).unwrap();
        let script = "(cat /var/scratch/header; head -c 151M /dev/zero) > /var/scratch/pipe & mountwarden runtime import tools /var/scratch/pipe";
        sh("rm -f /var/scratch/pipe; mkfifo /var/scratch/pipe");
        assert_contains(
            Ran::of(Command::new("sh").args(["-c", script])).fails(Code::InvalidArgument),
            "MiB of headers",
        );
    }
    assert_eq!((node.unit("a").run, number(&format!("{}/memory.events", Node::SUBTREE), "max ")), (1, 0));
    node.stop_cleanly("a");
    node.assert_empty();
}

#[test]
fn a_sidecars_volume_counts_toward_the_budget() {
    let node = Node::with("--memory-budget 20Mi");
    let publish = |name: &str| {
        let [folder, target] = ["folder", "target"].map(|part| node.directory(&format!("{name}-{part}")));
        node.cli(&format!("mount {name} --type sidecar --source {folder} --target {target}"))
    };
    ["a", "b"].iter().for_each(|name| _ = publish(name).succeeds());
    assert_contains(publish("c").fails(Code::ResourceExhausted), "8Mi");
    node.stop("a");
    publish("c").succeeds();
}

#[test]
fn a_cache_that_cannot_be_read_fails_no_call_about_the_whole_node() {
    let node = Node::new();
    for (name, script) in [
        ("deep", "perl -e 'mkdir(q(d)) && chdir(q(d)) or die for 1..2100'"),
        ("plain", "mkdir set-aside; touch set-aside/file"),
    ] {
        node.script(&format!("run {name} --cache --expand"), &format!("cd $(MOUNTWARDEN_CACHE); {script}"))
            .succeeds();
        node.wait_state(name, v1::State::Exited);
    }
    let caches = node.cli("cache list -o json").json();
    assert_contains(&caches[0]["problem"], "nested more than");
    assert_eq!((&caches[1]["set_aside_files"], &caches[1]["problem"]), (&json!(1), &Value::Null));
    for words in ["set-aside list", "set-aside export"] {
        let ran = node.cli(words);
        assert_contains(&ran.stderr, "cannot read all of the cache of deep");
        assert_contains(ran.succeeds(), "plain");
        node.cli(&format!("{words} deep")).fails(Code::Internal);
    }
    node.cli("cache prune deep").succeeds();
}

/// Looks up each of `count` units once. Returns the supervisor's number of `open` calls and its clock ticks.
pub fn look_up_each(node: &Node, count: usize, request: fn(String) -> v1::ListRequest) -> (usize, u64) {
    let look_up = || {
        let mut client = node.client();
        for index in 0..count {
            let units = node.call(client.list(request(format!("{}/v{index}", Node::ROOT)))).unwrap().units;
            assert!(units.iter().any(|unit| unit.name == format!("v{index}")));
        }
    };
    let before = cpu_ticks(node.supervisor_pid());
    look_up();
    let ticks = cpu_ticks(node.supervisor_pid()) - before;
    let tracer = trace(node.supervisor_pid(), "-e trace=open,openat");
    node.call(node.client().list(request(format!("{}/v0", Node::ROOT)))).unwrap();
    signal(tracer.pid(), Signal::TERM);
    tracer.finish();
    (read(TRACE).lines().count() * count, ticks)
}

/// The request that the CSI driver sends at each republish and for each volume's statistics.
pub fn as_the_driver_does(target: String) -> v1::ListRequest {
    v1::ListRequest { target, omit_usage: true, ..Default::default() }
}

#[test]
fn looking_up_one_volume_reads_no_file_of_any_unit() {
    let node = Node::with("--probe-interval 24h");
    (0..3).for_each(|index| _ = node.mount(&format!("v{index}"), "", ""));
    // The starts are followed by a few reads of their own.
    wait_until("a lookup that opens no file", || look_up_each(&node, 3, as_the_driver_does).0 == 0);
    assert!(look_up_each(&node, 3, |_| v1::ListRequest::default()).0 > 0);
}

#[test]
fn a_helper_that_reads_a_tenants_archive_is_the_first_to_be_killed_for_memory() {
    let node = Node::new();
    let mut import = Process::spawn(node.command("runtime import tools -").stdin(Stdio::piped()));
    // Send only half of the file, so that the helper waits for the rest.
    let mut header = tar::Header::new_gnu();
    header.set_path("file").unwrap();
    header.set_size(16 << 20);
    header.set_cksum();
    let chunk = [&header.as_bytes()[..], &vec![0; 8 << 20]].concat();
    std::io::Write::write_all(import.0.stdin.as_mut().unwrap(), &chunk).unwrap();
    wait_until("the helper", || {
        let score = |pid: &u32| fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).unwrap_or_default();
        node.keeper_family().iter().any(|pid| score(pid) == "1000\n")
    });
    drop(import);
    wait_until("the helper to end", || node.keeper_family().len() == 1);
}

#[test]
fn a_repair_that_hangs_ends_with_its_unit() {
    let node = Node::with("--probe-interval 24h");
    let (outer, volume) = (node.mount("outer", "", ""), node.mount("a", "", ""));
    fs::create_dir(format!("{}/a", outer.store)).unwrap();
    let _nesting =
        Container::with(&[format!("{}:/data", outer.target), format!("{}:/data/a", volume.target)]);
    signal(node.pid("outer"), Signal::STOP);
    assert_eq!(counts(&node.crash("a")), (0, 1));
    node.stop_cleanly("a");
    wait_until("the helper to end", || node.helpers_at_work() == 0);
}
