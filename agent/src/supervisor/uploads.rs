//! Keeps track of what a unit has yet to upload: it measures the cache, and runs the report command.

use super::run::Run;
use super::supervised::Supervised;
use super::{Node, Record, lock};
use crate::helper::CacheUsage;
use crate::linux::packets;
use crate::unit::{Cause, Phase};
use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use serde::Deserialize;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

const REPORT_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_REPORT_BYTES: usize = 4096;
/// A large cache is measured less often, so that this takes a small part of the time.
const REST_PER_WALK: u32 = 20;

/// The latest findings about a unit. They are not stored: the next agent looks again.
#[derive(Clone, Debug, Default)]
pub struct Backlog {
    pub cache: Option<CacheUsage>,
    pub uploads: Option<Uploads>,
}

#[derive(Clone, Debug, Default)]
pub struct Uploads {
    pub pending: Pending,
    /// When `pending` was last known to hold.
    pub time: Option<SystemTime>,
    /// Why the latest run of the command gave no answer.
    pub problem: Option<String>,
}

/// What a report command prints.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Pending {
    #[serde(rename = "pending_files")]
    pub files: u64,
    #[serde(rename = "pending_bytes", default)]
    pub bytes: u64,
    #[serde(default)]
    pub waiting_seconds: u64,
}

impl Backlog {
    /// `None` if that is not known.
    pub fn pending(&self) -> Option<Pending> {
        self.uploads.as_ref().filter(|uploads| uploads.problem.is_none()).map(|uploads| uploads.pending)
    }

    pub fn pending_files(&self) -> Option<u64> {
        self.pending().map(|pending| pending.files)
    }

    pub fn cache_fingerprint(&self) -> Option<u64> {
        self.cache.map(|usage| usage.fingerprint)
    }
}

#[derive(Default)]
pub struct UploadMonitor {
    task: Mutex<Option<AbortHandle>>,
    /// Held by whoever uses the report command's cgroup.
    reporting: tokio::sync::Mutex<()>,
}

impl UploadMonitor {
    /// Watches the unit while it is under way, and looks once more when it is at rest.
    pub fn follow(&self, unit: &Arc<Supervised>, phase: Phase) {
        let has_backlog = unit.read(|record| record.spec.cache().is_some() || record.spec.report().is_some());
        let mut task = lock(&self.task);
        let is_watching = task.as_ref().is_some_and(|task| !task.is_finished());
        match phase {
            Phase::CleaningUp | Phase::Gone => task.take().iter().for_each(AbortHandle::abort),
            _ if is_watching || !has_backlog => {}
            _ => *task = Some(tokio::spawn(watch(Arc::clone(unit))).abort_handle()),
        }
    }

    /// Looks now. The command is spared if nothing was pending, and the cache has not changed since.
    pub async fn refresh(&self, unit: &Supervised) -> Backlog {
        let _turn = self.reporting.lock().await;
        let (node, record) = (unit.node(), unit.record());
        let mut backlog = Backlog::default();
        if record.spec.cache().is_some() {
            backlog.cache =
                node.measure_with_run(&node.data_dir.cache(&record.key), record.cgroup.clone()).await.ok();
        }
        if record.status.is_at_rest() && record.status.mount.is_none() {
            // No command may run once the unit is released, so its last answer stands while the files do.
            let has_files = backlog.cache.is_some_and(|usage| usage.files > usage.set_aside_files);
            backlog.uploads = record.backlog.uploads.filter(|_| has_files);
        } else if let Some(argv) = record.spec.report() {
            let is_unchanged =
                backlog.cache.is_some() && backlog.cache_fingerprint() == record.backlog.cache_fingerprint();
            let is_idle = is_unchanged && record.backlog.pending_files() == Some(0);
            let last = record.backlog.uploads.clone().unwrap_or_default();
            backlog.uploads =
                Some(match if is_idle { Ok(last.pending) } else { report(node, &record, argv).await } {
                    Ok(pending) => Uploads { pending, time: Some(SystemTime::now()), problem: None },
                    Err(error) => Uploads { problem: Some(format!("the report command {error:#}")), ..last },
                });
        }
        unit.note_backlog(backlog.clone());
        backlog
    }

    /// Ends a report command that was abandoned, by this agent or by an earlier one.
    pub async fn end_report(&self, node: &Node, record: &Record) -> Result<()> {
        if record.spec.report().is_none() {
            return Ok(());
        }
        let _turn = self.reporting.lock().await;
        node.keeper.catch_up().await;
        Run::report(node, record).kill().await
    }
}

async fn watch(unit: Arc<Supervised>) {
    let interval = unit.node().settings.probe_interval * 2;
    // The start makes the cache, and should have the node's time to itself.
    let _ = timeout(interval, unit.wait_until(|status| status.established || status.is_at_rest())).await;
    loop {
        let began = Instant::now();
        let is_idle = unit.uploads.refresh(&unit).await.pending_files().unwrap_or(0) == 0;
        if unit.read(|record| record.status.is_at_rest()) {
            return;
        }
        let rest = if is_idle { began.elapsed() * REST_PER_WALK } else { began.elapsed() };
        sleep(rest.clamp(interval, interval * 6)).await;
    }
}

async fn report(node: &Node, record: &Record, argv: &[String]) -> Result<Pending> {
    let run = Run::report(node, record);
    if run.has_begun() {
        node.keeper.catch_up().await;
        run.kill().await?;
    }
    let output = File::from(memfd_create("report", MemfdFlags::CLOEXEC)?);
    let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    packets::send(&ours, &[libc::STDOUT_FILENO], &[output.as_fd()])?;
    let limits = node.command_limits(record);
    let ended = timeout(REPORT_TIMEOUT, run.execute(record, argv, &limits, Some(theirs))).await;
    run.kill().await?;
    let cause = ended.context("did not finish")??;
    ensure!(cause == Cause::Exited(0), "{cause}");

    let mut text = vec![0; MAX_REPORT_BYTES];
    let length = output.read_at(&mut text, 0)?;
    // The parser's own words could quote a secret.
    serde_json::from_slice(&text[..length]).ok().context(r#"must print JSON like {"pending_files": 0}"#)
}
