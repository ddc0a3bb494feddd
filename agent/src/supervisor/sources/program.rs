//! A program that the agent runs: a FUSE daemon, a mount helper that exits when it has mounted, or a plain process.

use super::kernel;
use crate::helper::{MountOutcome, jobs};
use crate::supervisor::record::Record;
use crate::supervisor::runs::Run;
use crate::supervisor::unit::Unit;
use crate::unit::{Cause, Event, Program};
use anyhow::{Context, Result};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

pub async fn start(unit: &Unit, record: &Record) -> Result<Event> {
    let run = Run::of(unit.env(), record)?;
    if !spawn(unit, &run, None).await? {
        return Ok(Event::Ended(run.ended().await));
    }
    match record.mount_point() {
        Some(target) => await_mount(unit, record, &run, target).await,
        None => Ok(Event::Ready(None)),
    }
}

/// Returns false if the process died before it was executing.
pub async fn spawn(unit: &Unit, run: &Run<'_>, stdio: Option<OwnedFd>) -> Result<bool> {
    // The limits may have changed while the target was being prepared, so the record is read again.
    let record = unit.record();
    let spec = record.spec_in_force();
    let staged = record.stage.as_ref().and_then(|stage| record.argv_for(&stage.path));
    let argv =
        staged.as_ref().or(spec.program().map(|program| &program.argv)).context("the unit has no program")?;
    run.spawn(&record, argv, &record.limits, stdio).await
}

pub async fn await_mount(unit: &Unit, record: &Record, run: &Run<'_>, target: PathBuf) -> Result<Event> {
    let is_helper = program(record)?.mount_helper;
    let mounted = async {
        if !is_helper {
            unit.env().mount_watcher().while_bare(vec![target.clone()]).await;
        }
        let job = jobs::AwaitMount { target, finished: is_helper, flags: record.forced_flags };
        Ok(match unit.ask(job).await? {
            MountOutcome::Alive(mount) => Event::Ready(Some(mount)),
            MountOutcome::Dead => Event::Ended(run.explain_dead_mount().await),
            MountOutcome::Missing => Event::Ended(Cause::Exited(0)),
        })
    };
    if is_helper {
        return match run.first_process_ended().await {
            // If the helper's exit status was lost, the mount shows whether it succeeded.
            Cause::Exited(0) | Cause::Unknown => mounted.await,
            cause => Ok(Event::Ended(cause)),
        };
    }
    tokio::select! {
        biased;
        cause = run.ended() => Ok(Event::Ended(cause)),
        cause = run.first_process_failed() => Ok(Event::Ended(cause)),
        event = mounted => event,
    }
}

pub async fn watch(unit: &Unit, record: &Record, run: &Run<'_>) -> Event {
    let cause = run.ended().await;
    if record.spec.has_daemon() {
        return Event::Ended(cause);
    }
    // A mount helper's mount may need none of its processes.
    let _ = run.cgroup().kill();
    kernel::watch(unit).await
}

fn program(record: &Record) -> Result<&Program> {
    record.spec.program().context("the unit has no program")
}
