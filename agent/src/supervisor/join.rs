//! Waiting on a unit for a caller: until it is ready, or gone, or there is an error to give.

use super::supervised::Supervised;
use super::{Record, logs};
use crate::helper::Answer;
use crate::linux::cgroup::Cgroup;
use crate::unit::{Cause, Code, Event, Life, Phase, Refusal, Spec, Wanted};
use std::sync::Arc;
use std::time::Duration;

impl Supervised {
    /// Waits for the unit to be ready. `None` if it has to be started anew.
    pub(super) async fn join(&self, spec: &Spec) -> Result<Option<Record>, Refusal> {
        let found = self.record();
        let is_stopping = |life: &Life| {
            life.wanted != Wanted::Up
                || matches!(life.phase, Phase::Unbinding | Phase::Leaving | Phase::Terminating)
        };
        if is_stopping(&found.life) || *found.spec != *spec && found.life.is_ending(&found.spec) {
            return Err(self.aborted());
        }
        if *found.spec != *spec {
            let why =
                format!("{} exists with another spec; stop it first, or choose another name", found.key.name);
            return Err(Code::AlreadyExists.because(why));
        }
        if found.life.phase == Phase::Running {
            return self.confirm(found).await;
        }

        let first_start = !found.life.established;
        let has_news = |life: &Life| {
            let is_ready = if first_start { life.established } else { life.phase == Phase::Running };
            let has_failed_again = life.phase == Phase::BackingOff && life.ending != found.life.ending;
            is_ready || has_failed_again || life.is_over() || life.stuck.is_some() || is_stopping(life)
        };
        let record = self.wait_until(has_news).await;
        let life = &record.life;
        match life.phase {
            Phase::Running if life.wanted == Wanted::Up => Ok(Some(record)),
            // A process need only have been executing. A mount must be there now.
            _ if life.established && first_start && !spec.mounts() => Ok(Some(record)),
            // Another caller's new start has replaced the failed unit, whose result is still the answer.
            Phase::Gone if first_start && life.ending.is_some() && !life.established => {
                Err(self.failure(&record))
            }
            _ if is_stopping(life) => Err(self.aborted()),
            _ if life.is_over() && !first_start && life.ending == found.life.ending => Ok(None),
            _ => Err(self.failure(&record)),
        }
    }

    /// Returns why the stop was forced, if it was.
    pub(super) async fn stop(self: &Arc<Self>, within: Option<Duration>) -> Result<Option<String>, Refusal> {
        self.apply(Event::Stop { wanted: Wanted::Removed, within });
        let Record { key, life, .. } =
            self.wait_until(|life| life.phase == Phase::Gone || life.stuck.is_some()).await;
        match life.stuck {
            Some(why) => Err(Code::FailedPrecondition.because(format!("{} is stuck: {why}", key.name))),
            None => Ok(life.forced),
        }
    }

    pub(super) fn aborted(&self) -> Refusal {
        self.read(|record| {
            Code::Aborted.because(format!("{} is being stopped; try again when it is gone", record.key.name))
        })
    }

    /// Never answers from memory alone.
    async fn confirm(&self, found: Record) -> Result<Option<Record>, Refusal> {
        let answer = match found.life.mount {
            Some(_) => self.probe_if_healthy().await,
            None if found.cgroup.as_ref().map_or(Ok(false), Cgroup::is_populated)? => {
                Some(Answer::Alive(None))
            }
            None => Some(Answer::Gone),
        };
        let is_same_run = |life: &Life| life.phase == Phase::Running && life.run == found.life.run;
        let unavailable =
            |why: &str| Err(Code::Unavailable.because(format!("{} is mounted, but {why}", found.key.name)));
        match answer {
            _ if !self.read(|record| is_same_run(&record.life)) => Ok(None),
            Some(Answer::Alive(_)) => Ok(Some(self.record())),
            Some(Answer::Dead | Answer::Gone) => {
                self.probes.alarm.notify_one();
                self.wait_until(|life| !is_same_run(life)).await;
                Ok(None)
            }
            Some(Answer::Obstructed(why)) => unavailable(&why),
            None => unavailable("unresponsive; see its logs"),
        }
    }

    pub(super) fn failure(&self, record: &Record) -> Refusal {
        let (name, life) = (&record.key.name, &record.life);
        let cause = life.ending.as_ref().map_or(&Cause::Unknown, |ending| &ending.cause);
        let mut message = format!("{name} {cause}");
        if matches!(cause, Cause::Exited(_))
            && record.spec.mounts()
            && life.ending.as_ref().is_some_and(|ending| !ending.was_ready)
        {
            message += " before its mount answered";
        }
        if let Some(why) = &life.stuck {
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
