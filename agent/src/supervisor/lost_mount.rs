//! Finds out why a mount has gone from its target: someone unmounted it, or its daemon is failing.
//!
//! Many daemons unmount first, and exit later. So the agent waits for the daemon before it decides, and
//! meanwhile keeps the binds and guards the bare target.

use super::Record;
use super::run::Run;
use super::supervised::Supervised;
use crate::helper::{Job, ProbeResult};
use crate::unit::{Cause, Event, Health, Target};
use std::sync::Arc;
use std::time::Duration;

/// A daemon that still serves after this time has only lost its target.
const EXIT_TIME: Duration = Duration::from_secs(5);
const UNDECIDED: &str = "its mount has gone, and the agent waits to see whether its daemon fails";

impl Supervised {
    pub(super) async fn explain_lost_mount(self: &Arc<Self>, record: &Record, run: &Run<'_>) -> Cause {
        if let Some(crash) = run.explain().await.filter(Cause::is_crash) {
            return crash;
        }
        if !record.spec.has_daemon() {
            return Cause::Unmounted;
        }
        // A service's driver is known to unmount, and to remove the target at once, so that gets no guard.
        if record.spec.is_service() {
            let ending = self.node().keeper.timeout(EXIT_TIME, run.ended()).await;
            return ending.filter(Cause::is_error_exit).unwrap_or(Cause::Unmounted);
        }
        let (keeper, journal) = (&self.node().keeper, self.node().data_dir.guard(record.id));
        if run.is_populated().await {
            self.apply(Event::Checked(Health::Degraded(UNDECIDED.to_owned())));
            if let Some(directory) = record.target.clone().filter(|_| record.spec.target != Target::Chosen) {
                // It fails if whoever unmounted has removed the directory too.
                let _ = keeper
                    .timeout(EXIT_TIME, self.ask::<()>(Job::Guard { directory, journal: journal.clone() }))
                    .await;
            }
        }
        let cause = self.await_verdict(record, run).await;
        if cause == Cause::Unmounted && journal.exists() {
            // The unit's release tries again.
            let _ = keeper.timeout(EXIT_TIME, self.ask::<bool>(Job::Unguard { journal })).await;
        }
        cause
    }

    async fn await_verdict(&self, record: &Record, run: &Run<'_>) -> Cause {
        let keeper = &self.node().keeper;
        let ending = keeper.timeout(EXIT_TIME, run.ended()).await;
        if let Some(crash) = ending.clone().filter(Cause::is_crash) {
            return crash;
        }
        // An unmount from outside leaves the binds alive, and no one outside knows a chosen target.
        let bind = self.probe_a_bind().await;
        let is_leaving = match bind {
            Some(ProbeResult::Alive(_)) => false,
            Some(ProbeResult::Gone) => record.spec.owns_target(),
            Some(ProbeResult::Dead | ProbeResult::Obstructed(_)) | None => true,
        };
        let otherwise = if bind == Some(ProbeResult::Dead) { Cause::DeadMount } else { Cause::Unmounted };
        match ending {
            _ if !is_leaving => Cause::Unmounted,
            Some(cause) => cause,
            // It may be finishing its uploads.
            None => keeper.timeout(record.spec.grace(), run.ended()).await.unwrap_or(otherwise),
        }
    }

    /// `Gone` if no bind is in place, and `None` if the first that is gives no answer.
    async fn probe_a_bind(&self) -> Option<ProbeResult> {
        for bound in self.read(|record| record.status.binds.clone()) {
            let Some(mount) = bound.mount else { continue };
            let probe = self.ask(Job::Probe { target: bound.path, mount, caller_may_unmount: false });
            let answer = self.node().keeper.timeout(self.node().settings.probe_timeout, probe).await?.ok()?;
            if matches!(answer, ProbeResult::Dead | ProbeResult::Alive(_)) {
                return Some(answer);
            }
        }
        Some(ProbeResult::Gone)
    }
}
