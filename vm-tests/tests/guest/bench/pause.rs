//! What `--keep-open-files` costs: while healthy, in the pause, and afterwards.

use super::*;

const KEEP: &str = "--keep-open-files";

#[test]
fn healthy() {
    let node = node("");
    let (bare, kept, data) = (node.volume("bare"), node.mount("kept", KEEP, ""), noise(8 << 20));
    let _daemon = start_bare(["/payload/testfs", &bare.target, &bare.store]);
    await_mount(&bare.target);
    compare_reads_and_writes([("bare", &bare), ("keeping open files", &kept)], &data);
}

#[test]
fn memory() {
    for options in ["", KEEP] {
        let node = node("");
        (0..60).for_each(|index| _ = node.mount(&format!("v{index}"), options, ""));
        print!("{options:17} ");
        print_memory(&node, 60);
    }
}

/// The time from the kill until a reader's call returns, beside the time that the daemon takes to start by itself.
fn pause_of(node: &Node, name: &str, options: &str, daemon: &dyn Fn(&str) -> String) {
    let (bare, kept) = (node.directory("bare"), node.directory(name));
    node.cli(&format!("mount {name} --target {kept} {KEEP} {options} -- {}", daemon(&kept))).succeeds();
    let path = format!("{}/bin:{}", "/run/mountwarden", std::env::var("PATH").unwrap());
    let variables = options.split_whitespace().filter_map(|word| word.split_once('='));
    let mut times = [(); 3].map(|()| Vec::new());
    for _ in 0..7 {
        let words = daemon(&bare);
        let words: Vec<&str> = words.split(' ').collect();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).envs(variables.clone()).env("PATH", &path);
        let mut process = None;
        times[0].push(millis(|| {
            process = Some(Process::spawn(&mut command));
            await_mount(&bare);
        }));
        drop(process);
        unmount(&bare);

        let (mut reader, pid, run) =
            (Caller::after(&[&format!("open {kept}/file"), "read"]), node.pid(name), node.unit(name).run);
        // Only the first restart in ten seconds has no back-off.
        std::thread::sleep(Duration::from_secs(if run > 1 { 9 } else { 0 }));
        times[1].push(millis(|| {
            signal(pid, Signal::KILL);
            assert_eq!(reader.call("read"), "ok served");
        }));
        let length = node.wait_ready(name, run + 1).last_pause.unwrap().length.unwrap();
        times[2].push(Duration::try_from(length).unwrap().as_secs_f64() * 1000.0);
        std::thread::sleep(Duration::from_secs(2));
    }
    let [start, seen, reported] = times.map(|times| median(&times));
    println!(
        "{name}: its own start {start:.0} ms, the pause {reported:.0} ms ({:.2}), and a reader's wait {seen:.0} ms ({:.2})",
        reported / start,
        seen / start
    );
    node.stop_cleanly(name);
}

#[test]
fn pause() {
    let (node, s3) = (node(""), S3::start());
    fs::write(format!("{}/file", s3.bucket), "served").unwrap();
    pause_of(&node, "rclone", &s3.rclone_options(), &|target| format!("rclone mount store:bucket {target}"));
    pause_of(&node, "squashfuse", "", &|target| daemon(target).join(" "));
}

#[test]
fn stand_in() {
    let (node, s3) = (node(""), S3::start());
    let target = node.directory("a");
    fs::write(format!("{}/file", s3.bucket), noise(32 << 20)).unwrap();
    node.cli(&format!(
        "mount a --target {target} {KEEP} {} -- rclone mount store:bucket {target}",
        s3.rclone_options()
    ))
    .succeeds();
    let mut old = Caller::after(&[&format!("open {target}/file")]);
    node.crash("a");
    let mut new = Caller::after(&[&format!("open {target}/file")]);
    let mut times = [(); 2].map(|()| Vec::new());
    for _ in 0..5 {
        for (reader, times) in [&mut new, &mut old].into_iter().zip(&mut times) {
            // The stand-in reads through the new mount's page cache.
            fs::write("/proc/sys/vm/drop_caches", "1").unwrap();
            times.push(millis(|| assert_eq!(reader.call("read-all"), format!("ok {}", 32 << 20))));
        }
    }
    let [direct, through] = times.map(|times| median(&times));
    println!(
        "32 MiB from rclone: {direct:.0} ms directly, {through:.0} ms through the stand-in ({:.2} of the speed)",
        direct / through
    );
}
