//! The start request: it admits a new unit, finds the unit that it repeats, or revives one that failed.

use super::admission::{await_reservation, check_room, check_target_is_free, occupied};
use super::await_ready::{Readiness, await_ready};
use super::binds::add_bind;
use super::drain::check_not_draining;
use super::start_request::{BIND_FIELD, ResolvedPaths, StartRequest, TARGET_FIELD};
use super::stop::stop_unit;
use crate::layout::UnitId;
use crate::linux::host;
use crate::supervisor::env::Env;
use crate::supervisor::handle::Supervisor;
use crate::supervisor::record::{self, Backlog, Record};
use crate::supervisor::sources::{CallerHandoff, sidecar};
use crate::supervisor::stores::{CacheStore, ForcedStops, RuntimeStore, StopSubject};
use crate::supervisor::sync::uncancelled;
use crate::supervisor::unit::{self, Unit};
use crate::supervisor::{logs, phases};
use crate::unit::{Bind, Event, Grant, Key, Limits, Refusal, Secrets, Source, Spec, Target, UnitStatus};
use anyhow::Context;
use std::sync::Arc;
use std::time::SystemTime;

pub enum Admission {
    Admitted(Arc<Unit>),
    /// Something had to be cleared first, or changed meanwhile.
    TryAgain,
}

pub async fn start(
    supervisor: &Arc<Supervisor>,
    grant: &Arc<Grant>,
    request: StartRequest,
) -> Result<Record, Refusal> {
    request.check(grant)?;
    let request = Arc::new(request);
    // Other calls run during each wait, so each wait is followed by a new look at the table.
    loop {
        check_not_draining(supervisor.env())?;
        let existing = find_live(supervisor, &request.key);
        let is_new = existing.is_none();
        let unit = match existing {
            Some(unit) => unit,
            None => {
                let (supervisor, grant, request) =
                    (Arc::clone(supervisor), Arc::clone(grant), Arc::clone(&request));
                match uncancelled(async move { admit(&supervisor, &grant, &request, &mut None).await })
                    .await?
                {
                    Admission::Admitted(unit) => unit,
                    Admission::TryAgain => continue,
                }
            }
        };
        let Readiness::Ready(record) = await_ready(&unit, &request.spec).await? else { continue };
        let is_made = |bind: &Bind| {
            is_new && record.status.run == 1 && record.status.binds.iter().any(|bound| bound.is_for(bind))
        };
        if request.binds.iter().all(is_made) {
            return Ok(*record);
        }
        for bind in &request.binds {
            add_bind(supervisor, grant, &unit, BIND_FIELD, bind.clone()).await?;
        }
        return Ok(unit.record());
    }
}

/// Takes the `handoff` only if it makes a new unit.
pub async fn admit(
    supervisor: &Arc<Supervisor>,
    grant: &Grant,
    request: &StartRequest,
    handoff: &mut Option<CallerHandoff>,
) -> Result<Admission, Refusal> {
    let StartRequest { key, spec, .. } = request;
    let units = supervisor.units();
    let memory = limits(supervisor.env(), spec).memory_request.saturating_add(spec.memory_overhead());
    check_room(supervisor, &key.owner, memory)?;
    let old = units.find(key);
    let revives = old.as_ref().is_some_and(|old| old.read(|old| can_revive(old, spec)));
    if let Some(old) = old
        && !revives
        && old.read(|old| old.status.is_over() && old.status.mount.is_some())
    {
        return clear(&old).await;
    }
    // A revived unit has its binds already. The request's are then added as for a repeated start.
    let paths = request.resolve(supervisor, grant, if revives { &[] } else { &request.binds }).await;
    if find_live(supervisor, key).is_some() || supervisor.env().is_draining() {
        return Ok(Admission::TryAgain);
    }
    let paths = paths?;
    paths
        .target
        .iter()
        .try_for_each(|target| check_target_is_free(supervisor, grant, TARGET_FIELD, target))?;
    paths
        .binds
        .iter()
        .try_for_each(|bound| check_target_is_free(supervisor, grant, BIND_FIELD, &bound.path))?;
    check_room(supervisor, &key.owner, memory)?;
    sidecar::check_folder_is_free(units, spec, paths.source.as_deref())?;
    if await_reservation(supervisor, memory).await? {
        return Ok(Admission::TryAgain);
    }

    // A unit that has failed keeps its dead mount on the target.
    let holds_target = |old: &Record| match &spec.target {
        _ if old.status.mount.is_none() => false,
        Target::Chosen => old.key == *key,
        _ => old.status.mount == paths.mount_on_target && old.key.owner == key.owner,
    };
    if let Some(holder) = units.first(holds_target) {
        if holder.read(|old| old.key == *key && can_revive(old, spec)) {
            return revive(supervisor.env(), &holder, grant, request).map(|()| Admission::Admitted(holder));
        }
        return clear(&holder).await;
    }
    if let (Some(target), Some(_)) = (&paths.target, paths.mount_on_target) {
        return Err(occupied(TARGET_FIELD, target));
    }
    let old = units.find(key);
    if let Some(old) = &old
        && old.read(|old| old.status.mount.is_some())
    {
        return clear(old).await;
    }
    let record = new_record(supervisor.env(), grant, request, paths)?;
    old.inspect(|old| old.request_removal());
    let unit = create(supervisor, &record, &request.secrets)?;
    phases::drive(supervisor, &unit, handoff.take());
    Ok(Admission::Admitted(unit))
}

