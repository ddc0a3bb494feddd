//! Container mode: the agent has PID and mount namespaces of its own, as in a Talos extension's container.
//!
//! Its daemons end with that container, and the next container sees each mount under a new ID.

use super::guards::lift_guard;
use crate::helper::jobs;
use crate::supervisor::handle::Supervisor;
use crate::supervisor::record::Record;
use crate::supervisor::sources::ends_with_container;
use crate::supervisor::unit::Unit;
use crate::unit::{Event, MountId, Phase, Target, UnitStatus, Wanted};
use futures_util::future::join_all;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, timeout, timeout_at};

/// Talos kills the container 10 s after it has signalled it. These three count from the signal.
const GUARDED_BY: Duration = Duration::from_secs(3);
const STOPPED_BY: Duration = Duration::from_secs(7);
const CLEANED_UP_BY: Duration = Duration::from_secs(9);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

/// Drains the units that cannot outlive the container. It leaves no marker, so the next agent starts them again.
pub async fn drain_for_exit(supervisor: &Supervisor) {
    let began = Instant::now();
    supervisor.env().drain_until_exit();
    let mut units = supervisor.units().all();
    units.retain(|unit| unit.read(ends_with_container));
    let _ =
        timeout_at(began + CLEANED_UP_BY, join_all(units.iter().map(|unit| drain_unit(unit, began)))).await;
}

async fn drain_unit(unit: &Unit, began: Instant) {
    let record = unit.record();
    if record.status.phase == Phase::Running {
        if timeout_at(began + GUARDED_BY, guard_targets(unit, &record)).await.is_err() {
            tracing::warn!(unit = %record.log_name(), "there is no time to guard all of its targets");
        }
    } else if record.status.wanted == Wanted::Up {
        // A unit that is not ready has nothing to flush. The next agent restarts it as after a crash.
        return;
    }
    let within = Some(STOPPED_BY.saturating_sub(began.elapsed()));
    unit.apply(Event::Stop { wanted: Wanted::Drained, within });
    unit.wait_until(UnitStatus::is_at_rest).await;
}

/// kubelet goes on handing the target and the binds to containers while they are bare.
async fn guard_targets(unit: &Unit, record: &Record) {
    let target = if record.spec.target == Target::Chosen { None } else { record.target.as_ref() };
    for directory in target.into_iter().chain(record.bind_paths()).cloned() {
        let journal = unit.env().data_dir().new_exit_guard(record.id);
        if let Err(error) = unit.ask(jobs::RaiseGuard { directory, journal }).await {
            tracing::warn!(unit = %record.log_name(), "{error:#}");
        }
    }
}

/// Starts a unit that is drained though the node is not. Then lifts the `guards` that `drain_for_exit` raised.
pub async fn resume(supervisor: Arc<Supervisor>, unit: Arc<Unit>, guards: Vec<PathBuf>) {
    let is_drained = || unit.read(|record| record.status.wanted == Wanted::Drained);
    if is_drained() {
        unit.wait_until(UnitStatus::is_at_rest).await;
        if is_drained() && !supervisor.env().is_draining() {
            unit.apply(Event::Resumed);
        }
    }
    if !guards.is_empty() {
        unit.wait_until(|status| status.phase == Phase::Running || status.is_at_rest()).await;
        join_all(guards.into_iter().map(|journal| lift_guard(Arc::clone(&supervisor), journal))).await;
    }
}

/// Gives each recorded mount the ID that it has in this container.
pub async fn renew_mount_ids(units: &[Arc<Unit>]) {
    let _ = timeout(LOOKUP_TIMEOUT, join_all(units.iter().map(|unit| renew_ids_of(unit)))).await;
}

/// A mount with the same path and device is taken to be the same mount.
async fn renew_ids_of(unit: &Unit) {
    let renew = async |path: &Path, known: &mut Option<MountId>| {
        let Some(device) = known.map(|mount| mount.device) else { return };
        let found = unit.ask(jobs::FindMount { target: path.to_owned(), only_fuse: false }).await;
        *known = found.ok().flatten().filter(|found| found.device == device).or(*known);
    };
    let Record { key, target: Some(target), mut status, .. } = unit.record() else { return };
    renew(&target, &mut status.mount).await;
    for bound in &mut status.binds {
        renew(&bound.path, &mut bound.mount).await;
    }
    if let Err(error) = unit.edit(|record| record.status = status) {
        tracing::error!(unit = %key.name, "{error:#}");
    }
}
