//! An agent that has PID and mount namespaces of its own, as in a Talos extension's container. Its
//! daemons end with that container, and the next one sees each mount under a new ID.

use super::supervised::Supervised;
use super::{Record, Supervisor};
use crate::helper::Job;
use crate::unit::{Event, MountId, Phase, Target, UnitStatus, Wanted};
use futures_util::future::join_all;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, timeout, timeout_at};

/// Talos kills the container 10 s after it has signalled it. These count from the signal.
const GUARDED_BY: Duration = Duration::from_secs(3);
const STOPPED_BY: Duration = Duration::from_secs(7);
const RELEASED_BY: Duration = Duration::from_secs(9);
const LOOK_TIMEOUT: Duration = Duration::from_secs(10);

impl Supervisor {
    /// Drains the units that have a program or hold a disk. It leaves no marker, so the next agent
    /// starts them again. One that is not ready has nothing to flush, and is restarted as after a crash.
    pub async fn pause(&self) {
        let began = Instant::now();
        let _ = self.is_paused.set(());
        let must_end = |record: &Record| {
            record.spec.program().is_some() || record.source.is_some() && record.spec.sidecar().is_none()
        };
        let pause = async |unit: Arc<Supervised>| {
            let record = unit.record();
            if record.status.phase == Phase::Running {
                if timeout_at(began + GUARDED_BY, unit.guard_places(&record)).await.is_err() {
                    tracing::warn!(unit = %record.key.name, "there is no time to guard all of its targets");
                }
            } else if record.status.wanted == Wanted::Up {
                return;
            }
            let within = Some(STOPPED_BY.saturating_sub(began.elapsed()));
            unit.apply(Event::Stop { wanted: Wanted::Drained, within });
            unit.wait_until(UnitStatus::is_at_rest).await;
        };
        let units = self.all().into_iter().filter(|unit| unit.read(must_end));
        let _ = timeout_at(began + RELEASED_BY, join_all(units.map(pause))).await;
    }

    /// Starts a unit that is drained though the node is not, and then lifts the `guards` of its pause.
    pub(super) async fn resume(self: Arc<Self>, unit: Arc<Supervised>, guards: Vec<PathBuf>) {
        if unit.read(|record| record.status.wanted == Wanted::Drained) {
            unit.wait_until(UnitStatus::is_at_rest).await;
            if unit.read(|record| record.status.wanted == Wanted::Drained) && !self.is_draining() {
                unit.apply(Event::Resumed);
            }
        }
        if !guards.is_empty() {
            unit.wait_until(|status| status.phase == Phase::Running || status.is_at_rest()).await;
            join_all(guards.into_iter().map(|journal| Arc::clone(&self).lift_guard(journal))).await;
        }
    }

    pub(super) async fn recognize_mounts(&self) {
        let units = self.all();
        let _ = timeout(LOOK_TIMEOUT, join_all(units.iter().map(|unit| unit.recognize_mounts()))).await;
    }
}

impl Supervised {
    /// kubelet goes on handing these to containers.
    async fn guard_places(&self, record: &Record) {
        let target = record.target.iter().filter(|_| record.spec.target != Target::Chosen);
        for directory in target.chain(record.status.binds.iter().map(|bound| &bound.path)).cloned() {
            let journal = self.node().data_dir.new_pause_guard(record.id);
            if let Err(error) = self.ask::<()>(Job::Guard { directory, journal }).await {
                tracing::warn!(unit = %record.key.name, "{error:#}");
            }
        }
    }

    /// A mount that has the same place and device is taken for the same.
    async fn recognize_mounts(&self) {
        let renew = async |path: &Path, known: &mut Option<MountId>| {
            let Some(device) = known.map(|mount| mount.device) else { return };
            let found = self.ask::<Option<MountId>>(Job::Claim { target: path.to_owned(), only_fuse: false });
            *known = found.await.ok().flatten().filter(|found| found.device == device).or(*known);
        };
        let Record { key, target: Some(target), mut status, .. } = self.record() else { return };
        renew(&target, &mut status.mount).await;
        for bound in &mut status.binds {
            renew(&bound.path, &mut bound.mount).await;
        }
        if let Err(error) = self.edit(|record| record.status = status) {
            tracing::error!(unit = %key.name, "{error:#}");
        }
    }
}
