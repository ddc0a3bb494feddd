//! The steps that remove what is left: `Killing` for a run, and `CleaningUp` for a unit.

use super::context::StepContext;
use super::pause;
use super::stop::promptly;
use crate::helper::jobs;
use crate::supervisor::record::Record;
use crate::supervisor::runs::Run;
use crate::supervisor::stores::CacheStore;
use crate::supervisor::unit::Unit;
use crate::unit::{Event, MountId, Wanted};
use anyhow::{Context, Result};
use std::os::fd::AsFd;

pub async fn kill(context: &StepContext, record: &Record) -> Result<Event> {
    let unit = context.unit();
    context.source().teardown(unit);
    let Ok(run) = Run::of(unit.env(), record) else { return Ok(Event::Killed(record.status.mount)) };
    let was_populated = run.is_populated().await;
    // The kill comes first, so that no helper's trouble can delay it.
    run.kill().await?;
    let is_paused = pause::concerns(record) && pause::begin(unit, record, &run).await;
    if !is_paused && (was_populated || context.source().owns_connection(record)) {
        unit.report_if_stuck("aborting the mount hangs", abort_connection(context, record)).await?;
    }
    let why = "processes remain after SIGKILL; they wait in the kernel, perhaps for another mount";
    let remove = async {
        if record.spec.flushes() {
            run.flush().remove().await?;
            run.flush_for_restart().remove().await?;
        }
        run.remove().await
    };
    unit.report_if_stuck(why, remove).await?;
    pin_for_undrain(context, record).await;
    let left_on_target = async {
        match record.stage.as_ref().filter(|_| record.status.mount.is_none()) {
            Some(stage) => {
                unit.ask(jobs::LeaveStage {
                    paths: unit.target_paths()?,
                    stage: stage.path.clone(),
                    is_ready: false,
                })
                .await
            }
            None => find_mount(unit, record).await,
        }
    };
    Ok(Event::Killed(unit.report_if_stuck("looking at the target hangs", left_on_target).await?))
}

pub async fn clean_up(context: &StepContext, record: &Record) -> Result<Event> {
    let unit = context.unit();
    let may_restart = may_be_undrained(unit);
    remove_mounts(unit, record, may_restart).await?;
    let end_report = context.uploads().end_report(record);
    unit.report_if_stuck("the report command remains after SIGKILL", end_report).await?;
    CacheStore::new(unit.env()).release(record).await;
    // If a stop has arrived meanwhile, the pins that were kept for undoing the drain must go too.
    if may_restart && !may_be_undrained(unit) {
        remove_mounts(unit, record, false).await?;
    }
    Ok(Event::Done)
}

/// The run may have mounted without ever becoming ready.
async fn find_mount(unit: &Unit, record: &Record) -> Result<Option<MountId>> {
    match (record.status.mount, record.mount_point()) {
        (None, Some(target)) => {
            unit.ask(jobs::FindMount { target, only_fuse: record.spec.has_daemon() }).await
        }
        (known, _) => Ok(known),
    }
}

async fn abort_connection(context: &StepContext, record: &Record) -> Result<()> {
    let unit = context.unit();
    if let Some(mount) = find_mount(unit, record).await?
        && !context.connection().is_open()
    {
        let target = if record.status.mount.is_some() { record.target.clone() } else { record.mount_point() };
        let locate = unit.ask(jobs::Locate { target: target.context("the unit has no target")?, mount });
        context.connection().open(mount, locate).await?;
    }
    context.connection().abort()
}

/// Whether undoing a drain would start the unit again, and could repair the consumers of its old mount.
fn may_be_undrained(unit: &Unit) -> bool {
    unit.read(|record| record.status.wanted == Wanted::Drained && record.spec.is_fuse())
}

/// Closes the handle on the connection. If consumers still hold a drained unit's mount, it is pinned first.
async fn pin_for_undrain(context: &StepContext, record: &Record) {
    let unit = context.unit();
    let is_needed = may_be_undrained(unit) && context.connection().is_in_use().await == Some(true);
    let connection = context.connection().take();
    if is_needed
        && let (Some(connection), Some(mount), Ok(paths)) =
            (connection, record.status.mount, unit.target_paths())
    {
        let pin =
            unit.ask_with(jobs::PinFromConsumer { paths, device: mount.device }, Some(connection.as_fd()));
        if let Err(error) = promptly(unit, pin).await {
            tracing::warn!(unit = %record.log_name(), "undoing the drain will not repair its consumers: {error:#}");
        }
    }
}

async fn remove_mounts(unit: &Unit, record: &Record, may_restart: bool) -> Result<()> {
    let Ok(paths) = unit.target_paths() else { return Ok(()) };
    let remove = async {
        let _lock = unit.lock_binds().await;
        let binds = unit.read(|now| now.status.binds.clone());
        unit.ask(jobs::CleanUp { paths, mount: record.status.mount, binds, may_restart }).await
    };
    unit.report_if_stuck("the unmount hangs", remove).await
}
