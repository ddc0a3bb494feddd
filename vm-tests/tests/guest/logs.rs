//! Logs are bounded, and can be tailed and followed.

use crate::rig::*;
use std::io::{BufRead, BufReader};

pub fn log_bytes() -> u64 {
    let space = rustix::fs::statvfs(format!("{}/tmpfs", Node::STATE)).unwrap();
    (space.f_blocks - space.f_bfree) * space.f_frsize
}

pub fn flood(volume: &Volume, daemon: u32, mebibytes: u32, mut meanwhile: impl FnMut()) {
    volume.tell(&format!("flood={mebibytes}"));
    wait_until("the flood to end", || {
        meanwhile();
        fs::remove_file(format!("/run/flooded-{daemon}")).is_ok()
    });
}

#[test]
fn both_streams_are_kept_in_order_and_can_be_tailed() {
    let node = Node::new();
    node.script("run a", "echo one; echo two >&2; printf 'three \\377'; exit 1").succeeds();
    node.wait_state("a", v1::State::Failed);
    assert_eq!(node.command("logs a").output().unwrap().stdout, b"one\ntwo\nthree \xff");
    assert_eq!(node.cli("logs a --tail 2").succeeds(), "two\nthree \u{fffd}");
    node.stop_cleanly("a");
    node.cli("logs a").fails(Code::NotFound);
}

#[test]
fn following_goes_through_restarts_and_ends_with_the_unit() {
    let node = Node::new();
    node.mount("a", "", "");
    let mut follower = node.begin("logs a --follow");
    let mut lines = BufReader::new(follower.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "starting");
    node.crash("a");
    assert_eq!(lines.next().unwrap(), "starting");
    node.stop_cleanly("a");
    assert_eq!(lines.collect::<Vec<_>>(), ["unmounted"]);
    assert!(follower.0.wait().unwrap().success());
}

#[test]
fn a_flood_of_a_gibibyte_stays_bounded_and_blocks_nothing() {
    let node = Node::new();
    let (volume, quiet) = (node.mount("a", "--memory 32Mi", ""), node.mount("quiet", "", ""));
    let (daemon, writer) = (node.pid("a"), Writer::begin(&volume.path("records")));
    flood(&volume, daemon, 1024, || assert!(log_bytes() <= 16 << 20));
    writer.finish(&format!("{}/records", volume.store));
    wait_until("the log to be trimmed", || log_bytes() < 600 << 10);

    volume.tell("last-words");
    wait_until("the last line", || node.cli("logs a --tail 1").succeeds() == "unknown order last-words\n");
    let kept = node.cli("logs a").succeeds();
    assert!(kept.len() >= 200 << 10 && !kept.contains('\0'), "{}", kept.len());
    assert_eq!((node.pid("a"), node.cli("logs quiet").succeeds().as_str()), (daemon, "starting\n"));
    quiet.assert_works();
    node.stop_cleanly("a");
}

#[test]
fn many_busy_logs_share_the_space() {
    let node = Node::with("--log-space 1Mi");
    for index in 0..8 {
        node.script(&format!("run u{index}"), "seq 40000; echo the end").succeeds();
        node.wait_state(&format!("u{index}"), v1::State::Exited);
    }
    for index in 0..8 {
        assert_eq!(node.cli(&format!("logs u{index} --tail 2")).succeeds(), "40000\nthe end\n");
    }
}

#[test]
fn output_is_echoed_marked_and_masked_and_a_flood_keeps_its_last_lines() {
    let node = Node::with("--echo-lines 5");
    fs::write("/var/scratch/key", "made-up-marker").unwrap();
    let script = r"cat $MOUNTWARDEN_SECRETS/key; printf '\033[2J\nunfinished'; exec sleep 1000";
    node.script("run quiet --secret key=@/var/scratch/key", script).succeeds();
    let echoed = |unit: &str| -> Vec<String> {
        let mark = format!("Output unit={unit} owner=root line=");
        read(Node::LOG).lines().filter_map(|line| Some(line.split_once(&mark)?.1.to_owned())).collect()
    };
    wait_until("the unfinished line", || echoed("quiet").len() == 2);
    assert_eq!(echoed("quiet"), [r#""**************\u{1b}[2J""#, r#""unfinished""#]);

    let began = Instant::now();
    node.script("run loud", "seq 300000").succeeds();
    node.wait_state("loud", v1::State::Exited);
    node.stop_cleanly("loud");
    wait_until("the last line", || echoed("loud").last().is_some_and(|line| line == r#""300000""#));
    assert!(echoed("loud").len() as u64 <= 5 * (began.elapsed().as_secs() + 1), "{:?}", echoed("loud"));
    assert_contains(read(Node::LOG), "Output skipped unit=loud");
}

#[test]
fn a_reader_of_the_agents_log_that_stalls_holds_nothing_up() {
    let mut node = Node::stopped("");
    let mut agent = Process::capture(&mut node.command("serve --echo-lines 1000"));
    let mut pipe = std::io::BufReader::new(agent.0.stderr.take().unwrap());
    node.supervisor = Some(agent);
    wait_until("the agent", || node.cli("health").code == Some(0));
    node.script("run loud", "while :; do seq 1000; sleep 0.5; done").succeeds();
    wait_until("a full pipe", || rustix::io::ioctl_fionread(pipe.get_ref()).unwrap() > 56_000);
    let volume = node.mount("a", "", "");
    node.crash("a");
    volume.assert_works();
    let mut lines = std::io::BufRead::lines(&mut pipe).take(20_000);
    assert!(lines.any(|line| line.unwrap().ends_with("lines were lost, because no one read this log")));
}
