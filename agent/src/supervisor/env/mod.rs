//! The node as the supervisor sees it: the settings in force, its folders and cgroups, the keeper, and watchers.

mod cgroup_tree;
mod configure;
mod file_watcher;
mod folders;
mod keeper_client;
mod keeper_connection;
mod kubepods;
mod mount_watcher;
mod probers;
pub mod shortage;
mod table_scanner;

pub use cgroup_tree::CgroupTree;
pub use file_watcher::Subscription;
pub use folders::install_binary;
pub use keeper_client::JobOutput;

use super::settings::Settings;
use super::sync::lock;
use crate::keeper::host_disks::HostDisks;
use crate::layout::{DataDir, RunDir};
use crate::linux::cgroup::Cgroup;
use crate::linux::{files, host};
use crate::unit::{Grant, Limits, Policy, Rule};
use anyhow::Result;
use file_watcher::FileWatcher;
use keeper_client::KeeperClient;
use mount_watcher::MountWatcher;
use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

pub struct Env {
    settings: Settings,
    defaults: Limits,
    grants: Vec<Arc<Grant>>,
    rules: Vec<Rule>,
    run_dir: RunDir,
    data_dir: DataDir,
    /// The mount roots without their symbolic links. They are resolved once, because a later lookup could hang.
    real_roots: HashMap<PathBuf, PathBuf>,
    boot_id: String,
    cgroups: CgroupTree,
    keeper: Arc<KeeperClient>,
    file_watcher: Arc<FileWatcher>,
    mount_watcher: MountWatcher,
    /// Makes this the only supervisor of the run folder.
    node_lock: File,
    warnings: Mutex<Vec<String>>,
    is_exiting: AtomicBool,
}

impl Env {
    /// Changes nothing unless the host can enforce limits and no other agent has the folders.
    pub(super) async fn claim(settings: Settings) -> Result<Self> {
        let Policy { owners, rules, .. } = configure::policy(&settings)?;
        let grants = configure::grants(&settings, owners);
        host::check_cgroup_v2()?;
        host::check_controllers()?;
        host::check_kernel()?;
        host::check_root()?;
        let defaults = configure::defaults(&settings)?;
        let budget = configure::budget(&settings)?;
        configure::check(&settings)?;

        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
        // Killing the supervisor would free little memory. If the host refuses this, a killed one is restarted.
        let _ = files::set("/proc/self/oom_score_adj", "-999");
        std::env::set_current_dir("/")?;
        let run_dir = folders::open(&settings.run_dir)?;
        let node_lock = folders::take_lock(&run_dir)?;
        folders::prepare(&run_dir, settings.log_space)?;

        let cgroups = CgroupTree::new(settings.cgroup_parent.as_ref().map(Cgroup::at), budget);
        cgroups.prepare(&cgroups.locate())?;
        let real = |path: &PathBuf| path.canonicalize().unwrap_or_else(|_| path.clone());
        let roots = grants.iter().flat_map(|grant| &grant.mount_roots);
        let real_roots: HashMap<_, _> = roots.map(|root| (root.clone(), real(root))).collect();
        let on_disks: Vec<PathBuf> = real_roots.values().cloned().chain([real(&settings.data_dir)]).collect();
        // A node whose /run is full still needs its agent.
        let _ = HostDisks::save_folders(&run_dir, &on_disks).inspect_err(|error| tracing::warn!("{error:#}"));
        let env = Self {
            keeper: KeeperClient::open(run_dir.clone(), cgroups.clone()).await?,
            file_watcher: FileWatcher::open()?,
            mount_watcher: MountWatcher::open(),
            data_dir: DataDir::new(settings.data_dir.clone()),
            boot_id: host::boot_id()?,
            warnings: Mutex::default(),
            is_exiting: AtomicBool::new(false),
            real_roots,
            node_lock,
            settings,
            defaults,
            grants,
            rules,
            run_dir,
            cgroups,
        };
        configure::host_warnings(&env.settings).for_each(|warning| env.warn(warning));
        Ok(env)
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn defaults(&self) -> &Limits {
        &self.defaults
    }

    pub fn grants(&self) -> &[Arc<Grant>] {
        &self.grants
    }

    pub fn run_dir(&self) -> &RunDir {
        &self.run_dir
    }

    pub(super) fn rules(&self) -> &[Rule] {
        &self.rules
    }

    pub(super) fn data_dir(&self) -> &DataDir {
        &self.data_dir
    }

    pub(super) fn boot_id(&self) -> &str {
        &self.boot_id
    }

    pub(super) fn cgroups(&self) -> &CgroupTree {
        &self.cgroups
    }

    pub(super) fn keeper(&self) -> &Arc<KeeperClient> {
        &self.keeper
    }

    pub(super) fn file_watcher(&self) -> &Arc<FileWatcher> {
        &self.file_watcher
    }

    pub(super) fn mount_watcher(&self) -> &MountWatcher {
        &self.mount_watcher
    }

    pub fn operator(&self) -> &Arc<Grant> {
        &self.grants[0]
    }

    pub(super) fn budget(&self) -> u64 {
        self.cgroups.budget()
    }

    pub(super) fn real_root(&self, root: &Path) -> Option<&PathBuf> {
        self.real_roots.get(root)
    }

    /// The lock on the node lasts for as long as the returned file is open.
    pub(super) fn share_node_lock(&self) -> Result<File> {
        Ok(self.node_lock.try_clone()?)
    }

    /// Logs a warning, and keeps it for `mountwarden info`.
    pub fn warn(&self, warning: String) {
        tracing::warn!("{warning}");
        lock(&self.warnings).push(warning);
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        lock(&self.warnings).clone()
    }

    /// Whether the node takes no new units.
    pub(super) fn is_draining(&self) -> bool {
        self.is_exiting.load(Relaxed) || self.run_dir.draining().exists()
    }

    /// Drains the node only until this supervisor has exited.
    pub(super) fn drain_until_exit(&self) {
        self.is_exiting.store(true, Relaxed);
    }
}
