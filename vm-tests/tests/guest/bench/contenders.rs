//! Each way to start a daemon, in turns, because the emulator's speed drifts.

use super::*;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use zbus::{Message, Variant};

const ROUNDS: usize = 40;
const NAMES: [&str; 6] =
    ["bare", "systemd, D-Bus", "systemd, systemd-run", "agent, gRPC", "agent, D-Bus", "agent, systemd-run"];
const AGENTS_BUS: &str = "/run/mountwarden/systemd/private";

/// A connection whose replies and signals are read and dropped.
fn connect(socket: &str) -> UnixStream {
    let mut bus = UnixStream::connect(socket).unwrap();
    let mut input = BufReader::new(bus.try_clone().unwrap());
    bus.write_all(b"\0AUTH EXTERNAL 30\r\n").unwrap();
    input.read_line(&mut String::new()).unwrap();
    bus.write_all(b"BEGIN\r\n").unwrap();
    std::thread::spawn(move || std::io::copy(&mut input, &mut std::io::sink()));
    bus
}

fn start_transient_unit(mut bus: &UnixStream, name: &str, target: &str) {
    let properties = vec![
        ("ExecStart", Variant::from(vec![(daemon(target)[0], daemon(target).to_vec(), false)])),
        ("MemoryMax", (64_u64 << 20).into()),
        ("CPUQuotaPerSecUSec", 2_000_000_u64.into()),
    ];
    let call = Message::method_call("/org/freedesktop/systemd1", "StartTransientUnit")
        .interface("org.freedesktop.systemd1.Manager");
    let others: Vec<(&str, Vec<(&str, Variant<'_>)>)> = Vec::new();
    bus.write_all(call.build(&(name, "fail", properties, others)).unwrap().data()).unwrap();
}

#[test]
fn beside_systemd() {
    let node = node(&format!("--systemd-socket {AGENTS_BUS} --probe-interval 1h"));
    let (mut client, buses) = (node.client(), ["/run/systemd/private", AGENTS_BUS].map(connect));
    let agent = agents_cpu(&node);
    let cpu = || [cpu_of("1"), agent().iter().sum()];
    // Each turn takes its mount away again, so these are the node's mounts throughout.
    for index in 0..60 {
        node.start(request(&node.directory(&format!("kept{index}")))).unwrap();
    }
    print_memory(&node, 60);

    let (mut times, mut costs) = (NAMES.map(|_| Vec::new()), NAMES.map(|_| Vec::new()));
    for (round, turn) in (0..ROUNDS).flat_map(|round| (0..NAMES.len()).map(move |turn| (round, turn))) {
        let name = format!("r{round}t{turn}.service");
        let (target, mut bare) = (node.directory(&name), None);
        let flags =
            format!("--quiet --unit {name} -p MemoryMax=64M -p CPUQuota=200% {}", daemon(&target).join(" "));
        settle(|| cpu().iter().sum());
        let before = cpu();
        times[turn].push(millis(|| {
            match turn {
                0 => bare = Some(start_bare(&target)),
                1 => start_transient_unit(&buses[0], &name, &target),
                2 => bare = Some(Process::spawn(Command::new("systemd-run").args(flags.split(' ')))),
                3 => _ = node.call(client.start(request(&target))).unwrap(),
                4 => start_transient_unit(&buses[1], &name, &target),
                _ => bare = Some(Process::spawn(&mut systemd_run(&flags))),
            }
            await_mount(&target);
        }));
        settle(|| cpu().iter().sum());
        let launcher = usize::from(turn >= 3);
        costs[turn].push(cpu()[launcher] - before[launcher]);
        assert_eq!(read(format!("{target}/file")), "served");
        unmount(&target);
    }

    let added = times
        .each_ref()
        .map(|own| own.iter().zip(&times[0]).map(|(own, bare)| own - bare).collect::<Vec<_>>());
    println!("\n{:22} median     p99   added   ratio     CPU   ratio", "milliseconds");
    for (turn, name) in NAMES.iter().enumerate() {
        // Against systemd through the same kind of call.
        let peer = if name.ends_with("-run") { 2 } else { 1 };
        let [time, more, cost] = [&times, &added, &costs].map(|all| median(&all[turn]));
        let (p99, ratios) =
            (percentile(&times[turn], 99), [more / median(&added[peer]), cost / median(&costs[peer])]);
        println!("{name:22}{time:7.1} {p99:7.1} {more:7.1} {:7.2} {cost:7.1} {:7.2}", ratios[0], ratios[1]);
    }
    println!("The CPU of a bare start is systemd's, which reacts to every mount. Its own rows include that.");
    print_chart(&times.each_ref().map(|times| median(times)));
}

fn print_chart(medians: &[f64; 6]) {
    let scale = 400.0 / medians.iter().copied().fold(0.0, f64::max);
    println!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="640" height="220" font-family="sans-serif" font-size="13">"#
    );
    println!(
        r#"<rect width="640" height="220" fill="white"/><text x="10" y="20">Median time until a mount answers, in an emulated guest</text>"#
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
