//! The steps that take a unit down, in the order of a stop.

use super::run::Run;
use super::shortage::{observe, outlast};
use super::supervised::Supervised;
use super::{Record, caches, lock};
use crate::helper::{Job, Presence};
use crate::linux::fuse::Connection;
use crate::unit::{Cause, Event, MountId, Source, Wanted};
use anyhow::{Result, ensure};
use rustix::process::Signal;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

const MAX_NAMED_HOLDERS: usize = 10;
/// A probe that was under way holds the mount for less than this.
const PROBE_TIME: Duration = Duration::from_millis(500);

impl Supervised {
    pub(super) async fn unbind_all(&self, record: &Record) -> Result<Event> {
        let _turn = self.binding.lock().await;
        let binds = self.read(|now| now.status.binds.clone());
        self.ask::<()>(Job::Unbind { paths: self.paths()?, mount: record.status.mount, binds }).await?;
        Ok(Event::Done)
    }

    pub(super) async fn flush(&self, record: &Record) -> Result<Event> {
        let daemon = Run::of(self.node(), record)?;
        let run = daemon.flush();
        let limits = self.node().command_limits(record);
        let flush = async {
            // A command that a death of the agent may have cut short is run again.
            let mut is_suspect = run.has_begun();
            loop {
                let cause = run.execute(record, &record.spec.stop.flush, &limits, None).await?;
                if cause == Cause::Exited(0) || cause != Cause::Unknown && !is_suspect {
                    return anyhow::Ok(cause);
                }
                is_suspect = false;
                run.kill().await?;
            }
        };
        // A command that waits for the daemon's uploads would wait for the whole grace period.
        let is_crash = |cause: &Cause| cause.is_crash() && record.spec.has_daemon();
        let crash = async {
            match daemon.ended().await {
                cause if is_crash(&cause) => cause,
                _ => std::future::pending().await,
            }
        };
        let event = tokio::select! {
            cause = crash => Event::Ended(cause),
            cause = flush => match cause? {
                Cause::Exited(0) => Event::Done,
                _ if record.spec.service.as_ref().is_some_and(|service| service.ignores_stop_failure) => Event::Done,
                // A command that talks to the daemon may be the first to notice its death.
                cause => daemon.explain().await.filter(is_crash).map_or(Event::Failed(cause.to_string()), Event::Ended),
            },
            () = self.until(|timetable| timetable.terminate) => Event::Failed("did not finish in the grace period".to_owned()),
        };
        // It may hold the mount. Killing removes its cgroup.
        outlast(|| run.cgroup.kill()).await?;
        Ok(event)
    }

    pub(super) async fn unmount(&self, record: &Record) -> Result<Event> {
        if let Some(mount) = record.status.mount {
            self.hold_connection(mount, Job::Unmount { target: self.paths()?.target, mount }).await?;
        }
        if record.status.flushed && self.is_connection_held().await == Some(true) {
            tokio::time::sleep(PROBE_TIME).await;
            ensure!(
                self.is_connection_held().await != Some(true),
                "something still held the mount, and could write after the flush"
            );
        }
        Ok(Event::Done)
    }

    pub(super) async fn let_leave(&self, record: &Record) -> Result<Event> {
        let run = Run::of(self.node(), record)?;
        // A caller may be about to detach the disk.
        if matches!(&record.spec.source, Source::Kernel(mount) if mount.is_on_device())
            && let Some(holders) = self.holders(record).await
        {
            return Ok(Event::Failed(format!("the device is still mounted by {holders}")));
        }
        let has_daemon = run.is_populated().await;
        tokio::select! {
            biased;
            cause = run.ended() => return Ok(Event::Ended(cause)),
            () = self.until(|timetable| timetable.terminate), if has_daemon => {}
        }
        let holders =
            self.holders(record).await.map(|holders| format!("; the mount was still held by {holders}"));
        Ok(Event::Failed(format!(
            "the daemon did not leave after the unmount and was signalled{}",
            holders.unwrap_or_default()
        )))
    }

    async fn holders(&self, record: &Record) -> Option<String> {
        // Once nothing holds the connection, its number may be another volume's.
        let released = self.is_connection_held().await == Some(false);
        let device = record.status.mount.filter(|_| !released)?.device;
        let mut holders: Vec<String> = self.promptly(self.ask(Job::Holders { device })).await.ok()?;
        holders.truncate(MAX_NAMED_HOLDERS);
        (!holders.is_empty()).then(|| holders.join(", "))
    }

    /// `None` if the agent has no handle on it.
    async fn is_connection_held(&self) -> Option<bool> {
        observe(|| lock(&self.connection).as_ref().map(Connection::is_held).transpose()).await
    }

