//! Compares the ways to start a daemon. They take turns, because the emulator's speed drifts.

use super::bus::{AGENTS_BUS, connect, start_sixty, start_transient_unit};
use super::*;
use std::os::unix::net::UnixStream;

const ROUNDS: usize = 40;
/// Roughly the mounts of a full node: kubelet's default limit of 110 pods, with five mounts each.
const MOUNTS_OF_PODS: usize = 550;
const NAMES: [&str; 7] = [
    "bare",
    "the floor",
    "systemd, D-Bus",
    "systemd, systemd-run",
    "agent, gRPC",
    "agent, D-Bus",
    "agent, systemd-run",
];

/// Starts the rest of systemd's usual units. getty would take over the console.
fn finish_boot() {
    sh("systemctl mask --runtime getty.target containerd.service && systemctl start multi-user.target");
}

/// Each launcher starts 60 mounts through D-Bus, two a second, and then looks after them until a minute has passed.
#[test]
fn sixty_mounts_for_a_minute() {
    finish_boot();
    let node = node(&format!("--systemd-socket {AGENTS_BUS}"));
    let agent = agents_cpu(&node);
    let cost = |socket: &str, name: &str, cpu: &dyn Fn() -> f64| {
        let (bus, before, began) = (connect(socket), cpu(), Instant::now());
        let targets = start_sixty(&node, &bus, name);
        let starts = cpu() - before;
        sleep_until(began + Duration::from_secs(60));
        let all = cpu() - before;
        println!(
            "CPU of {name} for 60 mounts: {starts:.0} ms until all have started, {all:.0} ms in a minute"
        );
        targets.iter().for_each(|target| unmount(target));
        settle(|| cpu_of("1") + cpu());
        all
    };
    let systemd = cost("/run/systemd/private", "systemd", &|| cpu_of("1"));
    println!("ratio {:.2}", cost(AGENTS_BUS, "agent", &|| agent().iter().sum()) / systemd);
}

#[test]
fn beside_systemd() {
    finish_boot();
    // A probe's cost would be added to whichever start it overlapped.
    let node = node(&format!("--systemd-socket {AGENTS_BUS} --probe-interval 1h"));
    // Each turn removes its own mount, so these mounts are the constant background.
    for index in 0..60 {
        node.start(request(&node.directory(&format!("kept{index}")))).unwrap();
    }
    print_memory(&node, 60);
    let (buses, mut floor) = (["/run/systemd/private", AGENTS_BUS].map(connect), Floor::new());
    let sparse = take_turns(&node, &buses, &mut floor);
    mount_unrelated(MOUNTS_OF_PODS);
    take_turns(&node, &buses, &mut floor);
    unmount_unrelated();
    print_chart(&sparse);
}

/// Prints a table, and returns the median times.
fn take_turns(node: &Node, buses: &[UnixStream; 2], floor: &mut Floor) -> [f64; NAMES.len()] {
    let (mut client, agent, floors_pid) = (node.client(), agents_cpu(node), floor.0.pid().to_string());
    let cpu = || [cpu_of("1"), agent().iter().sum(), cpu_of(&floors_pid)];
    let measure = |launcher: usize, work: &mut dyn FnMut()| {
        settle(|| cpu().iter().sum());
        let (before, time) = (cpu(), millis(work));
        settle(|| cpu().iter().sum());
        (time, cpu()[launcher] - before[launcher])
    };
    let (mut turns, mut empty_calls, table) = (NAMES.map(|_| Vec::new()), Vec::new(), mounts().len());
    for round in 0..ROUNDS {
        for (turn, launcher) in [0, 2, 0, 0, 1, 1, 1].into_iter().enumerate() {
            let name = format!("m{table}r{round}t{turn}.service");
            let (target, mut process) = (node.directory(&name), None);
            let flags = format!(
                "--quiet --unit {name} -p MemoryMax=64M -p CPUQuota=200% {}",
                daemon(&target).join(" ")
            );
            turns[turn].push(measure(launcher, &mut || {
                match turn {
                    0 => process = Some(start_bare(daemon(&target))),
                    1 => floor.start(daemon(&target)),
                    2 => start_transient_unit(&buses[0], &name, &target),
                    3 => process = Some(Process::spawn(Command::new("systemd-run").args(flags.split(' ')))),
                    4 => _ = node.call(client.start(request(&target))).unwrap(),
                    5 => start_transient_unit(&buses[1], &name, &target),
                    _ => process = Some(Process::spawn(&mut systemd_run(&flags))),
                }
                await_mount(&target);
            }));
            assert_eq!(read(format!("{target}/file")), "served");
            unmount(&target);
        }
        empty_calls.push(measure(1, &mut || {
            node.call(client.get(v1::GetRequest { name: "none".into() })).unwrap_err();
        }));
    }

    let [times, costs] = [|(time, _)| time, |(_, cost)| cost].map(|part: fn((f64, f64)) -> f64| {
        turns.each_ref().map(|turns| turns.iter().copied().map(part).collect::<Vec<_>>())
    });
    let added = times
        .each_ref()
        .map(|own| own.iter().zip(&times[0]).map(|(own, bare)| own - bare).collect::<Vec<_>>());
    println!("\n{:22} median     p99   added   ratio     CPU   ratio", format!("ms, with {table} mounts"));
    for (turn, name) in NAMES.iter().enumerate() {
        // Compare with systemd through the same kind of call.
        let peer = if name.ends_with("-run") { 3 } else { 2 };
        let [time, more, cost] = [&times, &added, &costs].map(|all| median(&all[turn]));
        let (p99, ratios) =
            (percentile(&times[turn], 99), [more / median(&added[peer]), cost / median(&costs[peer])]);
        println!("{name:22}{time:7.1} {p99:7.1} {more:7.1} {:7.2} {cost:7.1} {:7.2}", ratios[0], ratios[1]);
    }
    println!("Of {ROUNDS} rounds, p99 is the slowest. No probes were made.");
    println!("The CPU of a bare start is systemd's, which reacts to every mount. Its own rows include that.");
    let (time, cost): (Vec<f64>, Vec<f64>) = empty_calls.into_iter().unzip();
    println!(
        "A gRPC call that does nothing takes {:.1} ms, and {:.1} ms of CPU.",
        median(&time),
        median(&cost)
    );
    times.each_ref().map(|times| median(times))
}

fn print_chart(medians: &[f64; NAMES.len()]) {
    let scale = 400.0 / medians.iter().copied().fold(0.0, f64::max);
    println!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="640" height="250" font-family="sans-serif" font-size="13">"#
    );
    println!(
        r#"<rect width="640" height="250" fill="white"/><text x="10" y="20">Median time until a mount answers, beside 60 others in an emulated guest</text>"#
    );
    for ((name, median), top) in NAMES.iter().zip(medians).zip((35..).step_by(30)) {
        let (color, width, line) =
            (if name.starts_with("agent") { "#2b7a78" } else { "#999999" }, median * scale, top + 15);
        println!(
            r#"<text x="10" y="{line}">{name}</text><rect x="160" y="{top}" width="{width:.0}" height="20" fill="{color}"/><text x="{:.0}" y="{line}">{median:.0} ms</text>"#,
            width + 166.0
        );
    }
    println!("</svg>");
}
