//! The step `Replacing`: it ends a flushed daemon for a planned restart, and leaves its mount and its connection.

use super::pause;
use crate::helper::{Held, jobs};
use crate::linux::sys;
use crate::supervisor::record::Record;
use crate::supervisor::runs::Run;
use crate::supervisor::unit::{STUCK_AFTER, Unit};
use crate::unit::{Cause, Event};
use anyhow::{Context, Result};
use rustix::process::{Signal, pidfd_send_signal};
use std::collections::HashSet;
use std::time::Duration;
use tokio::io::Interest;
use tokio::time::timeout;

/// Some daemons only try to unmount when they are signalled, and go on serving their consumers.
const EXIT_TIME: Duration = Duration::from_secs(10);

/// `Done` if the daemon has left or may be killed, and `Ended` if it had to be killed. After an error it runs on.
pub async fn replace(unit: &Unit, record: &Record, signal: Signal) -> Result<Event> {
    let run = Run::of(unit.env(), record)?;
    let (paths, mount) = (unit.target_paths()?, record.status.mount.context("the unit has no mount")?);
    pause::keep_connection(unit, record).await?;
    let is_flushed = record.spec.flushes_for_restart();
    // Such a daemon loses nothing in a kill. A signalled one may fail the reads that it is serving.
    if is_flushed && record.spec.cache().is_some_and(|cache| !cache.disposable) {
        return Ok(Event::Done);
    }
    let shield = unit.ask(jobs::Shield { paths: paths.clone(), mount });
    if let Err(error) = unit.env().keeper().within(STUCK_AFTER, shield).await {
        pause::release(unit, record).await;
        unit.ask(jobs::Unshield { paths: paths.clone(), mount }).await?;
        unit.ask(jobs::FinishRestart { paths, still_held: Some(Held::default()) }).await?;
        return Err(error);
    }
    let exit = timeout(record.spec.grace().min(EXIT_TIME), end_daemon(&run, signal)).await;
    run.kill().await?;
    unit.ask(jobs::Unshield { paths, mount }).await?;
    Ok(if is_flushed || matches!(exit, Ok(Ok(()))) { Event::Done } else { Event::Ended(Cause::Replaced) })
}

/// Signals only the processes that have the connection. The daemon still needs its others, such as `ssh`.
async fn end_daemon(run: &Run<'_>, signal: Signal) -> Result<()> {
    let pids: HashSet<_> = run.cgroup().fuse_descriptors()?.map(|(pid, _)| pid).collect();
    let processes: Vec<_> = pids.into_iter().filter_map(|pid| run.cgroup().pidfd(pid)).collect();
    // This fails only if the process has just exited.
    processes.iter().for_each(|process| _ = pidfd_send_signal(process, signal));
    for process in processes {
        drop(sys::register(process, Interest::READABLE)?.readable().await?);
    }
    Ok(())
}
