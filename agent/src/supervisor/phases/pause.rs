//! Keeps open files working from one run to the next: it has the keeper hold the daemon's connection, and starts,
//! resumes and ends the stand-ins.
//!
//! Whatever fails here, the connection is closed, and callers get the errors of a dead mount.

use crate::helper::jobs;
use crate::linux::path_bytes::AnyPath;
use crate::linux::{fuse, packets};
use crate::protocol::stand_in::Successor;
use crate::supervisor::record::Record;
use crate::supervisor::runs::{Run, StandInRun};
use crate::supervisor::unit::Unit;
use crate::unit::{Cause, DEFAULT_PAUSE_LIMIT, Event, Health, PauseReport, StandIn, Wanted};
use anyhow::{Context, Result, ensure};
use futures_util::future::{FutureExt, join_all, select_all};
use std::convert::Infallible;
use std::os::fd::AsFd;
use std::time::{Duration, SystemTime};
use tokio::time::{sleep, timeout};

/// Each is there for a file that was opened in its run and is still open.
const MAX_STAND_INS: usize = 64;
/// A killed process that takes longer is waiting for its own mount, which the stand-in must answer first.
const EXIT_TIME: Duration = Duration::from_millis(250);
const BEGIN_TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_TIMEOUT: Duration = Duration::from_secs(3);
/// A stand-in keeps its own deadline. One that is this late is frozen.
const OVERDUE: Duration = Duration::from_secs(5);

/// Whether the keeper or a stand-in may have a connection of the unit's.
pub fn concerns(record: &Record) -> bool {
    let status = &record.status;
    record.spec.restart.keep_open_files.is_some()
        || status.replaced_run.is_some()
        || !status.stand_ins.is_empty()
}

/// Has the keeper hold copies of the daemon's descriptors, unless it does already.
pub async fn keep_connection(unit: &Unit, record: &Record) -> Result<()> {
    let keeper = unit.env().keeper();
    let limit = unit.read(|now| now.status.pause_limit(&now.spec));
    let (Some(limit), Some(run)) = (limit, record.cgroup.clone()) else { return Ok(()) };
    if keeper.keeps(&run).await {
        return Ok(());
    }
    let (ours, theirs) = packets::pair()?;
    unit.ask_with(jobs::CopyConnection { run: run.clone() }, Some(theirs.as_fd())).await?;
    keeper.keep(&run, limit, ours.as_fd()).await
}

/// A part of `Running`. It takes new copies when the keeper dies, and when the old ones may hide a crash.
pub async fn keep_connection_always(unit: &Unit, record: &Record) -> Infallible {
    let keeper = unit.env().keeper();
    let mut keepers = keeper.replacements();
    let descriptors = || record.cgroup.as_ref()?.fuse_descriptors().ok().map(Vec::from_iter);
    loop {
        if let Err(error) = keep_connection(unit, record).await {
            tracing::warn!(unit = %record.log_name(), "a crash would break its open files: {error:#}");
        }
        let copied = descriptors().unwrap_or_default();
        // A run may have a second connection, such as that of a mount below its own. Its crash then looks like a hang.
        let may_have_crashed = async {
            loop {
                unit.wait_until(|status| status.health == Health::Unresponsive).await;
                if descriptors()
                    .is_some_and(|now| !now.is_empty() && copied.iter().any(|old| !now.contains(old)))
                {
                    return;
                }
                sleep(unit.env().settings().probe_interval).await;
            }
        };
        tokio::select! {
            _ = keepers.changed() => {}
            () = may_have_crashed => release(unit, record).await,
        }
    }
}

/// Has the keeper close its copies.
pub async fn release(unit: &Unit, record: &Record) {
    if let Some(run) = &record.cgroup {
        // A keeper that has died has closed them too.
        let _ = unit.env().keeper().release(run, None).await;
    }
}

/// Runs a step that uses the new mount. If its daemon crashes, the step would hang on the kept connection.
pub async fn unless_crashed(
    unit: &Unit,
    record: &Record,
    step: impl Future<Output = Result<Event>>,
) -> Result<Event> {
    if record.spec.restart.keep_open_files.is_none() {
        return step.await;
    }
    let run = Run::of(unit.env(), record)?;
    let crash = run.ended().map(|cause| (cause != Cause::Exited(0)).then_some(cause));
    tokio::select! {
        result = step => result,
        Some(cause) = crash => Ok(Event::Ended(cause)),
    }
}

