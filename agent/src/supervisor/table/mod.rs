//! The table of units: lookups, the budget that they share, and what happens to the node when one changes.

mod counters;
mod events;
mod reservation;

pub use events::UnitEvent;
pub use reservation::{Answer, Demand, Reservation};

use super::env::Env;
use super::record::{MAX_RESULTS, Record};
use super::stores::RuntimeStore;
use super::sync::lock;
use super::unit::{Unit, Update};
use crate::layout::CacheDir;
use crate::unit::{Code, Key, Notification, Phase, Refusal, STAND_IN_MEMORY};
use anyhow::Result;
use counters::NodeCounters;
use events::Events;
use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use tokio::sync::broadcast;

pub struct UnitTable {
    env: Arc<Env>,
    units: Mutex<BTreeMap<Key, Arc<Unit>>>,
    events: Events,
    counters: NodeCounters,
    /// `None` if the whole budget is set aside for good.
    reservation: Option<Reservation>,
    has_unreadable_records: AtomicBool,
}

/// What some units hold of the node.
#[derive(Default, PartialEq, Eq)]
pub struct Admitted {
    pub units: usize,
    pub memory: u64,
    /// In thousandths of a core. A unit in a pod's cgroup has that pod's weight instead.
    pub cpu: u64,
}

impl Admitted {
    fn of(record: &Record) -> Self {
        if record.status.is_over() {
            return Self::default();
        }
        let stand_ins = STAND_IN_MEMORY * record.status.stand_ins.len() as u64;
        let runs_in_subtree = record.spec.program().is_some() && record.pod.is_none();
        Self {
            units: 1,
            memory: record.limits.memory_request.saturating_add(record.spec.memory_overhead() + stand_ins),
            cpu: if runs_in_subtree { record.limits.cpu_request } else { 0 },
        }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            units: self.units + other.units,
            memory: self.memory.saturating_add(other.memory),
            cpu: self.cpu.saturating_add(other.cpu),
        }
    }
}

impl UnitTable {
    pub(super) fn new(env: &Arc<Env>) -> Arc<Self> {
        Arc::new(Self {
            env: Arc::clone(env),
            units: Mutex::default(),
            events: Events::new(),
            counters: NodeCounters::new(),
            reservation: env.settings().memory_reservation.map(Reservation::new),
            has_unreadable_records: AtomicBool::new(false),
        })
    }

    pub fn get(&self, key: &Key) -> Result<Record, Refusal> {
        Ok(self.require(key)?.record())
    }

    /// In the order of their keys.
    pub fn list(&self, wanted: impl Fn(&Record) -> bool) -> Vec<Record> {
        self.all().iter().filter(|unit| unit.read(&wanted)).map(|unit| unit.record()).collect()
    }

    pub fn watch(&self) -> broadcast::Receiver<UnitEvent> {
        self.events.subscribe()
    }

    pub fn counters(&self) -> &NodeCounters {
        &self.counters
    }

    pub(super) fn reservation(&self) -> Option<&Reservation> {
        self.reservation.as_ref()
    }

    /// Makes a unit that reports to this table. `insert` adds it, and it leaves the table when it is gone.
    pub(super) fn new_unit(self: &Arc<Self>, record: Record) -> Result<Arc<Unit>> {
        let table = Arc::downgrade(self);
        let observer =
            move |update: &Update<'_>| table.upgrade().iter().for_each(|table| table.observe(update));
        Unit::new(&self.env, record, Box::new(observer))
    }

    pub(super) fn insert(&self, unit: &Arc<Unit>) {
        lock(&self.units).insert(unit.read(|record| record.key.clone()), Arc::clone(unit));
    }

    pub(super) fn count(&self) -> usize {
        lock(&self.units).len()
    }

    pub(super) fn find(&self, key: &Key) -> Option<Arc<Unit>> {
        lock(&self.units).get(key).cloned()
    }

    pub(super) fn require(&self, key: &Key) -> Result<Arc<Unit>, Refusal> {
        self.find(key).ok_or_else(|| Code::NotFound.because(format!("there is no unit {}", key.name)))
    }

