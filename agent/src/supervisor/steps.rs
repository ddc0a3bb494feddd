//! What is done in each phase, and the steps that bring a unit up; `teardown` has those that take it
//! down. A step ends with the event that it reports, may be cancelled at any `await`, and may be begun
//! again by the next agent.

use super::Record;
use super::run::Run;
use super::supervised::Supervised;
use crate::helper::{Awaited, BlockingTarget, ClearingTarget, CreatedDirs, Job, ProbeResult};
use crate::unit::{Cause, Event, KernelMount, MountId, Phase, Source, Wanted};
use anyhow::{Context, Result, bail};
use futures_util::future::{FutureExt, OptionFuture};
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// A clean-up that takes longer is reported as stuck, and goes on.
const STUCK_AFTER: Duration = Duration::from_secs(4);
const STUCK_RETRY: Duration = Duration::from_secs(1);
const COUNT_TIMEOUT: Duration = Duration::from_secs(10);

impl Supervised {
    pub(super) async fn perform(self: &Arc<Self>, phase: Phase) -> Option<Event> {
        let record = &self.record();
        if record.status.stuck.is_some() {
            sleep(STUCK_RETRY).await;
        }
        // Boxed, so that a unit's task is only as large as the step that it is in.
        let step = match phase {
            Phase::ClearingTarget => self.uncover(record).boxed(),
            Phase::Starting => self.start(record).boxed(),
            Phase::Repairing => self.repair(record).boxed(),
            Phase::Binding => self.rebind(record).boxed(),
            Phase::Running => self.supervise(record).boxed(),
            Phase::Unbinding => self.promptly(self.unbind_all(record)).boxed(),
            Phase::Flushing => self.flush(record).boxed(),
            Phase::Unmounting => self.promptly(self.unmount(record)).boxed(),
            Phase::AwaitingExit => self.let_leave(record).boxed(),
            Phase::Terminating => self.terminate(record).boxed(),
            Phase::Killing => self.kill(record).boxed(),
            Phase::BlockingTarget => {
                self.patiently("covering the target takes long", self.cover(record)).boxed()
            }
            Phase::BackingOff => self.back_off(record).boxed(),
            Phase::RunningStopPost => self.conclude(record).boxed(),
            Phase::CleaningUp => self.release(record).boxed(),
            Phase::Idle if crate::unit::service::is_collectable(&record.status, &record.spec) => {
                return Some(self.collect(record));
            }
            Phase::Idle => self.until_unmounted(Some(record.status.mount?)).boxed(),
            Phase::Gone => return None,
        };
        let is_start = matches!(phase, Phase::ClearingTarget | Phase::Starting);
        let failed = async |why: String| match phase {
            _ if is_start => Event::Ended(Cause::NotStarted(why)),
            // These begin again.
            Phase::Idle | Phase::BackingOff | Phase::Repairing | Phase::Binding | Phase::Running => {
                tracing::error!(unit = %record.key.name, ?phase, "{why}");
                sleep(STUCK_RETRY).await;
                Event::Failed(why)
            }
            _ => Event::Failed(why),
        };
        Some(tokio::select! {
            biased;
            result = step => match result {
                Ok(event) => event,
                Err(error) => failed(format!("{error:#}")).await,
            },
            Some(()) = OptionFuture::from(is_start.then(|| self.until_start_timeout(record).boxed())) => Event::Ended(Cause::StartTimeout),
            () = self.until_too_late_to_flush(), if is_start || phase == Phase::BackingOff => Event::OutOfTime,
        })
    }

