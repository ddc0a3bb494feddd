//! The steps that bring a run up: `Starting` and `Binding`.

use super::context::StepContext;
use super::pause;
use crate::helper::{CacheSetup, CreatedDirs, TargetPaths, jobs};
use crate::supervisor::record::Record;
use crate::supervisor::runs::Run;
use crate::supervisor::stores::CacheStore;
use crate::supervisor::unit::Unit;
use crate::unit::{Cause, Event, MountId};
use anyhow::{Context, Result};
use futures_util::future::FutureExt;

pub async fn start(context: &StepContext, record: &Record) -> Result<Event> {
    let unit = context.unit();
    let cache_dir = || unit.env().data_dir().cache(&record.key);
    let size = record.spec.cache().and_then(|cache| cache.size);
    let paths = unit.target_paths().ok().map(|paths| match &record.stage {
        Some(stage) => {
            TargetPaths { target: stage.path.clone(), created_dirs: CreatedDirs::TargetAndParent, ..paths }
        }
        None => paths,
    });
    let paths = paths.filter(|paths| paths.created_dirs != CreatedDirs::Nothing);
    let cache = record.cache_label().map(|label| CacheSetup {
        cache: cache_dir(),
        label,
        user: record.spec.user(),
        size,
    });
    if paths.is_some() || cache.is_some() {
        unit.ask(jobs::PrepareRun { paths, cache }).await?;
    }
    let event = match find_swapped_mount(unit, record).await? {
        Some(mount) => Event::Ready(Some(mount)),
        None => context.source().start(unit, record).await?,
    };
    if !matches!(event, Event::Ready(_)) {
        return Ok(event);
    }
    if let Some(size) = size {
        unit.ask(jobs::EnforceCacheSize { cache: cache_dir(), size }).await?;
    }
    // A unit that is already in use is better restarted without this, and `Running` tries again.
    if record.spec.restart.keep_open_files.is_some() {
        pause::keep_connection(unit, record)
            .await
            .or_else(|error| if record.status.served { Ok(()) } else { Err(error) })?;
    }
    let Some(stage) = &record.stage else { return Ok(event) };
    let job = jobs::LeaveStage { paths: unit.target_paths()?, stage: stage.path.clone(), is_ready: true };
    let mount = unit.ask(job).await?.filter(|mount| mount.device != stage.old.device);
    Ok(mount.map_or(Event::Ended(Cause::DeadMount), |mount| Event::Ready(Some(mount))))
}

/// An earlier agent may have moved the run's mount from its stage to the target.
async fn find_swapped_mount(unit: &Unit, record: &Record) -> Result<Option<MountId>> {
    let (Some(stage), Some(target)) = (&record.stage, record.target.clone()) else { return Ok(None) };
    if !Run::of(unit.env(), record)?.has_begun() {
        return Ok(None);
    }
    let found = unit.ask(jobs::FindMount { target, only_fuse: true }).await?;
    Ok(found.filter(|mount| mount.device != stage.old.device))
}

/// The start timeout. It starts over for a daemon that is working through its pending uploads before it mounts.
pub async fn until_timeout(context: &StepContext, record: &Record) {
    let env = context.unit().env();
    let period = record.spec.start_timeout();
    let sleep = |time| env.keeper().fair_sleep(time);
    if record.spec.report().is_none() || record.spec.cache().is_none() {
        return sleep(period).await;
    }
    let cache = env.data_dir().cache(&record.key);
    let fingerprint = async || CacheStore::new(env).measure(&cache).await.ok().map(|usage| usage.fingerprint);
    let has_pending_uploads = async || {
        let last_known = |now: &Record| now.backlog.uploads.as_ref().map_or(0, |last| last.pending.files);
        context.count_pending_uploads().boxed().await.unwrap_or_else(|| context.unit().read(last_known)) > 0
    };
    // The cache is first measured halfway, so that a usual start does not pay for that.
    sleep(period / 2).await;
    let mut before = fingerprint().await;
    sleep(period / 2).await;
    loop {
        let now = fingerprint().await;
        if now == before || !has_pending_uploads().await {
            return;
        }
        before = now;
        sleep(period).await;
    }
}

pub async fn bind(context: &StepContext, record: &Record) -> Result<Event> {
    let unit = context.unit();
    let _lock = unit.lock_binds().await;
    let mut binds = unit.read(|now| now.status.binds.clone());
    let job = jobs::MakeBinds {
        paths: unit.target_paths()?,
        mount: record.status.mount.context("the unit has no mount")?,
        binds: binds.clone(),
        remake_unmounted: false,
        has_daemon: context.source().serves_at_start(),
    };
    let results = unit.env().keeper().within(record.spec.start_timeout(), unit.ask(job)).await;
    let results = results.unwrap_or_else(|error| vec![Err(format!("cannot bind: {error:#}"))]);
    let mut failures = Vec::new();
    for (bound, result) in binds.iter_mut().zip(results) {
        match result {
            Ok(mount) => bound.mount = Some(mount),
            Err(why) => failures.push(why),
        }
    }
    Ok(Event::Rebound { binds, failures })
}
