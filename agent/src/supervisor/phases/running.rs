//! The step `Running`: it watches a ready unit until the run ends, and finds the true reason.

use super::context::StepContext;
use super::restart::until_unmounted;
use super::{pause, repair};
use crate::helper::{Presence, jobs};
use crate::supervisor::health;
use crate::supervisor::record::Record;
use crate::supervisor::runs::Run;
use crate::supervisor::unit::Unit;
use crate::unit::{Cause, Event, STEADY_AFTER};
use anyhow::Result;
use futures_util::future::{FutureExt, OptionFuture};
use tokio::time::sleep;

pub async fn watch(context: &StepContext, record: &Record) -> Result<Event> {
    // Whoever waits for the start gets its reply first.
    tokio::task::yield_now().await;
    let unit = context.unit();
    let run = Run::of(unit.env(), record)?;
    let steady = async {
        sleep(STEADY_AFTER).await;
        unit.apply(Event::Steady);
        std::future::pending().await
    };
    let repairs = record.status.repair.as_ref().map(|_| repair::retry_waiting(unit, record).boxed());
    let keeps = record.spec.restart.keep_open_files.is_some() && record.status.mount.is_some();
    let event = tokio::select! {
        Some(never) = OptionFuture::from(keeps.then(|| pause::keep_connection_always(unit, record).boxed())) => match never {},
        event = context.source().watch(unit, record, &run) => event?,
        cause = health::monitor(unit, record, &run, context.batch_prober()) => Event::Ended(cause),
        event = until_unmounted(unit, record.status.mount) => event,
        Some(Err(error)) = OptionFuture::from(repairs) => return Err(error),
        never = steady, if record.status.failures > 0 => never,
    };
    match event {
        Event::Ended(cause) if record.status.mount.is_some() => {
            Ok(Event::Ended(true_cause(context, record, &run, cause).boxed().await))
        }
        event => Ok(event),
    }
}

async fn true_cause(context: &StepContext, record: &Record, run: &Run<'_>, seen: Cause) -> Cause {
    let has_lost_mount = match seen {
        // An unmount makes a daemon exit with no error.
        Cause::Exited(0) | Cause::Unknown => is_mount_gone(context.unit(), record).await,
        _ => seen == Cause::Unmounted,
    };
    if has_lost_mount {
        context.source().explain_lost_mount(context.unit(), record, run).await
    } else if seen == Cause::Unknown && !run.has_begun() {
        Cause::DeadMount
    } else {
        seen
    }
}

async fn is_mount_gone(unit: &Unit, record: &Record) -> bool {
    let (Some(target), Some(mount)) = (record.target.clone(), record.status.mount) else { return false };
    let locate = unit.ask(jobs::Locate { target, mount });
    let presence = unit.env().keeper().within(unit.env().settings().probe_timeout, locate).await;
    matches!(presence, Ok(Presence::Gone))
}
