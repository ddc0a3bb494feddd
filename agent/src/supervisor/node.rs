//! The agent's hold on its node: the settings in force, its folders, its lock and its keeper.

use super::changes::{FileChanges, MountChanges};
use super::folders;
use super::keeper_link::KeeperLink;
use super::record::Record;
use super::settings::Settings;
use super::subtree::Subtree;
use crate::helper::{CacheUsage, Job};
use crate::keeper::host_disks::HostDisks;
use crate::layout::{CacheDir, DataDir, RunDir, UnitId};
use crate::linux::cgroup::Cgroup;
use crate::linux::{files, host};
use crate::unit::quantity::show_bytes;
use crate::unit::{Grant, Limits, MIN_MEMORY, Policy, Resources, Rule};
use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinHandle;

/// Plenty for a daemon, and few enough for the programs that close every possible descriptor.
const OPEN_FILES: u64 = 65536;
const MEASURE_TIMEOUT: Duration = Duration::from_secs(60);
const MIN_LOG_SPACE: u64 = 1 << 20;
const MAX_METRICS_LABELS: usize = 8;
const TRASH: &str = "trash";

pub struct Node {
    pub settings: Settings,
    pub defaults: Limits,
    /// The operator's, and then each owner's.
    pub grants: Vec<Arc<Grant>>,
    pub(super) rules: Vec<Rule>,
    pub run_dir: RunDir,
    /// The mount roots without their symlinks, looked up once: a path may come to hang.
    pub(super) real_roots: HashMap<PathBuf, PathBuf>,
    pub(super) data_dir: DataDir,
    pub(super) boot_id: String,
    pub(super) cgroups: Subtree,
    pub(super) keeper: Arc<KeeperLink>,
    pub(super) file_changes: Arc<FileChanges>,
    pub(super) mount_changes: Arc<MountChanges>,
    pub(super) lock: File,
}

impl Node {
    /// Changes nothing unless the host can enforce limits and no other agent has the folders.
    pub async fn claim(settings: Settings) -> Result<Self> {
        let Policy { owners, rules, .. } = policy(&settings)?;
        let grants = grants(&settings, owners);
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
        ensure!(
            settings.metrics_labels.len() <= MAX_METRICS_LABELS,
            "--metrics-label is given too often; the most is {MAX_METRICS_LABELS}"
        );

        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
        // When the node runs out of memory, killing this would free little. Where it is not allowed, it can be restarted.
        let _ = files::set("/proc/self/oom_score_adj", "-999");
        std::env::set_current_dir("/")?;
        let run_dir = folders::open(&settings.run_dir)?;
        let lock = folders::take_lock(&run_dir)?;
        folders::prepare(&run_dir, settings.log_space)?;

        let cgroups = Subtree::new(settings.cgroup_parent.as_ref().map(Cgroup::at), budget);
        cgroups.prepare(&cgroups.locate())?;
        let real = |path: &PathBuf| path.canonicalize().unwrap_or_else(|_| path.clone());
        let roots = grants.iter().flat_map(|grant| &grant.mount_roots);
        let real_roots: HashMap<_, _> = roots.map(|root| (root.clone(), real(root))).collect();
        let anchors: Vec<PathBuf> = real_roots.values().cloned().chain([real(&settings.data_dir)]).collect();
        // A node whose /run is full still needs its agent.
        let _ = HostDisks::note(&run_dir, &anchors).inspect_err(|error| tracing::warn!("{error:#}"));
        Ok(Self {
            real_roots,
            keeper: KeeperLink::open(run_dir.clone(), cgroups.clone()).await?,
            file_changes: FileChanges::open()?,
            mount_changes: MountChanges::open(),
            data_dir: DataDir::new(settings.data_dir.clone()),
            boot_id: host::boot_id()?,
            lock,
            settings,
            defaults,
            grants,
            rules,
            run_dir,
            cgroups,
        })
    }

    pub fn budget(&self) -> u64 {
        self.cgroups.budget
    }

    pub fn operator(&self) -> &Arc<Grant> {
        &self.grants[0]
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
        let folder = tree.with_file_name(format!("{}.{TRASH}", UnitId::generate()));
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

    pub(super) fn is_discarded(tree: &Path) -> bool {
        tree.extension() == Some(TRASH.as_ref()) && UnitId::of(files::name(tree)).is_some()
    }

    pub(super) async fn measure(&self, cache: &CacheDir) -> Result<CacheUsage> {
        self.measure_with_run(cache, None).await
    }

    /// It also counts the files that the run has deleted and still holds open.
    pub(super) async fn measure_with_run(&self, cache: &CacheDir, run: Option<Cgroup>) -> Result<CacheUsage> {
        let job = Job::MeasureCache { cache: cache.clone(), run };
        tokio::time::timeout(MEASURE_TIMEOUT, self.keeper.ask(cache, &job))
            .await
            .with_context(|| format!("measuring {:?} takes too long", cache.files()))?
    }

    /// For a unit's flush or report command. It was not admitted, so it must be the first to go if the budget runs out.
    pub(super) fn command_limits(&self, record: &Record) -> Limits {
        let memory_limit = record.limits.memory_limit.max(self.defaults.memory_limit);
        Limits { memory_request: 0, memory_limit, ..record.limits }
    }

    /// What the agent can run without, but the operator should know.
    pub(super) fn warnings(&self) -> Vec<String> {
        let roots = self.settings.host.mount_roots.iter().map(|root| host::check_propagation(root));
        let checks = [host::check_fuse(), host::check_pid_namespace(self.settings.host.enter_host)]
            .into_iter()
            .chain(roots);
        let warnings: Vec<String> = checks.filter_map(|check| Some(format!("{:#}", check.err()?))).collect();
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        warnings
    }
}

fn policy(settings: &Settings) -> Result<Policy> {
    let read = |path: &PathBuf| {
        let policy =
            std::fs::read(path).map_err(|error| error.to_string()).and_then(|bytes| Policy::parse(&bytes));
        policy.map_err(|why| anyhow::anyhow!("cannot use the policy {path:?}: {why}"))
    };
    settings.policy.as_ref().map_or_else(|| Ok(Policy::default()), read)
}

fn grants(settings: &Settings, mut owners: Vec<Grant>) -> Vec<Arc<Grant>> {
    let roots = &settings.host.mount_roots;
    owners
        .iter_mut()
        .filter(|owner| owner.mount_roots.is_empty())
        .for_each(|owner| owner.mount_roots.clone_from(roots));
    let operator = Grant::operator(
        roots.clone(),
        settings.source_roots.clone(),
        settings.mount_flags.clone(),
        settings.systemd_socket.clone(),
    );
    [operator].into_iter().chain(owners).map(Arc::new).collect()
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
