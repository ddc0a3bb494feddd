//! Tracks what a unit has yet to upload: it measures the cache, and runs the report command.

use crate::linux::packets;
use crate::supervisor::env::Env;
use crate::supervisor::record::{Backlog, Pending, Record, Uploads};
use crate::supervisor::runs::{Run, command_limits};
use crate::supervisor::stores::CacheStore;
use crate::supervisor::sync::lock;
use crate::supervisor::unit::Unit;
use crate::unit::{Cause, Phase};
use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

const REPORT_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_REPORT_BYTES: usize = 4096;
/// The pause after measuring an idle cache is this many times as long as the measuring took.
const PAUSE_FACTOR: u32 = 20;

pub struct UploadMonitor {
    unit: Arc<Unit>,
    task: Mutex<Option<AbortHandle>>,
    /// Held by whoever uses the report command's cgroup.
    report_lock: tokio::sync::Mutex<()>,
}

impl UploadMonitor {
    pub fn new(unit: &Arc<Unit>) -> Arc<Self> {
        Arc::new(Self { unit: Arc::clone(unit), task: Mutex::default(), report_lock: Default::default() })
    }

    /// Call this as each phase begins. The unit is measured while it is active, and once more when it is idle.
    pub fn follow(self: &Arc<Self>, phase: Phase) {
        let has_backlog =
            self.unit.read(|record| record.spec.cache().is_some() || record.spec.report().is_some());
        let mut task = lock(&self.task);
        let is_watching = task.as_ref().is_some_and(|task| !task.is_finished());
        match phase {
            Phase::CleaningUp | Phase::Gone => task.take().iter().for_each(AbortHandle::abort),
            _ if is_watching || !has_backlog => {}
            _ => *task = Some(tokio::spawn(Arc::clone(self).watch()).abort_handle()),
        }
    }

    /// Measures now. The report command is skipped if nothing was pending, and the cache has not changed since.
    pub async fn refresh(&self) -> Backlog {
        let _lock = self.report_lock.lock().await;
        let env = self.unit.env();
        let record = self.unit.record();
        let mut backlog = Backlog::default();
        if record.spec.cache().is_some() {
            backlog.cache = CacheStore::new(env).measure_for(&record).await.ok();
        }
        if record.status.is_at_rest() && record.status.mount.is_none() {
            // No command may run after the clean-up, so the last report stands for as long as the files do.
            if backlog.cache.is_some_and(|usage| usage.files > usage.set_aside_files) {
                backlog.uploads = record.backlog.uploads;
            }
        } else if let Some(argv) = record.spec.report() {
            let is_unchanged =
                backlog.cache.is_some() && backlog.cache_fingerprint() == record.backlog.cache_fingerprint();
            let is_idle = is_unchanged && record.backlog.pending_files() == Some(0);
            let last = record.backlog.uploads.clone().unwrap_or_default();
            let pending = if is_idle { Ok(last.pending) } else { report(env, &record, argv).await };
            backlog.uploads = Some(match pending {
                Ok(pending) => Uploads { pending, time: Some(SystemTime::now()), problem: None },
                Err(error) => Uploads { problem: Some(format!("the report command {error:#}")), ..last },
            });
        }
        self.unit.set_backlog(backlog.clone());
        backlog
    }

    /// Kills a report command that this agent or an earlier one abandoned.
    pub async fn end_report(&self, record: &Record) -> Result<()> {
        if record.spec.report().is_none() {
            return Ok(());
        }
        let _lock = self.report_lock.lock().await;
        self.unit.env().keeper().catch_up().await;
        Run::of_report(self.unit.env(), record).remove().await
    }

    async fn watch(self: Arc<Self>) {
        let interval = self.unit.env().settings().probe_interval * 2;
        // The start makes the cache, and should not be slowed down.
        let started = self.unit.wait_until(|status| status.established || status.is_at_rest());
        let _ = timeout(interval, started).await;
        loop {
            let began = Instant::now();
            let is_idle = self.refresh().await.pending_files().unwrap_or(0) == 0;
            if self.unit.read(|record| record.status.is_at_rest()) {
                return;
            }
            let pause = if is_idle { began.elapsed() * PAUSE_FACTOR } else { began.elapsed() };
            sleep(pause.clamp(interval, interval * 6)).await;
        }
    }
}

async fn report(env: &Env, record: &Record, argv: &[String]) -> Result<Pending> {
    let run = Run::of_report(env, record);
    if run.has_begun() {
        env.keeper().catch_up().await;
        run.remove().await?;
    }
    let output = File::from(memfd_create("report", MemfdFlags::CLOEXEC)?);
    let (ours, theirs) = packets::pair()?;
    packets::send(&ours, &[libc::STDOUT_FILENO], &[output.as_fd()])?;
    let limits = command_limits(env, record);
    let ended = timeout(REPORT_TIMEOUT, run.execute(record, argv, &limits, Some(theirs))).await;
    run.remove().await?;
    let cause = ended.context("did not finish")??;
    ensure!(cause == Cause::Exited(0), "{cause}");

    let mut text = vec![0; MAX_REPORT_BYTES];
    let length = output.read_at(&mut text, 0)?;
    // The parser's own words could quote a secret.
    serde_json::from_slice(&text[..length]).ok().context(r#"must print JSON like {"pending_files": 0}"#)
}
