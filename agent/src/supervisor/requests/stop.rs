//! The stop request.

use crate::supervisor::handle::Supervisor;
use crate::supervisor::record::Record;
use crate::supervisor::stores::{ForcedStops, StopSubject};
use crate::supervisor::unit::Unit;
use crate::unit::{Code, Event, Key, Phase, Refusal, Wanted, check_duration};
use std::time::Duration;

pub enum StopOutcome {
    Clean,
    /// An upload may have been cut short, for this reason.
    Forced(String),
}

impl From<Option<String>> for StopOutcome {
    fn from(forced: Option<String>) -> Self {
        forced.map_or(Self::Clean, Self::Forced)
    }
}

/// A unit that does not exist counts as stopped. `within` shortens its grace period.
pub async fn stop(
    supervisor: &Supervisor,
    key: &Key,
    within: Option<Duration>,
) -> Result<StopOutcome, Refusal> {
    check_duration("grace", within)?;
    let outcome = match supervisor.units().find(key) {
        Some(unit) => stop_unit(&unit, within).await?,
        None => StopOutcome::Clean,
    };
    let saved = ForcedStops::new(supervisor.env().run_dir()).take(StopSubject::Unit(key));
    Ok(saved.map_or(outcome, StopOutcome::Forced))
}

/// Returns when the unit is gone, and fails if it gets stuck.
pub async fn stop_unit(unit: &Unit, within: Option<Duration>) -> Result<StopOutcome, Refusal> {
    unit.apply(Event::Stop { wanted: Wanted::Removed, within });
    let Record { key, status, .. } =
        unit.wait_until(|status| status.phase == Phase::Gone || status.stuck.is_some()).await;
    match status.stuck {
        Some(why) => Err(Code::FailedPrecondition.because(format!("{} is stuck: {why}", key.name))),
        None => Ok(status.forced.into()),
    }
}

pub fn being_stopped(key: &Key) -> Refusal {
    Code::Aborted.because(format!("{} is being stopped; try again when it is gone", key.name))
}
