//! A run: one start of a program, with all of its processes, in a cgroup of its own.

mod launch;
mod stand_in;

pub use stand_in::StandInRun;

use super::env::Env;
use super::env::shortage::{read_until_ok, retry_in_shortage};
use super::record::Record;
use crate::keeper::exits::{ExitRecord, ExitStatus};
use crate::linux::cgroup::Cgroup;
use crate::linux::{files, limits};
use crate::unit::{Cause, Limits};
use anyhow::{Context, Result};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;
use tokio::time::timeout;

/// A process leaves its cgroup a moment before its parent can reap it.
const REAPING_TIME: Duration = Duration::from_millis(250);
/// A killed process frees its memory in milliseconds, unless it waits for its own mount.
const FREEING_TIME: Duration = Duration::from_secs(1);
const REPORT: &str = "report";

pub struct Run<'a> {
    env: &'a Env,
    pod: Option<Cgroup>,
    cgroup: Cgroup,
    /// Stands in for the exit status of a first process that is not the keeper's child.
    assumed_cause: Option<Cause>,
}

/// The limits of a flush or report command. It requests no memory, so it is killed first if the budget runs out.
pub fn command_limits(env: &Env, record: &Record) -> Limits {
    let memory_limit = record.limits.memory_limit.max(env.defaults().memory_limit);
    Limits { memory_request: 0, memory_limit, ..record.limits }
}

impl<'a> Run<'a> {
    /// The run of the unit's own program.
    pub fn of(env: &'a Env, record: &Record) -> Result<Self> {
        let assumed = if record.spec.mounts() { Cause::Unknown } else { Cause::Exited(0) };
        Ok(Self {
            env,
            pod: record.pod.clone(),
            cgroup: record.cgroup.clone().context("the unit has no run")?,
            assumed_cause: record.runs_callers_process().then_some(assumed),
        })
    }

    /// The run of a further command of the unit. `name` ends the name of its cgroup.
    pub fn of_command(env: &'a Env, record: &Record, name: &str) -> Self {
        let last = env.cgroups().locate_run(record.pod.as_ref(), record.id, record.status.run);
        let cgroup = last.sibling(&format!("{}-{name}", record.id));
        Self { env, pod: record.pod.clone(), cgroup, assumed_cause: None }
    }

    pub fn of_report(env: &'a Env, record: &Record) -> Self {
        Self::of_command(env, record, REPORT)
    }

    /// The flush command has a cgroup of its own, so that it can never push its daemon over the limit.
    pub fn flush(&self) -> Self {
        self.beside("flush")
    }

    /// The flush command of a planned restart, whose result must not count for a later stop.
    pub fn flush_for_restart(&self) -> Self {
        self.beside("restart")
    }

    fn beside(&self, name: &str) -> Self {
        let cgroup = self.cgroup.sibling(&format!("{}-{name}", self.cgroup.name()));
        Self { env: self.env, pod: self.pod.clone(), cgroup, assumed_cause: None }
    }

    pub fn cgroup(&self) -> &Cgroup {
        &self.cgroup
    }

    pub fn has_begun(&self) -> bool {
        self.exit_record_path().exists()
    }

    /// Returns true once `argv` is executing, or false if its process died before that. A run that an earlier
    /// agent began is not started again.
    pub async fn spawn(
        &self,
        record: &Record,
        argv: &[String],
        limits: &Limits,
        stdio: Option<OwnedFd>,
    ) -> Result<bool> {
        if self.has_begun() {
            return Ok(
                self.is_populated().await || read_until_ok(|| self.exit_record()).await.first.is_some()
            );
        }
        let mut launch =
            retry_in_shortage(|| launch::build(self.env, record, argv, &self.cgroup, limits)).await?;
        // A report may be running at the unmount, so it must not hold the mount.
        if let Some(root) = &mut launch.runtime_root
            && self.cgroup.name().ends_with(REPORT)
        {
            root.stage = None;
        }
        retry_in_shortage(|| self.prepare(record, limits)).await?;
        Ok(self.env.keeper().spawn(&self.cgroup, &launch, stdio).await? || self.is_populated().await)
    }

    /// Spawns a command, and waits for it to end.
    pub async fn execute(
        &self,
        record: &Record,
        argv: &[String],
        limits: &Limits,
        stdio: Option<OwnedFd>,
    ) -> Result<Cause> {
        let is_executing = self.spawn(record, argv, limits, stdio).await.context("could not be started")?;
        Ok(if is_executing { self.first_process_ended().await } else { self.ended().await })
    }

    /// Makes the run's cgroup and its exit record.
    pub fn prepare(&self, record: &Record, limits: &Limits) -> Result<()> {
        self.env.cgroups().make_run(self.pod.as_ref(), &self.cgroup, limits)?;
        record.spec.memory_high().map_or(Ok(()), |bytes| limits::set_memory_high(&self.cgroup, bytes))?;
        record.spec.cpu_weight().map_or(Ok(()), |weight| limits::set_cpu_weight(&self.cgroup, weight))?;
        ExitRecord::create(&self.exit_record_path())
    }

