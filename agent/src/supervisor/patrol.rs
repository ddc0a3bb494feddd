//! On a node with many units, one helper probes hundreds of healthy mounts.
//!
//! It only sorts out those that answer. Any other, and all of a sweep that stalls, are left to their own
//! checkups, and a unit that is unwell or slow stays with those.

use super::Supervisor;
use super::supervised::Supervised;
use crate::helper::{Job, Lane, Stopover, Turn};
use crate::layout::UnitId;
use crate::unit::Phase;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// How many healthy units have their cgroups looked at in each probe interval. Up to this many need no patrol.
const CHECKUPS_PER_ROUND: usize = 16;
const MOUNTS_PER_SWEEP: usize = 256;
const SWEEP_TIMEOUT: Duration = Duration::from_secs(2);

impl Supervisor {
    /// How many probe intervals lie between the checkups of a healthy unit.
    pub(super) fn rounds_per_checkup(&self) -> u32 {
        super::lock(&self.units).len().div_ceil(CHECKUPS_PER_ROUND).try_into().unwrap_or(u32::MAX)
    }

    pub(super) async fn patrol(self: Arc<Self>) {
        let interval = self.node.settings.probe_interval;
        loop {
            let mut units = self.all();
            units.retain(|unit| unit.is_patrolled());
            if units.is_empty() {
                self.patrol_wanted.notified().await;
            }
            let sweeps = units.chunks(MOUNTS_PER_SWEEP);
            let pause = interval / sweeps.len().max(1).try_into().unwrap_or(u32::MAX);
            for units in sweeps {
                tokio::join!(sleep(pause), self.sweep(units));
            }
        }
    }

    async fn sweep(&self, units: &[Arc<Supervised>]) {
        let (keeper, patience) = (&self.node.keeper, SWEEP_TIMEOUT.min(self.node.settings.probe_timeout));
        let mut left: Vec<&Arc<Supervised>> = units.iter().collect();
        while !left.is_empty() {
            let stopovers;
            (left, stopovers) = left.into_iter().filter_map(|unit| Some((unit, unit.stopover()?))).unzip();
            let job = Job::Sweep { stopovers, time: patience / 2 };
            let sweep =
                async { keeper.ask_with(UnitId::generate(), &job, Some(keeper.open_turns()?.as_fd())).await };
            let (doubtful, visited): (Vec<usize>, usize) = match timeout(patience, sweep).await {
                Ok(Ok(result)) => result,
                _ => ((0..left.len()).collect(), left.len()),
            };
            doubtful
                .into_iter()
                .filter_map(|index| left.get(index))
                .for_each(|unit| unit.probes.alarm.notify_one());
            left.drain(..visited.min(left.len()));
        }
    }
}

impl Supervised {
    fn is_patrolled(&self) -> bool {
        self.probes.is_patrolled.load(Relaxed)
            && self.read(|record| record.life.phase == Phase::Running && record.life.mount.is_some())
    }

    fn stopover(&self) -> Option<Stopover> {
        let is_patrolled = self.is_patrolled();
        self.read(|record| {
            let (target, mount) = record.target.clone().zip(record.life.mount).filter(|_| is_patrolled)?;
            Some(Stopover {
                target,
                mount,
                is_drivers: record.spec.service.is_some(),
                turn: Turn::of(record.id, Lane::Probe),
            })
        })
    }
}
