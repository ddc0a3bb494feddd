//! One unit in the supervisor's hands. It feeds events to the state machine, saves the record, and
//! carries out the effects, in that order and with no `await` in between.

use super::checkup::Probes;
use super::uploads::UploadMonitor;
use super::{Backlog, CallerHandoff, Node, Record, Supervisor, lock};
use crate::helper::{CreatedDirs, Job, TargetPaths};
use crate::linux::fuse::Connection;
use crate::unit::{Effect, Event, Mask, Notification, Phase, Target, UnitStatus, Wanted};
use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep_until};

pub struct Supervised {
    pub supervisor: Arc<Supervisor>,
    record: watch::Sender<Record>,
    step: Mutex<Option<AbortHandle>>,
    timetable: watch::Sender<Option<Timetable>>,
    /// Taken before the unmount, after which the connection could no longer be told from others.
    pub connection: Mutex<Option<Connection>>,
    /// The connection of a mount that waits for its sidecar.
    pub unserved: Mutex<Option<Arc<File>>>,
    pub handoff: Mutex<Option<CallerHandoff>>,
    pub probes: Probes,
    pub uploads: UploadMonitor,
    /// It outlasts the secrets, as a reader of the log may.
    pub mask: Mutex<Arc<Mask>>,
    /// Held by whoever changes its limits.
    pub resizing: tokio::sync::Mutex<()>,
    /// Held by whoever makes, swaps or removes its binds.
    pub binding: tokio::sync::Mutex<()>,
}

/// When a stop sends SIGTERM, and when it kills.
#[derive(Clone, Copy)]
pub struct Timetable {
    pub terminate: Instant,
    pub kill: Instant,
}

