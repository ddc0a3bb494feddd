//! The request for a planned restart. It waits for a moment with no writer and flushes the daemon, while the unit
//! still runs. The state machine does the rest, as after a crash.

use super::admission::check_can_keep_open_files;
use super::stop::{StopOutcome, being_stopped};
use crate::helper::jobs;
use crate::linux::packets;
use crate::supervisor::handle::Supervisor;
use crate::supervisor::logs::describe_failure;
use crate::supervisor::record::{Fallback, Record, Replacement};
use crate::supervisor::runs::{Run, command_limits};
use crate::supervisor::stores::RuntimeStore;
use crate::supervisor::sync::uncancelled;
use crate::supervisor::unit::Unit;
use crate::unit::{
    Cause, Code, Digest, Event, Grant, Key, Phase, Refusal, Target, UnitStatus, Wanted, check_duration,
};
use anyhow::{Context, Result};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};

const DEFAULT_WAIT: Duration = Duration::from_secs(30);
const WRITER_CHECK_INTERVAL: Duration = Duration::from_millis(200);
const SURVEY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct RestartRequest {
    pub replacement: Replacement,
    pub wait: Option<Duration>,
    pub force: bool,
}

/// Returns the unit once its new run is ready, and how the old daemon ended.
pub async fn restart(
    supervisor: &Arc<Supervisor>,
    grant: &Arc<Grant>,
    key: &Key,
    request: RestartRequest,
) -> Result<(Record, StopOutcome), Refusal> {
    check_duration("wait", request.wait)?;
    let (unit, grant) = (supervisor.units().require(key)?, Arc::clone(grant));
    uncancelled(async move { replace(&unit, &grant, request).await }).await
}

async fn replace(
    unit: &Unit,
    grant: &Grant,
    request: RestartRequest,
) -> Result<(Record, StopOutcome), Refusal> {
    let record = unit.record();
    let name = &record.key.name;
    let replacement = admit(&record, grant, request.replacement.clone())?;
    choose_runtime(unit, &record, &request.replacement)?;
    let _lock = unit.try_lock_restart().ok_or_else(|| {
        Code::Aborted.because(format!("{name} is being restarted; try again when that is done"))
    })?;
    let is_same_run = |status: &UnitStatus| status.phase == Phase::Running && status.run == record.status.run;
    let prepared = tokio::select! {
        biased;
        _ = unit.wait_until(|status| !is_same_run(status)) => None,
        prepared = prepare(unit, &record, &request) => Some(prepared),
    };
    if prepared.is_none() && record.spec.flushes() {
        unit.env().keeper().catch_up().await;
        Run::of(unit.env(), &record)?.flush_for_restart().remove().await?;
    }
    let forced = prepared.ok_or_else(|| {
        Code::Aborted.because(format!("{name} crashed or was stopped meanwhile; see its status"))
    })??;

    // An import may have replaced the runtime's version during the wait.
    let runtime = choose_runtime(unit, &record, &request.replacement)?;
    unit.edit(|record| {
        let former = Fallback { replacement: record.replacement.take(), runtime: record.runtime.take() };
        record.fallback = Some(former.into());
        record.replacement = (replacement != Replacement::default()).then(|| replacement.into());
        record.runtime = runtime;
    })?;
    unit.apply(Event::Replace);
    let new = await_new_run(unit, record.status.run + 1).await?;
    let was_killed = new.status.counters.forced_stops > record.status.counters.forced_stops;
    let forced = forced
        .or(was_killed.then(|| "the daemon did not leave when it was signalled, and was killed".to_owned()));
    Ok((new, forced.into()))
}

/// Returns all that will differ from the spec.
fn admit(record: &Record, grant: &Grant, change: Replacement) -> Result<Replacement, Refusal> {
    let Record { key, spec, status, .. } = record;
    let name = &key.name;
    if spec.sidecar().is_some() {
        return Err(Refusal::invalid(
            "name",
            format!("{name} has a sidecar's daemon; restart that container"),
        ));
    }
    if !spec.is_fuse() || spec.scope().is_some_and(|scope| scope.directory.is_none()) {
        return Err(Refusal::invalid(
            "name",
            format!("{name} has no FUSE daemon that the agent can start; stop it, and start it anew"),
        ));
    }
    if spec.is_service() && change.argv.is_some() {
        return Err(Refusal::invalid(
            "argv",
            format!("{name} is a service, whose command line is its driver's; leave it out"),
        ));
    }
    if change.runtime.is_some() && record.runtime.is_none() {
        return Err(Refusal::invalid(
            "runtime",
            format!("{name} runs on the host, and cannot move into a runtime; leave it out"),
        ));
    }
    check_can_keep_open_files("a planned restart")?;
    let is_changed = change != Replacement::default();
    let replacement = change.after(record.replacement.as_deref());
    if is_changed {
        let new = replacement.applied_to(spec);
        new.check()?;
        grant.check(&new, &Vec::from_iter(new.commands().cloned()))?;
        if let (Target::Path { .. }, Some(target)) = (&new.target, &record.target) {
            grant.check_expansion(&new, target)?;
        }
    }
    match status.phase {
        Phase::Running => Ok(replacement),
        _ if status.is_over() => {
            Err(Code::FailedPrecondition.because(format!("{name} has ended; start it again")))
        }
        _ if status.is_ending(spec) => Err(being_stopped(key)),
        _ => Err(Code::Unavailable
            .because(format!("{name} is starting or restarting; try again when it is ready"))),
    }
}

