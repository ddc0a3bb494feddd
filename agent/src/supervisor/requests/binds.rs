//! The bind and unbind requests. A bind is recorded before it is made, and until after it is removed.

use super::admission::{check_target_is_free, occupied};
use super::paths::{ResolvedPath, resolve};
use super::stop::{StopOutcome, being_stopped, stop_unit};
use crate::helper::{Role, jobs};
use crate::supervisor::handle::Supervisor;
use crate::supervisor::record::Record;
use crate::supervisor::sources::sidecar;
use crate::supervisor::stores::{ForcedStops, StopSubject};
use crate::supervisor::sync::uncancelled;
use crate::supervisor::unit::Unit;
use crate::unit::paths::is_plainly_inside;
use crate::unit::{
    Bind, Code, Event, Grant, Key, MAX_BINDS, MountId, Phase, Refusal, ResolvedBind, Wanted, check_path,
};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

const UNBIND_TIMEOUT: Duration = Duration::from_secs(10);

/// What an unbind did to the bind's unit.
pub enum Unbound {
    StillRunning,
    Stopped(StopOutcome),
}

/// How a bind goes away.
#[derive(PartialEq)]
enum Removal {
    Done,
    /// The unit's stop removes it.
    ByStop,
}

pub async fn bind(
    supervisor: &Arc<Supervisor>,
    grant: &Arc<Grant>,
    key: &Key,
    bind: Bind,
) -> Result<(), Refusal> {
    bind.check("bind")?;
    add_bind(supervisor, grant, &supervisor.units().require(key)?, "bind.target", bind).await
}

pub async fn unbind(supervisor: &Supervisor, grant: &Grant, target: &Path) -> Result<Unbound, Refusal> {
    check_path("target", target)?;
    let forced_stops = ForcedStops::new(supervisor.env().run_dir());
    let has_bind = |record: &Record| grant.may_see(&record.key.owner) && find_bind(record, target).is_some();
    let Some(unit) = supervisor.units().first(has_bind) else {
        return Ok(match forced_stops.take(StopSubject::Bind(&grant.owner, target)) {
            Some(why) => Unbound::Stopped(StopOutcome::Forced(why)),
            None => Unbound::StillRunning,
        });
    };
    let (owned_unit, path) = (Arc::clone(&unit), target.to_owned());
    if uncancelled(async move { remove_or_stop(&owned_unit, &path).await }).await? == Removal::Done {
        return Ok(Unbound::StillRunning);
    }
    let outcome = stop_unit(&unit, None).await?;
    // This caller gets the outcome now, so the saved reasons for a forced stop are dropped.
    let key = unit.read(|record| record.key.clone());
    forced_stops.take(StopSubject::Bind(&key.owner, target));
    forced_stops.take(StopSubject::Unit(&key));
    Ok(Unbound::Stopped(outcome))
}

pub async fn resolve_bind(
    supervisor: &Supervisor,
    grant: &Grant,
    key: &Key,
    field: &str,
    bind: Bind,
) -> Result<ResolvedBind, Refusal> {
    if is_plainly_inside(&grant.mount_roots, &bind.target) {
        check_bind_is_free(supervisor, grant, field, &bind.target)?;
    }
    let role = Role::Target { may_be_missing: bind.create };
    let ResolvedPath { path, mount } =
        resolve(supervisor.env(), grant, key, field, &bind.target, role).await?;
    check_bind_is_free(supervisor, grant, field, &path)?;
    // The saved reason for the forced stop of an earlier bind on this target no longer applies.
    ForcedStops::new(supervisor.env().run_dir()).take(StopSubject::Bind(&key.owner, &bind.target));
    if mount.is_some() { Err(occupied(field, &path)) } else { Ok(ResolvedBind { bind, path, mount }) }
}

pub async fn add_bind(
    supervisor: &Arc<Supervisor>,
    grant: &Arc<Grant>,
    unit: &Arc<Unit>,
    field: &'static str,
    bind: Bind,
) -> Result<(), Refusal> {
    if unit.read(|record| sidecar::holds_bind_while_down(record, &bind)) {
        return Ok(());
    }
    let (supervisor, grant, unit) = (Arc::clone(supervisor), Arc::clone(grant), Arc::clone(unit));
    uncancelled(async move { record_and_make(&supervisor, &grant, &unit, field, bind).await }).await
}

