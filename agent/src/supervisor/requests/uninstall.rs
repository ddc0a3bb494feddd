//! Removes all that the agent has put on its node. It can be run again after any failure.

use super::adopt::adopt;
use super::stop::stop_unit;
use crate::layout::{DataDir, RunDir};
use crate::linux::cgroup::Cgroup;
use crate::linux::{files, mount_table};
use crate::supervisor::env::{CgroupTree, Env};
use crate::supervisor::handle::Supervisor;
use crate::supervisor::record::Record;
use crate::supervisor::settings::Settings;
use crate::supervisor::stores::trash;
use crate::unit::{Key, Phase};
use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use rustix::mount::{UnmountFlags, unmount};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const EXIT_TIME: Duration = Duration::from_secs(60);
/// Units must not lose memory in the middle of their last upload.
const NO_BUDGET: u64 = 1 << 50;
const MAX_NAMED: usize = 10;

/// Without `force`, it changes nothing on a node that has units or caches.
pub fn uninstall(settings: Settings, force: bool, driver_dir: Option<&Path>) -> Result<()> {
    let data_dir = DataDir::new(settings.data_dir.clone());
    check_unused(&RunDir::new(settings.run_dir.clone()), &data_dir, force)?;
    let feature_file = settings.feature_file.clone();

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (run_dir, cgroups, _lock) = runtime.block_on(async {
        let env = Env::claim(Settings { memory_budget: Some(NO_BUDGET), policy: None, ..settings }).await?;
        // An agent may have run until the lock was ours.
        check_unused(env.run_dir(), &data_dir, force)?;
        let supervisor = adopt(env).await?;
        clear(&supervisor).await?;
        let env = supervisor.env();
        anyhow::Ok((env.run_dir().clone(), env.cgroups().clone(), env.share_node_lock()?))
    })?;
    // This closes the connection to the keeper, which then exits.
    drop(runtime);

    remove_cgroups(&cgroups)?;
    driver_dir.into_iter().try_for_each(remove_driver_dir)?;
    feature_file
        .iter()
        .try_for_each(|file| files::remove(file).and(files::remove(&files::hidden_draft(file))))?;
    remove_run_dir(&run_dir)?;
    // The operator may have chosen folders that hold more, or are mount points.
    [data_dir.path(), run_dir.path()].iter().for_each(|folder| _ = files::remove_folder(folder));
    tracing::info!("nothing of the agent's is left on this node");
    Ok(())
}

fn check_unused(run_dir: &RunDir, data_dir: &DataDir, force: bool) -> Result<()> {
    let mut units = Vec::new();
    for path in
        files::try_list(&run_dir.records())?.iter().filter(|path| path.extension() == Some("json".as_ref()))
    {
        let record = Record::load(path).with_context(|| {
            format!("cannot use {path:?}; uninstall with the version that wrote it, or unmount its target and delete it")
        })?;
        units.extend(
            (record.status.phase != Phase::Idle || record.status.mount.is_some()).then_some(record.key),
        );
    }
    ensure!(
        force || units.is_empty(),
        "the node still has units ({}); bring the agent back and remove the pods that use them, or give \
         --force to stop them",
        names(&units)
    );
    let caches: Vec<Key> = data_dir.stored_caches()?.into_iter().map(|(_, label)| label.key).collect();
    ensure!(
        force || caches.is_empty(),
        "the node has caches that may hold files which were never uploaded ({}); bring the agent back and \
         start those units again or run `mountwarden set-aside export`, or give --force to delete the caches",
        names(&caches)
    );
    Ok(())
}

fn names(keys: &[Key]) -> String {
    let names: Vec<String> = keys.iter().take(MAX_NAMED).map(|key| key.name.to_string()).collect();
    names.join(", ") + if keys.len() > MAX_NAMED { ", ..." } else { "" }
}

/// Stops every unit, and empties the data folder.
async fn clear(supervisor: &Supervisor) -> Result<()> {
    let units = supervisor.units().all();
    join_all(units.iter().map(|unit| stop_unit(unit, None)))
        .await
        .into_iter()
        .try_for_each(|stop| stop.map(drop))?;
    let data = supervisor.env().data_dir();
    files::remove_folder(&data.guards()).context("a target is still immutable; see the warnings above")?;
    // Each cache is deleted by itself first, which lifts its quota.
    let caches = data.stored_caches()?.into_iter().map(|(cache, _)| cache.0);
    for tree in caches.chain([data.runtime_names(), data.runtimes(), data.caches()]) {
        trash::discard(supervisor.env(), &tree).await??;
    }
    // An earlier attempt may have left trees half deleted.
    for tree in files::list(data.path()).iter().filter(|tree| trash::is_discarded(tree)) {
        trash::discard(supervisor.env(), tree).await??;
    }
    Ok(())
}

fn remove_cgroups(cgroups: &CgroupTree) -> Result<()> {
    let places = cgroups.all_locations();
    await_exit(|| places.iter().all(|place| matches!(place.is_populated(), Ok(false))));
    places.iter().try_for_each(Cgroup::remove)
}

/// Our driver locks its folder for as long as it runs, and keeps only sockets and receipts there.
fn remove_driver_dir(path: &Path) -> Result<()> {
    let Some(folder) = files::unless_missing(std::fs::File::open(path))? else { return Ok(()) };
    ensure!(await_exit(|| folder.try_lock().is_ok()), "a driver is still using {path:?}; remove it first");
    let is_driver_file =
        |file: &&PathBuf| files::name(file) == "csi.sock" || files::name(file).starts_with("published-");
    files::list(path).iter().filter(is_driver_file).try_for_each(|file| files::remove(file))?;
    files::remove_folder(path)
}

fn await_exit(has_ended: impl Fn() -> bool) -> bool {
    let began = Instant::now();
    while !has_ended() && began.elapsed() < EXIT_TIME {
        std::thread::sleep(Duration::from_millis(20));
    }
    has_ended()
}

fn remove_run_dir(dir: &RunDir) -> Result<()> {
    let own = [dir.tmpfs(), dir.all_secrets(), dir.stages(), dir.binaries()];
    let folders = [dir.api(), dir.owners(), dir.systemd(), dir.bin(), dir.binaries(), dir.state()];
    for mount in
        mount_table::read()?.iter().filter(|mount| folders.iter().any(|top| mount.point.starts_with(top)))
    {
        ensure!(own.contains(&mount.point), "{:?} is someone else's mount; unmount it", mount.point);
    }
    // The unmount is lazy, because this program may run from one of them. It fails where nothing is mounted.
    own.iter().for_each(|point| _ = unmount(point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW));
    for folder in folders.iter().filter(|folder| folder.exists()) {
        std::fs::remove_dir_all(folder).with_context(|| format!("cannot delete {folder:?}"))?;
    }
    Ok(())
}
