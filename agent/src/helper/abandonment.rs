//! Ends a helper that the supervisor no longer waits for.

use crate::linux::sys;
use anyhow::{Result, ensure};
use nix::sys::signal::{SigSet, Signal};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

/// Fails if the supervisor has hung up. A helper that was abandoned while blocked must not mount anything later.
pub fn ensure_wanted(supervisor: &UnixStream) -> Result<()> {
    let hung_up = poll(&mut [PollFd::new(supervisor, PollFlags::RDHUP)], Some(&Timespec::default()))?;
    ensure!(hung_up == 0, "the supervisor stopped waiting");
    Ok(())
}

/// Has the kernel kill this process if the supervisor hangs up during `work`, even in a call that hangs.
pub fn killably<T>(supervisor: &UnixStream, work: impl FnOnce() -> Result<T>) -> Result<T> {
    sys::signal_on_input(supervisor.as_fd())?;
    hangup().thread_unblock()?;
    let result = ensure_wanted(supervisor).and_then(|()| work());
    // A long reply raises the same signal.
    hangup().thread_block()?;
    result
}

/// Defers the kill until `work` is done. Call it only from within `killably`.
pub fn uninterruptibly<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    hangup().thread_block()?;
    let result = work();
    hangup().thread_unblock()?;
    result
}

fn hangup() -> SigSet {
    Signal::SIGIO.into()
}

/// Returns when the mount table has changed, and fails when the supervisor has stopped waiting.
pub fn await_table_change(table: &std::fs::File, supervisor: &UnixStream) -> Result<()> {
    let mut waits = [PollFd::new(table, PollFlags::PRI), PollFd::new(supervisor, PollFlags::RDHUP)];
    rustix::io::retry_on_intr(|| poll(&mut waits, None))?;
    ensure_wanted(supervisor)
}