/// A part of `Killing`: gives the connection to a stand-in, or else closes it. Returns whether a stand-in has it.
pub async fn begin(unit: &Unit, record: &Record, daemon: &Run<'_>) -> bool {
    let status = &record.status;
    let keeper = unit.env().keeper();
    let is_listed = || unit.read(|now| now.status.stand_ins.iter().any(|known| known.run == status.run));
    if is_listed() {
        return true;
    }
    let process = StandInRun::of(unit.env(), record, status.run);
    if status.pauses(&record.spec) {
        match keeper.within(BEGIN_TIMEOUT, hand_over(unit, record, daemon, &process)).await {
            Ok(stand_in) => unit.apply(Event::Paused(stand_in)),
            Err(error) => {
                let report = PauseReport { ended_at: Some(SystemTime::now()), ..PauseReport::default() };
                unit.apply(Event::StandInGone {
                    run: status.run,
                    report: Some(report.given_up(format!("{error:#}"))),
                });
            }
        }
    }
    if is_listed() {
        return true;
    }
    release(unit, record).await;
    if process.run().has_begun() {
        let _ = unit.report_if_stuck("a stand-in remains after SIGKILL", process.remove()).await;
    }
    false
}

async fn hand_over(
    unit: &Unit,
    record: &Record,
    daemon: &Run<'_>,
    process: &StandInRun<'_>,
) -> Result<StandIn> {
    let status = &record.status;
    let (mount, limit) =
        status.mount.zip(status.pause_limit(&record.spec)).context("the unit has no mount")?;
    ensure!(status.stand_ins.len() < MAX_STAND_INS, "{MAX_STAND_INS} earlier runs still have open files");
    if unit.env().keeper().keeps(daemon.cgroup()).await {
        process.spawn(record).await?;
        let _ = timeout(EXIT_TIME, daemon.until_empty()).await;
        process.begin(record, daemon.cgroup(), mount, limit).await?;
    } else {
        // An earlier agent may have handed it over, and died before it recorded that.
        ensure!(
            process.run().is_populated().await,
            "the agent was down, and no longer had the daemon's connection"
        );
    }
    Ok(StandIn { run: status.run, mount, began: SystemTime::now(), is_waiting: true })
}

/// A part of `Repairing`: has every stand-in serve from the new mount.
pub async fn resume(unit: &Unit, covered: Vec<AnyPath>) {
    let record = unit.record();
    let Some((target, mount)) = record.target.clone().zip(record.status.mount) else { return };
    let successor = Successor { target, mount, covered };
    let resumes =
        record.status.stand_ins.iter().map(|stand_in| resume_one(unit, &record, *stand_in, &successor));
    let report = join_all(resumes).await.into_iter().flatten().reduce(PauseReport::merge);
    if let Some(report) = report.filter(|_| unit.read(|now| now.status.is_paused())) {
        unit.apply(Event::Unpaused(PauseReport { ended_at: Some(SystemTime::now()), ..report }));
    }
}

async fn resume_one(
    unit: &Unit,
    record: &Record,
    stand_in: StandIn,
    successor: &Successor,
) -> Option<PauseReport> {
    let process = StandInRun::of(unit.env(), record, stand_in.run);
    let resumed = async {
        let replies = process.resume(successor)?;
        timeout(
            if stand_in.is_waiting { limit(record) + OVERDUE * 2 } else { REPLY_TIMEOUT },
            replies.next(),
        )
        .await??;
        let _ = timeout(REPLY_TIMEOUT, replies.next()).await;
        anyhow::Ok(())
    };
    match resumed.await {
        Ok(()) => {
            let report = process.report();
            Some(PauseReport {
                length: if stand_in.is_waiting { report.length } else { Duration::ZERO },
                ..report
            })
        }
        Err(_) if stand_in.is_waiting => {
            let _ = timeout(REPLY_TIMEOUT, process.dismiss()).await;
            let _ = process.run().kill().await;
            // `tend` reports why.
            unit.wait_until(|status| !status.stand_ins.contains(&stand_in)).await;
            None
        }
        Err(_) => None,
    }
}

