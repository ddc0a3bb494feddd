//! Compares the agent with bare starts when there are many mounts. The guest has no systemd, which would reread the
//! mount table at each mount.

use super::*;
use futures_util::future::join_all;
use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags};

#[test]
fn a_thousand_mounts() {
    let mut node = node("");
    mount_unrelated(5000);
    let (mut client, agent) = (node.client(), agents_cpu(&node));
    let (mut total, mut early, mut late) = (0.0, Vec::new(), Vec::new());
    for count in 1..=1000 {
        let target = node.directory(&count.to_string());
        let pairs = match count {
            ..=20 => Some(&mut early),
            981.. => Some(&mut late),
            _ => None,
        };
        let bare = pairs.is_some().then(|| {
            let (target, mut process) = (node.directory("bare"), None);
            std::thread::sleep(Duration::from_millis(200));
            let time = millis(|| {
                process = Some(start_bare(daemon(&target)));
                await_mount(&target);
            });
            unmount(&target);
            std::thread::sleep(Duration::from_millis(200));
            time
        });
        let time = millis(|| _ = node.call(client.start(request(&target))).unwrap());
        total += time;
        pairs.into_iter().zip(bare).for_each(|(pairs, bare)| pairs.push(time - bare));
    }
    let (early, late) = (median(&early), median(&late));
    println!(
        "added by starts 1 to 20: {early:.1} ms; by 981 to 1,000: {late:.1} ms; ratio {:.2}",
        late / early
    );

    std::thread::sleep(Duration::from_secs(5));
    let (before, time) = (agent(), millis(|| std::thread::sleep(Duration::from_secs(20))));
    let [supervisor, helpers] = [0, 1].map(|part| (agent()[part] - before[part]) / time * 100.0);
    println!(
        "idle: {:.1}% of an emulated core (supervisor {supervisor:.1}, helpers {helpers:.1})",
        supervisor + helpers
    );
    print_memory(&node, 1000);

    // Check that batch probes reach the last unit. Probes that skipped it would look cheap too.
    signal(node.pid("999"), Signal::STOP);
    let time = millis(|| {
        _ = node.wait("999", "to be unresponsive", |unit| unit.health() == v1::Health::Unresponsive)
    });
    println!("a frozen daemon was reported after {:.0} s", time / 1000.0);
    signal(node.pid("999"), Signal::CONT);
    node.wait("999", "to answer", |unit| unit.health() == v1::Health::Ok);

    node.kill_agent();
    let adoption = millis(|| {
        node.serve();
        assert_eq!(node.call(node.client().info(v1::InfoRequest::default())).unwrap().units, 1000);
    });
    println!("starting took {total:.0} ms, and adopting {adoption:.0} ms: 1/{:.0}", total / adoption);
    let supervisor = node.supervisor_pid().to_string();
    settle(|| cpu_of(&supervisor));
    println!("the new supervisor came to rest after {:.0} ms of CPU", cpu_of(&supervisor));
    assert_eq!(node.crash("1000").last_ending.unwrap().reason(), v1::Reason::Unknown);
    unmount_unrelated();
}

fn hanging(target: &str) -> [&str; 4] {
    ["/payload/testfs", "--never-answer", target, "/"]
}

