//! Waits on a unit for the caller of a start, until the unit is ready or there is an error to give.

use super::stop::being_stopped;
use crate::helper::ProbeResult;
use crate::linux::cgroup::Cgroup;
use crate::supervisor::health::probe_for_caller;
use crate::supervisor::logs::describe_failure;
use crate::supervisor::record::Record;
use crate::supervisor::unit::Unit;
use crate::unit::{Code, Phase, Refusal, Spec, UnitStatus, Wanted};

pub enum Readiness {
    Ready(Box<Record>),
    /// The unit has ended or restarted meanwhile, so the request must look again.
    Changed,
}

pub async fn await_ready(unit: &Unit, spec: &Spec) -> Result<Readiness, Refusal> {
    let found = unit.record();
    let has_other_spec = *found.spec != *spec;
    if is_stopping(&found.status) || has_other_spec && found.status.is_ending(&found.spec) {
        return Err(being_stopped(&found.key));
    }
    if has_other_spec {
        let why =
            format!("{} exists with another spec; stop it first, or choose another name", found.key.name);
        return Err(Code::AlreadyExists.because(why));
    }
    if found.status.phase == Phase::Running {
        return confirm(unit, &found).await;
    }

    let is_first_start = !found.status.established;
    let is_decided = |status: &UnitStatus| {
        let is_ready = if is_first_start { status.established } else { status.phase == Phase::Running };
        let has_failed_again = status.phase == Phase::BackingOff && status.ending != found.status.ending;
        is_ready || has_failed_again || status.is_over() || status.stuck.is_some() || is_stopping(status)
    };
    let record = unit.wait_until(is_decided).await;
    let status = &record.status;
    match status.phase {
        Phase::Running if status.wanted == Wanted::Up => Ok(Readiness::Ready(record.into())),
        // A plain process need only have been executing. A mount must be there now.
        _ if status.established && is_first_start && !spec.mounts() => Ok(Readiness::Ready(record.into())),
        // Another caller's start has replaced the failed unit. Its failure is still this caller's answer.
        Phase::Gone if is_first_start && status.ending.is_some() && !status.established => {
            Err(describe_failure(unit, &record))
        }
        _ if is_stopping(status) => Err(being_stopped(&record.key)),
        _ if status.is_over() && !is_first_start && status.ending == found.status.ending => {
            Ok(Readiness::Changed)
        }
        _ => Err(describe_failure(unit, &record)),
    }
}

fn is_stopping(status: &UnitStatus) -> bool {
    status.wanted != Wanted::Up
        || matches!(status.phase, Phase::Unbinding | Phase::AwaitingExit | Phase::Terminating)
}

/// Checks a unit that is recorded as running, because the record alone proves nothing.
async fn confirm(unit: &Unit, found: &Record) -> Result<Readiness, Refusal> {
    let result = match found.status.mount {
        Some(_) => probe_for_caller(unit).await,
        None if found.cgroup.as_ref().map_or(Ok(false), Cgroup::is_populated)? => ProbeResult::Alive(None),
        None => ProbeResult::Gone,
    };
    let is_same_run = |status: &UnitStatus| status.phase == Phase::Running && status.run == found.status.run;
    let unavailable =
        |why: &str| Err(Code::Unavailable.because(format!("{} is mounted, but {why}", found.key.name)));
    match result {
        _ if !unit.read(|record| is_same_run(&record.status)) => Ok(Readiness::Changed),
        ProbeResult::Alive(_) => Ok(Readiness::Ready(unit.record().into())),
        ProbeResult::Dead | ProbeResult::Gone => {
            unit.probes().request_check();
            unit.wait_until(|status| !is_same_run(status)).await;
            Ok(Readiness::Changed)
        }
        ProbeResult::Obstructed(why) => unavailable(&why),
        ProbeResult::TimedOut => unavailable("unresponsive; see its logs"),
    }
}
