//! The requests about caches, and about the files that daemons have set aside in them.

use crate::helper::{CacheSelection, CacheUsage, Listing, jobs};
use crate::layout::{CacheDir, CacheLabel, UnitId};
use crate::supervisor::env::{Env, JobOutput};
use crate::supervisor::handle::Supervisor;
use crate::supervisor::stores::CacheStore;
use crate::unit::{Code, Grant, Key, Refusal};
use anyhow::Result;
use std::path::PathBuf;
use std::time::SystemTime;

pub struct CacheFolder {
    pub label: CacheLabel,
    pub path: PathBuf,
    /// The error says why the cache cannot be measured.
    pub usage: Result<CacheUsage>,
    pub left_over: bool,
    pub since: Option<SystemTime>,
}

pub async fn list_caches(supervisor: &Supervisor, grant: &Grant) -> Result<Vec<CacheFolder>, Refusal> {
    let mut folders = Vec::new();
    for (cache, label) in visible_caches(supervisor.env(), grant)? {
        let usage = CacheStore::new(supervisor.env()).measure(&cache).await;
        // The cache may have been deleted meanwhile.
        if cache.files().exists() {
            let left_over = supervisor.units().user_of(&cache).is_none();
            folders.push(CacheFolder {
                label,
                path: cache.files(),
                usage,
                left_over,
                since: cache.labelled_at(),
            });
        }
    }
    Ok(folders)
}

/// Counts the caches that no daemon is uploading from. Those of drained units count too.
pub fn count_left_over_caches(supervisor: &Supervisor) -> Result<usize> {
    let is_left_over = |cache: &CacheDir| {
        supervisor.units().user_of(cache).is_none_or(|unit| unit.read(|record| record.status.is_at_rest()))
    };
    Ok(supervisor.env().data_dir().stored_caches()?.iter().filter(|(cache, _)| is_left_over(cache)).count())
}

pub async fn prune_cache(supervisor: &Supervisor, key: &Key) -> Result<(), Refusal> {
    let store = CacheStore::new(supervisor.env());
    let cache = store.find(key)?.unwrap_or_else(|| supervisor.env().data_dir().cache(key));
    check_unused(supervisor, key, &cache)?;
    store.delete(&cache).await?;
    measure_again(supervisor, key);
    Ok(())
}

pub async fn list_set_aside(
    supervisor: &Supervisor,
    grant: &Grant,
    key: Option<&Key>,
) -> Result<Listing, Refusal> {
    let job = jobs::ListSetAside { caches: select(supervisor.env(), grant, key)? };
    Ok(supervisor.env().keeper().ask(&grant.owner, job).await?)
}

/// The output is a tar. The result has a problem for each cache that could not be read.
pub async fn export_set_aside(
    supervisor: &Supervisor,
    grant: &Grant,
    key: Option<&Key>,
    whole_cache: bool,
) -> Result<JobOutput<Vec<String>>, Refusal> {
    let job = jobs::ExportSetAside { caches: select(supervisor.env(), grant, key)?, whole_cache };
    // Each export has a lock of its own, so that a slow reader holds up no other job.
    Ok(supervisor.env().keeper().ask_for_output(UnitId::generate(), job).await?)
}

/// Also deletes a left-over cache that holds nothing else.
pub async fn remove_set_aside(supervisor: &Supervisor, key: &Key) -> Result<(), Refusal> {
    let store = CacheStore::new(supervisor.env());
    let cache = require(supervisor.env(), key)?;
    supervisor.env().keeper().ask(&cache, jobs::RemoveSetAside { cache: cache.clone() }).await?;
    if store.measure(&cache).await?.files == 0 && check_unused(supervisor, key, &cache).is_ok() {
        store.delete(&cache).await?;
    }
    measure_again(supervisor, key);
    Ok(())
}

fn check_unused(supervisor: &Supervisor, key: &Key, cache: &CacheDir) -> Result<(), Refusal> {
    if supervisor.units().user_of(cache).is_some() {
        return Err(
            Code::FailedPrecondition.because(format!("{} is using its cache; stop it first", key.name))
        );
    }
    if supervisor.units().has_unreadable_records() {
        return Err(
            Code::FailedPrecondition.because("a record that is set aside may use it; see `mountwarden info`")
        );
    }
    Ok(())
}

fn measure_again(supervisor: &Supervisor, key: &Key) {
    supervisor.units().find(key).inspect(|unit| unit.refresh_if_idle());
}

fn visible_caches(env: &Env, grant: &Grant) -> Result<Vec<(CacheDir, CacheLabel)>> {
    let mut caches = env.data_dir().stored_caches()?;
    caches.retain(|(_, label)| grant.may_see(&label.key.owner));
    caches.sort_by(|(_, one), (_, other)| one.key.cmp(&other.key));
    Ok(caches)
}

/// One unit's cache, or else all that the caller may see.
fn select(env: &Env, grant: &Grant, key: Option<&Key>) -> Result<CacheSelection, Refusal> {
    if let Some(key) = key {
        return Ok(CacheSelection::One(key.clone(), require(env, key)?));
    }
    let caches = visible_caches(env, grant)?.into_iter();
    Ok(CacheSelection::All(caches.map(|(cache, label)| (label.key, cache)).collect()))
}

fn require(env: &Env, key: &Key) -> Result<CacheDir, Refusal> {
    let missing =
        || Code::NotFound.because(format!("{} has no cache; see `mountwarden cache list`", key.name));
    CacheStore::new(env).find(key)?.ok_or_else(missing)
}
