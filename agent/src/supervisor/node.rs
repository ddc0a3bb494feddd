//! The agent's hold on its node: the settings in force, its folders, its lock and its keeper.

use super::changes::{FileChanges, MountChanges};
use super::keeper_link::KeeperLink;
use super::record::Record;
use super::settings::Settings;
use super::subtree::Subtree;
use crate::helper::Job;
use crate::layout::{DataDir, RunDir, UnitId};
use crate::linux::cgroup::Cgroup;
use crate::linux::mount::Place;
use crate::linux::mount_table::Propagation;
use crate::linux::{files, host};
use crate::unit::quantity::show_bytes;
use crate::unit::{Grant, Limits, MIN_MEMORY, Policy, Resources};
use anyhow::{Context, Result, bail, ensure};
use rustix::mount::{MountFlags, mount, mount_remount};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::ffi::CString;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinHandle;

/// Plenty for a daemon, and few enough for the programs that close every possible descriptor.
const OPEN_FILES: u64 = 65536;
const MEASURE_TIMEOUT: Duration = Duration::from_secs(60);
const MIN_LOG_SPACE: u64 = 1 << 20;

pub struct Node {
    pub settings: Settings,
    pub defaults: Limits,
    /// The operator's, and then each owner's.
    pub grants: Vec<Arc<Grant>>,
    pub run_dir: RunDir,
    pub(super) data_dir: DataDir,
    pub(super) boot_id: String,
    pub(super) cgroups: Subtree,
    pub(super) keeper: Arc<KeeperLink>,
    pub(super) file_changes: Arc<FileChanges>,
    pub(super) mount_changes: Arc<MountChanges>,
    _lock: File,
}

impl Node {
    /// Changes nothing unless the host can enforce limits and no other agent has the folders.
    pub async fn claim(settings: Settings) -> Result<Self> {
        let grants = grants(&settings)?;
        host::check_cgroup_v2()?;
        host::check_controllers()?;
        host::check_kernel()?;
        host::check_root()?;
        let defaults = defaults(&settings)?;
        let budget =
            settings.memory_budget.unwrap_or_else(|| host::memory_bytes() / 4 / MIN_MEMORY * MIN_MEMORY);
        ensure!(
            budget >= 2 * MIN_MEMORY,
            "--memory-budget is too small; give at least {}",
            show_bytes(2 * MIN_MEMORY)
        );
        ensure!(
            settings.log_space >= MIN_LOG_SPACE,
            "--log-space is too small; give at least {}",
            show_bytes(MIN_LOG_SPACE)
        );

        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
        std::env::set_current_dir("/")?;
        files::make_folder(&settings.run_dir, 0o755)?;
        let run_dir = RunDir::new(settings.run_dir.canonicalize()?);
        let lock = take_lock(&run_dir)?;
        make_folders(&run_dir, settings.log_space)?;
        link_fusermount(&run_dir)?;

        let cgroups = Subtree::new(settings.cgroup_parent.as_ref().map(Cgroup::at), budget);
        cgroups.prepare(&cgroups.locate())?;
        Ok(Self {
            keeper: KeeperLink::open(run_dir.clone(), cgroups.clone()).await?,
            file_changes: FileChanges::open()?,
            mount_changes: MountChanges::open(),
            data_dir: DataDir::new(settings.data_dir.clone()),
            boot_id: host::boot_id()?,
            _lock: lock,
            settings,
            defaults,
            grants,
            run_dir,
            cgroups,
        })
    }

    pub fn budget(&self) -> u64 {
        self.cgroups.budget
    }

    pub(super) fn subtree(&self) -> Cgroup {
        self.cgroups.locate()
    }

    /// The record goes first. What is left without one is swept by the next agent.
    pub(super) fn remove_files_of(&self, record: &Record) {
        let removed = files::remove(&self.run_dir.record(record.id))
            .and_then(|()| files::remove(&self.run_dir.log(record.id)));
        if let Err(error) = removed {
            tracing::error!(unit = %record.key.name, "{error:#}");
        }
        self.secrets(record.id).remove();
    }

    /// Frees the name of one of the agent's own trees at once, and has a helper delete it.
    pub(super) fn discard(&self, tree: &Path) -> JoinHandle<Result<()>> {
        let folder = tree.with_file_name(format!("{}.trash", UnitId::generate()));
        let (renamed, keeper) = (std::fs::rename(tree, &folder), Arc::clone(&self.keeper));
        tokio::spawn(async move {
            let deleted = match renamed {
                Ok(()) => keeper.ask(&folder, &Job::Delete { folder: folder.clone() }).await,
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
                Err(error) => Err(error).with_context(|| format!("cannot move a tree to {folder:?}")),
            };
            deleted.inspect_err(|error| tracing::error!("{error:#}"))
        })
    }

    pub(super) async fn measure(&self, folder: PathBuf) -> Result<u64> {
        let job = Job::Measure { folder: folder.clone() };
        tokio::time::timeout(MEASURE_TIMEOUT, self.keeper.ask(&folder, &job))
            .await
            .with_context(|| format!("measuring {folder:?} takes too long"))?
    }

