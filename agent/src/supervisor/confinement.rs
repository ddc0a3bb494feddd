//! An agent that has PID and mount namespaces of its own, as in a Talos extension's container. Its
//! daemons end with that container, and the next one sees each mount under a new ID.

use super::supervised::Supervised;
use super::{Record, Supervisor};
use crate::helper::Job;
use crate::layout::UnitId;
use crate::unit::{Event, MountId, Phase, Target, Wanted};
use futures_util::future::join_all;
use std::path::Path;
use std::time::Duration;
use tokio::time::{Instant, timeout, timeout_at};

/// Talos kills the container 10 s after it has signalled it. These count from the signal.
const GUARDED_BY: Duration = Duration::from_secs(2);
const STOPPED_BY: Duration = Duration::from_secs(7);
const RELEASED_BY: Duration = Duration::from_secs(9);
const LOOK_TIMEOUT: Duration = Duration::from_secs(10);

impl Supervisor {
    /// Drains the units that have programs, with no marker, so that the next agent starts them again.
    pub async fn pause(&self) {
        let began = Instant::now();
        let _ = self.is_paused.set(());
        let mut units = self.all();
        units.retain(|unit| unit.read(|unit| unit.spec.program().is_some() && !unit.life.is_over()));
        let _ = timeout_at(began + GUARDED_BY, join_all(units.iter().map(|unit| unit.guard_places()))).await;
        let within = Some(STOPPED_BY.saturating_sub(began.elapsed()));
        units.iter().for_each(|unit| unit.apply(Event::Stop { wanted: Wanted::Drained, within }));
        let rests =
            units.iter().map(|unit| unit.wait_until(|life| matches!(life.phase, Phase::Idle | Phase::Gone)));
        let _ = timeout_at(began + RELEASED_BY, join_all(rests)).await;
    }

    pub(super) async fn recognize_mounts(&self) {
        let units = self.all();
        let _ = timeout(LOOK_TIMEOUT, join_all(units.iter().map(|unit| unit.recognize_mounts()))).await;
    }
}

impl Supervised {
    /// kubelet goes on handing these to containers. Their journal entries belong to no unit, so the next
    /// agent lifts them.
    async fn guard_places(&self) {
        let Record { key, spec, target, life, .. } = self.record();
        if life.is_ending(&spec) {
            return;
        }
        let target = target.filter(|_| spec.target != Target::Chosen);
        for directory in target.into_iter().chain(life.binds.into_iter().map(|bound| bound.path)) {
            let journal = self.node().data_dir.guard(UnitId::generate());
            if let Err(error) = self.ask::<()>(Job::Guard { directory, journal }).await {
                tracing::warn!(unit = %key.name, "{error:#}");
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
        let Record { key, target: Some(target), mut life, .. } = self.record() else { return };
        renew(&target, &mut life.mount).await;
        for bound in &mut life.binds {
            renew(&bound.path, &mut bound.mount).await;
        }
        if let Err(error) = self.edit(|record| record.life = life) {
            tracing::error!(unit = %key.name, "{error:#}");
        }
    }
}
