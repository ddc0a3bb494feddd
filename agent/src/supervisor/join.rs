//! Waiting on a unit for a caller: until it is ready, or gone, or there is an error to give.

use super::supervised::Supervised;
use super::{Record, logs};
use crate::helper::ProbeResult;
use crate::linux::cgroup::Cgroup;
use crate::unit::{Cause, Code, Event, Phase, Refusal, Spec, UnitStatus, Wanted};
use std::sync::Arc;
use std::time::Duration;

impl Supervised {
    /// Waits for the unit to be ready. `None` if it has to be started anew.
    pub(super) async fn join(&self, spec: &Spec) -> Result<Option<Record>, Refusal> {
        let found = self.record();
        let is_stopping = |status: &UnitStatus| {
            status.wanted != Wanted::Up
                || matches!(status.phase, Phase::Unbinding | Phase::AwaitingExit | Phase::Terminating)
        };
        if is_stopping(&found.status) || *found.spec != *spec && found.status.is_ending(&found.spec) {
            return Err(self.aborted());
        }
        if *found.spec != *spec {
            let why =
                format!("{} exists with another spec; stop it first, or choose another name", found.key.name);
            return Err(Code::AlreadyExists.because(why));
        }
        if found.status.phase == Phase::Running {
            return self.confirm(found).await;
        }

        let first_start = !found.status.established;
        let has_news = |status: &UnitStatus| {
            let is_ready = if first_start { status.established } else { status.phase == Phase::Running };
            let has_failed_again = status.phase == Phase::BackingOff && status.ending != found.status.ending;
            is_ready || has_failed_again || status.is_over() || status.stuck.is_some() || is_stopping(status)
        };
        let record = self.wait_until(has_news).await;
        let status = &record.status;
        match status.phase {
            Phase::Running if status.wanted == Wanted::Up => Ok(Some(record)),
            // A process need only have been executing. A mount must be there now.
            _ if status.established && first_start && !spec.mounts() => Ok(Some(record)),
            // Another caller's new start has replaced the failed unit, whose result is still the answer.
            Phase::Gone if first_start && status.ending.is_some() && !status.established => {
                Err(self.failure(&record))
            }
            _ if is_stopping(status) => Err(self.aborted()),
            _ if status.is_over() && !first_start && status.ending == found.status.ending => Ok(None),
            _ => Err(self.failure(&record)),
        }
    }

    /// Returns why the stop was forced, if it was.
    pub(super) async fn stop(self: &Arc<Self>, within: Option<Duration>) -> Result<Option<String>, Refusal> {
        self.apply(Event::Stop { wanted: Wanted::Removed, within });
        let Record { key, status, .. } =
            self.wait_until(|status| status.phase == Phase::Gone || status.stuck.is_some()).await;
        match status.stuck {
            Some(why) => Err(Code::FailedPrecondition.because(format!("{} is stuck: {why}", key.name))),
            None => Ok(status.forced),
        }
    }

    pub(super) fn aborted(&self) -> Refusal {
        self.read(|record| {
            Code::Aborted.because(format!("{} is being stopped; try again when it is gone", record.key.name))
        })
    }

    /// Never answers from memory alone.
    async fn confirm(&self, found: Record) -> Result<Option<Record>, Refusal> {
        let answer = match found.status.mount {
            Some(_) => self.probe_if_healthy().await,
            None if found.cgroup.as_ref().map_or(Ok(false), Cgroup::is_populated)? => {
                Some(ProbeResult::Alive(None))
            }
            None => Some(ProbeResult::Gone),
        };
        let is_same_run =
            |status: &UnitStatus| status.phase == Phase::Running && status.run == found.status.run;
        let unavailable =
            |why: &str| Err(Code::Unavailable.because(format!("{} is mounted, but {why}", found.key.name)));
        match answer {
            _ if !self.read(|record| is_same_run(&record.status)) => Ok(None),
            Some(ProbeResult::Alive(_)) => Ok(Some(self.record())),
            Some(ProbeResult::Dead | ProbeResult::Gone) => {
                self.probes.alarm.notify_one();
                self.wait_until(|status| !is_same_run(status)).await;
                Ok(None)
            }
            Some(ProbeResult::Obstructed(why)) => unavailable(&why),
            None => unavailable("unresponsive; see its logs"),
        }
    }

    pub(super) fn failure(&self, record: &Record) -> Refusal {
        let (name, status) = (&record.key.name, &record.status);
        let cause = status.ending.as_ref().map_or(&Cause::Unknown, |ending| &ending.cause);
        let mut message = format!("{name} {cause}");
        if matches!(cause, Cause::Exited(_))
            && record.spec.mounts()
            && status.ending.as_ref().is_some_and(|ending| !ending.was_ready)
        {
            message += " before its mount answered";
        }
        if let Some(why) = &status.stuck {
            message += &format!(", and is stuck: {why}");
        }
        let mask = self.mask();
        let lines = logs::last_lines(&self.node().run_dir.log(record.id), record.log_offset, &mask);
        if !lines.is_empty() {
            message += &format!("; its last lines:\n{lines}");
        }
        let code = match cause {
            Cause::NotStarted(_) => Code::FailedPrecondition,
            Cause::StartTimeout => Code::DeadlineExceeded,
            _ => Code::Internal,
        };
        code.because(message)
    }
}
