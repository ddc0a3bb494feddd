//! A systemd service: it starts and ends by systemd's rules, and its mount has to be discovered.
//!
//! Once its mount is found, it is watched and restarted as any other program is.

use super::program;
use crate::helper::{DiscoveredMount, jobs};
use crate::linux::{files, sys};
use crate::supervisor::logs::describe_failure;
use crate::supervisor::record::Record;
use crate::supervisor::runs::Run;
use crate::supervisor::sync::lock;
use crate::supervisor::table::UnitTable;
use crate::supervisor::unit::Unit;
use crate::unit::paths::overlaps;
use crate::unit::{Cause, Event, Limits, Refusal, Secrets, Service, ServiceKind, Spec, Wanted, variables};
use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal};
use std::future::pending;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use tokio::time::{sleep, timeout};

/// How many bytes the variables may add to a command line.
const MAX_GROWTH: usize = 1 << 20;

/// The stdio or the process that a caller hands to a service's first run.
pub enum CallerHandoff {
    /// A socket with one message for `keeper::launch`.
    Stdio(OwnedFd),
    /// The caller of `systemd-run --scope`.
    Process { pid: Pid, pidfd: OwnedFd },
}

pub struct ServiceSource {
    units: Arc<UnitTable>,
    handoff: Mutex<Option<CallerHandoff>>,
}

impl ServiceSource {
    pub(super) fn new(units: &Arc<UnitTable>, handoff: Option<CallerHandoff>) -> Self {
        Self { units: Arc::clone(units), handoff: Mutex::new(handoff) }
    }

    pub(super) async fn start(&self, unit: &Unit, record: &Record) -> Result<Event> {
        let run = Run::of(unit.env(), record)?;
        if !self.spawn(unit, &run).await? {
            return Ok(Event::Ended(run.ended().await));
        }
        if let Some(target) = record.target.clone() {
            return program::await_mount(unit, record, &run, target).await;
        }
        if !has(record, Service::starts_by_exiting) {
            return Ok(Event::Ready(None));
        }
        Ok(self.after_exit(unit, record, &run, run.first_process_ended().await).await)
    }

    /// Watches a service that has no mount yet.
    pub(super) async fn watch(&self, unit: &Unit, record: &Record, run: &Run<'_>) -> Event {
        let ended = async {
            if record.status.remained.is_some() {
                pending().await
            } else if has(record, Service::has_main_process) {
                run.first_process_ended().await
            } else {
                run.ended().await
            }
        };
        let discovered = async {
            while !record.candidates.is_empty() {
                unit.env().mount_watcher().while_bare(record.candidates.clone()).await;
                match self.discover(unit, record, run, true).await {
                    Some(event) => return event,
                    None => sleep(unit.env().settings().probe_interval).await,
                }
            }
            pending().await
        };
        let cause = tokio::select! {
            biased;
            cause = ended => cause,
            event = discovered => return event,
        };
        self.after_exit(unit, record, run, cause).await
    }

    /// A caller that reads the program's output waits until its descriptors are closed.
    pub(super) fn drop_handoff(&self) {
        lock(&self.handoff).take();
    }

    /// Gives the run its first process: the caller of a scope, or else a new one. Returns false if that died at once.
    async fn spawn(&self, unit: &Unit, run: &Run<'_>) -> Result<bool> {
        let handoff = lock(&self.handoff).take();
        match handoff {
            Some(CallerHandoff::Process { pid, pidfd }) => {
                adopt_caller(unit, run, pid, &pidfd).map(|()| true)
            }
            Some(CallerHandoff::Stdio(socket)) => program::spawn(unit, run, Some(socket)).await,
            None => {
                let needs_caller = unit.read(|record| {
                    record.runs_callers_process()
                        || record.spec.scope().is_some_and(|scope| scope.directory.is_none())
                });
                ensure!(!needs_caller || run.has_begun(), "only its caller can start this scope");
                program::spawn(unit, run, None).await
            }
        }
    }

    async fn after_exit(&self, unit: &Unit, record: &Record, run: &Run<'_>, cause: Cause) -> Event {
        if !has(record, |service| service.is_success(&cause)) {
            return Event::Ended(cause);
        }
        let has_processes = run.is_populated().await;
        if has_processes && let Some(event) = self.discover(unit, record, run, false).await {
            event
        } else if has_processes && has(record, |service| service.kind == ServiceKind::Forking) {
            Event::Ready(None)
        } else if has(record, |service| service.remains) {
            Event::Remained(cause)
        } else {
            Event::Ended(cause)
        }
    }

    async fn discover(&self, unit: &Unit, record: &Record, run: &Run<'_>, waits: bool) -> Option<Event> {
        if record.candidates.is_empty() {
            return None;
        }
        let job = jobs::DiscoverMount {
            candidates: record.candidates.clone(),
            run: run.cgroup().clone(),
            flags: record.forced_flags,
            waits,
        };
        let found = unit.ask(job).await;
        let found =
            found.inspect_err(|error| tracing::warn!(unit = %record.log_name(), "{error:#}")).ok()??;
        // If the mount were another unit's, stopping the service would abort that unit's connection.
        let is_free = self.units.first(|other| has_mount(other, &found)).is_none();
        is_free.then_some(Event::Discovered { target: found.target, mount: found.mount })
    }
}

