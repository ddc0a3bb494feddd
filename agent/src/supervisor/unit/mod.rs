//! One unit's record, and the only way to change it.
//!
//! `apply` feeds an event to the state machine, saves the record, and carries out the effects, in that order and
//! with no `await` in between. The steps themselves are in `phases`, which listens to `step_changes`.

mod deadlines;
mod probe_state;

use super::env::Env;
use super::record::{Backlog, Record, Stage};
use super::stores::{ForcedStops, SecretStore};
use super::sync::lock;
use crate::helper::jobs::AnyJob;
use crate::helper::{CreatedDirs, Job, TargetPaths};
use crate::layout::UnitId;
use crate::linux::files;
use crate::unit::{
    Cause, Effect, Event, Mask, Notification, Phase, Secrets, Target, UnitStatus, Wanted, machine,
};
use anyhow::{Context, Result};
use deadlines::StopDeadlines;
use probe_state::ProbeState;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use tokio::sync::{MutexGuard, watch};
use tokio::time::timeout;

/// A step of a stop that takes longer is reported as stuck.
pub const STUCK_AFTER: Duration = Duration::from_secs(4);

pub struct Unit {
    env: Arc<Env>,
    record: watch::Sender<Record>,
    step_changes: watch::Sender<()>,
    observer: Observer,
    deadlines: StopDeadlines,
    probes: ProbeState,
    /// Kept after the secrets are deleted, because a log reader may still be running.
    mask: Mutex<Arc<Mask>>,
    limits_lock: tokio::sync::Mutex<()>,
    binds_lock: tokio::sync::Mutex<()>,
    restart_lock: tokio::sync::Mutex<()>,
}

/// Called after each transition, before any other task runs.
pub type Observer = Box<dyn Fn(&Update<'_>) + Send + Sync>;

pub struct Update<'a> {
    pub old: &'a Record,
    pub new: &'a Record,
    pub notifications: &'a [Notification],
}

impl Unit {
    pub fn new(env: &Arc<Env>, record: Record, observer: Observer) -> Result<Arc<Self>> {
        let mask = SecretStore::at(env.run_dir().secrets(record.id)).mask(&record.spec)?;
        Ok(Arc::new(Self {
            env: Arc::clone(env),
            record: watch::Sender::new(record),
            step_changes: watch::Sender::default(),
            observer,
            deadlines: StopDeadlines::default(),
            probes: ProbeState::default(),
            mask: Mutex::new(Arc::new(mask)),
            limits_lock: tokio::sync::Mutex::default(),
            binds_lock: tokio::sync::Mutex::default(),
            restart_lock: tokio::sync::Mutex::default(),
        }))
    }

    pub fn env(&self) -> &Env {
        &self.env
    }

    pub fn id(&self) -> UnitId {
        self.read(|record| record.id)
    }

    pub fn record(&self) -> Record {
        self.record.borrow().clone()
    }

    pub fn read<T>(&self, look: impl FnOnce(&Record) -> T) -> T {
        look(&self.record.borrow())
    }

    pub async fn wait_until(&self, condition: impl Fn(&UnitStatus) -> bool) -> Record {
        let _ = self.record.subscribe().wait_for(|record| condition(&record.status)).await;
        self.record()
    }

    /// Wakes each time that the step under way must be cancelled, and the present phase's step begun.
    pub fn step_changes(&self) -> watch::Receiver<()> {
        self.step_changes.subscribe()
    }

    /// Has an idle unit measure its cache again. Other units do that by themselves.
    pub fn refresh_if_idle(&self) {
        if self.read(|record| record.status.phase == Phase::Idle) {
            self.step_changes.send_replace(());
        }
    }

    pub fn deadlines(&self) -> &StopDeadlines {
        &self.deadlines
    }

    pub fn probes(&self) -> &ProbeState {
        &self.probes
    }

