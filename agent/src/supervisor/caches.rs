//! Cache folders. One may hold the only copy of a file, so the agent keeps it unless it knows better.

use super::keeper_link::Output;
use super::supervised::Supervised;
use super::{Node, Record, Supervisor};
use crate::helper::{CacheUsage, Chosen, Job, Listing};
use crate::layout::{CacheDir, CacheLabel, UnitId};
use crate::linux::files;
use crate::unit::{Code, Grant, Key, Refusal};
use anyhow::{Context, Result};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use std::io::ErrorKind::NotFound;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

/// A stop does not wait longer for a large cache to be searched or deleted.
const DELETION_WAIT: Duration = Duration::from_secs(3);

pub struct CacheFolder {
    pub label: CacheLabel,
    pub path: PathBuf,
    /// Or why it cannot be measured.
    pub usage: Result<CacheUsage>,
    pub left_over: bool,
}

impl Supervisor {
    pub async fn list_caches(&self, grant: &Grant) -> Result<Vec<CacheFolder>, Refusal> {
        let mut folders = Vec::new();
        for (cache, label) in self.visible_caches(grant)? {
            let usage = self.node.measure(&cache).await;
            // It may have been removed meanwhile.
            if cache.files().exists() {
                folders.push(CacheFolder {
                    left_over: !self.is_in_use(&cache),
                    label,
                    path: cache.files(),
                    usage,
                });
            }
        }
        Ok(folders)
    }

    /// The caches that no daemon is uploading, with those that a drain had to leave.
    pub fn left_over_caches(&self) -> Result<usize> {
        let is_left = |cache: &CacheDir| {
            self.user_of(cache).is_none_or(|unit| unit.read(|unit| unit.status.is_at_rest()))
        };
        Ok(self.node.data_dir.stored_caches()?.iter().filter(|(cache, _)| is_left(cache)).count())
    }

    pub async fn prune_cache(&self, key: &Key) -> Result<(), Refusal> {
        let cache = self.find_cache(key)?.unwrap_or_else(|| self.node.data_dir.cache(key));
        if self.is_in_use(&cache) {
            return Err(
                Code::FailedPrecondition.because(format!("{} is using its cache; stop it first", key.name))
            );
        }
        if self.has_unread_records.get() == Some(&true) {
            return Err(Code::FailedPrecondition
                .because("a record that is set aside may use it; see `mountwarden info`"));
        }
        self.node.discard(&cache.0).await.map_err(anyhow::Error::from)??;
        self.measure_again(key);
        Ok(())
    }

    pub async fn list_set_aside(&self, grant: &Grant, key: Option<&Key>) -> Result<Listing, Refusal> {
        let job = Job::ListSetAside { caches: self.chosen_caches(grant, key)? };
        Ok(self.node.keeper.ask(&grant.owner, &job).await?)
    }

    pub async fn export_set_aside(
        &self,
        grant: &Grant,
        key: Option<&Key>,
        whole_cache: bool,
    ) -> Result<Output, Refusal> {
        let job = Job::ExportSetAside { caches: self.chosen_caches(grant, key)?, whole_cache };
        // A subject of its own, so that a slow reader holds up no other job.
        Ok(self.node.keeper.stream(UnitId::generate(), &job).await?)
    }

    /// A left-over cache that holds nothing else goes too.
    pub async fn remove_set_aside(&self, key: &Key) -> Result<(), Refusal> {
        let cache = self.require_cache(key)?;
        self.node.keeper.ask::<()>(&cache, &Job::RemoveSetAside { cache: cache.clone() }).await?;
        let is_empty = self.node.measure(&cache).await?.files == 0;
        if is_empty && !self.is_in_use(&cache) && self.has_unread_records.get() != Some(&true) {
            self.node.discard(&cache.0).await.map_err(anyhow::Error::from)??;
        }
        self.measure_again(key);
        Ok(())
    }

    /// Nothing watches a unit that is at rest.
    fn measure_again(&self, key: &Key) {
        if let Some(unit) = self.find(key) {
            unit.uploads.follow(&unit, unit.read(|record| record.status.phase));
        }
    }

