//! What the agent counts for the whole node. The counts start at zero with each supervisor.

use crate::supervisor::record::{MAX_RESULTS, Record};
use crate::supervisor::sync::lock;
use crate::unit::{Cause, Phase, State};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

/// A forced stop removes its unit, whose metrics must stay long enough to be scraped.
const KEPT_FOR: Duration = Duration::from_secs(10 * 60);

pub struct NodeCounters {
    start_seconds: Histogram,
    endings: Family<[(&'static str, &'static str); 1], Counter>,
    forced_stops: Counter,
    failed_repairs: Counter,
    refusals: Family<[(&'static str, String); 2], Counter>,
    force_stopped: Mutex<VecDeque<Record>>,
}

impl NodeCounters {
    pub(super) fn new() -> Self {
        let counters = Self {
            start_seconds: Histogram::new(exponential_buckets(1.0 / 64.0, 2.0, 14)),
            endings: Family::default(),
            forced_stops: Counter::default(),
            failed_repairs: Counter::default(),
            refusals: Family::default(),
            force_stopped: Mutex::default(),
        };
        // Prometheus sees no increase in a counter whose first sample is 1.
        drop(counters.endings.get_or_create(&[("reason", Cause::Oom.word())]));
        counters
    }

    pub(super) fn count_transition(&self, old: &Record, new: &Record) {
        let (before, after) = (&old.status, &new.status);
        if (old.state(), new.state()) == (State::Starting, State::Ready) {
            self.start_seconds.observe(old.since.elapsed().unwrap_or_default().as_secs_f64());
        }
        if let Some(ending) = after
            .ending
            .as_ref()
            .filter(|ending| after.ending != before.ending && ending.cause != Cause::Replaced)
        {
            self.endings.get_or_create(&[("reason", ending.cause.word())]).inc();
        }
        self.forced_stops.inc_by(after.counters.forced_stops - before.counters.forced_stops);
        self.failed_repairs.inc_by(after.counters.failed_repairs - before.counters.failed_repairs);
        if after.phase == Phase::Gone && after.forced.is_some() {
            let mut force_stopped = lock(&self.force_stopped);
            force_stopped.retain(|record| record.key != new.key && is_recent(record));
            force_stopped.truncate(MAX_RESULTS - 1);
            force_stopped.push_front(new.clone());
        }
    }

    /// `call` begins with the method's name.
    pub fn count_refusal(&self, call: &str, code: impl std::fmt::Debug) {
        let method = call.split(' ').next().unwrap_or_default().to_owned();
        self.refusals.get_or_create(&[("call", method), ("code", format!("{code:?}"))]).inc();
    }

    pub fn register(&self, registry: &mut Registry) {
        registry.register(
            "start_duration_seconds",
            "From a unit's admission until it is first ready",
            self.start_seconds.clone(),
        );
        registry.register("run_endings", "Runs that ended unasked, by reason", self.endings.clone());
        registry.register(
            "forced_stops",
            "Stops that may have cut an upload short",
            self.forced_stops.clone(),
        );
        registry.register(
            "failed_repairs",
            "Consumers and binds that a restart left broken",
            self.failed_repairs.clone(),
        );
        registry.register("call_errors", "Calls that ask for a change and failed", self.refusals.clone());
    }

    /// The units that a forced stop removed recently, each name once.
    pub fn force_stopped(&self) -> Vec<Record> {
        lock(&self.force_stopped).iter().filter(|record| is_recent(record)).cloned().collect()
    }
}

fn is_recent(record: &Record) -> bool {
    record.since.elapsed().unwrap_or_default() < KEPT_FOR
}
