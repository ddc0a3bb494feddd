//! A CPU profile of the agent, sampled with `perf`.

use super::bus::{AGENTS_BUS, connect, start_sixty};
use super::*;
use std::collections::{BTreeMap, BTreeSet};

const SAMPLES_PER_SECOND: usize = 500;

/// Prints the CPU milliseconds of each agent process, divided by `count` and grouped by kernel entry point.
fn profile(node: &Node, count: usize, work: impl FnOnce()) {
    sh("tar --skip-old-files --keep-directory-symlink -xf /payload/perf.tar -C /");
    let record = format!(
        "record -q -a -g --kernel-callchains -N -B -e cpu-clock -F {SAMPLES_PER_SECOND} -o /run/samples"
    );
    let mut perf = Process::spawn(Command::new("perf").args(record.split(' ')));
    std::thread::sleep(Duration::from_secs(5));
    work();
    signal(perf.pid(), Signal::INT);
    perf.0.wait().unwrap();

    let text = sh("perf script -i /run/samples -F comm,pid,ip,sym 2>/dev/null");
    let samples: Vec<Vec<&str>> =
        text.split("\n\n").map(|sample| sample.split_whitespace().collect()).collect();
    let daemons: BTreeSet<&str> =
        samples.iter().filter_map(|words| words.strip_prefix(&["squashfuse"])?.first().copied()).collect();
    let [supervisor, keeper] = [node.supervisor_pid(), node.keeper_pid()].map(|pid| pid.to_string());
    let mut shares: BTreeMap<&str, BTreeMap<&str, usize>> = BTreeMap::new();
    for words in samples.iter().filter_map(|words| words.strip_prefix(&["mountwarden"])) {
        let process = match words[0] {
            pid if pid == supervisor => "supervisor",
            pid if pid == keeper => "keeper",
            pid if daemons.contains(pid) => "daemon, until it is executed",
            _ => "helpers",
        };
        let in_kernel = words.iter().any(|word| word.starts_with("ffffffff"));
        let entry = words.iter().rev().find_map(|name| {
            ["__x64_sys_", "__do_sys_", "ksys_", "asm_"].iter().find_map(|prefix| name.strip_prefix(prefix))
        });
        *shares
            .entry(process)
            .or_default()
            .entry(entry.unwrap_or(if in_kernel { "other kernel code" } else { "its own code" }))
            .or_default() += 1;
    }
    let millis = |samples: usize| samples as f64 * 1000.0 / (SAMPLES_PER_SECOND * count) as f64;
    for (process, entries) in shares {
        let mut entries = Vec::from_iter(entries);
        entries.sort_by_key(|(_, samples)| std::cmp::Reverse(*samples));
        let largest =
            entries.iter().take(6).map(|(entry, samples)| format!("{entry} {:.1}", millis(*samples)));
        let total = millis(entries.iter().map(|(_, samples)| samples).sum());
        println!("{process}: {total:.1} ms ({})", largest.collect::<Vec<_>>().join(", "));
    }
}

#[test]
fn of_a_start() {
    const STARTS: usize = 100;
    let node = node("--probe-interval 1h");
    let mut client = node.client();
    profile(&node, STARTS, || {
        for index in 0..STARTS {
            node.call(client.start(request(&node.directory(&index.to_string())))).unwrap();
            std::thread::sleep(Duration::from_millis(200));
        }
    });
}

/// The agent's side of `contenders::sixty_mounts_for_a_minute`, for each mount.
#[test]
fn of_sixty_mounts() {
    let node = node(&format!("--systemd-socket {AGENTS_BUS}"));
    let bus = connect(AGENTS_BUS);
    println!("the starts, in 30 s");
    profile(&node, 60, || _ = start_sixty(&node, &bus, "a"));
    println!("the probes, in 30 s");
    profile(&node, 60, || std::thread::sleep(Duration::from_secs(30)));
}
