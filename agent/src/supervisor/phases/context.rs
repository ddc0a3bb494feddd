//! What a unit's steps work with. Only the unit's own task has it, and none of it is stored.

use super::connection::HeldConnection;
use crate::supervisor::handle::Supervisor;
use crate::supervisor::health::{BatchProber, UploadMonitor};
use crate::supervisor::record::Record;
use crate::supervisor::sources::{CallerHandoff, MountSource};
use crate::supervisor::unit::Unit;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

const COUNT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct StepContext {
    supervisor: Arc<Supervisor>,
    unit: Arc<Unit>,
    source: MountSource,
    uploads: Arc<UploadMonitor>,
    connection: HeldConnection,
}

impl StepContext {
    pub fn new(supervisor: &Arc<Supervisor>, unit: &Arc<Unit>, handoff: Option<CallerHandoff>) -> Self {
        Self {
            supervisor: Arc::clone(supervisor),
            unit: Arc::clone(unit),
            source: unit.read(|record| MountSource::new(&record.spec, supervisor.units(), handoff)),
            uploads: UploadMonitor::new(unit),
            connection: HeldConnection::default(),
        }
    }

    /// Returns the record that the step works from.
    pub fn begin_step(&mut self) -> Record {
        let record = self.unit.record();
        self.source.follow(&record.spec);
        self.uploads.follow(record.status.phase);
        record
    }

    pub fn unit(&self) -> &Unit {
        &self.unit
    }

    pub fn source(&self) -> &MountSource {
        &self.source
    }

    pub fn uploads(&self) -> &UploadMonitor {
        &self.uploads
    }

    pub fn connection(&self) -> &HeldConnection {
        &self.connection
    }

    pub fn batch_prober(&self) -> &BatchProber {
        self.supervisor.batch_prober()
    }

    /// `None` if the unit's report command does not say, or takes long.
    pub async fn count_pending_uploads(&self) -> Option<u64> {
        timeout(COUNT_TIMEOUT, self.uploads.refresh()).await.ok()?.pending_files()
    }
}
