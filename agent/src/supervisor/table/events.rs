//! The event stream: each notification of a unit goes to the agent's log, and to every watcher.

use crate::supervisor::record::Record;
use crate::unit::quantity::show_age;
use crate::unit::{Cause, Notification};
use std::sync::Arc;
use tokio::sync::broadcast;

/// How far a watcher may fall behind before it gets a gap.
const BACKLOG: usize = 1024;

pub struct Events(broadcast::Sender<UnitEvent>);

#[derive(Clone)]
pub struct UnitEvent {
    pub notification: Notification,
    pub record: Arc<Record>,
}

impl Events {
    pub fn new() -> Self {
        Self(broadcast::Sender::new(BACKLOG))
    }

    pub fn subscribe(&self) -> broadcast::Receiver<UnitEvent> {
        self.0.subscribe()
    }

    pub fn announce(&self, notification: Notification, record: &Record) {
        let Record { key, status, .. } = record;
        let detail = match notification {
            Notification::Ended => status.ending.as_ref().map(|ending| ending.cause.to_string()),
            Notification::Ready => status.repair.as_ref().map(ToString::to_string),
            Notification::HealthChanged => Some(format!("{:?}", status.health)),
            Notification::PauseEnded => status.last_pause.as_ref().map(ToString::to_string),
            Notification::Stuck => status.stuck.clone(),
            Notification::Settled | Notification::Removed => {
                status.forced.as_ref().map(|why| format!("forced: {why}"))
            }
            Notification::Starting | Notification::Stopping => None,
        };
        let (unit, owner, run, state) = (record.log_name(), &key.owner, status.run, record.state());
        let age = tracing::field::display(show_age(
            record.created_at.unwrap_or(record.since).elapsed().unwrap_or_default(),
        ));
        if notification == Notification::Ended && has_crashed(record) {
            tracing::warn!(%unit, %owner, age, run, ?state, detail, "{notification:?}");
        } else {
            tracing::info!(%unit, %owner, age, run, ?state, detail, "{notification:?}");
        }
        // It fails only if there is no watcher.
        let _ = self.0.send(UnitEvent { notification, record: Arc::new(record.clone()) });
    }
}

/// A plain process may well exit with an error: that is its answer to its caller.
fn has_crashed(record: &Record) -> bool {
    let cause = record.status.ending.as_ref().map(|ending| &ending.cause);
    cause.is_some_and(|cause| *cause == Cause::Oom || cause.is_crash() && record.spec.mounts())
}
