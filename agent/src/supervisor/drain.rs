//! Draining the node, and undoing that.

use super::supervised::Supervised;
use super::{Record, Supervisor};
use crate::linux::files;
use crate::unit::{Code, Event, Phase, Refusal, UnitStatus, Wanted, check_duration};
use anyhow::Context;
use futures_util::future::join_all;
use std::sync::Arc;
use std::time::Duration;

pub const DEFAULT_DRAIN_TIMEOUT: Duration = Duration::from_secs(60);
/// The most of a drain's time that is set aside for cleaning up after the last kill.
const CLEAN_UP_TIME: Duration = Duration::from_secs(5);

impl Supervisor {
    /// Returns the drained units once each is at rest or stuck.
    pub async fn drain(&self, timeout: Duration) -> Result<Vec<Record>, Refusal> {
        check_duration("timeout", Some(timeout))?;
        // An empty file takes no space, so that a node with a full /run can be drained.
        let marker = self.node.run_dir.draining();
        std::fs::write(&marker, "").with_context(|| format!("cannot make {marker:?}"))?;
        let units = self.drain_units(Some(timeout - CLEAN_UP_TIME.min(timeout / 5)));
        let is_done = |status: &UnitStatus| status.is_at_rest() || status.stuck.is_some();
        let mut records = join_all(units.iter().map(|unit| unit.wait_until(is_done))).await;
        records.retain(|record| !record.status.is_over());
        Ok(records)
    }

    /// Returns the units that were drained once each is ready or has failed.
    pub async fn undrain(&self) -> Result<Vec<Record>, Refusal> {
        let mut units = self.all();
        units.retain(|unit| unit.read(|unit| unit.status.wanted == Wanted::Drained));
        if let Some(busy) =
            units.iter().map(|unit| unit.record()).find(|unit| unit.status.phase != Phase::Idle)
        {
            return Err(Code::Aborted.because(format!(
                "the drain is still stopping {}; try again when it is done",
                busy.key.name
            )));
        }
        // The marker goes first: a kill in between then leaves units that the next agent starts.
        files::remove(&self.node.run_dir.draining())?;
        units.iter().for_each(|unit| unit.apply(Event::Revived));
        let is_done = |status: &UnitStatus| {
            status.established || status.is_over() || status.wanted != Wanted::Up || status.stuck.is_some()
        };
        Ok(join_all(units.iter().map(|unit| unit.wait_until(is_done))).await)
    }

    pub(super) fn check_not_draining(&self) -> Result<(), Refusal> {
        match self.is_draining() {
            true => Err(Code::Unavailable.because("the node is drained; run `mountwarden drain --undo`")),
            false => Ok(()),
        }
    }

    pub(super) fn is_draining(&self) -> bool {
        self.is_paused.get().is_some() || self.node.run_dir.draining().exists()
    }

    pub(super) fn drain_units(&self, within: Option<Duration>) -> Vec<Arc<Supervised>> {
        let units = self.all();
        units.iter().for_each(|unit| unit.apply(Event::Stop { wanted: Wanted::Drained, within }));
        units
    }
}
