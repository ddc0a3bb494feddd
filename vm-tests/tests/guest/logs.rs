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