/// Call this before each step. A stop must not find the mount busy with a stand-in's files.
pub async fn await_dismissal(unit: &Unit, record: &Record) {
    if record.status.wanted != Wanted::Up {
        release(unit, record).await;
    }
    let all_gone = unit.wait_until(|status| status.stand_ins.is_empty() || !status.dismisses_stand_ins());
    // A stand-in that waits for a hung daemon cannot end before that daemon does.
    if record.cgroup.is_some() {
        let _ = timeout(REPLY_TIMEOUT, all_gone).await;
    } else {
        unit.report_if_stuck("a stand-in remains after SIGKILL", all_gone).await;
    }
}

/// Runs beside each step. It removes the stand-ins that have exited, are overdue, or are no longer wanted.
pub async fn tend(unit: &Unit) -> Infallible {
    loop {
        let record = unit.wait_until(|status| !status.stand_ins.is_empty()).await;
        let stand_ins = &record.status.stand_ins;
        if record.status.dismisses_stand_ins() {
            join_all(stand_ins.iter().map(|stand_in| end(unit, *stand_in))).await;
            continue;
        }
        let dues = stand_ins.iter().map(|stand_in| until_due(unit, &record, *stand_in).boxed());
        tokio::select! {
            biased;
            _ = unit.wait_until(|status| status.stand_ins != *stand_ins || status.dismisses_stand_ins()) => {}
            stand_in = select_all(dues).map(|(stand_in, ..)| stand_in) => end(unit, stand_in).await,
        }
    }
}

async fn until_due(unit: &Unit, record: &Record, stand_in: StandIn) -> StandIn {
    let process = StandInRun::of(unit.env(), record, stand_in.run);
    let is_frozen = async {
        sleep((limit(record) + OVERDUE).saturating_sub(stand_in.began.elapsed().unwrap_or_default())).await;
        // An earlier agent may have resumed it, and died before it recorded that.
        process.report().length.is_zero()
    };
    tokio::select! {
        _ = process.run().ended() => {}
        true = is_frozen, if stand_in.is_waiting => {}
    }
    stand_in
}

async fn end(unit: &Unit, stand_in: StandIn) {
    let record = unit.record();
    let process = StandInRun::of(unit.env(), &record, stand_in.run);
    let is_dismissed = record.status.dismisses_stand_ins();
    let cause = if is_dismissed { None } else { process.run().recent_cause().await };
    if process.run().is_populated().await {
        // Only a waiting stand-in pins its mount. Another's device number may have been reused.
        if stand_in.is_waiting {
            let _ = fuse::Connection::open(stand_in.mount.device).and_then(|connection| connection.abort());
        }
        let _ = timeout(REPLY_TIMEOUT / 3, process.dismiss()).await;
    }
    let problem = match &cause {
        _ if is_dismissed => "the unit was stopped, or has failed".to_owned(),
        Some(cause) if cause.is_crash() => format!("the stand-in {cause}"),
        _ => format!("the daemon was not back within {}", humantime::format_duration(limit(&record))),
    };
    let length =
        if stand_in.is_waiting { stand_in.began.elapsed().unwrap_or_default() } else { Duration::ZERO };
    let last = process.report();
    let broken = if stand_in.is_waiting { last.broken } else { 0 };
    let report = PauseReport { length, broken, ended_at: Some(SystemTime::now()), ..last }.given_up(problem);
    if let Err(error) = process.remove().await {
        tracing::error!(unit = %record.log_name(), "{error:#}");
        return sleep(REPLY_TIMEOUT).await;
    }
    let has_broken_callers = stand_in.is_waiting || cause.is_some_and(|cause| cause.is_crash());
    unit.apply(Event::StandInGone { run: stand_in.run, report: has_broken_callers.then_some(report) });
}

fn limit(record: &Record) -> Duration {
    record.spec.restart.keep_open_files.unwrap_or(DEFAULT_PAUSE_LIMIT)
}