    pub(super) fn all(&self) -> Vec<Arc<Unit>> {
        lock(&self.units).values().cloned().collect()
    }

    pub(super) fn first(&self, wanted: impl Fn(&Record) -> bool) -> Option<Arc<Unit>> {
        lock(&self.units).values().find(|unit| unit.read(&wanted)).cloned()
    }

    /// Up to `most` wanted units, beginning after the key `last` and wrapping around.
    pub(super) fn next_after(
        &self,
        last: Option<&Key>,
        most: usize,
        wanted: impl Fn(&Unit) -> bool,
    ) -> Vec<Arc<Unit>> {
        once_around(&lock(&self.units), last).filter(|unit| wanted(unit)).take(most).cloned().collect()
    }

    /// Sums the wanted units that hold a share of the budget.
    pub(super) fn admitted(&self, wanted: impl Fn(&Record) -> bool) -> Admitted {
        let share = |record: &Record| wanted(record).then(|| Admitted::of(record));
        lock(&self.units)
            .values()
            .filter_map(|unit| unit.read(share))
            .fold(Admitted::default(), Admitted::plus)
    }

    /// Tells the kernel, the keeper and the sizer what the units request. A transition does this by itself; `insert` and
    /// `Unit::edit` do not.
    pub(super) fn publish_requests(&self) {
        let all = self.admitted(|_| true);
        self.env.cgroups().set_cpu_request(all.cpu);
        self.env.keeper().expect_probes(all.units > 0);
        self.reservation.iter().for_each(|reservation| reservation.set_requested(all.memory));
    }

    /// Makes room for one more among the units that have ended and left only their result.
    pub(super) fn drop_old_results(&self) {
        let mut results = self.all();
        results.retain(|unit| unit.read(|record| record.status.is_over() && record.status.mount.is_none()));
        results.sort_by_key(|unit| std::cmp::Reverse(unit.read(|record| record.since)));
        results.iter().skip(MAX_RESULTS - 1).for_each(|unit| unit.request_removal());
    }

    /// The unit that is using a cache, if one is.
    pub(super) fn user_of(&self, cache: &CacheDir) -> Option<Arc<Unit>> {
        let owns = |key: &Key| self.env.data_dir().cache(key) == *cache;
        let uses = |record: &Record| record.spec.cache().is_some() && !record.status.is_over();
        match cache.read_label().ok().flatten().filter(|label| owns(&label.key)) {
            Some(label) => self.find(&label.key).filter(|unit| unit.read(uses)),
            None => self.first(|record| uses(record) && owns(&record.key)),
        }
    }

    /// A record that this release cannot read may use any runtime or left-over cache, so none may be deleted.
    pub(super) fn has_unreadable_records(&self) -> bool {
        self.has_unreadable_records.load(Relaxed)
    }

    pub(super) fn note_unreadable_record(&self) {
        self.has_unreadable_records.store(true, Relaxed);
    }

    pub(super) fn delete_unused_runtimes(&self) {
        if self.has_unreadable_records() {
            return;
        }
        let runtimes = |record: &Record| {
            let former = record.fallback.as_ref().and_then(|fallback| fallback.runtime.clone());
            if record.status.is_over() { [None, None] } else { [record.runtime.clone(), former] }
        };
        let in_use = self.all().into_iter().flat_map(|unit| unit.read(runtimes)).flatten();
        RuntimeStore::new(&self.env).collect_garbage(in_use);
    }

    fn observe(&self, &Update { old, new, notifications }: &Update<'_>) {
        self.counters.count_transition(old, new);
        if old.fallback.is_some() && new.fallback.is_none() {
            self.delete_unused_runtimes();
        }
        for &notification in notifications {
            if notification == Notification::Removed {
                lock(&self.units).remove(&new.key);
            }
            if matches!(notification, Notification::Settled | Notification::Removed) && new.runtime.is_some()
            {
                self.delete_unused_runtimes();
            }
            self.events.announce(notification, new);
        }
        if Admitted::of(old) != Admitted::of(new) || new.status.phase == Phase::Gone {
            self.publish_requests();
        }
    }
}

/// Continues by key and not by position, so that no unit is skipped when others come and go.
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