    /// The time starts over for a daemon that is working through its pending uploads before it mounts.
    async fn until_start_timeout(&self, record: &Record) {
        let period = record.spec.start_timeout();
        let sleep = |time| self.node().keeper.sleep_fairly(time);
        if record.spec.report().is_none() || record.spec.cache().is_none() {
            return sleep(period).await;
        }
        let cache = self.node().data_dir.cache(&record.key);
        let fingerprint = async || self.node().measure(&cache).await.ok().map(|usage| usage.fingerprint);
        // Not at once, so that a usual start does not pay for it.
        sleep(period / 2).await;
        let mut before = fingerprint().await;
        sleep(period / 2).await;
        loop {
            let now = fingerprint().await;
            let last_known =
                |record: &Record| record.backlog.uploads.as_ref().map_or(0, |last| last.pending.files);
            if now == before
                || self.count_pending().boxed().await.unwrap_or_else(|| self.read(last_known)) == 0
            {
                return;
            }
            before = now;
            sleep(period).await;
        }
    }

    /// `None` if the unit's report command does not say, or not soon.
    async fn count_pending(&self) -> Option<u64> {
        timeout(COUNT_TIMEOUT, self.uploads.refresh(self)).await.ok()?.pending_files()
    }

    /// Reports the unit as stuck once `work` is overdue, and waits on.
    pub(super) async fn patiently<T>(self: &Arc<Self>, why: &str, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        if let Ok(result) = timeout(STUCK_AFTER, &mut work).await {
            return result;
        }
        self.apply(Event::Overdue(why.to_owned()));
        work.await
    }

