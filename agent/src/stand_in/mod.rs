//! The stand-in: a process that answers the FUSE connection of a daemon that has died.
//!
//! Until the next run has mounted, it holds callers' requests. After that it serves the files that were open for
//! reading from the same paths of the new mount. A call that would change something gets ESTALE, on which the kernel
//! looks up its path again and finds the new mount. The stand-in exits when the kernel ends the connection. If it
//! fails or is killed, its callers get the errors of a dead mount.
//!
//! | module | job |
//! |---|---|
//! | `dispatch` | The main thread. It never waits for a file system |
//! | `pause` | The thread that learns what was open, holds requests, and writes the report |
//! | `old_mount` | Turns the kernel's node IDs into paths |
//! | `server` | The threads that answer from the new mount |
//! | `redirects` | Which calls by path are sent on to the new mount |
//! | `new_mount`, `listing`, `caller` | Files, folders and identities on the new mount |
//! | `nodes` | What is known of each node |
//! | `connection`, `wire`, `orders` | The FUSE device and its messages; the supervisor's socket |

mod caller;
mod connection;
mod dispatch;
mod listing;
mod new_mount;
mod nodes;
mod old_mount;
mod orders;
mod pause;
mod redirects;
mod server;
mod wire;

use crate::linux::{packets, process};
use crate::protocol::stand_in::{Handover, NAME, Order, Work};
use anyhow::{Context, Result, bail};
use connection::Connection;
use dispatch::Dispatcher;
use nix::sys::signal::{SigSet, Signal};
use old_mount::Pin;
use orders::{accept_order, acknowledge, await_input};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

/// A supervisor that died before it gave the order is replaced sooner, or else its stand-in is of no use.
const BEGIN_TIMEOUT: Duration = Duration::from_secs(10);

/// Standard input is the socket on which orders arrive.
pub fn run() -> Result<()> {
    rustix::thread::set_name(&std::ffi::CString::new(NAME)?)?;
    // The kernel sends this to the holder of a lease that someone wants to break.
    SigSet::from(Signal::SIGIO).thread_block()?;
    let (supervisor, work, handover, descriptors) = await_work()?;
    let begun = begin(work, &handover, descriptors);
    acknowledge(&supervisor, begun.as_ref().map(drop));
    drop(supervisor);
    begun?.run()
}

fn await_work() -> Result<(OwnedFd, Work, Handover, Vec<OwnedFd>)> {
    loop {
        await_input(rustix::stdio::stdin(), BEGIN_TIMEOUT)?;
        let Ok((order, supervisor)) = accept_order() else { continue };
        let Order::Begin(work) = order else { bail!("the stand-in never got its connection") };
        await_input(&supervisor, BEGIN_TIMEOUT)?;
        if let Some((handover, descriptors)) = packets::receive(&supervisor)? {
            return Ok((supervisor, work, handover, descriptors));
        }
    }
}

fn begin(work: Work, handover: &Handover, descriptors: Vec<OwnedFd>) -> Result<Dispatcher> {
    let paused_at =
        Instant::now().checked_sub(handover.paused_for).context("the pause began before the boot")?;
    let pin = Pin::take(&work)?;
    let connection = Connection::take_over(descriptors, &work)?;
    let (uid, gid) = pin.only_user().unwrap_or((0, 0));
    process::switch_user(uid, gid)?;
    Dispatcher::start(connection, pin, work, paused_at)
}
