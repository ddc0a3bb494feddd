//! `serve` as the first process of a PID namespace, as in a Talos extension's container.
//!
//! When PID 1 ends, the kernel kills every daemon. So PID 1 does nothing that can fail. It reaps orphans, runs the
//! same command as its child, and restarts that child after a crash.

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
    let mut supervisor = spawn()?;
    let mut is_ending = false;
    loop {
        match signals.wait() {
            Ok(Signal::SIGCHLD) | Err(Errno::EINTR) => {}
            signal => {
                is_ending = true;
                let _ = kill(supervisor, signal?);
            }
        }
        let Reaped { supervisor_status: Some(status), has_children } = reap(supervisor) else { continue };
        // A supervisor that refuses its settings would refuse them again.
        if is_ending || !has_children && status.exit_status().is_some_and(|code| code != 0) {
            let code = status.exit_status().and_then(|code| u8::try_from(code).ok());
            return Ok(code.map_or(ExitCode::FAILURE, ExitCode::from));
        }
        supervisor = respawn();
    }
}

struct Reaped {
    /// `None` unless the supervisor has just ended.
    supervisor_status: Option<WaitStatus>,
    has_children: bool,
}

/// Reaps every child that has exited.
fn reap(supervisor: Pid) -> Reaped {
    let mut ended = None;
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) if pid.as_raw_pid() == supervisor.as_raw() => ended = Some(status),
            Ok(Some(_)) => {}
            none => return Reaped { supervisor_status: ended, has_children: none.is_ok() },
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
