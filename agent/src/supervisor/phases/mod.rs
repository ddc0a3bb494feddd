//! The step that a unit performs in each phase.
//!
//! A step ends with the event that it reports. It may be cancelled at any `await`, and the next agent may begin it
//! again from its start.

mod clean_up;
mod connection;
mod context;
mod pause;
mod repair;
mod replace;
mod restart;
mod running;
mod start;
mod stop;

use super::handle::Supervisor;
use super::record::Record;
use super::sources::{CallerHandoff, service};
use super::unit::Unit;
use crate::unit::service_status::is_collectable;
use crate::unit::{Cause, Event, Phase, Wanted};
use anyhow::Result;
use context::StepContext;
use futures_util::future::{BoxFuture, FutureExt, OptionFuture, ready};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::sleep;

/// The pause before a step that failed is begun again.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Spawns the task that performs a unit's steps until the unit is gone.
pub fn drive(supervisor: &Arc<Supervisor>, unit: &Arc<Unit>, handoff: Option<CallerHandoff>) {
    let mut context = StepContext::new(supervisor, unit, handoff);
    let mut changes = unit.step_changes();
    tokio::spawn(async move {
        loop {
            changes.mark_unchanged();
            let record = context.begin_step();
            if record.status.phase == Phase::Gone {
                return;
            }
            // A change is looked at first, so that a step which was cancelled never runs on or reports.
            tokio::select! {
                biased;
                _ = changes.changed() => continue,
                event = perform(&context, &record) => context.unit().apply(event),
            }
            // The event has almost always begun the next step already.
            let _ = changes.changed().await;
            // Yield, so that waiters see this phase before the next step changes it.
            tokio::task::yield_now().await;
        }
    });
}

async fn perform(context: &StepContext, record: &Record) -> Event {
    if record.status.stuck.is_some() {
        sleep(RETRY_DELAY).await;
    }
    let phase = record.status.phase;
    let is_start = matches!(phase, Phase::ClearingTarget | Phase::Starting);
    let start_timeout = OptionFuture::from(is_start.then(|| start::until_timeout(context, record).boxed()));
    let too_late_to_flush = async {
        context.unit().wait_until(|status| status.wanted != Wanted::Up).await;
        context.unit().deadlines().until_terminate().await;
    };
    let has_pauses = pause::concerns(record);
    let work = async {
        OptionFuture::from(has_pauses.then(|| pause::await_dismissal(context.unit(), record).boxed())).await;
        step(context, record).await
    };
    let result = tokio::select! {
        biased;
        result = work => result,
        Some(never) = OptionFuture::from(has_pauses.then(|| pause::tend(context.unit()).boxed())) => match never {},
        Some(()) = start_timeout => return Event::Ended(Cause::StartTimeout),
        () = too_late_to_flush, if is_start || phase == Phase::BackingOff => return Event::OutOfTime,
    };
    let why = match result {
        Ok(event) => return event,
        Err(error) => format!("{error:#}"),
    };
    if is_start {
        return Event::Ended(Cause::NotStarted(why));
    }
    // The state machine begins these steps again at once.
    if matches!(phase, Phase::Idle | Phase::BackingOff | Phase::Repairing | Phase::Binding | Phase::Running) {
        tracing::error!(unit = %record.log_name(), ?phase, "{why}");
        sleep(RETRY_DELAY).await;
    }
    if phase == Phase::Replacing {
        tracing::error!(unit = %record.log_name(), ?phase, "{why}");
    }
    Event::Failed(why)
}

/// Boxed, so that a unit's task is only as large as the step that it is in.
fn step<'a>(context: &'a StepContext, record: &'a Record) -> BoxFuture<'a, Result<Event>> {
    let unit = context.unit();
    match record.status.phase {
        Phase::Starting => start::start(context, record).boxed(),
        Phase::Binding => pause::unless_crashed(unit, record, start::bind(context, record)).boxed(),
        Phase::Running => running::watch(context, record).boxed(),

        Phase::BlockingTarget => restart::block_target(unit, record).boxed(),
        Phase::BackingOff => restart::back_off(context, record).boxed(),
        Phase::ClearingTarget => restart::clear_target(unit, record).boxed(),
        Phase::Repairing => pause::unless_crashed(unit, record, repair::repair(unit, record)).boxed(),
        Phase::Replacing => {
            replace::replace(unit, record, context.source().stop_signal(&record.spec)).boxed()
        }

        Phase::Unbinding => stop::promptly(unit, stop::unbind(unit, record)).boxed(),
        Phase::Flushing => stop::flush(context, record).boxed(),
        Phase::Unmounting => stop::promptly(unit, stop::unmount(context, record)).boxed(),
        Phase::AwaitingExit => stop::await_exit(context, record).boxed(),
        Phase::Terminating => stop::terminate(context, record).boxed(),

        Phase::Killing => clean_up::kill(context, record).boxed(),
        Phase::RunningStopPost => service::run_stop_post(unit, record).boxed(),
        Phase::CleaningUp => clean_up::clean_up(context, record).boxed(),

        Phase::Idle if is_collectable(&record.status, &record.spec) => {
            ready(Ok(service::collect(unit, record))).boxed()
        }
        Phase::Idle | Phase::Gone => restart::until_unmounted(unit, record.status.mount).map(Ok).boxed(),
    }
}
