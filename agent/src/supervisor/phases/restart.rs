//! The steps between a crash and the next run: `BlockingTarget`, `BackingOff` and `ClearingTarget`.

use super::context::StepContext;
use crate::helper::{BlockOutcome, ClearOutcome, jobs};
use crate::supervisor::record::Record;
use crate::supervisor::unit::Unit;
use crate::unit::{Cause, Event, MountId, Wanted};
use anyhow::Result;
use tokio::time::sleep;

pub async fn block_target(unit: &Unit, record: &Record) -> Result<Event> {
    // A daemon that exited with an error, or was told to exit, is taken to have unmounted by itself.
    let has_failed =
        record.status.cause().is_some_and(|cause| cause.is_error_exit() || *cause == Cause::Replaced);
    let job = jobs::BlockTarget {
        paths: unit.target_paths()?,
        mount: record.status.mount,
        binds: if record.spec.has_daemon() { record.status.binds.clone() } else { Vec::new() },
        caller_may_unmount: record.spec.caller_may_unmount() && !has_failed,
        is_paused: record.status.is_paused(),
    };
    Ok(match unit.report_if_stuck("putting a dead mount on the target takes long", unit.ask(job)).await? {
        BlockOutcome::Blocked { mount, stranded } => Event::TargetBlocked { mount, stranded },
        BlockOutcome::TakenAway => Event::Ended(Cause::Unmounted),
    })
}

pub async fn back_off(context: &StepContext, record: &Record) -> Result<Event> {
    let unit = context.unit();
    let is_stopping = record.status.wanted != Wanted::Up;
    // A store that is down must not hold up a stop that has nothing to upload.
    if is_stopping && record.spec.report().is_some() && context.count_pending_uploads().await == Some(0) {
        return Ok(Event::NothingPending);
    }
    let delay = async {
        sleep(record.status.restart_delay(&record.spec)).await;
        context.source().before_restart(unit, record).await;
    };
    tokio::select! {
        biased;
        unmounted = until_unmounted(unit, record.status.mount), if !record.spec.owns_target() => return Ok(unmounted),
        () = delay => {}
    }
    // kubelet has killed the run with its pod, and no driver is going to stop the unit.
    let is_orphan = record.pod.as_ref().is_some_and(|pod| !pod.exists());
    Ok(match (is_orphan, is_stopping) {
        (true, false) => Event::Stop { wanted: Wanted::Removed, within: None },
        (true, true) => Event::OutOfTime,
        (false, _) => Event::Done,
    })
}

pub async fn clear_target(unit: &Unit, record: &Record) -> Result<Event> {
    let job = jobs::ClearTarget {
        paths: unit.target_paths()?,
        mount: record.status.mount,
        is_staged: record.stage.is_some(),
    };
    Ok(match unit.ask(job).await? {
        ClearOutcome::Cleared => Event::Done,
        ClearOutcome::TakenAway => Event::Ended(Cause::Unmounted),
    })
}

/// Never returns if there is no mount.
pub async fn until_unmounted(unit: &Unit, mount: Option<MountId>) -> Event {
    let Some(mount) = mount else { return std::future::pending().await };
    unit.env().mount_watcher().until_unmounted(mount).await;
    Event::Ended(Cause::Unmounted)
}
