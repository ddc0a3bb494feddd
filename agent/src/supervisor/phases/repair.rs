//! The step `Repairing`: it gives the new mount to the consumers that hold the dead one.
//!
//! Each consumer has a helper of its own, so that one whose path to the volume hangs delays no other. That consumer
//! is reported as waiting, and is tried again while the unit runs.

use super::pause;
use crate::helper::{Consumers, Held, NewMount, RepairOutcome, Review, TargetPaths, jobs};
use crate::linux::path_bytes::AnyPath;
use crate::linux::{files, host};
use crate::supervisor::record::Record;
use crate::supervisor::unit::Unit;
use crate::unit::{Consumer, Event, RepairReport};
use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use std::time::Duration;

/// The unit takes no binds while it is being repaired, so at first a consumer gets little time.
const FIRST_TRY: Duration = Duration::from_secs(3);
const LATER_TRY: Duration = Duration::from_secs(30);
/// The host gets longer, because it has all of the unit's binds.
const HOST_TRY: Duration = Duration::from_secs(10);
const SURVEY_TIMEOUT: Duration = Duration::from_secs(60);
const PAUSE_BETWEEN_TRIES: Duration = Duration::from_secs(1);
const MAX_HELPERS: usize = 32;
const UNREACHED: &str = "it keeps the dead mount open, as a sandbox like gVisor or Kata does";

/// The result of one pass over the consumers.
struct Round {
    report: RepairReport,
    /// `None` if it is not known which dead mounts are still held.
    still_held: Option<Held>,
}

struct Attempt {
    consumer: Consumer,
    /// `None` if the repair hangs.
    outcome: Option<RepairOutcome>,
}

pub async fn repair(unit: &Unit, record: &Record) -> Result<Event> {
    // A repair replaces the binds too.
    let _lock = unit.lock_binds().await;
    let Round { mut report, still_held } = match run_round(unit, record, None).await {
        Ok(round) => round,
        Err(error) => {
            // Any path may have been hidden by a nested mount.
            pause::resume(unit, vec![AnyPath("/".into())]).await;
            let report =
                RepairReport { failures: vec![format!("any consumer: {error:#}")], ..Default::default() };
            Round { report, still_held: None }
        }
    };
    finish(unit, record, still_held).await?;
    report.followed_pause = record.status.pause_limit(&record.spec).is_some();
    if host::is_container_mode() {
        report.failures.push("every pod that has it: the agent lacks the host's PID namespace".to_owned());
    }
    Ok(Event::Repaired(report))
}

/// Runs as a part of `Running`, until no consumer is waiting, and no pin keeps a stand-in from exiting.
pub async fn retry_waiting(unit: &Unit, record: &Record) -> Result<()> {
    let mut last = record.status.repair.clone();
    while let Some(earlier) = last.filter(|report| !report.waiting.is_empty()) {
        let Round { report, still_held } = run_round(unit, record, Some(earlier)).await?;
        finish(unit, record, still_held).await?;
        unit.apply(Event::Repaired(report.clone()));
        last = Some(report);
        tokio::time::sleep(PAUSE_BETWEEN_TRIES).await;
    }
    let paths = unit.target_paths()?;
    while unit.read(|now| !now.status.stand_ins.is_empty()) && !files::list(&paths.pins).is_empty() {
        tokio::time::sleep(unit.env().settings().probe_interval).await;
        finish(unit, record, review(unit, &paths).await.ok().map(|review| review.held)).await?;
    }
    Ok(())
}

/// Repairs every consumer, or only those that an `earlier` round left waiting.
async fn run_round(unit: &Unit, record: &Record, earlier: Option<RepairReport>) -> Result<Round> {
    let keeper = unit.env().keeper();
    let paths = unit.target_paths()?;
    let mount = record.status.mount.context("the unit has no mount")?;
    let is_due = |consumer: &Consumer| {
        earlier.as_ref().is_none_or(|report| report.waiting.iter().any(|other| other.inode == consumer.inode))
    };
    let time = if earlier.is_some() { LATER_TRY } else { FIRST_TRY };
    let find = unit.ask(jobs::FindConsumers { paths: paths.clone(), mount });
    let Consumers { new_mount, host, mut others, covered } = keeper.within(SURVEY_TIMEOUT, find).await?;
    others.retain(is_due);

    // The host comes first, because propagation carries its repair to others.
    let mut attempts = Vec::new();
    if let Some(host) = host.filter(is_due) {
        attempts.push(attempt(unit, &paths, &new_mount, host, time.max(HOST_TRY)).await);
    }
    let repairs = stream::iter(others).map(|consumer| attempt(unit, &paths, &new_mount, consumer, time));
    attempts.extend(repairs.buffer_unordered(MAX_HELPERS).collect::<Vec<_>>().await);

    if earlier.is_none() {
        pause::resume(unit, covered).await;
    }

    let mut report = RepairReport { waiting: Vec::new(), ..earlier.clone().unwrap_or_default() };
    let (still_held, mut unreached) = match review(unit, &paths).await {
        Ok(Review { held, unreached }) => (Some(held), unreached),
        Err(error) => {
            report.failures.push(format!("any consumer, since the repair could not be checked: {error:#}"));
            (None, Vec::new())
        }
    };
    unreached.retain(is_due);
    add_to_report(&mut report, attempts, unreached);
    Ok(Round { report, still_held })
}

async fn review(unit: &Unit, paths: &TargetPaths) -> Result<Review> {
    let served = unit.read(|now| now.status.stand_ins.iter().map(|stand_in| stand_in.mount.device).collect());
    unit.env()
        .keeper()
        .within(SURVEY_TIMEOUT, unit.ask(jobs::ReviewRepair { paths: paths.clone(), served }))
        .await
}

/// `unreached` are the consumers that still use the dead mount through a descriptor.
fn add_to_report(report: &mut RepairReport, attempts: Vec<Attempt>, mut unreached: Vec<Consumer>) {
    for Attempt { consumer, outcome } in attempts {
        let is_same = |other: &Consumer| other.inode == consumer.inode;
        match outcome {
            Some(RepairOutcome::Repaired) => report.repaired += u32::from(!unreached.iter().any(is_same)),
            Some(RepairOutcome::Untouched) => {}
            Some(RepairOutcome::Failed(why)) => {
                unreached.retain(|other| !is_same(other));
                report.failures.push(why);
            }
            None => {
                unreached.retain(|other| !is_same(other));
                report.waiting.push(consumer);
            }
        }
    }
    report.failures.extend(unreached.iter().map(|consumer| format!("{}: {UNREACHED}", consumer.label)));
}

async fn attempt(
    unit: &Unit,
    paths: &TargetPaths,
    new_mount: &NewMount,
    consumer: Consumer,
    time: Duration,
) -> Attempt {
    let keeper = unit.env().keeper();
    let job = jobs::RepairConsumer {
        paths: paths.clone(),
        new_mount: new_mount.clone(),
        consumer: consumer.clone(),
    };
    let result = keeper.fair_timeout(time, keeper.ask((unit.id(), consumer.inode), job)).await;
    let failed = |error| RepairOutcome::Failed(format!("{}: {error:#}", consumer.label));
    let outcome = result.map(|result| result.unwrap_or_else(failed));
    Attempt { consumer, outcome }
}

async fn finish(unit: &Unit, record: &Record, still_held: Option<Held>) -> Result<()> {
    if let Err(error) = unit.ask(jobs::FinishRestart { paths: unit.target_paths()?, still_held }).await {
        tracing::error!(unit = %record.log_name(), "{error:#}");
    }
    Ok(())
}
