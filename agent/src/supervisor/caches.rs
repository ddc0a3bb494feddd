//! Cache folders. One may hold the only copy of a file, so the agent keeps it unless it knows better.

use super::supervised::Supervised;
use super::{Record, Supervisor};
use crate::helper::Job;
use crate::layout::CacheDir;
use crate::linux::files;
use crate::unit::{Code, Grant, Key, Refusal};
use std::path::PathBuf;
use std::time::Duration;
use tokio::time::timeout;

/// A stop does not wait longer for a large cache to be searched or deleted.
const DELETION_WAIT: Duration = Duration::from_secs(3);

pub struct CacheFolder {
    pub key: Key,
    pub path: PathBuf,
    pub used_bytes: u64,
    pub left_over: bool,
}

impl Supervisor {
    pub async fn list_caches(&self, grant: &Grant) -> Result<Vec<CacheFolder>, Refusal> {
        let caches = files::list(&self.node.data_dir.caches()).into_iter().map(CacheDir);
        let own_key = |cache: CacheDir| {
            files::read_json::<Key>(&cache.label()).filter(|key| self.node.data_dir.cache(key).0 == cache.0)
        };
        let mut keys: Vec<Key> = caches.filter_map(own_key).filter(|key| grant.may_see(&key.owner)).collect();
        keys.sort();
        let mut folders = Vec::new();
        for key in keys {
            let path = self.node.data_dir.cache(&key).files();
            let used_bytes = self.node.measure(path.clone()).await;
            // It may have been removed meanwhile.
            if path.exists() {
                folders.push(CacheFolder {
                    left_over: !self.uses_cache(&key),
                    key,
                    path,
                    used_bytes: used_bytes?,
                });
            }
        }
        Ok(folders)
    }

    pub async fn prune_cache(&self, key: &Key) -> Result<(), Refusal> {
        if self.uses_cache(key) {
            return Err(
                Code::FailedPrecondition.because(format!("{} is using its cache; stop it first", key.name))
            );
        }
        if self.has_unread_records.get() == Some(&true) {
            return Err(Code::FailedPrecondition
                .because("a record that is set aside may use it; see `mountwarden info`"));
        }
        Ok(self.node.discard(&self.node.data_dir.cache(key).0).await.map_err(anyhow::Error::from)??)
    }

    fn uses_cache(&self, key: &Key) -> bool {
        self.find(key)
            .is_some_and(|unit| unit.read(|record| record.cache().is_some() && !record.life.is_over()))
    }
}

impl Supervised {
    /// Called when the unit's last process has gone.
    pub(super) async fn release_cache(&self, record: &Record) {
        let (Some(cache), folder) = (record.cache(), self.node().data_dir.cache(&record.key)) else { return };
        let is_uploaded = record.life.flushed && record.life.forced.is_none();
        let holds_files = || timeout(DELETION_WAIT, self.ask(Job::HoldsFiles { folder: folder.files() }));
        if cache.disposable || is_uploaded || matches!(holds_files().await, Ok(Ok(false))) {
            let _ = timeout(DELETION_WAIT, self.node().discard(&folder.0)).await;
        }
    }
}