    /// What the agent can run without, but the operator should know.
    pub(super) fn warnings(&self) -> Vec<String> {
        let roots = self.settings.roots.mount_roots.iter().map(|root| host::check_propagation(root));
        let checks = [host::check_fuse(), host::check_pid_namespace()].into_iter().chain(roots);
        let warnings: Vec<String> = checks.filter_map(|check| Some(format!("{:#}", check.err()?))).collect();
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        warnings
    }
}

fn grants(settings: &Settings) -> Result<Vec<Arc<Grant>>> {
    let read = |path: &PathBuf| {
        let policy =
            std::fs::read(path).map_err(|error| error.to_string()).and_then(|bytes| Policy::parse(&bytes));
        policy.map_err(|why| anyhow::anyhow!("cannot use the policy {path:?}: {why}"))
    };
    let mut owners = settings.policy.as_ref().map(read).transpose()?.unwrap_or_default().owners;
    let roots = &settings.roots.mount_roots;
    owners
        .iter_mut()
        .filter(|owner| owner.mount_roots.is_empty())
        .for_each(|owner| owner.mount_roots.clone_from(roots));
    let operator =
        Grant::operator(roots.clone(), settings.source_roots.clone(), settings.mount_flags.clone());
    Ok([operator].into_iter().chain(owners).map(Arc::new).collect())
}

fn defaults(settings: &Settings) -> Result<Limits> {
    let open_files = raise_open_files_limit();
    let defaults = Limits {
        memory_request: settings.default_memory_request,
        memory_limit: settings.default_memory_limit,
        swap_limit: 0,
        cpu_request: settings.default_cpu_request.min(settings.default_cpu_limit.unwrap_or(u64::MAX)),
        cpu_limit: settings.default_cpu_limit,
        pids_limit: settings.default_pids_limit,
        open_files_limit: settings.default_open_files_limit.unwrap_or(open_files.min(OPEN_FILES)),
    };
    Resources::from(defaults).check("default ")?;
    Ok(defaults)
}

/// Returns the limit that the agent has afterwards.
fn raise_open_files_limit() -> u64 {
    let hard = getrlimit(Resource::Nofile).maximum.unwrap_or(OPEN_FILES);
    let raise = |limit: &u64| {
        setrlimit(Resource::Nofile, Rlimit { current: Some(*limit), maximum: Some(*limit) }).is_ok()
    };
    [hard.max(OPEN_FILES), hard].into_iter().find(raise).unwrap_or(hard)
}

fn take_lock(dir: &RunDir) -> Result<File> {
    files::make_folder(&dir.state(), 0o700)?;
    let path = dir.supervisor_lock();
    let lock = File::options()
        .create(true)
        .append(true)
        .open(&path)
        .with_context(|| format!("cannot open {path:?}"))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => {
            bail!(
                "another agent is already running on {:?}; stop it first, or give this one its own --run-dir",
                dir.path()
            )
        }
        Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {path:?}")),
    }
}

fn make_folders(dir: &RunDir, log_space: u64) -> Result<()> {
    files::make_folder(&dir.bin(), 0o755)?;
    mount_own(&dir.tmpfs(), "tmpfs", &format!("size={log_space},mode=700"), Propagation::Private)?;
    mount_own(&dir.all_secrets(), "ramfs", "mode=700", Propagation::Private)?;
    mount_own(&dir.stages(), "tmpfs", "size=4k,mode=700", Propagation::Shared)?;
    let folders = [dir.records(), dir.runs(), dir.forced_stops(), dir.logs(), dir.all_pins()];
    folders.iter().try_for_each(|folder| files::make_folder(folder, 0o700))
}

/// Mounts a file system of the agent's own, unless an earlier agent has.
fn mount_own(point: &Path, kind: &str, options: &str, propagation: Propagation) -> Result<()> {
    files::make_folder(point, 0o700)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    if Place::open(point)?.facts()?.is_mount_root {
        // It cannot shrink below what it holds, and then keeps its size until the next start.
        let _ = mount_remount(point, flags, options);
    } else {
        mount("mountwarden", point, kind, flags, &*CString::new(options)?)
            .with_context(|| format!("cannot mount a {kind} on {point:?}"))?;
        // It leaves the group of whatever it is mounted on, so that no other namespace gets its mounts.
        Place::open(point)?.set_propagation(Propagation::Private)?;
    }
    Place::open(point)?.set_propagation(propagation)
}

/// Links and not copies, because /run is often `noexec`. Running daemons never find a link missing.
fn link_fusermount(dir: &RunDir) -> Result<()> {
    let program = std::env::current_exe().context("cannot find the agent's own binary")?;
    let draft = dir.bin().join(".draft");
    for name in ["fusermount", "fusermount3"] {
        files::remove(&draft)?;
        std::os::unix::fs::symlink(&program, &draft)
            .and_then(|()| std::fs::rename(&draft, dir.bin().join(name)))
            .with_context(|| format!("cannot link {name} in {:?}", dir.bin()))?;
    }
    Ok(())
}
