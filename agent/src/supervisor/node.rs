//! The agent's hold on its node: the settings in force, its folders, its lock and its keeper.

use super::changes::{FileChanges, MountChanges};
use super::keeper_link::KeeperLink;
use super::settings::Settings;
use super::subtree::Subtree;
use crate::layout::{DataDir, RunDir};
use crate::linux::cgroup::Cgroup;
use crate::linux::mount::Place;
use crate::linux::mount_table::Propagation;
use crate::linux::{files, host};
use crate::unit::quantity::show_bytes;
use crate::unit::{Limits, MIN_MEMORY, Resources};
use anyhow::{Context, Result, bail, ensure};
use rustix::mount::{MountFlags, mount, mount_remount};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::ffi::CString;
use std::fs::{File, TryLockError};
use std::sync::Arc;

/// Plenty for a daemon, and few enough for the programs that close every possible descriptor.
const OPEN_FILES: u64 = 65536;
const MIN_LOG_SPACE: u64 = 1 << 20;

pub struct Node {
    pub settings: Settings,
    pub defaults: Limits,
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

    /// What the agent can run without, but the operator should know.
    pub(super) fn warnings(&self) -> Vec<String> {
        let roots = self.settings.roots.mount_roots.iter().map(|root| host::check_propagation(root));
        let checks = [host::check_fuse(), host::check_pid_namespace()].into_iter().chain(roots);
        let warnings: Vec<String> = checks.filter_map(|check| Some(format!("{:#}", check.err()?))).collect();
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        warnings
    }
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
    [dir.api(), dir.bin()].iter().try_for_each(|folder| files::make_folder(folder, 0o755))?;
    [dir.records(), dir.runs(), dir.tmpfs()]
        .iter()
        .try_for_each(|folder| files::make_folder(folder, 0o700))?;
    let (tmpfs, options) = (dir.tmpfs(), format!("size={log_space},mode=700"));
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    if Place::open(&tmpfs)?.facts()?.is_mount_root {
        // It cannot shrink below what it holds, and then keeps its size until the next start.
        let _ = mount_remount(&tmpfs, flags, options);
    } else {
        mount("mountwarden", &tmpfs, "tmpfs", flags, &*CString::new(options)?)
            .with_context(|| format!("cannot mount a tmpfs for the logs on {tmpfs:?}"))?;
    }
    Place::open(&tmpfs)?.set_propagation(Propagation::Private)?;
    [dir.logs(), dir.all_pins()].iter().try_for_each(|folder| files::make_folder(folder, 0o700))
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