    /// Waits until no process is left, or the run is out of memory. Its processes may have made themselves immune
    /// to the kernel's OOM killer, and then the agent must kill them.
    pub async fn ended(&self) -> Cause {
        self.watch(|| self.is_over()).await;
        // The budget may be full until the victim has gone. A helper's fork would then get a second unit killed.
        if read_until_ok(|| self.cgroup.ran_out_of_memory()).await && self.kill().await.is_ok() {
            let _ = timeout(FREEING_TIME, self.until_empty()).await;
        }
        if let Some(cause) = self.assumed_cause.clone() {
            return self.known_cause().await.unwrap_or(cause);
        }
        let is_recorded =
            || Ok(self.cgroup.ran_out_of_memory()? || self.exit_record()?.finished || !self.has_begun());
        if timeout(REAPING_TIME, self.watch(is_recorded)).await.is_err() {
            self.env.keeper().catch_up().await;
        }
        self.known_cause().await.unwrap_or(Cause::Unknown)
    }

    /// Waits for the spawned process, and not for the processes that it leaves running.
    pub async fn first_process_ended(&self) -> Cause {
        tokio::select! {
            biased;
            cause = self.first_exit(|_| true) => cause,
            cause = self.ended() => cause,
        }
    }

    /// Waits until the spawned process has failed. Never returns if that process succeeds.
    pub async fn first_process_failed(&self) -> Cause {
        self.first_exit(|status| !status.is_success()).await
    }

    pub async fn explain_dead_mount(&self) -> Cause {
        self.recent_cause().await.unwrap_or(Cause::DeadMount)
    }

    /// Why the run has ended, or has just lost a process. A dying daemon loses its mount before it exits, so this
    /// waits a moment for the exit.
    pub async fn recent_cause(&self) -> Option<Cause> {
        match timeout(REAPING_TIME, self.watch(|| self.is_over())).await {
            Ok(()) => Some(self.ended().await),
            Err(_) => self.known_cause().await,
        }
    }

    pub async fn is_populated(&self) -> bool {
        read_until_ok(|| self.cgroup.is_populated()).await
    }

    /// Sends SIGKILL to every process, and does not wait.
    pub async fn kill(&self) -> Result<()> {
        retry_in_shortage(|| self.cgroup.kill()).await
    }

    /// Kills every process, waits until all have gone, and removes the cgroup.
    pub async fn remove(&self) -> Result<()> {
        self.kill().await?;
        self.until_empty().await;
        self.env.cgroups().remove_run(self.pod.as_ref(), &self.cgroup)?;
        files::remove(&self.exit_record_path())
    }

    pub async fn until_empty(&self) {
        self.watch(|| Ok(!self.cgroup.is_populated()?)).await;
    }

    /// Whether the keeper's copy alone keeps the connection up. Calls on the mount then wait, as if it hung.
    pub async fn has_abandoned_connection(&self, record: &Record) -> bool {
        record.spec.restart.keep_open_files.is_some()
            && !read_until_ok(|| self.cgroup.has_fuse_open()).await
            && self.env.keeper().keeps(&self.cgroup).await
    }

    fn is_over(&self) -> Result<bool> {
        Ok(self.cgroup.ran_out_of_memory()? || !self.cgroup.is_populated()?)
    }

    async fn first_exit(&self, matters: impl Fn(ExitStatus) -> bool) -> Cause {
        let has_exited = || Ok(self.exit_record()?.first.is_some_and(&matters));
        self.watch_files(&[self.exit_record_path()], has_exited).await;
        self.oom_or(|exits| exits.first).await.unwrap_or(Cause::Unknown)
    }

    async fn known_cause(&self) -> Option<Cause> {
        self.oom_or(ExitRecord::status).await
    }

    async fn oom_or(&self, status: fn(&ExitRecord) -> Option<ExitStatus>) -> Option<Cause> {
        let read = || {
            if self.cgroup.ran_out_of_memory()? {
                return Ok(Some(Cause::Oom));
            }
            Ok(status(&self.exit_record()?).map(cause))
        };
        read_until_ok(read).await
    }

    async fn watch(&self, condition: impl Fn() -> Result<bool>) {
        let files =
            [self.cgroup.file("cgroup.events"), self.cgroup.file("memory.events"), self.exit_record_path()];
        self.watch_files(&files, condition).await;
    }

    async fn watch_files(&self, files: &[PathBuf], condition: impl Fn() -> Result<bool>) {
        let mut changes = self.env.file_watcher().subscribe(files);
        while !read_until_ok(&condition).await {
            changes.changed().await;
        }
    }

    fn exit_record(&self) -> Result<ExitRecord> {
        Ok(ExitRecord::read(&self.exit_record_path())?.unwrap_or_default())
    }

    fn exit_record_path(&self) -> PathBuf {
        self.env.run_dir().runs().join(self.cgroup.name())
    }
}

fn cause(status: ExitStatus) -> Cause {
    match status {
        ExitStatus::Exited(code) => Cause::Exited(code),
        ExitStatus::Signalled(signal) => Cause::Signalled(signal),
    }
}
