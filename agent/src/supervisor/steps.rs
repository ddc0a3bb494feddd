//! What is done in each phase. A step ends with the event that it reports, may be cancelled at any
//! `await`, and may be begun again by the next agent.

use super::run::Run;
use super::supervised::Supervised;
use super::{Record, lock};
use crate::helper::{Answer, Covering, Job, Presence, Uncovering};
use crate::linux::fuse::Connection;
use crate::unit::{Cause, Event, Limits, MountId, Phase, RepairReport, Source};
use anyhow::{Context, Result, anyhow};
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// A clean-up that takes longer is reported as stuck, and goes on.
const STUCK_AFTER: Duration = Duration::from_secs(4);
const STUCK_RETRY: Duration = Duration::from_secs(1);
const REPAIR_TIMEOUT: Duration = Duration::from_secs(60);

impl Supervised {
    pub(super) async fn perform(self: &Arc<Self>, phase: Phase) -> Option<Event> {
        let record = &self.record();
        let not_started = |error: anyhow::Error| Event::Ended(Cause::NotStarted(format!("{error:#}")));
        let failed = |error: anyhow::Error| Event::Failed(format!("{error:#}"));
        if record.life.stuck.is_some() {
            sleep(STUCK_RETRY).await;
        }
        // Boxed, so that a unit's task is only as large as the step that it is in.
        Some(match phase {
            Phase::Uncovering => {
                in_start_timeout(record, Box::pin(self.uncover(record))).await.unwrap_or_else(not_started)
            }
            Phase::Starting => {
                in_start_timeout(record, Box::pin(self.start(record))).await.unwrap_or_else(not_started)
            }
            Phase::Repairing => Event::Repaired(Box::pin(self.repair(record)).await),
            Phase::Running => Event::Ended(Box::pin(self.supervise(record)).await.unwrap_or(Cause::Unknown)),
            Phase::Flushing => Box::pin(self.flush(record)).await.unwrap_or_else(failed),
            Phase::Unmounting => {
                promptly("the unmount hangs", Box::pin(self.unmount(record))).await.unwrap_or_else(failed)
            }
            Phase::Leaving => Box::pin(self.let_leave(record)).await.unwrap_or_else(failed),
            Phase::Terminating => Box::pin(self.terminate(record)).await.unwrap_or_else(failed),
            Phase::Killing => Box::pin(self.kill(record)).await.unwrap_or_else(failed),
            Phase::Covering => promptly("covering the target hangs", Box::pin(self.cover(record)))
                .await
                .unwrap_or_else(failed),
            Phase::BackingOff => tokio::select! {
                () = sleep(record.life.restart_delay(&record.spec)) => Event::Done,
                () = self.until_unmounted(record.life.mount) => Event::Ended(Cause::Unmounted),
            },
            Phase::Releasing => {
                promptly("the unmount hangs", Box::pin(self.release(record))).await.unwrap_or_else(failed)
            }
            Phase::Idle => {
                self.until_unmounted(Some(record.life.mount?)).await;
                Event::Ended(Cause::Unmounted)
            }
            Phase::Gone => return None,
        })
    }

    async fn uncover(&self, record: &Record) -> Result<Event> {
        Ok(match self.ask(Job::Uncover { site: self.site()?, mount: record.life.mount }).await? {
            Uncovering::Bare => Event::Done,
            Uncovering::TakenAway => Event::Ended(Cause::Unmounted),
        })
    }

    async fn start(&self, record: &Record) -> Result<Event> {
        let run = Run::of(self.node(), record)?;
        let Source::Program(program) = &record.spec.source;
        if !run.spawn(record, &program.argv, &record.limits).await? {
            return Ok(Event::Ended(run.ended().await));
        }
        let Some(target) = record.target.clone() else { return Ok(Event::Ready(None)) };
        tokio::select! {
            biased;
            cause = run.ended() => Ok(Event::Ended(cause)),
            cause = run.first_exit(|status| !status.is_success()) => Ok(Event::Ended(cause)),
            mounted = self.ask::<(MountId, Answer)>(Job::AwaitMount { target }) => Ok(match mounted? {
                (mount, Answer::Alive) => Event::Ready(Some(mount)),
                _ => Event::Ended(run.explain_dead_mount().await),
            }),
        }
    }

    async fn repair(&self, record: &Record) -> RepairReport {
        let repair = async {
            let job = Job::Repair { site: self.site()?, mount: record.life.mount.context("no mount")? };
            timeout(REPAIR_TIMEOUT, self.ask::<(RepairReport, Vec<u64>)>(job))
                .await
                .context("it took too long")?
        };
        let (report, still_held) = match repair.await {
            Ok((report, still_held)) => (report, Some(still_held)),
            Err(error) => {
                (RepairReport { repaired: 0, failures: vec![format!("any consumer: {error:#}")] }, None)
            }
        };
        let settle = async { self.ask::<()>(Job::Settle { site: self.site()?, still_held }).await };
        if let Err(error) = promptly("clearing the guard hangs", settle).await {
            tracing::error!(unit = %record.key.name, "{error:#}");
        }
        report
    }

