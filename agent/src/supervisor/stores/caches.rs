//! Cache folders. A cache may hold the only copy of a file, so it is deleted only when that is known to be safe.

use super::trash;
use crate::helper::{CacheUsage, jobs};
use crate::layout::{CacheDir, CacheLabel};
use crate::linux::cgroup::Cgroup;
use crate::linux::files;
use crate::supervisor::env::Env;
use crate::supervisor::record::Record;
use crate::unit::Key;
use anyhow::{Context, Result};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use std::io::ErrorKind::NotFound;
use std::time::Duration;
use tokio::time::timeout;

const MEASURE_TIMEOUT: Duration = Duration::from_secs(60);
/// A stop waits no longer for a large cache to be counted or deleted.
const DELETION_WAIT: Duration = Duration::from_secs(3);

pub struct CacheStore<'a>(&'a Env);

impl<'a> CacheStore<'a> {
    pub fn new(env: &'a Env) -> Self {
        Self(env)
    }

    /// Also searches the labels: a power cut just after a take-over leaves a cache with its former unit's label.
    pub fn find(&self, key: &Key) -> Result<Option<CacheDir>> {
        let own = self.0.data_dir().cache(key);
        if own.0.exists() {
            return Ok(Some(own));
        }
        let mut caches = self.0.data_dir().stored_caches()?.into_iter();
        Ok(caches.find(|(_, label)| label.key == *key).map(|(cache, _)| cache))
    }

    pub async fn measure(&self, cache: &CacheDir) -> Result<CacheUsage> {
        self.measure_with_run(cache, None).await
    }

    /// Also counts the files that the unit's run has deleted and still holds open.
    pub async fn measure_for(&self, record: &Record) -> Result<CacheUsage> {
        self.measure_with_run(&self.0.data_dir().cache(&record.key), record.cgroup.clone()).await
    }

    async fn measure_with_run(&self, cache: &CacheDir, run: Option<Cgroup>) -> Result<CacheUsage> {
        let job = jobs::MeasureCache { cache: cache.clone(), run };
        timeout(MEASURE_TIMEOUT, self.0.keeper().ask(cache, job))
            .await
            .with_context(|| format!("measuring {:?} takes too long", cache.files()))?
    }

    pub async fn delete(&self, cache: &CacheDir) -> Result<()> {
        trash::discard(self.0, &cache.0).await?
    }

    /// Gives a new unit the left-over cache of the same volume, unless the unit's own cache has files to upload.
    pub fn take_over(&self, record: &Record, is_in_use: impl Fn(&CacheDir) -> bool) -> Result<()> {
        let Some(wanted) =
            record.spec.cache().filter(|cache| cache.id.is_some() || !cache.former_units.is_empty())
        else {
            return Ok(());
        };
        let own = self.0.data_dir().cache(&record.key);
        let has_own = own.0.exists();
        if has_own && !has_only_set_aside(&own)? {
            return Ok(());
        }
        let mut caches = self.0.data_dir().stored_caches()?;
        caches.retain(|(cache, CacheLabel { key, id, .. })| {
            let is_same = id.is_some() && *id == wanted.id || wanted.former_units.contains(&key.name);
            is_same && key.owner == record.key.owner && !is_in_use(cache)
        });
        let emptied: Vec<bool> =
            caches.iter().map(|(cache, _)| has_only_set_aside(cache)).collect::<Result<_>>()?;
        let best = caches.iter().zip(emptied).min_by_key(|(_, is_emptied)| *is_emptied);
        let Some(((cache, label), _)) = best.filter(|(_, is_emptied)| !(has_own && *is_emptied)) else {
            return Ok(());
        };
        tracing::info!(unit = %record.log_name(), from = %label.key.name, "taking over a left-over cache");
        let how = if has_own { RenameFlags::EXCHANGE } else { RenameFlags::empty() };
        renameat_with(CWD, &cache.0, CWD, &own.0, how)
            .with_context(|| format!("cannot take over the cache {:?}", cache.0))?;
        if has_own {
            // From now on the set-aside files are listed under the former unit's name.
            cache.write_label(label)?;
        }
        Ok(())
    }

    /// Deletes what a unit's cache no longer needs to keep. Call it when the unit's last process has gone.
    pub async fn release(&self, record: &Record) {
        let Some(wanted) = record.spec.cache() else { return };
        let cache = self.0.data_dir().cache(&record.key);
        let is_uploaded = record.status.flushed && record.status.forced.is_none();
        let has_set_aside =
            std::fs::remove_dir(cache.set_aside()).is_err_and(|error| error.kind() != NotFound);
        // A cache that cannot be counted in time is kept.
        let has_nothing_to_keep = async || match timeout(DELETION_WAIT, self.measure(&cache)).await {
            Ok(Ok(usage)) if is_uploaded => usage.set_aside_files == 0,
            Ok(Ok(usage)) => usage.files == 0,
            _ => false,
        };
        if wanted.disposable || is_uploaded && !has_set_aside || has_nothing_to_keep().await {
            let _ = timeout(DELETION_WAIT, self.delete(&cache)).await;
        } else if is_uploaded {
            // There is no time limit, or the next unit of this name could get a folder that is still being emptied.
            let emptied = self.0.keeper().ask(&cache, jobs::KeepOnlySetAside { cache: cache.clone() }).await;
            let _ = emptied.inspect_err(|error| tracing::error!(unit = %record.log_name(), "{error:#}"));
        }
    }
}

/// Such a cache has nothing to upload.
fn has_only_set_aside(cache: &CacheDir) -> Result<bool> {
    Ok(files::try_list(&cache.files())? == [cache.set_aside()])
}
