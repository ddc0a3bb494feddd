//! One run of a program: its cgroup, the keeper's note on it, and how it ends.

use super::shortage::{observe, outlast};
use super::{Node, Record};
use crate::keeper::exits::{ExitRecord, Status};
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
const REPORT: &str = "report";

pub struct Run<'a> {
    node: &'a Node,
    pod: Option<Cgroup>,
    pub cgroup: Cgroup,
    /// Stands for the status of a scope's caller, which is not the keeper's child.
    unseen_status: Option<Cause>,
}

impl<'a> Run<'a> {
    pub fn of(node: &'a Node, record: &Record) -> Result<Self> {
        let is_scope = record.spec.scope().is_some();
        Ok(Self {
            node,
            pod: record.pod.clone(),
            cgroup: record.cgroup.clone().context("the unit has no run")?,
            unseen_status: (is_scope && record.status.run == 1).then_some(if record.spec.mounts() {
                Cause::Unknown
            } else {
                Cause::Exited(0)
            }),
        })
    }

    /// A command of a service's epilogue.
    pub fn after(node: &'a Node, record: &Record, index: usize) -> Self {
        Self::beside_runs(node, record, &format!("{}-after-{index}", record.status.run))
    }

    /// The report command, which belongs to no run.
    pub fn report(node: &'a Node, record: &Record) -> Self {
        Self::beside_runs(node, record, REPORT)
    }

    fn beside_runs(node: &'a Node, record: &Record, suffix: &str) -> Self {
        let last = node.cgroups.locate_run(record.pod.as_ref(), record.id, record.status.run);
        let cgroup = last.sibling(&format!("{}-{suffix}", record.id));
        Self { node, pod: record.pod.clone(), cgroup, unseen_status: None }
    }

    /// The flush command has a cgroup of its own, so that it can never push its daemon over the limit.
    pub fn flush(&self) -> Self {
        let cgroup = self.cgroup.sibling(&format!("{}-flush", self.cgroup.name()));
        Self { node: self.node, pod: self.pod.clone(), cgroup, unseen_status: None }
    }

    pub fn has_begun(&self) -> bool {
        self.note_path().exists()
    }

    /// Returns once `argv` is executing, or false if its process was lost before that. A run that an
    /// earlier agent has begun is left to go on.
    pub async fn spawn(
        &self,
        record: &Record,
        argv: &[String],
        limits: &Limits,
        stdio: Option<OwnedFd>,
    ) -> Result<bool> {
        if self.has_begun() {
            return Ok(self.is_populated().await || observe(|| self.note()).await.first.is_some());
        }
        let mut launch = outlast(|| self.node.launch(record, argv, &self.cgroup, limits)).await?;
        // A report may be under way at the unmount, and must not hold the mount then.
        if let Some(runtime_root) =
            launch.runtime_root.as_mut().filter(|_| self.cgroup.name().ends_with(REPORT))
        {
            runtime_root.stage = None;
        }
        outlast(|| self.prepare(record, limits)).await?;
        Ok(self.node.keeper.spawn(&self.cgroup, &launch, stdio).await? || self.is_populated().await)
    }

    /// Spawns a command that is meant to end, and returns how it did.
    pub async fn execute(
        &self,
        record: &Record,
        argv: &[String],
        limits: &Limits,
        stdio: Option<OwnedFd>,
    ) -> Result<Cause> {
        let is_executing = self.spawn(record, argv, limits, stdio).await.context("could not be started")?;
        Ok(if is_executing { self.outcome().await } else { self.ended().await })
    }

    /// Makes all of the run but its process.
    pub fn prepare(&self, record: &Record, limits: &Limits) -> Result<()> {
        self.node.cgroups.make_run(self.pod.as_ref(), &self.cgroup, limits)?;
        if let Some(service) = &record.spec.service {
            service.memory_high.map_or(Ok(()), |bytes| limits::set_memory_high(&self.cgroup, bytes))?;
            service.cpu_weight.map_or(Ok(()), |weight| limits::set_cpu_weight(&self.cgroup, weight))?;
        }
        ExitRecord::create(&self.note_path())
    }

