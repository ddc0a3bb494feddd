//! Turns the operator's settings into the grants, limits and budget in force.

use crate::linux::host;
use crate::supervisor::settings::Settings;
use crate::unit::quantity::show_bytes;
use crate::unit::{Grant, Limits, MIN_MEMORY, Policy, Resources};
use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::path::PathBuf;
use std::sync::Arc;

/// Plenty for a daemon, and few enough for the programs that close every possible descriptor.
const OPEN_FILES: u64 = 65536;
const MIN_LOG_SPACE: u64 = 1 << 20;
const MAX_METRICS_LABELS: usize = 8;

pub fn budget(settings: &Settings) -> Result<u64> {
    let budget = settings.memory_budget.unwrap_or_else(|| host::memory_bytes() / 4 / MIN_MEMORY * MIN_MEMORY);
    ensure!(
        budget >= 2 * MIN_MEMORY,
        "--memory-budget is too small; give at least {}",
        show_bytes(2 * MIN_MEMORY)
    );
    Ok(budget)
}

pub fn check(settings: &Settings) -> Result<()> {
    ensure!(
        settings.log_space >= MIN_LOG_SPACE,
        "--log-space is too small; give at least {}",
        show_bytes(MIN_LOG_SPACE)
    );
    ensure!(
        settings.metrics_labels.len() <= MAX_METRICS_LABELS,
        "--metrics-label is given too often; the most is {MAX_METRICS_LABELS}"
    );
    Ok(())
}

/// Problems of the host that the agent can run with, but that the operator should know.
pub fn host_warnings(settings: &Settings) -> impl Iterator<Item = String> {
    let roots = settings.host.mount_roots.iter().map(|root| host::check_propagation(root));
    let checks =
        [host::check_static(), host::check_fuse(), host::check_pid_namespace(settings.host.enter_host)]
            .into_iter()
            .chain(roots);
    checks.filter_map(|check| Some(format!("{:#}", check.err()?)))
}

pub fn policy(settings: &Settings) -> Result<Policy> {
    let read = |path: &PathBuf| {
        let policy =
            std::fs::read(path).map_err(|error| error.to_string()).and_then(|bytes| Policy::parse(&bytes));
        policy.map_err(|why| anyhow::anyhow!("cannot use the policy {path:?}: {why}"))
    };
    settings.policy.as_ref().map_or_else(|| Ok(Policy::default()), read)
}

/// The operator's grant comes first.
pub fn grants(settings: &Settings, mut owners: Vec<Grant>) -> Vec<Arc<Grant>> {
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

pub fn defaults(settings: &Settings) -> Result<Limits> {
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
