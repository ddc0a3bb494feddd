//! The faults that a test can trigger in the running test daemon.

use crate::log;
use nix::sys::signal::{Signal, raise};
use std::hint::black_box;
use std::path::Path;
use std::thread::{park, spawn};

/// Runs on the thread that serves requests, after the reply to the request that triggered the fault.
#[expect(clippy::exit, reason = "a crash is the point")]
pub fn carry_out(order: &str, target: &Path) {
    let (verb, number) = order.split_once('=').unwrap_or((order, "0"));
    let number: i32 = number.parse().unwrap_or(0);
    match verb {
        "exit" => std::process::exit(number),
        "unmount-and-exit" => {
            crate::unmount_own(target);
            std::process::exit(number)
        }
        "unmount" => crate::unmount_own(target),
        "unmount-and-exit-later" => {
            crate::unmount_own(target);
            std::thread::sleep(std::time::Duration::from_secs(1));
            std::process::exit(number)
        }
        // Rust's own handler catches the first SIGSEGV.
        "segv" => (0..2).for_each(|_| _ = raise(Signal::SIGSEGV)),
        "freeze" => freeze(),
        "spin" => _ = spawn(spin),
        "hold" => std::mem::forget(mebibytes(number)),
        "eat" => _ = spawn(eat),
        "eat-immune" => {
            spawn(|| {
                // Set the score on each pass, in case another process resets it.
                loop {
                    let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");
                    std::mem::forget(mebibytes(1));
                }
            });
        }
        "flood" => _ = spawn(move || flood(number)),
        _ => log(&format!("unknown order {order}")),
    }
}

pub fn freeze() -> ! {
    loop {
        park();
    }
}

fn spin() {
    loop {
        black_box(());
    }
}

fn eat() {
    loop {
        std::mem::forget(mebibytes(1));
    }
}

fn mebibytes(count: i32) -> Vec<u8> {
    black_box(vec![1; usize::try_from(count).unwrap_or(0) << 20])
}

fn flood(mebibytes: i32) {
    let block = [&"x".repeat(127), "\n"].concat().repeat(512);
    (0..mebibytes * 16).for_each(|_| log(block.trim_end()));
    // Report through a file, because a full log would lose a line.
    let _ = std::fs::write(format!("/run/flooded-{}", std::process::id()), "");
}
