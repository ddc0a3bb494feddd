//! On a node with many units, one helper probes hundreds of healthy mounts.
//!
//! It only sorts out those that answer. Any other, and all of a sweep that stalls, are left to their own
//! checkups, and a unit that is unwell or slow stays with those.

use super::Supervisor;
use super::supervised::Supervised;
use crate::helper::{BatchProbeItem, HelperLock, Job, LockClass};
use crate::layout::UnitId;
use crate::unit::{Key, Phase};
use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// How many healthy units have their cgroups looked at in each probe interval. Up to this many need no patrol.
const CHECKUPS_PER_ROUND: usize = 16;
/// There is one sweep in each probe interval, so that probing costs a node the same however many mounts it has.
const MOUNTS_PER_SWEEP: usize = 256;
const SWEEP_TIMEOUT: Duration = Duration::from_secs(2);

impl Supervisor {
    /// How many probe intervals lie between the checkups of a healthy unit.
    pub(super) fn rounds_per_checkup(&self) -> u32 {
        super::lock(&self.units).len().div_ceil(CHECKUPS_PER_ROUND).try_into().unwrap_or(u32::MAX)
    }

    pub(super) async fn patrol(self: Arc<Self>) {
        let mut last = None;
        loop {
            let units = self.patrolled_after(last.as_ref());
            last = units.last().map(|unit| unit.read(|record| record.key.clone()));
            if units.is_empty() {
                self.patrol_wanted.notified().await;
            } else {
                tokio::join!(sleep(self.node.settings.probe_interval), self.sweep(units));
            }
        }
    }

    fn patrolled_after(&self, last: Option<&Key>) -> Vec<Arc<Supervised>> {
        let all = super::lock(&self.units);
        once_around(&all, last).filter(|unit| unit.is_patrolled()).take(MOUNTS_PER_SWEEP).cloned().collect()
    }

    async fn sweep(&self, mut left: Vec<Arc<Supervised>>) {
        let (keeper, patience) = (&self.node.keeper, SWEEP_TIMEOUT.min(self.node.settings.probe_timeout));
        while !left.is_empty() {
            let stopovers;
            (left, stopovers) =
                left.into_iter().filter_map(|unit| unit.stopover().map(|stopover| (unit, stopover))).unzip();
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
            && self.read(|record| record.status.phase == Phase::Running && record.status.mount.is_some())
    }

    fn stopover(&self) -> Option<BatchProbeItem> {
        let is_patrolled = self.is_patrolled();
        self.read(|record| {
            let (target, mount) = record.target.clone().zip(record.status.mount).filter(|_| is_patrolled)?;
            Some(BatchProbeItem {
                target,
                mount,
                caller_may_unmount: record.spec.is_service(),
                turn: HelperLock::of(record.id, LockClass::Probe),
            })
        })
    }
}

/// Goes on by name and not by position, so that units which come and go cost no other its turn.
fn once_around<'a, K: Ord, V>(all: &'a BTreeMap<K, V>, last: Option<&'a K>) -> impl Iterator<Item = &'a V> {
    let later = last.into_iter().flat_map(|last| all.range((Excluded(last), Unbounded)));
    later.chain(all).take(all.len()).map(|(_, unit)| unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_goes_on_after_the_last_unit_even_if_that_has_gone() {
        let all = BTreeMap::from([1, 3, 5].map(|key| (key, key)));
        for (last, round) in
            [(None, [1, 3, 5]), (Some(3), [5, 1, 3]), (Some(2), [3, 5, 1]), (Some(9), [1, 3, 5])]
        {
            assert_eq!(Vec::from_iter(once_around(&all, last.as_ref()).copied()), round);
        }
    }
}