    async fn flush(&self, record: &Record) -> Result<Event> {
        let run = Run::of(self.node(), record)?.flush();
        // It was not admitted, so it must be the first to go if the budget runs out.
        let limits = Limits {
            memory_request: 0,
            memory_limit: record.limits.memory_limit.max(self.node().defaults.memory_limit),
            ..record.limits
        };
        let flush = async {
            run.spawn(record, &record.spec.stop.flush, &limits).await.context("could not be started")?;
            anyhow::Ok(tokio::select! {
                cause = run.first_exit(|_| true) => cause,
                cause = run.ended() => cause,
            })
        };
        let result = tokio::select! {
            cause = flush => match cause? {
                Cause::Exited(0) => Event::Done,
                cause => Event::Failed(cause.to_string()),
            },
            () = self.until(|timetable| timetable.terminate) => Event::Failed("did not finish in the grace period".to_owned()),
        };
        // It may hold the mount. Killing removes its cgroup.
        run.cgroup.kill()?;
        Ok(result)
    }

    async fn unmount(&self, record: &Record) -> Result<Event> {
        if let Some(mount) = record.life.mount {
            let job = Job::Unmount { target: self.site()?.target, mount };
            self.hold_connection(mount, job).await?;
        }
        Ok(Event::Done)
    }

    async fn let_leave(&self, record: &Record) -> Result<Event> {
        let run = Run::of(self.node(), record)?;
        tokio::select! {
            biased;
            cause = run.ended() => return Ok(Event::Ended(cause)),
            () = self.until(|timetable| timetable.terminate) => {}
        }
        let mut why = "the daemon did not leave after the unmount and was signalled".to_owned();
        // Once nothing holds the connection, its number may be another volume's.
        let released = lock(&self.connection).as_ref().is_some_and(|connection| !connection.is_held());
        if let Some(MountId { device, .. }) = record.life.mount.filter(|_| !released) {
            let holders: Vec<String> =
                promptly("", self.ask(Job::Holders { device })).await.unwrap_or_default();
            if !holders.is_empty() {
                why +=
                    &format!("; the mount was still held by {}", holders[..holders.len().min(10)].join(", "));
            }
        }
        Ok(Event::Failed(why))
    }

    async fn terminate(&self, record: &Record) -> Result<Event> {
        let run = Run::of(self.node(), record)?;
        // A spawn that a stop has overtaken may still be on its way.
        self.node().keeper.catch_up().await;
        run.cgroup.terminate();
        Ok(tokio::select! {
            biased;
            cause = run.ended() => Event::Ended(cause),
            () = self.until(|timetable| timetable.kill) => Event::Failed("it was killed when the grace period ended".to_owned()),
        })
    }

    async fn kill(&self, record: &Record) -> Result<Event> {
        let mut mount = record.life.mount;
        let Ok(run) = Run::of(self.node(), record) else { return Ok(Event::Killed(mount)) };
        // First, so that no helper's trouble can delay it.
        run.cgroup.kill()?;
        let claim = async |target| self.ask::<Option<MountId>>(Job::Claim { target }).await;
        let abort = async |mount: Option<MountId>| {
            if let (Some(mount), Some(target)) = (mount, record.target.clone())
                && lock(&self.connection).is_none()
            {
                self.hold_connection(mount, Job::Locate { target, mount }).await?;
            }
            lock(&self.connection).take().map_or(Ok(()), |connection| connection.abort())
        };
        promptly("aborting the mount hangs", abort(mount)).await?;
        let runs = async { run.flush().kill().await.and(run.kill().await) };
        promptly(
            "processes remain after SIGKILL; they wait in the kernel, perhaps for another mount",
            async {
                // A process may be waiting for a mount that the run made and never reported.
                if let (None, Some(target), true) =
                    (mount, record.target.clone(), record.life.stuck.is_some())
                {
                    abort(claim(target).await?).await?;
                }
                runs.await
            },
        )
        .await?;
        if let (None, Some(target)) = (mount, record.target.clone()) {
            mount = promptly("looking at the target hangs", claim(target)).await?;
        }
        Ok(Event::Killed(mount))
    }

    async fn cover(&self, record: &Record) -> Result<Event> {
        Ok(match self.ask(Job::Cover { site: self.site()?, mount: record.life.mount }).await? {
            Covering::Covered { mount, stranded } => Event::Covered { mount, stranded },
            Covering::TakenAway => Event::Ended(Cause::Unmounted),
        })
    }

    async fn release(&self, record: &Record) -> Result<Event> {
        if record.life.mount.is_some() || record.life.served {
            self.ask::<()>(Job::Release { site: self.site()?, mount: record.life.mount }).await?;
        }
        Ok(Event::Done)
    }

    /// Opens the connection by its number, and keeps it if `job` then finds the mount still in place.
    async fn hold_connection(&self, mount: MountId, job: Job) -> Result<()> {
        let connection = Connection::open(mount.device).ok();
        if self.ask::<Presence>(job).await? != Presence::Gone {
            *lock(&self.connection) = connection;
        }
        Ok(())
    }

    async fn until_unmounted(&self, mount: Option<MountId>) {
        match mount {
            Some(mount) => self.node().mount_changes.until_unlisted(mount).await,
            None => pending().await,
        }
    }
}

async fn in_start_timeout(record: &Record, step: impl Future<Output = Result<Event>>) -> Result<Event> {
    timeout(record.spec.start_timeout(), step).await.unwrap_or(Ok(Event::Ended(Cause::StartTimeout)))
}

async fn promptly<T>(otherwise: &str, step: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(STUCK_AFTER, step).await.map_err(|_| anyhow!("{otherwise}"))?
}
