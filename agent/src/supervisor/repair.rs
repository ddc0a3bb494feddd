//! Repairs a unit's consumers after a restart. Each has a helper of its own, so that one whose way to the
//! volume hangs delays no other. That one is reported as waiting, and tried again while the unit runs.

use super::Record;
use super::supervised::Supervised;
use crate::helper::{Found, Held, Job, NewMount, Outcome, Review, TargetPaths};
use crate::linux::host;
use crate::unit::{Consumer, Event, RepairReport};
use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use std::sync::Arc;
use std::time::Duration;

/// The unit takes no binds while it is being repaired, so at first a consumer gets little time.
const FIRST_TRY: Duration = Duration::from_secs(3);
const LATER_TRY: Duration = Duration::from_secs(30);
/// The host has all of the unit's binds.
const HOST_TRY: Duration = Duration::from_secs(10);
const SURVEY_TIMEOUT: Duration = Duration::from_secs(60);
const PAUSE_BETWEEN_TRIES: Duration = Duration::from_secs(1);
const MAX_HELPERS: usize = 32;
const UNREACHED: &str = "it keeps the dead mount open, as a sandbox like gVisor or Kata does";

impl Supervised {
    /// `Repairing`.
    pub(super) async fn repair(&self, record: &Record) -> Result<Event> {
        // The binds are among what it swaps.
        let _turn = self.binding.lock().await;
        let (mut report, held) = self.repair_round(record, None).await.unwrap_or_else(|error| {
            (RepairReport { failures: vec![format!("any consumer: {error:#}")], ..Default::default() }, None)
        });
        self.settle(record, held).await?;
        if host::is_container_mode() {
            report
                .failures
                .push("every pod that has it: the agent lacks the host's PID namespace".to_owned());
        }
        Ok(Event::Repaired(report))
    }

    /// A part of `Running`.
    pub(super) async fn repair_waiting(self: &Arc<Self>, record: &Record) -> Result<()> {
        let mut last = record.status.repair.clone();
        while let Some(earlier) = last.filter(|report| !report.waiting.is_empty()) {
            let (report, held) = self.repair_round(record, Some(earlier)).await?;
            self.settle(record, held).await?;
            self.apply(Event::Repaired(report.clone()));
            last = Some(report);
            tokio::time::sleep(PAUSE_BETWEEN_TRIES).await;
        }
        Ok(())
    }

    /// Repairs every consumer, or those that an `earlier` round left waiting.
    async fn repair_round(
        &self,
        record: &Record,
        earlier: Option<RepairReport>,
    ) -> Result<(RepairReport, Option<Held>)> {
        let (paths, mount) = (self.paths()?, record.status.mount.context("the unit has no mount")?);
        let is_due = |consumer: &Consumer| {
            earlier
                .as_ref()
                .is_none_or(|report| report.waiting.iter().any(|waiting| waiting.inode == consumer.inode))
        };
        let time = if earlier.is_some() { LATER_TRY } else { FIRST_TRY };
        let find = self.ask(Job::FindConsumers { paths: paths.clone(), mount });
        let Found { fresh, host, mut others } = self.within(SURVEY_TIMEOUT, find).await?;
        others.retain(is_due);

        // The host comes first, because propagation carries its swaps to others.
        let mut outcomes = Vec::new();
        if let Some(host) = host.filter(is_due) {
            outcomes.push(self.repair_one(&paths, &fresh, host, time.max(HOST_TRY)).await);
        }
        let repairs = stream::iter(others).map(|consumer| self.repair_one(&paths, &fresh, consumer, time));
        outcomes.extend(repairs.buffer_unordered(MAX_HELPERS).collect::<Vec<_>>().await);

        let mut report = RepairReport { waiting: Vec::new(), ..earlier.clone().unwrap_or_default() };
        let (held, mut unreached) = match self.within(SURVEY_TIMEOUT, self.ask(Job::Review { paths })).await {
            Ok(Review { held, unreached }) => (Some(held), unreached),
            Err(error) => {
                report
                    .failures
                    .push(format!("any consumer, since the repair could not be checked: {error:#}"));
                (None, Vec::new())
            }
        };
        unreached.retain(is_due);
        for (consumer, outcome) in outcomes {
            let is_it = |other: &Consumer| other.inode == consumer.inode;
            match outcome {
                Some(Outcome::Repaired) => report.repaired += u32::from(!unreached.iter().any(is_it)),
                Some(Outcome::Untouched) => {}
                Some(Outcome::Failed(why)) => {
                    unreached.retain(|other| !is_it(other));
                    report.failures.push(why);
                }
                None => {
                    unreached.retain(|other| !is_it(other));
                    report.waiting.push(consumer);
                }
            }
        }
        report.failures.extend(unreached.iter().map(|consumer| format!("{}: {UNREACHED}", consumer.label)));
        Ok((report, held))
    }

    /// The outcome is `None` if the repair hangs.
    async fn repair_one(
        &self,
        paths: &TargetPaths,
        fresh: &NewMount,
        consumer: Consumer,
        time: Duration,
    ) -> (Consumer, Option<Outcome>) {
        let (keeper, subject) = (&self.node().keeper, (self.read(|record| record.id), consumer.inode));
        let job = Job::Repair { paths: paths.clone(), fresh: fresh.clone(), consumer: consumer.clone() };
        let outcome = keeper.timeout(time, keeper.ask(subject, &job)).await;
        let failed = |error| Outcome::Failed(format!("{}: {error:#}", consumer.label));
        let outcome = outcome.map(|outcome| outcome.unwrap_or_else(failed));
        (consumer, outcome)
    }

    async fn settle(&self, record: &Record, still_held: Option<Held>) -> Result<()> {
        if let Err(error) = self.ask::<()>(Job::Settle { paths: self.paths()?, still_held }).await {
            tracing::error!(unit = %record.key.name, "{error:#}");
        }
        Ok(())
    }
}