    pub(super) async fn terminate(&self, record: &Record) -> Result<Event> {
        let run = Run::of(self.node(), record)?;
        // A spawn that a stop has overtaken may still be on its way.
        self.node().keeper.catch_up().await;
        let signal =
            record.spec.service.as_ref().and_then(|service| Signal::from_named_raw(service.stop_signal?));
        outlast(|| run.cgroup.signal(signal.unwrap_or(Signal::TERM))).await?;
        Ok(tokio::select! {
            biased;
            cause = run.ended() => Event::Ended(cause),
            () = self.until(|timetable| timetable.kill) => Event::Failed("it was killed when the grace period ended".to_owned()),
        })
    }

    pub(super) async fn kill(self: &Arc<Self>, record: &Record) -> Result<Event> {
        // A caller that reads the program's output is waiting for its end.
        drop((lock(&self.handoff).take(), lock(&self.unserved).take()));
        let Ok(run) = Run::of(self.node(), record) else { return Ok(Event::Killed(record.status.mount)) };
        let was_populated = run.is_populated().await;
        // First, so that no helper's trouble can delay it.
        outlast(|| run.cgroup.kill()).await?;
        let mount = async || match (record.status.mount, record.target.clone()) {
            (None, Some(target)) => {
                self.ask(Job::Claim { target, only_fuse: record.spec.has_daemon() }).await
            }
            (known, _) => Ok(known),
        };
        // Without processes of its own, the unit may only be showing someone else's FUSE mount.
        let is_own =
            record.spec.has_daemon() && record.status.mount.is_some() || record.spec.sidecar().is_some();
        if was_populated || is_own {
            self.patiently("aborting the mount hangs", async { self.abort(mount().await?).await }).await?;
        }
        let why = "processes remain after SIGKILL; they wait in the kernel, perhaps for another mount";
        self.patiently(why, async { run.flush().kill().await.and(run.kill().await) }).await?;
        self.pin_for_return(record).await;
        Ok(Event::Killed(self.patiently("looking at the target hangs", mount()).await?))
    }

    /// Whether undoing a drain would start the unit again, and could repair those who hold its old mount.
    fn may_return(&self) -> bool {
        self.read(|record| record.status.wanted == Wanted::Drained && record.spec.is_fuse())
    }

    /// Lets go of the connection, which is all that still tells the unit's mount from others.
    async fn pin_for_return(&self, record: &Record) {
        let is_needed = self.may_return() && self.is_connection_held().await == Some(true);
        let connection = lock(&self.connection).take().filter(|_| is_needed);
        if let (Some(connection), Some(mount), Ok(paths)) = (connection, record.status.mount, self.paths()) {
            let job = Job::PinFromConsumer { paths, device: mount.device };
            if let Err(error) = self.promptly(self.ask_with::<()>(job, Some(connection.as_fd()))).await {
                tracing::warn!(unit = %record.key.name, "undoing the drain will not repair its consumers: {error:#}");
            }
        }
    }

    pub(super) async fn release(self: &Arc<Self>, record: &Record) -> Result<Event> {
        let may_return = self.may_return();
        self.release_mounts(record, may_return).await?;
        let report = self.uploads.end_report(self.node(), record);
        self.patiently("the report command remains after SIGKILL", report).await?;
        caches::release(self.node(), record).await;
        // A stop may have overtaken the drain.
        if may_return && !self.may_return() {
            self.release_mounts(record, false).await?;
        }
        Ok(Event::Done)
    }

    async fn release_mounts(self: &Arc<Self>, record: &Record, may_return: bool) -> Result<()> {
        let Ok(paths) = self.paths() else { return Ok(()) };
        let release = async {
            let _turn = self.binding.lock().await;
            let binds = self.read(|now| now.status.binds.clone());
            self.ask(Job::Release { paths, mount: record.status.mount, binds, may_return }).await
        };
        self.patiently("the unmount hangs", release).await
    }

    async fn abort(&self, mount: Option<MountId>) -> Result<()> {
        if let Some(mount) = mount.filter(|_| lock(&self.connection).is_none()) {
            self.hold_connection(mount, Job::Locate { target: self.paths()?.target, mount }).await?;
        }
        lock(&self.connection).as_ref().map_or(Ok(()), Connection::abort)
    }

    /// Opens the connection by its number, and keeps it if `job` then finds the mount still in place.
    async fn hold_connection(&self, mount: MountId, job: Job) -> Result<()> {
        let connection = outlast(|| Connection::open(mount.device)).await.ok();
        if self.ask::<Presence>(job).await? != Presence::Gone {
            *lock(&self.connection) = connection;
        }
        Ok(())
    }
}
