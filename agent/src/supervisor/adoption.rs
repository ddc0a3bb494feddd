//! Taking over from an earlier agent: adopting its units, and sweeping up what belongs to none.

use super::secrets::SecretsDir;
use super::supervised::Supervised;
use super::{Record, Supervisor, lock};
use crate::helper::Job;
use crate::layout::UnitId;
use crate::linux::shortage::is_shortage;
use crate::linux::{files, host};
use crate::unit::{Event, Wanted};
use anyhow::Result;
use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// A guard on a file system that hangs must not keep the other units waiting.
const SWEEP_WAIT: Duration = Duration::from_secs(5);

impl Supervisor {
    pub(super) async fn adopt(self: &Arc<Self>) -> Result<()> {
        let dir = &self.node.run_dir;
        let (mut adopted, mut set_aside) = (HashSet::new(), HashSet::new());
        for path in files::try_list(&dir.records())? {
            match Record::load(&path) {
                _ if path.extension().is_some_and(|extension| extension == "draft") => files::remove(&path)?,
                Ok(record) if record.boot_id != self.node.boot_id => {
                    tracing::info!(unit = %record.key.name, "dropping a record of an earlier boot");
                    self.node.remove_files_of(&record);
                }
                Ok(record) if self.find(&record.key).is_none() => {
                    adopted.insert(record.id);
                    lock(&self.units).insert(record.key.clone(), Supervised::new(self, record)?);
                }
                Err(error) if is_shortage(&error) => return Err(error),
                // It stays where it is, so that the version which wrote it can take it back.
                unusable => {
                    set_aside.extend(UnitId::of(files::name(&path)));
                    let why = unusable
                        .map_or_else(|error| format!("{error:#}"), |_| "another has its name".to_owned());
                    self.warn(format!(
                        "the record {path:?} is set aside, because {why}. Its daemon is left running, unsupervised; \
                         run the version that wrote it, or unmount the target and delete the record"
                    ));
                }
            }
        }

        let strays = |folder: PathBuf, kept: &HashSet<UnitId>| -> Vec<PathBuf> {
            let is_stray =
                |path: &PathBuf| UnitId::of(files::name(path)).is_none_or(|id| !kept.contains(&id));
            files::list(&folder).into_iter().filter(is_stray).collect()
        };
        let known = &adopted | &set_aside;
        for path in strays(dir.logs(), &known).into_iter().chain(strays(dir.runs(), &known)) {
            let _ = files::remove(&path);
        }
        strays(dir.all_secrets(), &known).into_iter().for_each(|folder| SecretsDir(folder).remove());
        let trees = [self.node.data_dir.runtimes(), self.node.data_dir.caches()]
            .map(|folder| files::list(&folder))
            .concat();
        // Those with an extension were being unpacked or deleted.
        trees.iter().filter(|tree| tree.extension().is_some()).for_each(|tree| _ = self.node.discard(tree));
        let _ = self.has_unread_records.set(!set_aside.is_empty());
        self.collect_runtimes();
        let guards = strays(self.node.data_dir.guards(), &adopted).into_iter();
        let lifts: Vec<_> =
            guards.map(|journal| tokio::spawn(Arc::clone(self).lift_guard(journal))).collect();
        let _ = tokio::time::timeout(SWEEP_WAIT, futures_util::future::join_all(lifts)).await;

        if host::is_container_mode() {
            self.recognize_mounts().await;
        }
        let guards = files::list(&self.node.data_dir.guards());
        for unit in self.all() {
            unit.begin_echo();
            unit.apply(Event::Adopted);
            let (id, is_drained) = unit.read(|record| (record.id, record.status.wanted == Wanted::Drained));
            let is_of_pause = |path: &&PathBuf| {
                UnitId::of(files::name(path)) == Some(id) && **path != self.node.data_dir.guard(id)
            };
            let guards: Vec<PathBuf> = guards.iter().filter(is_of_pause).cloned().collect();
            if is_drained || !guards.is_empty() {
                tokio::spawn(Arc::clone(self).resume(unit, guards));
            }
        }
        // The last agent may have died halfway through telling its units of a drain.
        if self.is_draining() {
            self.drain_units(None);
        }
        Ok(())
    }

    pub(super) async fn lift_guard(self: Arc<Self>, journal: PathBuf) {
        let mut scans = self.node.mount_changes.scans();
        loop {
            match self.node.keeper.ask::<bool>(&journal, &Job::Unguard { journal: journal.clone() }).await {
                Ok(true) => return,
                Ok(false) => _ = scans.changed().await,
                Err(error) => {
                    return self
                        .warn(format!("{error:#}; clear it with `chattr -i`, and delete {journal:?}"));
                }
            }
        }
    }
}
