//! The start request: joining a unit that exists, or admitting a new one, and waiting for the result.

use super::supervised::Supervised;
use super::{Record, Supervisor, logs, record};
use crate::helper::Answer;
use crate::layout::UnitId;
use crate::unit::{Cause, Code, Event, Health, Key, Life, Phase, Refusal, Spec, Target, Wanted};
use anyhow::Context;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

impl Supervisor {
    /// The caller may go away at any `await`, and the unit's start goes on.
    pub async fn start(self: &Arc<Self>, key: Key, spec: Spec) -> Result<Record, Refusal> {
        spec.check()?;
        let spec = Arc::new(spec);
        // Whatever takes time is followed by a fresh look, since other calls have run meanwhile.
        loop {
            if self.is_draining() {
                return Err(Code::Unavailable.because("the node is drained; run `mountwarden drain --undo`"));
            }
            let unit = match self.find_live(&key) {
                Some(unit) => unit,
                None => match self.admit(&key, &spec).await? {
                    Some(unit) => unit,
                    None => continue,
                },
            };
            if let Some(record) = unit.join(&spec).await? {
                return Ok(record);
            }
        }
    }

    fn find_live(&self, key: &Key) -> Option<Arc<Supervised>> {
        self.find(key).filter(|unit| !unit.read(|record| record.life.is_over()))
    }

    /// `None` if something had to be cleared first, or changed meanwhile.
    async fn admit(
        self: &Arc<Self>,
        key: &Key,
        spec: &Arc<Spec>,
    ) -> Result<Option<Arc<Supervised>>, Refusal> {
        let limits = spec.resources.limits(&self.node.defaults);
        let (target, mount) = match &spec.target {
            Target::None => (None, None),
            Target::Path(path) => {
                self.check_target_is_free(path)?;
                self.check_room(&limits)?;
                let (target, mount) = self.resolve(key, path).await?;
                (Some(target), mount)
            }
        };
        if self.find_live(key).is_some() || self.is_draining() {
            return Ok(None);
        }
        target.as_deref().map_or(Ok(()), |target| self.check_target_is_free(target))?;
        self.check_room(&limits)?;

        // A failed unit may have left its dead mount on the target.
        let holder = mount.and_then(|mount| {
            self.all().into_iter().find(|unit| unit.read(|old| old.life.mount == Some(mount)))
        });
        match (holder, mount, &target) {
            (Some(old), ..) if old.read(|old| old.key == *key && old.spec == *spec) => {
                old.apply(Event::Revived);
                return Ok(Some(old));
            }
            (Some(old), ..) if old.read(|old| old.key.owner == key.owner) => return self.clear(&old).await,
            (_, Some(_), Some(target)) => {
                let why =
                    format!("{target:?} holds someone else's mount; unmount it, or choose another target");
                return Err(Refusal::invalid("spec.target.path", why));
            }
            _ => {}
        }
        if let Some(old) = self.find(key) {
            if old.read(|old| old.life.served) {
                return self.clear(&old).await;
            }
            old.apply(Event::Stop { wanted: Wanted::Removed, within: None });
        }
        self.create(key, spec, target).map(Some)
    }

    async fn clear(&self, old: &Arc<Supervised>) -> Result<Option<Arc<Supervised>>, Refusal> {
        self.stop(&old.read(|old| old.key.clone()), None).await.map(|_| None)
    }

    fn create(
        self: &Arc<Self>,
        key: &Key,
        spec: &Arc<Spec>,
        target: Option<PathBuf>,
    ) -> Result<Arc<Supervised>, Refusal> {
        let record = Record {
            format: record::FORMAT,
            boot_id: self.node.boot_id.clone(),
            id: UnitId::generate(),
            key: key.clone(),
            spec: Arc::clone(spec),
            limits: spec.resources.limits(&self.node.defaults),
            target,
            life: Life::default(),
            cgroup: None,
            log_offset: 0,
            since: SystemTime::now(),
            ended_at: None,
        };
        self.take_unreported_stop(key);
        self.drop_old_results();
        let log = self.node.run_dir.log(record.id);
        std::fs::write(&log, "").with_context(|| format!("cannot make {log:?}"))?;
        let unit = Supervised::new(self, record);
        unit.create()?;
        super::lock(&self.units).insert(key.clone(), Arc::clone(&unit));
        Ok(unit)
    }
}