    /// For what must not hold up a stop.
    pub(super) async fn promptly<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let out_of_time =
            async { tokio::join!(sleep(STUCK_AFTER), self.until(|timetable| timetable.terminate)) };
        tokio::select! {
            biased;
            result = self.within(STUCK_AFTER, work) => result,
            _ = out_of_time => bail!("it took too long"),
        }
    }

    pub(super) async fn within<T>(&self, time: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.node().keeper.timeout(time, work).await.context("it took too long")?
    }

    async fn start(&self, record: &Record) -> Result<Event> {
        let paths = self.paths().ok().filter(|paths| paths.created_dirs != CreatedDirs::Nothing);
        let cache = record.cache_label().map(|label| (self.node().data_dir.cache(&record.key), label));
        let cache_size = record.spec.cache().and_then(|cache| cache.size);
        if paths.is_some() || cache.is_some() {
            self.ask::<()>(Job::Prepare { paths, cache, cache_size, user: record.spec.user() }).await?;
        }
        let event = self.start_source(record).await?;
        if let (Event::Ready(_), Some(size)) = (&event, cache_size) {
            self.ask::<()>(Job::EnforceCacheSize { cache: self.node().data_dir.cache(&record.key), size })
                .await?;
        }
        Ok(event)
    }

    async fn start_source(&self, record: &Record) -> Result<Event> {
        let program = match &record.spec.source {
            Source::Program(program) => program,
            Source::Sidecar(_) => return self.mount_for_sidecar(record).await,
            Source::Kernel(_) | Source::Directory { .. } => return self.mount(record).await,
        };

        let run = Run::of(self.node(), record)?;
        if !self.begin_program(&run, &program.argv).await? {
            return Ok(Event::Ended(run.ended().await));
        }
        let Some(target) = record.target.clone() else {
            let Some(service) = &record.spec.service else { return Ok(Event::Ready(None)) };
            return Ok(self.await_service(record, &run, service).await);
        };
        let job = Job::AwaitMount { target, finished: program.mount_helper, flags: record.forced_flags };
        let mounted = async {
            Ok(match self.ask::<Option<(MountId, ProbeResult)>>(job).await? {
                Some((mount, ProbeResult::Alive(_))) => Event::Ready(Some(mount)),
                Some(_) => Event::Ended(run.explain_dead_mount().await),
                None => Event::Ended(Cause::Exited(0)),
            })
        };
        if program.mount_helper {
            return match run.outcome().await {
                // The mount is the better witness of a helper whose status was lost.
                Cause::Exited(0) | Cause::Unknown => mounted.await,
                cause => Ok(Event::Ended(cause)),
            };
        }
        tokio::select! {
            biased;
            cause = run.ended() => Ok(Event::Ended(cause)),
            cause = run.first_exit(|status| !status.is_success()) => Ok(Event::Ended(cause)),
            event = mounted => event,
        }
    }

    async fn mount(&self, record: &Record) -> Result<Event> {
        let source = match (record.spec.source.clone(), record.source.clone()) {
            (Source::Directory { require_mount_point, .. }, Some(path)) => {
                Source::Directory { path, require_mount_point }
            }
            (Source::Kernel(mount), Some(path)) => {
                Source::Kernel(KernelMount { source: path.to_string_lossy().into_owned(), ..mount })
            }
            (source, _) => source,
        };
        let job = Job::Mount {
            target: self.paths()?.target,
            source,
            flags: record.forced_flags,
            owning_group: record.spec.owning_group,
            timeout: record.spec.start_timeout(),
        };
        Ok(Event::Ready(Some(self.ask(job).await?)))
    }

    async fn cover(&self, record: &Record) -> Result<Event> {
        let job = Job::Cover {
            paths: self.paths()?,
            mount: record.status.mount,
            binds: if record.spec.has_daemon() { record.status.binds.clone() } else { Vec::new() },
            caller_may_unmount: record.spec.is_service()
                && !record.status.cause().is_some_and(Cause::is_error_exit),
        };
        Ok(match self.ask(job).await? {
            BlockingTarget::TargetBlocked { mount, stranded } => Event::TargetBlocked { mount, stranded },
            BlockingTarget::TakenAway => Event::Ended(Cause::Unmounted),
        })
    }

    async fn back_off(&self, record: &Record) -> Result<Event> {
        let is_stopping = record.status.wanted != Wanted::Up;
        // A store that is down must not hold up a stop that has nothing for it.
        if is_stopping && record.spec.report().is_some() && self.count_pending().await == Some(0) {
            return Ok(Event::NothingPending);
        }
        let due = async {
            sleep(record.status.restart_delay(&record.spec)).await;
            while record.spec.sidecar().is_some() && self.greet(record, None, Awaited::Return).await.is_err()
            {
                sleep(STUCK_RETRY).await;
            }
        };
        tokio::select! {
            biased;
            unmounted = self.until_unmounted(record.status.mount.filter(|_| !record.spec.owns_target())) => return unmounted,
            () = due => {}
        }
        // kubelet has killed the run with its pod, and no driver is going to stop the unit.
        let is_orphan = record.pod.as_ref().is_some_and(|pod| !pod.exists());
        Ok(match (is_orphan, is_stopping) {
            (true, false) => Event::Stop { wanted: Wanted::Removed, within: None },
            (true, true) => Event::OutOfTime,
            (false, _) => Event::Done,
        })
    }

    async fn uncover(&self, record: &Record) -> Result<Event> {
        Ok(match self.ask(Job::Uncover { paths: self.paths()?, mount: record.status.mount }).await? {
            ClearingTarget::Bare => Event::Done,
            ClearingTarget::TakenAway => Event::Ended(Cause::Unmounted),
        })
    }

    async fn rebind(&self, record: &Record) -> Result<Event> {
        let _turn = self.binding.lock().await;
        let (mut binds, mut failures) = (self.read(|now| now.status.binds.clone()), Vec::new());
        let mount = record.status.mount.context("the unit has no mount")?;
        let job = Job::Bind {
            paths: self.paths()?,
            mount,
            binds: binds.clone(),
            insist: false,
            has_daemon: record.spec.sidecar().is_none(),
        };
        let made =
            self.within(record.spec.start_timeout(), self.ask::<Vec<Result<MountId, String>>>(job)).await;
        for (bound, made) in
            binds.iter_mut().zip(made.unwrap_or_else(|error| vec![Err(format!("cannot bind: {error:#}"))]))
        {
            match made {
                Ok(mount) => bound.mount = Some(mount),
                Err(why) => failures.push(why),
            }
        }
        Ok(Event::Rebound { binds, failures })
    }

    async fn until_unmounted(&self, mount: Option<MountId>) -> Result<Event> {
        let Some(mount) = mount else { return pending().await };
        self.node().mount_changes.until_unlisted(mount).await;
        Ok(Event::Ended(Cause::Unmounted))
    }
}
