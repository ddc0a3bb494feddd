//! Notices a unit that a CPU or memory limit holds back for long.

use crate::linux::cgroup::Cgroup;
use std::time::Duration;
use tokio::time::Instant;

/// Pressure is reported once it has lasted this long.
const REPORT_AFTER: Duration = Duration::from_secs(10);
/// The percentage of time spent waiting for memory that counts as pressure. Even a unit that must read all of its
/// files again and again waits for only about a tenth of the time.
const MEMORY_THRESHOLD: f64 = 5.0;

#[derive(Default)]
pub struct Pressure {
    periods: u64,
    throttled: u64,
    since: Option<Instant>,
}

impl Pressure {
    /// Takes a sample. Returns the problem and its remedy once the pressure has lasted.
    pub fn measure(&mut self, cgroup: &Cgroup) -> Option<&'static str> {
        let [periods, throttled] = cgroup.counters("cpu.stat", ["nr_periods", "nr_throttled"]).ok()?;
        let is_mostly_throttled =
            throttled.saturating_sub(self.throttled) * 2 > periods.saturating_sub(self.periods);
        (self.periods, self.throttled) = (periods, throttled);
        let problem = if is_mostly_throttled {
            "it is throttled at its CPU limit; raise the limit"
        } else if cgroup.pressure("memory.pressure", "avg10") >= Some(MEMORY_THRESHOLD) {
            "it keeps waiting for memory; raise its limit or the budget"
        } else {
            self.since = None;
            return None;
        };
        (self.since.get_or_insert_with(Instant::now).elapsed() >= REPORT_AFTER).then_some(problem)
    }

    /// Whether the latest sample showed pressure, however brief.
    pub fn is_present(&self) -> bool {
        self.since.is_some()
    }
}
