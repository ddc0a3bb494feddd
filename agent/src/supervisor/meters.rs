//! What the agent counts for the node as a whole. The counts begin anew with each supervisor.

use super::{MAX_RESULTS, Record, lock};
use crate::unit::{Cause, Phase, State};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

/// A forced stop is the last thing that happens to a unit, and must outlast it to be scraped.
const AFTERLIFE: Duration = Duration::from_secs(10 * 60);

pub struct Meters {
    pub start_seconds: Histogram,
    pub endings: Family<[(&'static str, &'static str); 1], Counter>,
    pub forced_stops: Counter,
    pub failed_repairs: Counter,
    pub refusals: Family<[(&'static str, String); 2], Counter>,
    forced_out: Mutex<VecDeque<Record>>,
}

impl Meters {
    pub(super) fn new() -> Self {
        let meters = Self {
            start_seconds: Histogram::new(exponential_buckets(1.0 / 64.0, 2.0, 14)),
            endings: Family::default(),
            forced_stops: Counter::default(),
            failed_repairs: Counter::default(),
            refusals: Family::default(),
            forced_out: Mutex::default(),
        };
        // Prometheus sees no increase in a counter that is born at 1.
        drop(meters.endings.get_or_create(&[("reason", Cause::Oom.word())]));
        meters
    }

    pub(super) fn note_change(&self, old: &Record, new: &Record) {
        let (before, after) = (&old.status, &new.status);
        if (old.state(), new.state()) == (State::Starting, State::Ready) {
            self.start_seconds.observe(old.since.elapsed().unwrap_or_default().as_secs_f64());
        }
        if let Some(ending) = after.ending.as_ref().filter(|_| after.ending != before.ending) {
            self.endings.get_or_create(&[("reason", ending.cause.word())]).inc();
        }
        self.forced_stops.inc_by(after.counters.forced_stops - before.counters.forced_stops);
        self.failed_repairs.inc_by(after.counters.failed_repairs - before.counters.failed_repairs);
        if after.phase == Phase::Gone && after.forced.is_some() {
            let mut forced_out = lock(&self.forced_out);
            forced_out.retain(|record| record.key != new.key && is_recent(record));
            forced_out.truncate(MAX_RESULTS - 1);
            forced_out.push_front(new.clone());
        }
    }

    /// `call` begins with the method's name.
    pub fn note_refusal(&self, call: &str, code: impl std::fmt::Debug) {
        let method = call.split(' ').next().unwrap_or_default().to_owned();
        self.refusals.get_or_create(&[("call", method), ("code", format!("{code:?}"))]).inc();
    }

    /// Units that a forced stop has removed of late, each name once.
    pub fn forced_out(&self) -> Vec<Record> {
        lock(&self.forced_out).iter().filter(|record| is_recent(record)).cloned().collect()
    }
}

fn is_recent(record: &Record) -> bool {
    record.since.elapsed().unwrap_or_default() < AFTERLIFE
}
