//! The streams of `Watch` and `WatchDemand`: the present state, then each change.

use super::replies::{event, event_kind};
use crate::supervisor::{Demand, Record, Supervisor, UnitEvent};
use futures_util::stream::{self, Stream, StreamExt};
use mountwarden_api::v1::{EventKind, WatchDemandResponse, WatchResponse};
use std::sync::Arc;
use tokio::sync::broadcast::{Receiver, error::RecvError};
use tokio::sync::watch;

/// After a gap, the stream starts over.
pub fn stream(
    supervisor: Arc<Supervisor>,
    is_watched: impl Fn(&Record) -> bool + Clone,
) -> impl Stream<Item = WatchResponse> {
    let batches = stream::unfold(None, move |subscription: Option<Receiver<UnitEvent>>| {
        let supervisor = Arc::clone(&supervisor);
        let is_watched = is_watched.clone();
        async move {
            let Some(mut changes) = subscription else {
                // Nothing is awaited between listing and subscribing, so no change is missed.
                let current = supervisor
                    .units()
                    .list(is_watched)
                    .into_iter()
                    .map(|record| event(EventKind::Current, Some(&record)));
                return Some((
                    current.chain([event(EventKind::Synced, None)]).collect(),
                    Some(supervisor.units().watch()),
                ));
            };
            match changes.recv().await {
                Ok(UnitEvent { notification, record }) => Some((
                    Vec::from_iter(
                        is_watched(&record).then(|| event(event_kind(notification), Some(&record))),
                    ),
                    Some(changes),
                )),
                Err(RecvError::Lagged(_)) => Some((vec![event(EventKind::Gap, None)], None)),
                Err(RecvError::Closed) => None,
            }
        }
    });
    batches.flat_map(stream::iter)
}

pub fn demands(mut demands: watch::Receiver<Demand>) -> impl Stream<Item = WatchDemandResponse> {
    demands.mark_changed();
    stream::unfold(demands, async |mut demands| {
        demands.changed().await.ok()?;
        let Demand { serial, requested, waiting } = demands.borrow_and_update().clone();
        let waiting_bytes = waiting.into_values().collect();
        Some((WatchDemandResponse { serial, requested_bytes: requested, waiting_bytes }, demands))
    })
}
