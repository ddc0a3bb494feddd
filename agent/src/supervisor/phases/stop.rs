//! The steps of a graceful stop, in their order: `Unbinding`, `Flushing`, `Unmounting`, `AwaitingExit` and
//! `Terminating`.

use super::context::StepContext;
use crate::helper::jobs;
use crate::supervisor::env::shortage::retry_in_shortage;
use crate::supervisor::record::Record;
use crate::supervisor::runs::{Run, command_limits};
use crate::supervisor::unit::{STUCK_AFTER, Unit};
use crate::unit::{Cause, Event};
use anyhow::{Result, bail, ensure};
use std::time::Duration;
use tokio::time::sleep;

const MAX_NAMED_HOLDERS: usize = 10;
/// A probe that was under way at the unmount holds the mount for less than this.
const PROBE_TIME: Duration = Duration::from_millis(500);

/// Gives up on `work` that would hold up a stop.
pub async fn promptly<T>(unit: &Unit, work: impl Future<Output = Result<T>>) -> Result<T> {
    let out_of_time = async { tokio::join!(sleep(STUCK_AFTER), unit.deadlines().until_terminate()) };
    tokio::select! {
        biased;
        result = unit.env().keeper().within(STUCK_AFTER, work) => result,
        _ = out_of_time => bail!("it took too long"),
    }
}

pub async fn unbind(unit: &Unit, record: &Record) -> Result<Event> {
    let _lock = unit.lock_binds().await;
    let binds = unit.read(|now| now.status.binds.clone());
    unit.ask(jobs::RemoveBinds { paths: unit.target_paths()?, mount: record.status.mount, binds }).await?;
    Ok(Event::Done)
}

pub async fn flush(context: &StepContext, record: &Record) -> Result<Event> {
    let unit = context.unit();
    let daemon = Run::of(unit.env(), record)?;
    let command = daemon.flush();
    let is_crash = |cause: &Cause| cause.is_crash() && record.spec.has_daemon();
    // If the daemon crashes, a command that waits for its uploads would wait for the whole grace period.
    let crash = async {
        match daemon.ended().await {
            cause if is_crash(&cause) => cause,
            _ => std::future::pending().await,
        }
    };
    let event = tokio::select! {
        cause = crash => Event::Ended(cause),
        cause = run_flush_command(unit, record, &command) => match cause? {
            Cause::Exited(0) => Event::Done,
            _ if context.source().ignores_flush_failure(&record.spec) => Event::Done,
            // A command that talks to the daemon may be the first to notice its death.
            cause => match daemon.recent_cause().await.filter(is_crash) {
                Some(crash) => Event::Ended(crash),
                None => Event::Failed(cause.to_string()),
            },
        },
        () = unit.deadlines().until_terminate() => Event::Failed("did not finish in the grace period".to_owned()),
    };
    // The command may hold the mount. The phase `Killing` removes its cgroup.
    command.kill().await?;
    Ok(event)
}

/// Runs the command again if a death of the agent may have cut it short, or has lost its exit status.
async fn run_flush_command(unit: &Unit, record: &Record, command: &Run<'_>) -> Result<Cause> {
    let limits = command_limits(unit.env(), record);
    let mut is_from_earlier_agent = command.has_begun();
    loop {
        let cause = command.execute(record, &record.spec.stop.flush, &limits, None).await?;
        if cause == Cause::Exited(0) || cause != Cause::Unknown && !is_from_earlier_agent {
            return Ok(cause);
        }
        is_from_earlier_agent = false;
        command.remove().await?;
    }
}

pub async fn unmount(context: &StepContext, record: &Record) -> Result<Event> {
    let unit = context.unit();
    let connection = context.connection();
    if let Some(mount) = record.status.mount {
        connection
            .open(mount, unit.ask(jobs::Unmount { target: unit.target_paths()?.target, mount }))
            .await?;
    }
    if record.status.flushed && connection.is_in_use().await == Some(true) {
        sleep(PROBE_TIME).await;
        ensure!(
            connection.is_in_use().await != Some(true),
            "something still held the mount, and could write after the flush"
        );
    }
    Ok(Event::Done)
}

pub async fn await_exit(context: &StepContext, record: &Record) -> Result<Event> {
    let unit = context.unit();
    let run = Run::of(unit.env(), record)?;
    if context.source().holds_device(&record.spec)
        && let Some(holders) = name_holders(context, record).await
    {
        return Ok(Event::Failed(format!("the device is still mounted by {holders}")));
    }
    let has_daemon = run.is_populated().await;
    tokio::select! {
        biased;
        cause = run.ended() => return Ok(Event::Ended(cause)),
        () = unit.deadlines().until_terminate(), if has_daemon => {}
    }
    let mut why = "the daemon did not leave after the unmount and was signalled".to_owned();
    if let Some(holders) = name_holders(context, record).await {
        why += &format!("; the mount was still held by {holders}");
    }
    Ok(Event::Failed(why))
}

async fn name_holders(context: &StepContext, record: &Record) -> Option<String> {
    // Once nothing uses the connection, its device number may be another volume's.
    if context.connection().is_in_use().await == Some(false) {
        return None;
    }
    let job = jobs::FindHolders { device: record.status.mount?.device };
    let mut holders = promptly(context.unit(), context.unit().ask(job)).await.ok()?;
    holders.truncate(MAX_NAMED_HOLDERS);
    (!holders.is_empty()).then(|| holders.join(", "))
}

pub async fn terminate(context: &StepContext, record: &Record) -> Result<Event> {
    let unit = context.unit();
    let run = Run::of(unit.env(), record)?;
    // The stop may arrive before the keeper has spawned the process.
    unit.env().keeper().catch_up().await;
    let signal = context.source().stop_signal(&record.spec);
    retry_in_shortage(|| run.cgroup().signal(signal)).await?;
    Ok(tokio::select! {
        biased;
        cause = run.ended() => Event::Ended(cause),
        () = unit.deadlines().until_kill() => Event::Failed("it was killed when the grace period ended".to_owned()),
    })
}
