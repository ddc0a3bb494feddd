//! The small requests about one unit: its key, logs, secrets and statistics.

use crate::helper::{ProbeResult, Statistics};
use crate::supervisor::handle::Supervisor;
use crate::supervisor::health::probe_for_caller;
use crate::supervisor::logs::LogReader;
use crate::supervisor::sources::service;
use crate::supervisor::stores::CacheStore;
use crate::unit::{Code, Grant, Key, Refusal, Secrets};

pub struct Stats {
    pub file_system: Statistics,
    /// `None` if the unit has no cache.
    pub cache_bytes: Option<u64>,
}

/// The key that a caller's name stands for. A slash in a name is a mistake, unless a known owner comes before it.
pub fn key(supervisor: &Supervisor, grant: &Grant, name: &str) -> Result<Key, Refusal> {
    let key = grant.qualified_key(name)?;
    let is_known = supervisor.env().grants().iter().any(|grant| grant.owner == key.owner)
        || supervisor.units().find(&key).is_some();
    if is_known { Ok(key) } else { grant.key(name) }
}

pub fn logs(
    supervisor: &Supervisor,
    key: &Key,
    tail: Option<u32>,
    follow: bool,
) -> Result<LogReader, Refusal> {
    Ok(LogReader::open(supervisor.units().require(key)?, tail, follow)?)
}

pub fn set_secrets(supervisor: &Supervisor, key: &Key, secrets: &Secrets) -> Result<(), Refusal> {
    let unit = supervisor.units().require(key)?;
    unit.read(service::check_secrets_may_change)?;
    unit.read(|record| secrets.check(&record.spec))?;
    Ok(unit.set_secrets(secrets)?)
}

pub async fn stats(supervisor: &Supervisor, key: &Key) -> Result<Stats, Refusal> {
    let unit = supervisor.units().require(key)?;
    let record = unit.record();
    if !record.spec.mounts() {
        return Err(Refusal::invalid("name", format!("{} has no mount", key.name)));
    }
    let ProbeResult::Alive(Some(file_system)) = probe_for_caller(&unit).await else {
        let why = format!("the mount of {} is down, or gives no statistics; see its status", key.name);
        return Err(Code::Unavailable.because(why));
    };
    let cache_bytes = match record.spec.cache() {
        Some(_) => Some(CacheStore::new(supervisor.env()).measure_for(&record).await?.used_bytes),
        None => None,
    };
    Ok(Stats { file_system, cache_bytes })
}