#[test]
fn two_hundred_at_once() {
    let mut times = [(); 3].map(|()| Vec::new());
    for turn in [0, 1, 2].repeat(3) {
        let node = node("");
        let (agent, client) = (agents_cpu(&node), node.client());
        let targets: Vec<String> = (0..200).map(|index| node.directory(&index.to_string())).collect();
        let (hung, sound) = targets.split_at(10);
        let mut floor = Floor::new();
        let (before, mut daemons) = (agent(), Vec::new());
        times[turn].push(millis(|| {
            if turn < 2 {
                for argv in
                    hung.iter().map(|target| hanging(target)).chain(sound.iter().map(|target| daemon(target)))
                {
                    if turn == 0 { daemons.push(start_bare(argv)) } else { floor.start(argv) }
                }
                return sound.iter().for_each(|target| await_mount(target));
            }
            for target in hung {
                let (mut client, spec) = (client.clone(), v1::Spec::program(hanging(target)).on(target));
                let request = v1::StartRequest { spec: Some(spec), ..request(target) };
                node.runtime.spawn(async move { client.start(request).await });
            }
            let starts =
                sound.iter().map(async |target| client.clone().start(request(target)).await.unwrap());
            node.runtime.block_on(join_all(starts));
        }));
        if turn == 2 {
            let units = node.call(node.client().list(v1::ListRequest::default())).unwrap().units;
            assert_eq!(units.iter().filter(|unit| unit.state() == v1::State::Starting).count(), 10);
            let [supervisor, helpers] = [0, 1].map(|part| (agent()[part] - before[part]) / 200.0);
            println!("CPU for each start: supervisor {supervisor:.1} ms, keeper and helpers {helpers:.1} ms");
        }
    }
    let [bare, floor, agent] = times.map(|times| median(&times));
    println!(
        "190 starts beside ten that hang: bare {bare:.0} ms, floor {floor:.0} ms ({:.2}), agent {agent:.0} ms ({:.2})",
        floor / bare,
        agent / bare
    );
}

#[test]
fn reads_and_writes() {
    let node = Node::new();
    let (bare, supervised, data) = (node.volume("bare"), node.mount("supervised", "", ""), noise(8 << 20));
    let _daemon = start_bare(["/payload/testfs", &bare.target, &bare.store]);
    await_mount(&bare.target);
    compare_reads_and_writes([("bare", &bare), ("agent", &supervised)], &data);
}

#[test]
fn repair() {
    let node = Node::new();
    let (volume, mut containers) = (node.volume("a"), Vec::new());
    // Use a service, because a service can restart without the back-off.
    Ran::of(&mut systemd_run(&format!("--unit a -p RestartSec=0 {}", volume.daemon("")))).succeeds();
    node.wait("a.service", "to have its target", |unit| unit.target == volume.target);
    for count in [1, 25, 50, 100] {
        containers.resize_with(count, || Container::of(&volume.target));
        let times = [(); 3].map(|()| {
            millis(|| assert_eq!(node.crash("a.service").last_repair.unwrap().repaired as usize, count))
        });
        println!("from a kill until {count} consumers are repaired: {:.0} ms", median(&times));
    }
}

/// The only benchmark that also runs outside the guest, in its own namespaces. The ratio of the two results is the
/// emulator's slowdown.
#[test]
fn bare_probes() {
    assert!(
        std::process::id() == 1 || std::env::var_os("MOUNTWARDEN_GUEST").is_some(),
        "run this with make bench"
    );
    let program = std::env::current_exe().unwrap().with_file_name("testfs");
    mount_tmpfs("/mnt", c"");
    let targets: Vec<String> = (0..1000).map(|index| format!("/mnt/{index}")).collect();
    let start = |target: &String| {
        fs::create_dir(target).unwrap();
        let daemon = Process::spawn(Command::new(&program).args([target, "/mnt"]).stdout(Stdio::null()));
        await_mount(target);
        daemon
    };
    let (_daemons, before) = (targets.iter().map(start).collect::<Vec<_>>(), cpu_of("thread-self"));
    // Make the same calls as the batch probes, at the same rate.
    for targets in targets.chunks(250).cycle().take(8) {
        std::thread::sleep(Duration::from_secs(5));
        for target in targets {
            let mount = rustix::fs::open(target, OFlags::PATH, Mode::empty()).unwrap();
            let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
            (0..2).for_each(|_| _ = rustix::fs::statx(&mount, "", flags, StatxFlags::empty()).unwrap());
            rustix::fs::fstatfs(&mount).unwrap();
        }
    }
    println!("a bare probe takes {:.1} µs of CPU", (cpu_of("thread-self") - before) / 2.0);
    rustix::mount::unmount("/mnt", rustix::mount::UnmountFlags::DETACH).unwrap();
}