impl Supervised {
    pub fn new(supervisor: &Arc<Supervisor>, record: Record) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            supervisor: Arc::clone(supervisor),
            mask: Mutex::new(Arc::new(supervisor.node.secrets(record.id).mask(&record.spec)?)),
            resizing: tokio::sync::Mutex::default(),
            record: watch::Sender::new(record),
            step: Mutex::default(),
            timetable: watch::Sender::default(),
            connection: Mutex::default(),
            unserved: Mutex::default(),
            handoff: Mutex::default(),
            probes: Probes::default(),
            uploads: UploadMonitor::default(),
            binding: tokio::sync::Mutex::default(),
        }))
    }

    pub fn node(&self) -> &Node {
        &self.supervisor.node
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

    /// Waits for a moment of the stop, which a later request may bring forward.
    pub async fn until(&self, moment: fn(Timetable) -> Instant) {
        let mut timetable = self.timetable.subscribe();
        loop {
            let due = timetable.borrow_and_update().map_or_else(Instant::now, moment);
            tokio::select! {
                () = sleep_until(due) => return,
                _ = timetable.changed() => {}
            }
        }
    }

    /// Waits until a stop has been asked for, and has no time left to flush.
    pub async fn until_too_late_to_flush(&self) {
        self.wait_until(|status| status.wanted != Wanted::Up).await;
        self.until(|timetable| timetable.terminate).await;
    }

    pub fn note_backlog(&self, backlog: Backlog) {
        self.record.send_modify(|record| record.backlog = backlog);
    }

    pub async fn ask<T: DeserializeOwned>(&self, job: Job) -> Result<T> {
        self.ask_with(job, None).await
    }

    pub async fn ask_with<T: DeserializeOwned>(&self, job: Job, passed: Option<BorrowedFd<'_>>) -> Result<T> {
        self.node().keeper.ask_with(self.read(|record| record.id), &job, passed).await
    }

    pub fn paths(&self) -> Result<TargetPaths> {
        let (id, target) = self.read(|record| (record.id, record.target.clone()));
        let created_dirs = self.read(|record| match record.spec.target {
            Target::Chosen => CreatedDirs::TargetAndParent,
            Target::Path { create: true, .. } => CreatedDirs::Target,
            Target::Path { .. } | Target::None => CreatedDirs::Nothing,
        });
        let (pins, guard_journal) = (self.node().run_dir.pins(id), self.node().data_dir.guard(id));
        let group = self.read(|record| record.spec.user()).map(|user| user.gid);
        Ok(TargetPaths {
            target: target.context("the unit has no target")?,
            created_dirs,
            group,
            pins,
            guard_journal,
        })
    }

    /// Begins a new unit. Unlike any later step, this one does not go ahead without its record.
    pub fn create(self: &Arc<Self>) -> Result<()> {
        let old = self.record();
        let (status, effects) = crate::unit::machine::next(&old.status, &old.spec, Event::Created);
        let record = self.advance(&old, status);
        record.save(&self.node().run_dir)?;
        self.record.send_replace(record);
        self.carry_out(effects);
        Ok(())
    }

    /// Changes what the state machine does not own, unless that cannot be saved.
    pub fn edit(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = self.record();
        change(&mut record);
        if record.status.phase != Phase::Gone {
            record.save(&self.node().run_dir)?;
        }
        self.record.send_replace(record);
        Ok(())
    }

    pub fn apply(self: &Arc<Self>, event: Event) {
        let mut old = self.record();
        if let Event::Discovered { target, .. } = &event {
            Arc::make_mut(&mut old.spec).target = Target::Path { path: target.clone(), create: false };
            (old.target, old.candidates) = (Some(target.clone()), Vec::new());
        }
        let (status, effects) = crate::unit::machine::next(&old.status, &old.spec, event);
        if status != old.status {
            let record = self.advance(&old, status);
            self.supervisor.meters.note_change(&old, &record);
            // A unit that ended by itself has lost its binds, whose callers have yet to unbind.
            if old.status.phase == Phase::CleaningUp
                && record.status.is_over()
                && !old.status.binds.is_empty()
            {
                self.node().note_forced_stop(&old);
            }
            if record.status.phase == Phase::Gone {
                self.supervisor.forget(&record);
            } else if let Err(error) = record.save(&self.node().run_dir) {
                // A full /run must not keep a mount from being restarted or stopped.
                tracing::error!(unit = %record.key.name, "{error:#}");
            }
            self.record.send_replace(record);
        }
        self.carry_out(effects);
    }

    fn carry_out(self: &Arc<Self>, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Begin(phase) => self.begin(phase),
                Effect::StopWithin(grace) => self.stop_within(grace),
                Effect::Announce(notification) => self.announce(notification),
            }
        }
    }

    /// Adds to a new life what the pure machine cannot know.
    fn advance(&self, old: &Record, status: UnitStatus) -> Record {
        let mut record = Record { status, ..old.clone() };
        if record.state() != old.state() {
            record.since = SystemTime::now();
        }
        if record.status.ending != old.status.ending {
            record.ended_at = Some(SystemTime::now());
        }
        // A failed unit has given up its share of the budget, and the run for its flush gets none.
        if old.status.is_over() && record.status.phase == Phase::BackingOff {
            record.limits.memory_request = 0;
        }
        if record.status.run != old.status.run {
            record.log_offset =
                std::fs::metadata(self.node().run_dir.log(record.id)).map_or(0, |log| log.len());
            // A run that is started for a stop's flush keeps that stop's deadline.
            if record.status.wanted == Wanted::Up {
                self.timetable.send_replace(None);
            }
        }
        if !record.status.needs_run() && record.status.phase != Phase::Killing {
            record.cgroup = None;
        } else if record.status.phase == Phase::Starting && record.cgroup.is_none() {
            record.cgroup =
                Some(self.node().cgroups.locate_run(record.pod.as_ref(), record.id, record.status.run));
        }
        record
    }

    fn begin(self: &Arc<Self>, phase: Phase) {
        self.uploads.follow(self, phase);
        let unit = Arc::clone(self);
        let step = tokio::spawn(async move {
            if let Some(event) = unit.perform(phase).await {
                unit.apply(event);
            }
        });
        if let Some(earlier) = lock(&self.step).replace(step.abort_handle()) {
            earlier.abort();
        }
    }

    /// A daemon has four fifths of the grace period to leave by itself.
    fn stop_within(&self, grace: Duration) {
        let new = Timetable { terminate: Instant::now() + grace * 4 / 5, kill: Instant::now() + grace };
        self.timetable.send_modify(|timetable| {
            let old = timetable.unwrap_or(new);
            *timetable =
                Some(Timetable { terminate: old.terminate.min(new.terminate), kill: old.kill.min(new.kill) });
        });
    }

    fn announce(&self, notification: Notification) {
        let record = self.record();
        let (unit, status) = (&record.key.name, &record.status);
        let detail = match notification {
            Notification::Ended => status.ending.as_ref().map(|ending| ending.cause.to_string()),
            Notification::Ready => status.repair.as_ref().map(ToString::to_string),
            Notification::HealthChanged => Some(format!("{:?}", status.health)),
            Notification::Stuck => status.stuck.clone(),
            Notification::Settled | Notification::Removed => {
                status.forced.as_ref().map(|why| format!("forced: {why}"))
            }
            Notification::Starting | Notification::Stopping => None,
        };
        tracing::info!(%unit, owner = %record.key.owner, run = status.run, state = ?record.state(), detail, "{notification:?}");
        if notification == Notification::Settled && record.runtime.is_some() {
            self.supervisor.collect_runtimes();
        }
        // No watcher is no error.
        let _ = self.supervisor.events.send((notification, Arc::new(record)));
    }
}
