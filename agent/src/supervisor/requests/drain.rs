//! The requests that drain the node, and undo that.

use crate::linux::files;
use crate::supervisor::env::Env;
use crate::supervisor::handle::Supervisor;
use crate::supervisor::record::Record;
use crate::supervisor::table::UnitTable;
use crate::supervisor::unit::Unit;
use crate::unit::{Code, Event, Phase, Refusal, UnitStatus, Wanted, check_duration};
use anyhow::Context;
use futures_util::future::join_all;
use std::sync::Arc;
use std::time::Duration;

pub const DEFAULT_DRAIN_TIMEOUT: Duration = Duration::from_secs(60);
/// At most this much of a drain's time is kept for cleaning up after the last kill.
const CLEAN_UP_TIME: Duration = Duration::from_secs(5);

/// Returns the drained units once each is at rest or stuck.
pub async fn drain(supervisor: &Supervisor, timeout: Duration) -> Result<Vec<Record>, Refusal> {
    check_duration("timeout", Some(timeout))?;
    // An empty file takes no space, so that a node with a full /run can be drained.
    let marker = supervisor.env().run_dir().draining();
    std::fs::write(&marker, "").with_context(|| format!("cannot make {marker:?}"))?;
    let units = drain_units(supervisor.units(), Some(timeout - CLEAN_UP_TIME.min(timeout / 5)));
    let is_done = |status: &UnitStatus| status.is_at_rest() || status.stuck.is_some();
    let mut records = join_all(units.iter().map(|unit| unit.wait_until(is_done))).await;
    records.retain(|record| !record.status.is_over());
    Ok(records)
}

/// Returns the units that were drained, once each is ready or has failed.
pub async fn undrain(supervisor: &Supervisor) -> Result<Vec<Record>, Refusal> {
    let mut units = supervisor.units().all();
    units.retain(|unit| unit.read(|record| record.status.wanted == Wanted::Drained));
    if let Some(busy) =
        units.iter().map(|unit| unit.record()).find(|record| record.status.phase != Phase::Idle)
    {
        let why = format!("the drain is still stopping {}; try again when it is done", busy.key.name);
        return Err(Code::Aborted.because(why));
    }
    // The marker is removed first. If the agent is killed then, the next agent starts the units.
    files::remove(&supervisor.env().run_dir().draining())?;
    units.iter().for_each(|unit| unit.apply(Event::Revived));
    let is_done = |status: &UnitStatus| {
        status.established || status.is_over() || status.wanted != Wanted::Up || status.stuck.is_some()
    };
    Ok(join_all(units.iter().map(|unit| unit.wait_until(is_done))).await)
}

pub fn check_not_draining(env: &Env) -> Result<(), Refusal> {
    if env.is_draining() {
        return Err(Code::Unavailable.because("the node is drained; run `mountwarden drain --undo`"));
    }
    Ok(())
}

pub fn drain_units(units: &UnitTable, within: Option<Duration>) -> Vec<Arc<Unit>> {
    let units = units.all();
    units.iter().for_each(|unit| unit.apply(Event::Stop { wanted: Wanted::Drained, within }));
    units
}