async fn record_and_make(
    supervisor: &Supervisor,
    grant: &Grant,
    unit: &Unit,
    field: &str,
    bind: Bind,
) -> Result<(), Refusal> {
    mount_to_bind(unit)?;
    let _lock = unit.lock_binds().await;
    let record = unit.record();
    let known = record.status.binds.iter().find(|bound| bound.is_for(&bind)).cloned();
    let is_new = known.is_none();
    let bound = match known {
        Some(bound) if bind.pod.is_empty() => bound,
        Some(bound) => ResolvedBind { bind, ..bound },
        None if record.status.binds.len() >= MAX_BINDS => {
            return Err(
                Code::ResourceExhausted.because(format!("a unit may have {MAX_BINDS} binds; use another"))
            );
        }
        None => {
            let binds = record.status.binds.iter().map(|bound| &bound.bind);
            record.spec.check_sharing(field, binds.chain([&bind]))?;
            resolve_bind(supervisor, grant, &record.key, field, bind).await?
        }
    };
    let job = jobs::MakeBinds {
        paths: unit.target_paths()?,
        mount: mount_to_bind(unit)?,
        binds: vec![bound.clone()],
        remake_unmounted: true,
        has_daemon: !unit.probes().awaits_daemon(),
    };
    record_bind(unit, &bound.path, Some(bound.clone()));
    match make(unit, job).await {
        Ok(mount) => {
            // The request was not logged, because it looked like a repeat.
            if bound.mount.is_some_and(|recorded| recorded != mount) {
                tracing::info!(unit = %record.log_name(), path = ?bound.path, "made a lost bind again");
            }
            record_bind(unit, &bound.path, Some(ResolvedBind { mount: Some(mount), ..bound.clone() }))
        }
        Err(refusal) if is_new => return remove(unit, &bound).await.and(Err(refusal)),
        Err(refusal) => return Err(refusal),
    }
    Ok(())
}

/// Runs a job that has one bind.
async fn make(unit: &Unit, job: jobs::MakeBinds) -> Result<MountId, Refusal> {
    let results = tokio::select! {
        results = timeout(unit.env().settings().probe_timeout, unit.ask(job)) => results.ok(),
        // The step of the next phase needs the lock on the binds.
        _ = unit.wait_until(|status| status.phase != Phase::Running) => None,
    };
    let results =
        results.transpose().map_err(|error| Code::Unavailable.because(format!("{error:#}; try again")))?;
    match results.into_iter().flatten().next() {
        Some(made) => made.map_err(|why| Code::FailedPrecondition.because(why)),
        None => {
            mount_to_bind(unit)?;
            let name = unit.read(|record| record.key.name.clone());
            Err(Code::Unavailable.because(format!("{name} is unresponsive; see its logs")))
        }
    }
}

fn mount_to_bind(unit: &Unit) -> Result<MountId, Refusal> {
    let record = unit.record();
    let Record { key, spec, status, .. } = &record;
    let name = &key.name;
    match record.responsive_mount() {
        _ if !spec.mounts() => Err(Refusal::invalid("name", format!("{name} has no mount"))),
        _ if status.is_over() => {
            Err(Code::FailedPrecondition.because(format!("{name} has ended; start it again")))
        }
        _ if status.is_ending(spec) => Err(being_stopped(key)),
        Some(mount) => Ok(mount),
        _ => Err(Code::Unavailable.because(format!("{name} is starting or unresponsive; try again"))),
    }
}

fn check_bind_is_free(
    supervisor: &Supervisor,
    grant: &Grant,
    field: &str,
    target: &Path,
) -> Result<(), Refusal> {
    let has_bind =
        |record: &Record| record.status.wanted == Wanted::Up && find_bind(record, target).is_some();
    if supervisor.units().first(has_bind).is_some() {
        return Err(
            Code::AlreadyExists.because(format!("{field}: {target:?} is bound otherwise; unbind it first"))
        );
    }
    check_target_is_free(supervisor, grant, field, target)
}

async fn remove_or_stop(unit: &Unit, target: &Path) -> Result<Removal, Refusal> {
    let _lock = unit.lock_binds().await;
    let record = unit.record();
    let Some(bound) = find_bind(&record, target) else { return Ok(Removal::Done) };
    let is_last = record.status.binds.len() == 1;
    if record.status.wanted == Wanted::Removed || record.spec.stop.when_unbound && is_last {
        unit.request_removal();
        return Ok(Removal::ByStop);
    }
    remove(unit, bound).await.map(|()| Removal::Done)
}

async fn remove(unit: &Unit, bound: &ResolvedBind) -> Result<(), Refusal> {
    let job = jobs::RemoveBinds {
        paths: unit.target_paths()?,
        mount: unit.read(|record| record.status.mount),
        binds: vec![bound.clone()],
    };
    let removed = timeout(UNBIND_TIMEOUT, unit.ask(job))
        .await
        .unwrap_or_else(|_| Err(anyhow::anyhow!("the unbind hangs")));
    removed.map_err(|error| Code::FailedPrecondition.because(format!("{error:#}")))?;
    record_bind(unit, &bound.path, None);
    Ok(())
}

fn find_bind<'a>(record: &'a Record, target: &Path) -> Option<&'a ResolvedBind> {
    record.status.binds.iter().find(|bound| bound.is_at(target))
}

/// Replaces or removes the record's bind at `path`.
fn record_bind(unit: &Unit, path: &Path, bound: Option<ResolvedBind>) {
    let mut binds = unit.read(|record| record.status.binds.clone());
    binds.retain(|other| other.path != path);
    binds.extend(bound);
    binds.sort_by(|a, b| a.path.cmp(&b.path));
    unit.apply(Event::BindsChanged(binds));
}