fn find_live(supervisor: &Supervisor, key: &Key) -> Option<Arc<Unit>> {
    supervisor.units().find(key).filter(|unit| !unit.read(|record| record.status.is_over()))
}

/// Removes a failed unit that is in the way.
async fn clear(old: &Unit) -> Result<Admission, Refusal> {
    stop_unit(old, None).await.map(|_| Admission::TryAgain)
}

/// A new run of a failed unit can repair the consumers that hold its dead mount.
fn can_revive(old: &Record, spec: &Spec) -> bool {
    old.status.mount.is_some()
        && old.spec.target == spec.target
        && old.spec.program().is_some()
        && spec.program().is_some()
}

fn limits(env: &Env, spec: &Spec) -> Limits {
    let limits = spec.resources.limits(env.defaults());
    Limits { memory_request: spec.program().map_or(0, |_| limits.memory_request), ..limits }
}

fn new_record(
    env: &Env,
    grant: &Grant,
    request: &StartRequest,
    paths: ResolvedPaths,
) -> Result<Record, Refusal> {
    let StartRequest { key, spec, .. } = request;
    let id = UnitId::generate();
    let runtime = spec.program().and_then(|program| program.runtime.clone());
    Ok(Record {
        format: record::FORMAT,
        boot_id: env.boot_id().to_owned(),
        id,
        key: key.clone(),
        spec: Arc::clone(spec),
        limits: limits(env, spec),
        target: if spec.target == Target::Chosen {
            Some(env.run_dir().chosen_target(id))
        } else {
            paths.target
        },
        source: paths.source,
        candidates: paths.candidates,
        runtime: runtime
            .map(|name| RuntimeStore::new(env).current(&Key { name, ..key.clone() }))
            .transpose()?,
        pod: spec.pod.as_ref().map(|uid| env.cgroups().find_pod(uid)).transpose()?,
        forced_flags: grant.forced_flags().bits(),
        status: UnitStatus { binds: paths.binds, ..UnitStatus::default() },
        cgroup: None,
        log_offset: 0,
        created_at: Some(SystemTime::now()),
        since: SystemTime::now(),
        ended_at: None,
        ready_at: None,
        replacement: None,
        fallback: None,
        stage: None,
        backlog: Backlog::default(),
    })
}

fn create(supervisor: &Supervisor, record: &Record, secrets: &Secrets) -> Result<Arc<Unit>, Refusal> {
    let env = supervisor.env();
    let units = supervisor.units();
    // The saved reason for the forced stop of an earlier unit of this name no longer applies.
    ForcedStops::new(env.run_dir()).take(StopSubject::Unit(&record.key));
    units.drop_old_results();
    let unit = units.new_unit(record.clone())?;
    let create = || {
        let log = unit.log_path();
        std::fs::write(&log, "").with_context(|| format!("cannot make {log:?}"))?;
        unit.set_secrets(secrets)?;
        if !units.has_unreadable_records() {
            CacheStore::new(env).take_over(record, |cache| units.user_of(cache).is_some())?;
        }
        unit.create()
    };
    create().inspect_err(|_| unit::remove_files(env, record))?;
    if let Err(error) = host::check_static()
        && (record.runtime.is_some() || matches!(record.spec.source, Source::Sidecar(_)))
    {
        tracing::warn!(unit = %record.log_name(), "{error:#}");
    }
    logs::start_echo(&unit);
    units.insert(&unit);
    units.publish_requests();
    Ok(unit)
}

/// The new spec replaces the old one, so that a unit which ran out of memory can come back with more.
fn revive(env: &Env, unit: &Unit, grant: &Grant, request: &StartRequest) -> Result<(), Refusal> {
    let new = new_record(env, grant, request, ResolvedPaths::default())?;
    unit.read(|old| {
        new.spec.check_sharing("spec.pod_uid", old.status.binds.iter().map(|bound| &bound.bind))
    })?;
    unit.edit(|record| {
        record.spec = new.spec;
        record.limits = new.limits;
        record.runtime = new.runtime;
        (record.replacement, record.fallback) = (None, None);
        record.pod = new.pod;
        record.forced_flags = new.forced_flags;
    })?;
    unit.set_secrets(&request.secrets)?;
    unit.apply(Event::Revived);
    Ok(())
}
