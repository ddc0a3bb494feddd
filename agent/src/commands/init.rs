//! `serve` as the first process of a PID namespace, as in a Talos extension's container.
//!
//! When that process ends, the kernel kills every daemon. So it does nothing that can fail: it reaps
//! orphans, and runs the same command as its child, again whenever that has crashed.

use crate::linux::host::OWN_BINARY;
use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;
use rustix::process::{WaitOptions, WaitStatus, wait};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

const RESPAWN_DELAY: Duration = Duration::from_millis(500);

pub fn run() -> Result<ExitCode> {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGCHLD]);
    signals.thread_block()?;
    let (mut supervisor, mut is_ending) = (spawn()?, false);
    loop {
        match signals.wait() {
            Ok(Signal::SIGCHLD) | Err(Errno::EINTR) => {}
            signal => {
                is_ending = true;
                let _ = kill(supervisor, signal?);
            }
        }
        let (Some(status), has_orphans) = reap(supervisor) else { continue };
        // A supervisor that refuses its settings would refuse them again.
        if is_ending || !has_orphans && status.exit_status().is_some_and(|code| code != 0) {
            let code = status.exit_status().and_then(|code| u8::try_from(code).ok());
            return Ok(code.map_or(ExitCode::FAILURE, ExitCode::from));
        }
        supervisor = respawn();
    }
}

/// Returns the supervisor's status if it has ended, and whether any child is left.
fn reap(supervisor: Pid) -> (Option<WaitStatus>, bool) {
    let mut ended = None;
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) if pid.as_raw_pid() == supervisor.as_raw() => ended = Some(status),
            Ok(Some(_)) => {}
            none => return (ended, none.is_ok()),
        }
    }
}

fn respawn() -> Pid {
    loop {
        std::thread::sleep(RESPAWN_DELAY);
        super::print_error("mountwarden: the supervisor has ended; starting another");
        match spawn() {
            Ok(pid) => return pid,
            Err(error) => super::print_error(&format!("mountwarden: {error:#}")),
        }
    }
}

fn spawn() -> Result<Pid> {
    let child = Command::new(OWN_BINARY).arg0("mountwarden").args(std::env::args_os().skip(1)).spawn();
    Ok(Pid::from_raw(child.context("cannot start the supervisor")?.id().try_into()?))
}
