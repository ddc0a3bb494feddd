//! Services: the request for one, its readiness and its end as systemd has them, and finding its mount.

use super::admission::{is_plainly_inside, overlaps};
use super::run::Run;
use super::supervised::Supervised;
use super::{Record, Start, Supervisor, lock, uncancelled};
use crate::helper::{Job, Role};
use crate::linux::{files, sys};
use crate::unit::{
    Cause, Code, Event, Grant, Key, Limits, MountId, Refusal, Service, ServiceKind, UnitStatus, Wanted,
};
use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Pid;
use std::future::pending;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use tokio::time::{sleep, timeout};

const MAX_CANDIDATES: usize = 8;

/// What a caller gives to the first run alone.
pub enum CallerHandoff {
    /// A socket with a message for `keeper::launch`.
    Stdio(OwnedFd),
    /// The caller itself, and its pidfd.
    Process(Pid, OwnedFd),
}

/// A front's hold on one service, which lasts even when the service has been collected.
pub struct TransientUnit(Arc<Supervised>);

impl TransientUnit {
    pub fn record(&self) -> Record {
        self.0.record()
    }

    /// Waits for the start job, and returns its result.
    pub async fn started(&self) -> &'static str {
        let spec = self.0.read(|record| Arc::clone(&record.spec));
        let Record { status, spec, .. } =
            self.0.wait_until(|status| crate::unit::service::start_result(&status, &spec).is_some()).await;
        crate::unit::service::start_result(&status, &spec).unwrap_or("failed")
    }

    pub async fn ended(&self) -> Record {
        self.0.wait_until(UnitStatus::is_at_rest).await
    }

    /// In words, with its last lines.
    pub fn failure(&self) -> Refusal {
        self.0.failure(&self.record())
    }

    /// Begins the stop at once. The future gives the job's result. A failure stays on record until it is reset.
    pub fn stop(self) -> impl Future<Output = &'static str> {
        let has_work = self.0.read(|record| !record.status.is_over() || record.status.mount.is_some());
        if has_work {
            self.0.apply(Event::Stop { wanted: Wanted::Removed, within: None });
        }
        async move { if has_work && self.0.stop(None).await.is_err() { "failed" } else { "done" } }
    }

    pub fn reset_failed(&self) {
        if self.0.read(|record| record.status.is_over()) {
            self.0.apply(Event::Stop { wanted: Wanted::Removed, within: None });
        }
    }
}

impl Supervisor {
    /// Returns once the service is admitted. Unlike `start`, it never joins a unit that exists.
    pub async fn start_service(
        self: &Arc<Self>,
        grant: &Arc<Grant>,
        mut request: Start,
        handoff: Option<CallerHandoff>,
    ) -> Result<TransientUnit, Refusal> {
        if let Some(rule) = self.node.rules.iter().find(|rule| rule.matches(&request.key.name, &request.spec))
        {
            rule.apply(Arc::make_mut(&mut request.spec));
        }
        request.check(grant)?;
        let (this, grant) = (Arc::clone(self), Arc::clone(grant));
        uncancelled(async move {
            loop {
                this.check_not_draining()?;
                let is_loaded = |old: &Record| !crate::unit::service::is_collectable(&old.status, &old.spec);
                if this.find(&request.key).is_some_and(|old| old.read(is_loaded)) {
                    let why = format!("Unit {} was already loaded or has a fragment file.", request.key.name);
                    return Err(Code::AlreadyExists.because(why));
                }
                // The unit's first step runs only when this task next waits.
                if let Some(unit) = this.admit(&grant, &request).await? {
                    *lock(&unit.handoff) = handoff;
                    return Ok(TransientUnit(unit));
                }
            }
        })
        .await
    }

    pub fn service(&self, key: &Key) -> Option<TransientUnit> {
        self.find(key).filter(|unit| unit.read(Record::is_loaded_service)).map(TransientUnit)
    }

    /// The bare directories under a mount root that a command line names.
    pub(super) async fn find_candidates(&self, grant: &Grant, key: &Key, argv: &[String]) -> Vec<PathBuf> {
        let real = grant.mount_roots.iter().filter_map(|root| self.node.real_roots.get(root));
        let roots: Vec<PathBuf> = real.chain(&grant.mount_roots).cloned().collect();
        let value = |word: &'_ str| {
            PathBuf::from(
                word.split_once('=').filter(|_| word.starts_with('-')).map_or(word, |(_, value)| value),
            )
        };
        // Most daemons take their mount point last.
        let paths =
            argv.iter().skip(1).rev().map(|word| value(word)).filter(|path| is_plainly_inside(&roots, path));
        let mut candidates = Vec::new();
        for path in paths.take(MAX_CANDIDATES) {
            if let Ok((path, None)) =
                self.resolve(grant, key, "", &path, Role::Target { may_be_missing: true }).await
            {
                candidates.push(path);
            }
        }
        candidates
    }
}

impl Record {
    pub fn is_loaded_service(&self) -> bool {
        self.spec.is_service() && !crate::unit::service::is_collectable(&self.status, &self.spec)
    }
}

