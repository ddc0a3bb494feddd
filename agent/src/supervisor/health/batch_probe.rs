//! On a node with many units, one helper probes hundreds of healthy mounts.
//!
//! A batch only confirms the mounts that answer quickly. Any other mount, and every mount of a batch that hangs,
//! is handed back to its own health monitor.

use crate::helper::{BatchProbeItem, BatchResult, HelperLock, Job, jobs};
use crate::layout::UnitId;
use crate::supervisor::env::Env;
use crate::supervisor::table::UnitTable;
use crate::supervisor::unit::Unit;
use crate::unit::Phase;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

/// How many healthy units get a full check in each probe interval. A node with no more units needs no batches.
const CHECKS_PER_ROUND: usize = 16;
/// There is one batch in each probe interval, so probing costs the same however many mounts a node has.
const MOUNTS_PER_BATCH: usize = 256;
const BATCH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct BatchProber {
    env: Arc<Env>,
    units: Arc<UnitTable>,
    has_work: Notify,
    /// A round begins at each whole number of probe intervals after this time.
    epoch: Instant,
}

impl BatchProber {
    pub fn start(env: &Arc<Env>, units: &Arc<UnitTable>) -> Arc<Self> {
        let (env, units) = (Arc::clone(env), Arc::clone(units));
        let prober = Arc::new(Self { env, units, has_work: Notify::new(), epoch: Instant::now() });
        tokio::spawn(Arc::clone(&prober).run());
        prober
    }

    /// How many probe intervals lie between two full checks of a healthy unit.
    pub(super) fn rounds_per_check(&self) -> u32 {
        self.units.count().div_ceil(CHECKS_PER_ROUND).try_into().unwrap_or(u32::MAX)
    }

    /// Shortens a delay so that it ends as a round begins. A wake costs more than a check, so the checks share one.
    pub(super) fn align(&self, delay: Duration) -> Duration {
        let end = self.epoch.elapsed().saturating_add(delay);
        let excess = end.as_nanos() % self.env.settings().probe_interval.as_nanos();
        delay.saturating_sub(Duration::from_nanos(excess.try_into().unwrap_or(0)))
    }

    pub(super) fn wake(&self) {
        self.has_work.notify_one();
    }

    async fn run(self: Arc<Self>) {
        let mut last = None;
        loop {
            let units = self.units.next_after(last.as_ref(), MOUNTS_PER_BATCH, is_batched);
            last = units.last().map(|unit| unit.read(|record| record.key.clone()));
            if units.is_empty() {
                self.has_work.notified().await;
            } else {
                tokio::join!(sleep(self.align(self.env.settings().probe_interval)), self.probe(units));
            }
        }
    }

    async fn probe(&self, mut left: Vec<Arc<Unit>>) {
        let keeper = self.env.keeper();
        let limit = BATCH_TIMEOUT.min(self.env.settings().probe_timeout);
        while !left.is_empty() {
            let items;
            (left, items) = left.into_iter().filter_map(|unit| item(&unit).map(|item| (unit, item))).unzip();
            let job = jobs::BatchProbe { items, time: limit / 2 };
            let batch = async {
                keeper.ask_with(UnitId::generate(), job, Some(keeper.open_lock_file()?.as_fd())).await
            };
            let BatchResult { suspects, probed } = match timeout(limit, batch).await {
                Ok(Ok(result)) => result,
                _ => BatchResult { suspects: (0..left.len()).collect(), probed: left.len() },
            };
            for unit in suspects.into_iter().filter_map(|index| left.get(index)) {
                unit.probes().request_check();
            }
            left.drain(..probed.min(left.len()));
        }
    }
}

fn is_batched(unit: &Unit) -> bool {
    unit.probes().is_batched()
        && unit.read(|record| record.status.phase == Phase::Running && record.status.mount.is_some())
}

fn item(unit: &Unit) -> Option<BatchProbeItem> {
    if !is_batched(unit) {
        return None;
    }
    unit.read(|record| {
        Some(BatchProbeItem {
            target: record.target.clone()?,
            mount: record.status.mount?,
            caller_may_unmount: record.spec.caller_may_unmount(),
            lock: HelperLock::of(record.id, jobs::Probe::LOCK),
        })
    })
}