    /// Gives a new unit the left-over cache that belongs to the same thing, unless its own has files to upload.
    pub(super) fn take_over_cache(&self, record: &Record) -> Result<()> {
        let Some(wanted) =
            record.spec.cache().filter(|cache| cache.id.is_some() || !cache.former_units.is_empty())
        else {
            return Ok(());
        };
        let own = self.node.data_dir.cache(&record.key);
        // One that was emptied down to its set-aside files has nothing to upload.
        let is_emptied =
            |cache: &CacheDir| anyhow::Ok(files::try_list(&cache.files())? == [cache.set_aside()]);
        let has_own = own.0.exists();
        if has_own && !is_emptied(&own)? || self.has_unread_records.get() == Some(&true) {
            return Ok(());
        }
        let mut caches = self.node.data_dir.stored_caches()?;
        caches.retain(|(cache, CacheLabel { key, id, .. })| {
            let is_same = id.is_some() && *id == wanted.id || wanted.former_units.contains(&key.name);
            is_same && key.owner == record.key.owner && !self.is_in_use(cache)
        });
        let emptied: Vec<bool> = caches.iter().map(|(cache, _)| is_emptied(cache)).collect::<Result<_>>()?;
        let best = caches.iter().zip(emptied).min_by_key(|(_, is_emptied)| *is_emptied);
        let Some(((cache, label), _)) = best.filter(|(_, is_emptied)| !(has_own && *is_emptied)) else {
            return Ok(());
        };
        tracing::info!(unit = %record.key.name, from = %label.key.name, "taking over a left-over cache");
        let how = if has_own { RenameFlags::EXCHANGE } else { RenameFlags::empty() };
        renameat_with(CWD, &cache.0, CWD, &own.0, how)
            .with_context(|| format!("cannot take over the cache {:?}", cache.0))?;
        if has_own {
            // The set-aside files go by the former unit's name from now on.
            cache.write_label(label)?;
        }
        Ok(())
    }

    fn visible_caches(&self, grant: &Grant) -> Result<Vec<(CacheDir, CacheLabel)>> {
        let mut caches = self.node.data_dir.stored_caches()?;
        caches.retain(|(_, label)| grant.may_see(&label.key.owner));
        caches.sort_by(|(_, one), (_, other)| one.key.cmp(&other.key));
        Ok(caches)
    }

    /// One unit's cache, or else all that the caller may see.
    fn chosen_caches(&self, grant: &Grant, key: Option<&Key>) -> Result<Chosen, Refusal> {
        Ok(match key {
            Some(key) => Chosen::One(key.clone(), self.require_cache(key)?),
            None => Chosen::All(
                self.visible_caches(grant)?.into_iter().map(|(cache, label)| (label.key, cache)).collect(),
            ),
        })
    }

    /// A power cut just after a take-over leaves a cache with the label of its former unit.
    fn find_cache(&self, key: &Key) -> Result<Option<CacheDir>> {
        let own = self.node.data_dir.cache(key);
        if own.0.exists() {
            return Ok(Some(own));
        }
        let mut caches = self.node.data_dir.stored_caches()?.into_iter();
        Ok(caches.find(|(_, label)| label.key == *key).map(|(cache, _)| cache))
    }

    fn require_cache(&self, key: &Key) -> Result<CacheDir, Refusal> {
        self.find_cache(key)?.ok_or_else(|| {
            Code::NotFound.because(format!("{} has no cache; see `mountwarden cache list`", key.name))
        })
    }

    fn is_in_use(&self, cache: &CacheDir) -> bool {
        self.user_of(cache).is_some()
    }

    fn user_of(&self, cache: &CacheDir) -> Option<Arc<Supervised>> {
        let is_its = |key: &Key| self.node.data_dir.cache(key) == *cache;
        let uses = |record: &Record| record.spec.cache().is_some() && !record.status.is_over();
        match cache.read_label().ok().flatten().filter(|label| is_its(&label.key)) {
            Some(label) => self.find(&label.key).filter(|unit| unit.read(uses)),
            None => self.first(|record| uses(record) && is_its(&record.key)),
        }
    }
}

/// Called when the unit's last process has gone.
pub(super) async fn release(node: &Node, record: &Record) {
    let (Some(wanted), cache) = (record.spec.cache(), node.data_dir.cache(&record.key)) else { return };
    let is_uploaded = record.status.flushed && record.status.forced.is_none();
    // Nothing says that the files are unimportant just because they could not be counted in time.
    let count = async || timeout(DELETION_WAIT, node.measure(&cache)).await.ok()?.ok();
    let has_set_aside = std::fs::remove_dir(cache.set_aside()).is_err_and(|error| error.kind() != NotFound);
    let is_spent = wanted.disposable
        || is_uploaded && !has_set_aside
        || count()
            .await
            .is_some_and(|usage| if is_uploaded { usage.set_aside_files } else { usage.files } == 0);
    if is_spent {
        let _ = timeout(DELETION_WAIT, node.discard(&cache.0)).await;
    } else if is_uploaded {
        // With no time limit: the next unit of this name would get a folder that is still being emptied.
        let emptied = node.keeper.ask::<()>(&cache, &Job::KeepOnlySetAside { cache: cache.clone() }).await;
        let _ = emptied.inspect_err(|error| tracing::error!(unit = %record.key.name, "{error:#}"));
    }
}
