//! The supervisor: it takes requests, owns the records, and carries out the state machine's effects.
//!
//! It runs on one thread, and makes no system call that a FUSE daemon answers: helpers do those. It
//! may die at any moment, and the next one carries on from the records.

mod admission;
mod adoption;
mod binds;
mod caches;
mod changes;
mod checkup;
mod confinement;
mod drain;
mod echo;
mod folders;
mod forced_stops;
mod info;
mod join;
mod keeper_link;
mod kubepods;
mod launch;
mod logs;
mod lost_mount;
mod meters;
mod node;
mod patrol;
mod record;
mod repair;
mod resize;
mod run;
mod runtimes;
mod secrets;
mod services;
mod settings;
mod shortage;
mod sidecars;
mod start;
mod steps;
mod subtree;
mod supervised;
mod teardown;
mod uninstall;
mod unprivileged;
mod uploads;

pub use drain::DEFAULT_DRAIN_TIMEOUT;
pub use folders::install_binary;
pub use logs::LogReader;
pub use node::Node;
pub use record::Record;
pub use services::{CallerHandoff, TransientUnit};
pub use settings::{HostSettings, Settings};
pub use start::Start;
pub use uninstall::uninstall;
pub use uploads::Backlog;

use crate::helper::{ProbeResult, Statistics};
use crate::unit::{Code, Grant, Key, Notification, Refusal, Secrets, check_duration};
use forced_stops::Subject;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;
use supervised::Supervised;
use tokio::sync::{Notify, broadcast};

/// How far a watcher may fall behind before it gets a gap.
const EVENT_BACKLOG: usize = 1024;
/// How many results are kept of units that ended, and of forced stops that no caller waited for.
const MAX_RESULTS: usize = 256;

pub struct Supervisor {
    pub node: Node,
    pub meters: meters::Meters,
    units: Mutex<BTreeMap<Key, Arc<Supervised>>>,
    events: broadcast::Sender<(Notification, Arc<Record>)>,
    warnings: Mutex<Vec<String>>,
    /// A record that this version cannot read may use any runtime or left-over cache, so those stay.
    has_unread_records: OnceLock<bool>,
    is_paused: OnceLock<()>,
    patrol_wanted: Notify,
}

impl Supervisor {
    /// Adopts what an earlier agent left. It waits for no daemon.
    pub async fn open(node: Node) -> anyhow::Result<Arc<Self>> {
        let supervisor = Arc::new(Self {
            warnings: Mutex::new(node.warnings()),
            node,
            meters: meters::Meters::new(),
            units: Mutex::default(),
            events: broadcast::Sender::new(EVENT_BACKLOG),
            has_unread_records: OnceLock::new(),
            is_paused: OnceLock::new(),
            patrol_wanted: Notify::new(),
        });
        supervisor.adopt().await?;
        tokio::spawn(Arc::clone(&supervisor).patrol());
        Ok(supervisor)
    }

    /// The key of a unit that may exist. A slash in a name is a mistake unless it follows an owner's.
    pub fn key(&self, grant: &Grant, name: &str) -> Result<Key, Refusal> {
        let key = grant.qualified_key(name)?;
        let is_known =
            self.node.grants.iter().any(|grant| grant.owner == key.owner) || self.find(&key).is_some();
        if is_known { Ok(key) } else { grant.key(name) }
    }

    /// Returns why the stop was forced, if it was.
    pub async fn stop(&self, key: &Key, within: Option<Duration>) -> Result<Option<String>, Refusal> {
        check_duration("grace", within)?;
        let forced = match self.find(key) {
            Some(unit) => unit.stop(within).await?,
            None => None,
        };
        Ok(self.node.take_forced_stop(Subject::Unit(key)).or(forced))
    }

    pub fn get(&self, key: &Key) -> Result<Record, Refusal> {
        Ok(self.require(key)?.record())
    }

    pub fn list(&self, wanted: impl Fn(&Record) -> bool) -> Vec<Record> {
        self.all().iter().filter(|unit| unit.read(&wanted)).map(|unit| unit.record()).collect()
    }

    pub fn watch(&self) -> broadcast::Receiver<(Notification, Arc<Record>)> {
        self.events.subscribe()
    }

    pub fn logs(&self, key: &Key, tail: Option<u32>, follow: bool) -> Result<LogReader, Refusal> {
        Ok(LogReader::open(self.require(key)?, tail, follow)?)
    }

    pub fn set_secrets(&self, key: &Key, secrets: &Secrets) -> Result<(), Refusal> {
        let unit = self.require(key)?;
        // They are a service's variables, which the policy has checked in its command line.
        if unit.read(|record| record.spec.is_service()) {
            return Err(Refusal::invalid(
                "name",
                format!("{} is a service, whose variables are fixed", key.name),
            ));
        }
        unit.read(|record| secrets.check(&record.spec))?;
        Ok(unit.set_secrets(secrets)?)
    }

    /// Also returns the size of the unit's cache folder.
    pub async fn statistics(&self, key: &Key) -> Result<(Statistics, Option<u64>), Refusal> {
        let unit = self.require(key)?;
        let record = unit.record();
        if !record.spec.mounts() {
            return Err(Refusal::invalid("name", format!("{} has no mount", key.name)));
        }
        let Some(ProbeResult::Alive(Some(statistics))) = unit.probe_if_healthy().await else {
            return Err(Code::Unavailable.because(format!(
                "the mount of {} is down, or gives no statistics; see its status",
                key.name
            )));
        };
        let cache = match record.spec.cache() {
            Some(_) => Some(
                self.node
                    .measure_with_run(&self.node.data_dir.cache(key), record.cgroup.clone())
                    .await?
                    .used_bytes,
            ),
            None => None,
        };
        Ok((statistics, cache))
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

    fn first(&self, wanted: impl Fn(&Record) -> bool) -> Option<Arc<Supervised>> {
        lock(&self.units).values().find(|unit| unit.read(&wanted)).cloned()
    }

    /// Drops all that is kept of a unit that has gone.
    fn forget(&self, record: &Record) {
        self.node.note_forced_stop(record);
        lock(&self.units).remove(&record.key);
        self.node.remove_files_of(record);
        if record.runtime.is_some() {
            self.collect_runtimes();
        }
    }

    pub fn warn(&self, warning: String) {
        tracing::warn!("{warning}");
        lock(&self.warnings).push(warning);
    }
}

/// Runs work that must finish even if its caller goes away.
async fn uncancelled<T: Send + 'static>(
    work: impl Future<Output = Result<T, Refusal>> + Send + 'static,
) -> Result<T, Refusal> {
    tokio::spawn(work).await.map_err(|error| Code::Internal.because(error))?
}

/// The locks are never contended, and only let the types cross to tonic. A panic aborts.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
