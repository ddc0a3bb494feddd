//! The supervisor: it takes requests, owns the records, and carries out the state machine's effects.
//!
//! It runs on one thread, and makes no system call that a FUSE daemon answers: helpers do those. It
//! may die at any moment, and the next one carries on from the records.

mod admission;
mod adoption;
mod changes;
mod checkup;
mod drain;
mod keeper_link;
mod logs;
mod node;
mod record;
mod run;
mod settings;
mod start;
mod steps;
mod subtree;
mod supervised;

pub use drain::DEFAULT_DRAIN_TIMEOUT;
pub use logs::LogReader;
pub use node::Node;
pub use record::Record;
pub use settings::{MountRoots, Settings};

use crate::linux::cgroup::Cgroup;
use crate::unit::{Code, Event, Key, News, Owner, Phase, Refusal, Wanted, check_duration};
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use supervised::Supervised;
use tokio::sync::broadcast;

/// How far a watcher may fall behind before it gets a gap.
const EVENT_BACKLOG: usize = 1024;
/// How many results are kept of units that ended, and of forced stops that no caller waited for.
const MAX_RESULTS: usize = 256;

pub struct Supervisor {
    pub node: Node,
    units: Mutex<BTreeMap<Key, Arc<Supervised>>>,
    events: broadcast::Sender<(News, Arc<Record>)>,
    /// Why each was forced. A caller whose stop timed out learns it when it asks again.
    unreported_stops: Mutex<VecDeque<(Key, String)>>,
    warnings: Mutex<Vec<String>>,
}

pub struct Info {
    pub cgroup: Cgroup,
    pub memory_requested: u64,
    pub units: usize,
    pub draining: bool,
    pub warnings: Vec<String>,
}

impl Supervisor {
    /// Adopts what an earlier agent left. It waits for no daemon.
    pub async fn open(node: Node) -> anyhow::Result<Arc<Self>> {
        let supervisor = Arc::new(Self {
            warnings: Mutex::new(node.warnings()),
            node,
            units: Mutex::default(),
            events: broadcast::Sender::new(EVENT_BACKLOG),
            unreported_stops: Mutex::default(),
        });
        supervisor.adopt().await?;
        Ok(supervisor)
    }

    /// Returns why the stop was forced, if it was.
    pub async fn stop(&self, key: &Key, within: Option<Duration>) -> Result<Option<String>, Refusal> {
        check_duration("grace", within)?;
        if let Some(unit) = self.find(key) {
            unit.apply(Event::Stop { wanted: Wanted::Removed, within });
            let life = unit.wait_until(|life| life.phase == Phase::Gone || life.stuck.is_some()).await.life;
            if let Some(why) = life.stuck {
                return Err(Code::FailedPrecondition.because(format!("{} is stuck: {why}", key.name)));
            }
            self.take_unreported_stop(key);
            return Ok(life.forced);
        }
        Ok(self.take_unreported_stop(key))
    }

    pub fn get(&self, key: &Key) -> Result<Record, Refusal> {
        Ok(self.require(key)?.record())
    }

    pub fn list(&self, owner: &Owner) -> Vec<Record> {
        self.all().iter().map(|unit| unit.record()).filter(|record| record.key.owner == *owner).collect()
    }

    pub fn watch(&self) -> broadcast::Receiver<(News, Arc<Record>)> {
        self.events.subscribe()
    }

    pub fn logs(&self, key: &Key, tail: Option<u32>, follow: bool) -> Result<LogReader, Refusal> {
        Ok(LogReader::open(self.require(key)?, tail, follow)?)
    }

    pub fn info(&self) -> Info {
        let (units, memory_requested) = self.admitted();
        let (cgroup, warnings) = (self.node.subtree(), lock(&self.warnings).clone());
        Info { cgroup, memory_requested, units, draining: self.is_draining(), warnings }
    }

    fn find(&self, key: &Key) -> Option<Arc<Supervised>> {
        lock(&self.units).get(key).cloned()
    }

    fn require(&self, key: &Key) -> Result<Arc<Supervised>, Refusal> {
        self.find(key).ok_or_else(|| Code::NotFound.because(format!("there is no unit {}", key.name)))
    }

    fn all(&self) -> Vec<Arc<Supervised>> {
        lock(&self.units).values().cloned().collect()
    }

    /// Drops all that is kept of a unit that has gone.
    fn forget(&self, record: &Record) {
        lock(&self.units).remove(&record.key);
        record.remove(&self.node.run_dir);
        if let Some(why) = &record.life.forced {
            let mut stops = lock(&self.unreported_stops);
            stops.truncate(MAX_RESULTS - 1);
            stops.push_front((record.key.clone(), why.clone()));
        }
    }

    fn take_unreported_stop(&self, key: &Key) -> Option<String> {
        let mut stops = lock(&self.unreported_stops);
        let index = stops.iter().position(|(stopped, _)| stopped == key)?;
        stops.remove(index).map(|(_, why)| why)
    }

    fn warn(&self, warning: String) {
        tracing::warn!("{warning}");
        lock(&self.warnings).push(warning);
    }
}

/// The locks are never contended, and only let the types cross to tonic. A panic aborts.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