    /// Waits until no process is left, or the run is out of memory: its processes may have made
    /// themselves immune to the kernel's OOM killer, and then the agent must kill them.
    pub async fn ended(&self) -> Cause {
        self.watch(|| self.is_over()).await;
        if let Some(cause) = self.unseen_status.clone() {
            return self.known_cause().await.unwrap_or(cause);
        }
        let is_noted = || Ok(self.cgroup.ran_out_of_memory()? || self.note()?.finished || !self.has_begun());
        if timeout(REAPING_TIME, self.watch(is_noted)).await.is_err() {
            self.node.keeper.catch_up().await;
        }
        self.known_cause().await.unwrap_or(Cause::Unknown)
    }

    /// How a command ended that is meant to end, whatever it has left running.
    pub async fn outcome(&self) -> Cause {
        tokio::select! {
            biased;
            cause = self.first_exit(|_| true) => cause,
            cause = self.ended() => cause,
        }
    }

    pub async fn explain_dead_mount(&self) -> Cause {
        self.explain().await.unwrap_or(Cause::DeadMount)
    }

    /// A daemon that dies loses its mount first, so its end gets a moment to give the better reason.
    pub async fn explain(&self) -> Option<Cause> {
        match timeout(REAPING_TIME, self.watch(|| self.is_over())).await {
            Ok(()) => Some(self.ended().await),
            Err(_) => self.known_cause().await,
        }
    }

    pub async fn is_populated(&self) -> bool {
        observe(|| self.cgroup.is_populated()).await
    }

    fn is_over(&self) -> Result<bool> {
        Ok(self.cgroup.ran_out_of_memory()? || !self.cgroup.is_populated()?)
    }

    /// Waits until the process that was spawned has ended in a way that `matters`.
    pub async fn first_exit(&self, matters: impl Fn(Status) -> bool) -> Cause {
        self.watch_files(&[self.note_path()], || Ok(self.note()?.first.is_some_and(&matters))).await;
        self.oom_or(|note| note.first).await.unwrap_or(Cause::Unknown)
    }

    /// Why the run ended, or what has just happened to one of its processes.
    async fn known_cause(&self) -> Option<Cause> {
        self.oom_or(ExitRecord::status).await
    }

    async fn oom_or(&self, status: fn(&ExitRecord) -> Option<Status>) -> Option<Cause> {
        observe(|| {
            Ok(if self.cgroup.ran_out_of_memory()? {
                Some(Cause::Oom)
            } else {
                status(&self.note()?).map(cause)
            })
        })
        .await
    }

    pub async fn kill(&self) -> Result<()> {
        outlast(|| self.cgroup.kill()).await?;
        self.watch(|| Ok(!self.cgroup.is_populated()?)).await;
        self.node.cgroups.remove_run(self.pod.as_ref(), &self.cgroup)?;
        files::remove(&self.note_path())
    }

    async fn watch(&self, condition: impl Fn() -> Result<bool>) {
        let files = [self.cgroup.file("cgroup.events"), self.cgroup.file("memory.events"), self.note_path()];
        self.watch_files(&files, condition).await;
    }

    async fn watch_files(&self, files: &[PathBuf], condition: impl Fn() -> Result<bool>) {
        let mut changes = self.node.file_changes.subscribe(files);
        while !observe(&condition).await {
            changes.changed().await;
        }
    }

    fn note(&self) -> Result<ExitRecord> {
        Ok(ExitRecord::read(&self.note_path())?.unwrap_or_default())
    }

    fn note_path(&self) -> PathBuf {
        self.node.run_dir.runs().join(self.cgroup.name())
    }
}

fn cause(status: Status) -> Cause {
    match status {
        Status::Exited(code) => Cause::Exited(code),
        Status::Signalled(signal) => Cause::Signalled(signal),
    }
}
