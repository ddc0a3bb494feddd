//! Taking over from an earlier agent: its units are adopted, and files that belong to no unit are deleted.

use super::container_mode::{renew_mount_ids, resume};
use super::drain::drain_units;
use super::guards::lift_guard;
use crate::layout::UnitId;
use crate::linux::shortage::is_shortage;
use crate::linux::{files, host};
use crate::supervisor::env::Env;
use crate::supervisor::handle::Supervisor;
use crate::supervisor::record::Record;
use crate::supervisor::settings::Settings;
use crate::supervisor::stores::{SecretStore, trash};
use crate::supervisor::unit::{self, Unit};
use crate::supervisor::{logs, phases};
use crate::unit::{Event, Wanted};
use anyhow::Result;
use futures_util::future::join_all;
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

/// A guard on a file system that hangs must not keep the units waiting.
const GUARDS_WAIT: Duration = Duration::from_secs(5);

/// The IDs of the records that were found.
#[derive(Default)]
struct Loaded {
    adopted: HashSet<UnitId>,
    unreadable: HashSet<UnitId>,
}

/// Claims the node, and adopts what an earlier agent left. It waits for no daemon.
pub async fn open(settings: Settings) -> Result<Arc<Supervisor>> {
    adopt(Env::claim(settings).await?).await
}

pub async fn adopt(env: Env) -> Result<Arc<Supervisor>> {
    let supervisor = Supervisor::new(env);
    let env = supervisor.env();
    let Loaded { adopted, unreadable } = load_records(&supervisor)?;
    supervisor.units().publish_requests();
    if !unreadable.is_empty() {
        supervisor.units().note_unreadable_record();
    }
    delete_orphans(env, &(&adopted | &unreadable));
    supervisor.units().delete_unused_runtimes();
    let guards = orphans(&env.data_dir().guards(), &adopted).into_iter();
    let lifts: Vec<_> =
        guards.map(|journal| tokio::spawn(lift_guard(Arc::clone(&supervisor), journal))).collect();
    let _ = tokio::time::timeout(GUARDS_WAIT, join_all(lifts)).await;

    let units = supervisor.units().all();
    if host::is_container_mode() {
        renew_mount_ids(&units).await;
    }
    let guards = files::list(&env.data_dir().guards());
    for unit in units {
        carry_on(&supervisor, unit, &guards);
    }
    // The last agent may have died before it had told every unit of a drain.
    if env.is_draining() {
        drain_units(supervisor.units(), None);
    }
    Ok(supervisor)
}

fn load_records(supervisor: &Supervisor) -> Result<Loaded> {
    let env = supervisor.env();
    let units = supervisor.units();
    let mut loaded = Loaded::default();
    for path in files::try_list(&env.run_dir().records())? {
        match Record::load(&path) {
            _ if path.extension().is_some_and(|extension| extension == "draft") => files::remove(&path)?,
            Ok(record) if record.boot_id != env.boot_id() => {
                tracing::info!(unit = %record.log_name(), "dropping a record of an earlier boot");
                unit::remove_files(env, &record);
            }
            Ok(record) if units.find(&record.key).is_none() => {
                loaded.adopted.insert(record.id);
                units.insert(&units.new_unit(record)?);
            }
            Err(error) if is_shortage(&error) => return Err(error),
            // The file stays where it is, so that the release which wrote it can take it back.
            unusable => {
                loaded.unreadable.extend(UnitId::of(files::name(&path)));
                let why =
                    unusable.map_or_else(|error| format!("{error:#}"), |_| "another has its name".to_owned());
                env.warn(format!(
                    "the record {path:?} is set aside, because {why}. Its daemon is left running, unsupervised; \
                     run the version that wrote it, or unmount the target and delete the record"
                ));
            }
        }
    }
    Ok(loaded)
}

fn delete_orphans(env: &Env, known: &HashSet<UnitId>) {
    let dir = env.run_dir();
    for path in [dir.logs(), dir.runs(), dir.stand_ins()].iter().flat_map(|folder| orphans(folder, known)) {
        let _ = files::remove(&path);
    }
    for folder in orphans(&dir.all_secrets(), known) {
        SecretStore::at(folder).remove();
    }
    // A tree with an extension was being unpacked or deleted.
    let trees =
        [env.data_dir().runtimes(), env.data_dir().caches()].map(|folder| files::list(&folder)).concat();
    for tree in trees.iter().filter(|tree| tree.extension().is_some()) {
        trash::discard(env, tree);
    }
}

/// The files in `folder` whose names have none of the `known` IDs.
fn orphans(folder: &Path, known: &HashSet<UnitId>) -> Vec<PathBuf> {
    let is_orphan = |path: &PathBuf| UnitId::of(files::name(path)).is_none_or(|id| !known.contains(&id));
    files::list(folder).into_iter().filter(is_orphan).collect()
}

/// Begins the step that the unit's record names.
fn carry_on(supervisor: &Arc<Supervisor>, unit: Arc<Unit>, all_guards: &[PathBuf]) {
    logs::start_echo(&unit);
    unit.apply(Event::Adopted);
    phases::drive(supervisor, &unit, None);
    let restart_guard = supervisor.env().data_dir().guard(unit.id());
    let is_from_exit =
        |path: &&PathBuf| UnitId::of(files::name(path)) == Some(unit.id()) && **path != restart_guard;
    let guards: Vec<PathBuf> = all_guards.iter().filter(is_from_exit).cloned().collect();
    if !guards.is_empty() || unit.read(|record| record.status.wanted == Wanted::Drained) {
        tokio::spawn(resume(Arc::clone(supervisor), unit, guards));
    }
}