/// The current version of the unit's runtime. If that name has been removed, the unit keeps its version.
fn choose_runtime(unit: &Unit, record: &Record, change: &Replacement) -> Result<Option<Digest>, Refusal> {
    let current = |name| RuntimeStore::new(unit.env()).current(&Key { name, ..record.key.clone() });
    if let Some(name) = change.runtime.clone() {
        return current(name).map(Some);
    }
    let name = record.spec_in_force().program().and_then(|program| program.runtime.clone());
    Ok(name.and_then(|name| current(name).ok()).or_else(|| record.runtime.clone()))
}

/// Returns with the daemon flushed, and no writer. If it is forced on, it returns why an upload may be cut short.
async fn prepare(unit: &Unit, record: &Record, request: &RestartRequest) -> Result<Option<String>, Refusal> {
    let name = &record.key.name;
    let refuse = |why: String| Code::FailedPrecondition.because(format!("{name} was not restarted: {why}"));
    rehearse(unit, record).await.map_err(|error| refuse(format!("{error:#}")))?;
    let wait = request.wait.unwrap_or(if request.force { Duration::ZERO } else { DEFAULT_WAIT });
    let deadline = Instant::now() + wait;
    let flushes = record.spec.flushes_for_restart();
    loop {
        let is_last_try = Instant::now() >= deadline;
        let is_forced = is_last_try && request.force;
        let mut writer = find_writer(unit, record).await?;
        let mut failure = None;
        if flushes && (writer.is_none() || is_forced) {
            failure = flush(unit, record).await.err().map(|error| format!("the flush command {error:#}"));
            writer = find_writer(unit, record).await?;
        }
        match (failure, writer) {
            (Some(why), _) if !request.force => {
                return Err(refuse(format!("{why}; see its logs, or force the restart")));
            }
            (failure, None) => return Ok(failure),
            (failure, writer) if is_forced => return Ok(failure.or(writer)),
            (_, Some(writer)) if is_last_try => {
                let wait = humantime::format_duration(wait);
                return Err(refuse(format!(
                    "after {wait}, {writer}; wait longer, or force the restart, which breaks that file"
                )));
            }
            _ => sleep(WRITER_CHECK_INTERVAL).await,
        }
    }
}

/// Tries the steps that a host can forbid. Once the daemon has ended, there is no way back.
async fn rehearse(unit: &Unit, record: &Record) -> Result<()> {
    let (_ours, theirs) = packets::pair()?;
    let run = record.cgroup.clone().context("it has no run")?;
    let copies = unit.ask_with(jobs::CopyConnection { run }, Some(theirs.as_fd())).await?;
    anyhow::ensure!(copies > 0, "none of its processes has the FUSE device open");
    if record.spec.target != Target::Chosen {
        let paths = unit.target_paths()?;
        unit.ask(jobs::RaiseGuard { directory: paths.target, journal: paths.guard_journal.clone() }).await?;
        unit.ask(jobs::LiftGuard { journal: paths.guard_journal }).await?;
    }
    Ok(())
}

async fn find_writer(unit: &Unit, record: &Record) -> Result<Option<String>> {
    let device = record.status.mount.context("the unit has no mount")?.device;
    unit.env().keeper().within(SURVEY_TIMEOUT, unit.ask(jobs::FindWriter { device })).await
}

async fn flush(unit: &Unit, record: &Record) -> Result<()> {
    let command = Run::of(unit.env(), record)?.flush_for_restart();
    // An earlier agent may have left one.
    command.remove().await?;
    let limits = command_limits(unit.env(), record);
    let ended =
        timeout(record.spec.grace(), command.execute(record, &record.spec.stop.flush, &limits, None)).await;
    // A command that waits for a hung daemon ends with that daemon.
    let _ = timeout(WRITER_CHECK_INTERVAL * 10, command.remove()).await;
    let cause = ended.context("did not finish in the grace period")??;
    anyhow::ensure!(cause == Cause::Exited(0), "{cause}");
    Ok(())
}

async fn await_new_run(unit: &Unit, run: u32) -> Result<Record, Refusal> {
    let has_failed =
        |status: &UnitStatus, run: u32| status.ending.as_ref().is_some_and(|ending| ending.run >= run);
    let is_decided = |status: &UnitStatus, run: u32| {
        status.replaced_run.is_none()
            || has_failed(status, run)
            || status.is_over()
            || status.wanted != Wanted::Up
            || status.stuck.is_some()
    };
    let record = unit.wait_until(|status| is_decided(status, run)).await;
    if record.status.wanted != Wanted::Up {
        return Err(being_stopped(&record.key));
    }
    if record.status.replaced_run.is_none() && record.status.run == run {
        return Ok(record);
    }
    if record.status.replaced_run.is_none() && record.status.run < run {
        return Err(
            Code::Internal.because(format!("{} was not restarted; see the agent's log", record.key.name))
        );
    }
    let failure = describe_failure(unit, &record);
    let is_back = unit.wait_until(|status| is_decided(status, run + 1)).await.status.phase == Phase::Running;
    let outcome =
        if is_back { "its former program serves again" } else { "the unit is down; see its status" };
    Err(failure.code.because(format!("the restart failed, and {outcome}: {}", failure.message)))
}