impl Supervised {
    /// Gives the run its first process: the caller of a scope, or else a new one. See `Run::spawn`.
    pub(super) async fn begin_program(&self, run: &Run<'_>, argv: &[String]) -> Result<bool> {
        // Read anew, since its limits may have been changed while the target was prepared.
        let (handoff, record) = (lock(&self.handoff).take(), &self.record());
        let (limits, scope) = (record.limits, record.spec.scope());
        match handoff {
            Some(CallerHandoff::Process(pid, pidfd)) => {
                run.prepare(record, &limits)?;
                let has_ended =
                    poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&Timespec::default()))? > 0;
                ensure!(!has_ended, "its caller has gone");
                files::set(run.cgroup.file("cgroup.procs"), &pid.as_raw_pid().to_string())?;
                run.cgroup.set_oom_score(limits.oom_score_adj(self.node().budget()));
                Ok(true)
            }
            Some(CallerHandoff::Stdio(socket)) => run.spawn(record, argv, &limits, Some(socket)).await,
            None => {
                let is_callers =
                    scope.is_some_and(|scope| record.status.run == 1 || scope.directory.is_none());
                ensure!(!is_callers || run.has_begun(), "only its caller can start this scope");
                run.spawn(record, argv, &limits, None).await
            }
        }
    }

    /// The rest of `Starting`, for a service with no mount.
    pub(super) async fn await_service(&self, record: &Record, run: &Run<'_>, service: &Service) -> Event {
        match service.starts_by_exiting() {
            true => self.after_exit(record, run, service, run.outcome().await).await,
            false => Event::Ready(None),
        }
    }

    /// `Running`, for a service with no mount.
    pub(super) async fn tend_service(&self, record: &Record, run: &Run<'_>, service: &Service) -> Event {
        let ended = async {
            match service.kind {
                _ if record.status.remained.is_some() => pending().await,
                _ if service.has_main_process() => run.outcome().await,
                _ => run.ended().await,
            }
        };
        let discovered = async {
            while !record.candidates.is_empty() {
                match self.discover(record, run, true).await {
                    Some(event) => return event,
                    None => sleep(self.node().settings.probe_interval).await,
                }
            }
            pending().await
        };
        let cause = tokio::select! {
            biased;
            cause = ended => cause,
            event = discovered => return event,
        };
        self.after_exit(record, run, service, cause).await
    }

    async fn after_exit(&self, record: &Record, run: &Run<'_>, service: &Service, cause: Cause) -> Event {
        if !service.is_success(&cause) {
            return Event::Ended(cause);
        }
        let lives_on = run.is_populated().await;
        if lives_on && let Some(event) = self.discover(record, run, false).await {
            return event;
        }
        match service.kind {
            ServiceKind::Forking if lives_on => Event::Ready(None),
            _ if service.remains => Event::Remained(cause),
            _ => Event::Ended(cause),
        }
    }

    async fn discover(&self, record: &Record, run: &Run<'_>, waits: bool) -> Option<Event> {
        let candidates = Some(record.candidates.clone()).filter(|candidates| !candidates.is_empty())?;
        let job = Job::Discover { candidates, run: run.cgroup.clone(), flags: record.forced_flags, waits };
        let found = self.ask::<Option<(PathBuf, MountId)>>(job).await;
        let (target, mount) =
            found.inspect_err(|error| tracing::warn!(unit = %record.key.name, "{error:#}")).ok()??;
        // Stopping the service would abort that unit's connection.
        let is_anothers = |other: &Record| {
            let mut places = other.target.iter().chain(other.status.binds.iter().map(|bound| &bound.path));
            let has_it = other.status.mount.is_some_and(|theirs| theirs.device == mount.device)
                || places.any(|place| overlaps(place, &target));
            // One that was unmounted a moment ago has given up its place and its number, and may not know yet.
            let is_unmounted =
                || other.status.mount.and_then(|theirs| sys::is_mounted(theirs.unique?)) == Some(false);
            other.status.mount == Some(mount)
                || has_it && !other.status.is_ending(&other.spec) && !is_unmounted()
        };
        self.supervisor.first(is_anothers).is_none().then_some(Event::Discovered { target, mount })
    }

    /// The mount is gone by now if the agent stopped the unit, so a command's failure is only logged.
    pub(super) async fn conclude(self: &Arc<Self>, record: &Record) -> Result<Event> {
        let limits = Limits { memory_request: 0, ..record.limits };
        for (index, argv) in record.spec.stop_post().iter().enumerate() {
            let run = Run::after(self.node(), record, index);
            let command = async {
                run.spawn(record, argv, &limits, None).await?;
                anyhow::Ok(run.outcome().await)
            };
            match timeout(record.spec.grace(), command).await.context("it took too long").flatten() {
                Ok(Cause::Exited(0)) => {}
                Ok(cause) => tracing::info!(unit = %record.key.name, "ExecStopPost {cause}"),
                Err(error) => tracing::warn!(unit = %record.key.name, "ExecStopPost: {error:#}"),
            }
            self.patiently("ExecStopPost remains after SIGKILL", run.kill()).await?;
        }
        Ok(Event::Done)
    }

    /// Its log goes with it, so the reason for a failure is kept in the agent's.
    pub(super) fn collect(&self, record: &Record) -> Event {
        if record
            .status
            .ending
            .as_ref()
            .is_some_and(|ending| !matches!(ending.cause, Cause::Exited(0) | Cause::Unmounted))
        {
            tracing::warn!(unit = %record.key.name, why = self.failure(record).message, "collected");
        }
        Event::Stop { wanted: Wanted::Removed, within: None }
    }
}