/// A unit's command lines as they would run, the program's first. Only those of a service have variables.
pub fn expand_commands(spec: &Spec, secrets: &Secrets) -> Result<Vec<Vec<String>>, Refusal> {
    let (Some(program), true) = (spec.program(), spec.is_service()) else {
        return Ok(spec.commands().cloned().collect());
    };
    let values = secrets.variables(program);
    let expand = |argv: &Vec<String>| match variables::growth(argv, &values) {
        ..=MAX_GROWTH => Ok(variables::expand(argv, &values)),
        _ => Err(Refusal::invalid("Environment", "makes a command line longer than 1 MiB")),
    };
    spec.commands().map(expand).collect()
}

/// The arguments that may name a service's mount point. Most daemons take it last, so the last comes first.
pub fn path_arguments(spec: &Spec, secrets: &Secrets) -> Result<Vec<PathBuf>, Refusal> {
    if !spec.is_service() {
        return Ok(Vec::new());
    }
    let argv = expand_commands(spec, secrets)?.into_iter().next().unwrap_or_default();
    let value = |word: &String| match word.split_once('=') {
        Some((flag, value)) if flag.starts_with('-') => value.into(),
        _ => word.into(),
    };
    Ok(argv.iter().skip(1).rev().map(value).collect())
}

/// Runs each `ExecStopPost`. The mount is gone by now if the agent stopped the unit, so a failure is only logged.
pub async fn run_stop_post(unit: &Unit, record: &Record) -> Result<Event> {
    let limits = Limits { memory_request: 0, ..record.limits };
    for (index, argv) in record.spec.stop_post().iter().enumerate() {
        let run = Run::of_command(unit.env(), record, &format!("{}-after-{index}", record.status.run));
        let command = async {
            run.spawn(record, argv, &limits, None).await?;
            anyhow::Ok(run.first_process_ended().await)
        };
        match timeout(record.spec.grace(), command).await.context("it took too long").flatten() {
            Ok(Cause::Exited(0)) => {}
            Ok(cause) => tracing::info!(unit = %record.log_name(), "ExecStopPost {cause}"),
            Err(error) => tracing::warn!(unit = %record.log_name(), "ExecStopPost: {error:#}"),
        }
        unit.report_if_stuck("ExecStopPost remains after SIGKILL", run.remove()).await?;
    }
    Ok(Event::Done)
}

/// Forgets a service that has ended, as systemd does. Its log goes too, so a failure is copied to the agent's log.
pub fn collect(unit: &Unit, record: &Record) -> Event {
    if let Some(ending) = &record.status.ending
        && !matches!(ending.cause, Cause::Exited(0) | Cause::Unmounted)
    {
        tracing::warn!(unit = %record.log_name(), why = describe_failure(unit, record).message, "collected");
    }
    Event::Stop { wanted: Wanted::Removed, within: None }
}

pub(super) fn ignores_stop_failure(spec: &Spec) -> bool {
    spec.service.as_ref().is_some_and(|service| service.ignores_stop_failure)
}

pub(super) fn stop_signal(spec: &Spec) -> Option<Signal> {
    Signal::from_named_raw(spec.service.as_ref()?.stop_signal?)
}

/// Refuses to replace a service's secrets. They are its variables, and the policy checked its command line with those.
pub fn check_secrets_may_change(record: &Record) -> Result<(), Refusal> {
    if record.spec.is_service() {
        let why = format!("{} is a service, whose variables are fixed", record.key.name);
        return Err(Refusal::invalid("name", why));
    }
    Ok(())
}

fn has(record: &Record, property: impl FnOnce(&Service) -> bool) -> bool {
    record.spec.service.as_deref().is_some_and(property)
}

/// Moves the caller of `systemd-run --scope` into the run's cgroup.
fn adopt_caller(unit: &Unit, run: &Run<'_>, pid: Pid, pidfd: &OwnedFd) -> Result<()> {
    let record = unit.record();
    run.prepare(&record, &record.limits)?;
    let has_ended = poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default()))? > 0;
    ensure!(!has_ended, "its caller has gone");
    files::set(run.cgroup().file("cgroup.procs"), &pid.as_raw_pid().to_string())?;
    run.cgroup().set_oom_score(record.limits.oom_score_adj(unit.env().budget()));
    Ok(())
}

fn has_mount(unit: &Record, found: &DiscoveredMount) -> bool {
    let own = unit.status.mount;
    let has_device_or_path = own.is_some_and(|own| own.device == found.mount.device)
        || unit.target.iter().chain(unit.bind_paths()).any(|path| overlaps(path, &found.target));
    // A unit that was unmounted a moment ago has given up its path and its device number, and may not know yet.
    let is_unmounted = || own.and_then(|own| sys::is_mounted(own.unique?)) == Some(false);
    own == Some(found.mount) || has_device_or_path && !unit.status.is_ending(&unit.spec) && !is_unmounted()
}
