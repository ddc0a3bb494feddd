//! Decides why a daemon's mount has gone from its target: someone unmounted it, or the daemon is failing.
//!
//! Many daemons unmount first, and exit later. So the agent waits for the daemon before it decides. Meanwhile it
//! keeps the binds, and guards the bare target.

use crate::helper::{Presence, ProbeResult, jobs};
use crate::supervisor::record::Record;
use crate::supervisor::runs::Run;
use crate::supervisor::unit::Unit;
use crate::unit::{Cause, Event, Health, Target};
use std::time::Duration;

/// A daemon that still serves after this time has only lost its target.
const EXIT_TIME: Duration = Duration::from_secs(5);
const UNDECIDED: &str = "its mount has gone, and the agent waits to see whether its daemon fails";

pub async fn explain(unit: &Unit, record: &Record, run: &Run<'_>) -> Cause {
    let keeper = unit.env().keeper();
    let journal = unit.env().data_dir().guard(record.id);
    if run.is_populated().await {
        unit.apply(Event::Checked(Health::Degraded(UNDECIDED.to_owned())));
        if let Some(directory) = record.target.clone()
            && record.spec.target != Target::Chosen
        {
            // This fails if whoever unmounted has removed the directory too.
            let guard = jobs::RaiseGuard { directory, journal: journal.clone() };
            let _ = keeper.fair_timeout(EXIT_TIME, unit.ask(guard)).await;
        }
    }
    let cause = await_daemon(unit, record, run).await;
    if cause == Cause::Unmounted && journal.exists() {
        // If this fails, the unit's clean-up tries again.
        let _ = keeper.fair_timeout(EXIT_TIME, unit.ask(jobs::LiftGuard { journal })).await;
    }
    cause
}

/// A service's driver is known to unmount, and to remove the target at once. So the target gets no guard, and only
/// an exit with an error counts as a failure.
pub async fn explain_for_service(unit: &Unit, run: &Run<'_>) -> Cause {
    let ending = unit.env().keeper().fair_timeout(EXIT_TIME, run.ended()).await;
    ending.filter(Cause::is_error_exit).unwrap_or(Cause::Unmounted)
}

async fn await_daemon(unit: &Unit, record: &Record, run: &Run<'_>) -> Cause {
    let keeper = unit.env().keeper();
    let ending = keeper.fair_timeout(EXIT_TIME, run.ended()).await;
    if let Some(crash) = ending.clone().filter(Cause::is_crash) {
        return crash;
    }
    // An unmount from outside leaves the binds alive. No one outside knows a target that the agent chose.
    let bind = probe_a_bind(unit, run.has_abandoned_connection(record).await).await;
    let is_failing = match bind {
        ProbeResult::Alive(_) => false,
        ProbeResult::Gone => record.spec.owns_target(),
        ProbeResult::Dead | ProbeResult::Obstructed(_) | ProbeResult::TimedOut => true,
    };
    let otherwise = if bind == ProbeResult::Dead { Cause::DeadMount } else { Cause::Unmounted };
    match ending {
        _ if !is_failing => Cause::Unmounted,
        Some(cause) => cause,
        // The daemon may be finishing its uploads.
        None => keeper.fair_timeout(record.spec.grace(), run.ended()).await.unwrap_or(otherwise),
    }
}

/// Probes the first bind that is in place. Returns `Gone` if none is.
async fn probe_a_bind(unit: &Unit, is_abandoned: bool) -> ProbeResult {
    for bound in unit.read(|record| record.status.binds.clone()) {
        let Some(mount) = bound.mount else { continue };
        let probe = async {
            if !is_abandoned {
                return unit.ask(jobs::Probe { target: bound.path, mount, caller_may_unmount: false }).await;
            }
            let presence = unit.ask(jobs::Locate { target: bound.path, mount }).await?;
            Ok(if presence == Presence::Gone { ProbeResult::Gone } else { ProbeResult::Dead })
        };
        match unit.env().keeper().fair_timeout(unit.env().settings().probe_timeout, probe).await {
            Some(Ok(result @ (ProbeResult::Dead | ProbeResult::Alive(_)))) => return result,
            Some(Ok(_)) => {}
            Some(Err(_)) | None => return ProbeResult::TimedOut,
        }
    }
    ProbeResult::Gone
}