    /// Hold this to change the unit's limits.
    pub async fn lock_limits(&self) -> MutexGuard<'_, ()> {
        self.limits_lock.lock().await
    }

    /// Hold this to make, replace or remove the unit's binds.
    pub async fn lock_binds(&self) -> MutexGuard<'_, ()> {
        self.binds_lock.lock().await
    }

    /// `None` while another planned restart is under way.
    pub fn try_lock_restart(&self) -> Option<MutexGuard<'_, ()>> {
        self.restart_lock.try_lock().ok()
    }

    pub fn set_secrets(&self, secrets: &Secrets) -> Result<()> {
        let spec = self.read(|record| Arc::clone(&record.spec));
        let store = SecretStore::at(self.env.run_dir().secrets(self.id()));
        store.set(secrets, &spec, |mask| *lock(&self.mask) = Arc::new(mask))
    }

    pub fn mask(&self) -> Arc<Mask> {
        Arc::clone(&lock(&self.mask))
    }

    pub fn log_path(&self) -> PathBuf {
        self.env.run_dir().log(self.id())
    }

    pub fn target_paths(&self) -> Result<TargetPaths> {
        self.read(|record| {
            Ok(TargetPaths {
                target: record.target.clone().context("the unit has no target")?,
                created_dirs: match record.spec.target {
                    Target::Chosen => CreatedDirs::TargetAndParent,
                    Target::Path { create: true, .. } => CreatedDirs::Target,
                    Target::Path { .. } | Target::None => CreatedDirs::Nothing,
                },
                group: record.spec.user().map(|user| user.gid),
                pins: self.env.run_dir().pins(record.id),
                guard_journal: self.env.data_dir().guard(record.id),
            })
        })
    }

    /// Runs a job in a helper, under this unit's lock of the job's class.
    pub fn ask<J: Job + Into<AnyJob>>(&self, job: J) -> impl Future<Output = Result<J::Output>> {
        self.ask_with(job, None)
    }

    pub fn ask_with<'a, J: Job + Into<AnyJob>>(
        &'a self,
        job: J,
        passed: Option<BorrowedFd<'a>>,
    ) -> impl Future<Output = Result<J::Output>> {
        self.env.keeper().ask_with(self.id(), job, passed)
    }

    /// Reports the unit as stuck if `work` takes long, and keeps waiting for it.
    pub async fn report_if_stuck<T>(&self, why: &str, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        if let Ok(result) = timeout(STUCK_AFTER, &mut work).await {
            return result;
        }
        self.apply(Event::Overdue(why.to_owned()));
        work.await
    }

    pub fn set_backlog(&self, backlog: Backlog) {
        self.record.send_modify(|record| record.backlog = backlog);
    }

    /// Makes a change that is no transition, such as new limits. Nothing changes if the record cannot be saved.
    pub fn edit(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = self.record();
        change(&mut record);
        if record.status.phase != Phase::Gone {
            record.save(self.env.run_dir())?;
        }
        self.record.send_replace(record);
        Ok(())
    }

    /// Makes the first transition of a new unit. Unlike a later one, it fails if the record cannot be saved.
    pub fn create(&self) -> Result<()> {
        let old = self.record();
        let (status, effects) = machine::next(&old.status, &old.spec, Event::Created);
        let new = self.with_status(&old, status);
        new.save(self.env.run_dir())?;
        self.publish(&old, &new, effects);
        Ok(())
    }

    pub fn apply(&self, event: Event) {
        let mut old = self.record();
        if let Event::Discovered { target, .. } = &event {
            old.set_discovered_target(target);
        }
        let (status, effects) = machine::next(&old.status, &old.spec, event);
        if status != old.status {
            let new = self.with_status(&old, status);
            self.store(&old, &new);
            self.publish(&old, &new, effects);
        } else if !effects.is_empty() {
            self.publish(&old, &old, effects);
        }
    }

    /// Asks for the unit to be stopped and forgotten, within its own grace period. It does not wait.
    pub fn request_removal(&self) {
        self.apply(Event::Stop { wanted: Wanted::Removed, within: None });
    }

    /// Fills in what the pure state machine cannot know: times, the log's length and the run's cgroup.
    fn with_status(&self, old: &Record, status: UnitStatus) -> Record {
        let mut record = Record { status, ..old.clone() };
        if record.state() != old.state() {
            record.since = SystemTime::now();
        }
        if record.status.ending != old.status.ending {
            record.ended_at = Some(SystemTime::now());
        }
        if record.status.phase == Phase::Running
            && !matches!(old.status.phase, Phase::Running | Phase::Replacing)
        {
            (record.ready_at, record.fallback) = (Some(SystemTime::now()), None);
        }
        let has_replacement_failed = record.status.replaced_run.is_none()
            || record.status.cause().is_some_and(|cause| *cause != Cause::Replaced);
        if let Some(fallback) = record.fallback.take_if(|_| has_replacement_failed) {
            (record.replacement, record.runtime) = (fallback.replacement, fallback.runtime);
        }
        // A failed unit has given up its share of the budget, and a run that only flushes gets none.
        if old.status.is_over() && record.status.phase == Phase::BackingOff {
            record.limits.memory_request = 0;
        }
        if record.status.run != old.status.run {
            record.log_offset = std::fs::metadata(self.log_path()).map_or(0, |log| log.len());
            let path = self.env.run_dir().chosen_target(record.id);
            let old =
                record.status.mount.filter(|_| record.status.is_paused() && record.argv_for(&path).is_some());
            record.stage = old.map(|old| Box::new(Stage { path, old }));
            // A run that is started for a stop's flush keeps that stop's deadlines.
            if record.status.wanted == Wanted::Up {
                self.deadlines.clear();
            }
        }
        if !record.status.needs_run() && record.status.phase != Phase::Killing {
            record.cgroup = None;
        } else if record.status.phase == Phase::Starting && record.cgroup.is_none() {
            record.cgroup =
                Some(self.env.cgroups().locate_run(record.pod.as_ref(), record.id, record.status.run));
        }
        record
    }

    fn store(&self, old: &Record, new: &Record) {
        let forced_stops = || ForcedStops::new(self.env.run_dir());
        // A unit that ended by itself has lost its binds, but their callers have yet to unbind.
        if old.status.phase == Phase::CleaningUp && new.status.is_over() && !old.status.binds.is_empty() {
            forced_stops().save(old);
        }
        if new.status.phase == Phase::Gone {
            forced_stops().save(new);
            remove_files(&self.env, new);
        } else if let Err(error) = new.save(self.env.run_dir()) {
            // A full /run must not keep a mount from being restarted or stopped.
            tracing::error!(unit = %new.log_name(), "{error:#}");
        }
    }

    fn publish(&self, old: &Record, new: &Record, effects: Vec<Effect>) {
        self.record.send_replace(new.clone());
        let mut notifications = Vec::new();
        for effect in effects {
            match effect {
                Effect::Begin(_) => self.step_changes.send_replace(()),
                Effect::StopWithin(grace) => self.deadlines.set(grace),
                Effect::Announce(notification) => notifications.push(notification),
            }
        }
        (self.observer)(&Update { old, new, notifications: &notifications });
    }
}

/// The record is removed first. The next agent deletes any other file that has no record.
pub fn remove_files(env: &Env, record: &Record) {
    let dir = env.run_dir();
    let removed = files::remove(&dir.record(record.id)).and_then(|()| files::remove(&dir.log(record.id)));
    if let Err(error) = removed {
        tracing::error!(unit = %record.log_name(), "{error:#}");
    }
    SecretStore::at(dir.secrets(record.id)).remove();
}