impl Supervised {
    /// Waits for the unit to be ready. `None` if it has to be started anew.
    async fn join(&self, spec: &Spec) -> Result<Option<Record>, Refusal> {
        let found = self.record();
        let name = &found.key.name;
        let is_stopping = |life: &Life| {
            life.wanted != Wanted::Up || matches!(life.phase, Phase::Leaving | Phase::Terminating)
        };
        let aborted = || Code::Aborted.because(format!("{name} is being stopped; try again when it is gone"));
        if is_stopping(&found.life) {
            return Err(aborted());
        }
        if *found.spec != *spec {
            return Err(Code::AlreadyExists
                .because(format!("{name} exists with another spec; stop it first, or choose another name")));
        }
        if found.life.phase == Phase::Running {
            return self.confirm(found).await;
        }

        let first_start = !found.life.established;
        let has_failed_again =
            |life: &Life| life.phase == Phase::BackingOff && life.ending != found.life.ending;
        let record = self
            .wait_until(|life| {
                let is_ready = if first_start { life.established } else { life.phase == Phase::Running };
                is_ready
                    || life.is_over()
                    || life.stuck.is_some()
                    || is_stopping(life)
                    || has_failed_again(life)
            })
            .await;
        let life = &record.life;
        match life.phase {
            Phase::Running if life.wanted == Wanted::Up => Ok(Some(record)),
            // A process need only have been executing. A mount must be there now.
            _ if life.established && first_start && !spec.mounts() => Ok(Some(record)),
            // Another caller's new start has replaced the failed unit, whose result is still the answer.
            Phase::Gone if first_start && life.ending.is_some() && !life.established => {
                Err(self.failure(&record))
            }
            _ if is_stopping(life) => Err(aborted()),
            _ if life.is_over() && !first_start && life.ending == found.life.ending => Ok(None),
            _ => Err(self.failure(&record)),
        }
    }

    /// Never answers from memory alone.
    async fn confirm(&self, found: Record) -> Result<Option<Record>, Refusal> {
        let Some(mount) = found.life.mount else {
            if found.cgroup.as_ref().is_some_and(crate::linux::cgroup::Cgroup::is_populated) {
                return Ok(Some(found));
            }
            self.wait_until(|life| life.phase != Phase::Running || life.run != found.life.run).await;
            return Ok(None);
        };
        let name = &found.key.name;
        let answer = if found.life.health == Health::Unresponsive { None } else { self.probe(mount).await };
        let is_same_run = |life: &Life| life.phase == Phase::Running && life.run == found.life.run;
        match answer {
            _ if !self.read(|record| is_same_run(&record.life)) => Ok(None),
            Some(Answer::Alive) => Ok(Some(self.record())),
            Some(Answer::Dead | Answer::Gone) => {
                self.probes.alarm.notify_one();
                self.wait_until(|life| !is_same_run(life)).await;
                Ok(None)
            }
            Some(Answer::Hidden) => {
                Err(Code::Unavailable.because(format!("another mount hides {name}; unmount it")))
            }
            None => {
                Err(Code::Unavailable.because(format!("{name} is mounted but unresponsive; see its logs")))
            }
        }
    }

    fn failure(&self, record: &Record) -> Refusal {
        let (name, life) = (&record.key.name, &record.life);
        let cause = life.ending.as_ref().map_or(&Cause::Unknown, |ending| &ending.cause);
        let mut message = format!("{name} {cause}");
        if matches!(cause, Cause::Exited(_)) && life.ending.as_ref().is_some_and(|ending| !ending.was_ready) {
            message += " before its mount answered";
        }
        if let Some(why) = &life.stuck {
            message += &format!(", and is stuck: {why}");
        }
        let lines = logs::last_lines(&self.node().run_dir.log(record.id), record.log_offset);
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
