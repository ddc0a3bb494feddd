//! One unit in the supervisor's hands. It feeds events to the state machine, saves the record, and
//! carries out the effects, in that order and with no `await` in between.

use super::checkup::Probes;
use super::uploads::UploadMonitor;
use super::{Backlog, Gift, Node, Record, Supervisor, lock};
use crate::helper::{Job, Making, Site};
use crate::linux::fuse::Connection;
use crate::unit::{Effect, Event, Life, Mask, News, Phase, Target, Wanted};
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
    pub gift: Mutex<Option<Gift>>,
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
            gift: Mutex::default(),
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

    pub async fn wait_until(&self, condition: impl Fn(&Life) -> bool) -> Record {
        let _ = self.record.subscribe().wait_for(|record| condition(&record.life)).await;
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
        self.wait_until(|life| life.wanted != Wanted::Up).await;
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

    pub fn site(&self) -> Result<Site> {
        let (id, target) = self.read(|record| (record.id, record.target.clone()));
        let making = self.read(|record| match record.spec.target {
            Target::Chosen => Making::TargetAndParent,
            Target::Path { create: true, .. } => Making::Target,
            Target::Path { .. } | Target::None => Making::Nothing,
        });
        let (pins, guard_journal) = (self.node().run_dir.pins(id), self.node().data_dir.guard(id));
        let group = self.read(|record| record.spec.user()).map(|user| user.gid);
        Ok(Site { target: target.context("the unit has no target")?, making, group, pins, guard_journal })
    }

    /// Begins a new unit. Unlike any later step, this one does not go ahead without its record.
    pub fn create(self: &Arc<Self>) -> Result<()> {
        let old = self.record();
        let (life, effects) = old.life.next(&old.spec, Event::Created);
        let record = self.advance(&old, life);
        record.save(&self.node().run_dir)?;
        self.record.send_replace(record);
        self.carry_out(effects);
        Ok(())
    }

    /// Changes what the state machine does not own, unless that cannot be saved.
    pub fn edit(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = self.record();
        change(&mut record);
        if record.life.phase != Phase::Gone {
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
        let (life, effects) = old.life.next(&old.spec, event);
        if life != old.life {
            let record = self.advance(&old, life);
            self.supervisor.meters.note_change(&old, &record);
            // A unit that ended by itself has lost its binds, whose callers have yet to unbind.
            if old.life.phase == Phase::Releasing && record.life.is_over() && !old.life.binds.is_empty() {
                self.node().note_forced_stop(&old);
            }
            if record.life.phase == Phase::Gone {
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
                Effect::Announce(news) => self.announce(news),
            }
        }
    }

    /// Adds to a new life what the pure machine cannot know.
    fn advance(&self, old: &Record, life: Life) -> Record {
        let mut record = Record { life, ..old.clone() };
        if record.state() != old.state() {
            record.since = SystemTime::now();
        }
        if record.life.ending != old.life.ending {
            record.ended_at = Some(SystemTime::now());
        }
        // A failed unit has given up its share of the budget, and the run for its flush gets none.
        if old.life.is_over() && record.life.phase == Phase::BackingOff {
            record.limits.memory_request = 0;
        }
        if record.life.run != old.life.run {
            record.log_offset =
                std::fs::metadata(self.node().run_dir.log(record.id)).map_or(0, |log| log.len());
            // A run that is started for a stop's flush keeps that stop's deadline.
            if record.life.wanted == Wanted::Up {
                self.timetable.send_replace(None);
            }
        }
        if !record.life.needs_run() && record.life.phase != Phase::Killing {
            record.cgroup = None;
        } else if record.life.phase == Phase::Starting && record.cgroup.is_none() {
            record.cgroup =
                Some(self.node().cgroups.locate_run(record.pod.as_ref(), record.id, record.life.run));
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

    fn announce(&self, news: News) {
        let record = self.record();
        let (unit, life) = (&record.key.name, &record.life);
        let detail = match news {
            News::Ended => life.ending.as_ref().map(|ending| ending.cause.to_string()),
            News::Ready => life.repair.as_ref().map(ToString::to_string),
            News::HealthChanged => Some(format!("{:?}", life.health)),
            News::Stuck => life.stuck.clone(),
            News::Settled | News::Removed => life.forced.as_ref().map(|why| format!("forced: {why}")),
            News::Starting | News::Stopping => None,
        };
        tracing::info!(%unit, owner = %record.key.owner, run = life.run, state = ?record.state(), detail, "{news:?}");
        if news == News::Settled && record.runtime.is_some() {
            self.supervisor.collect_runtimes();
        }
        // No watcher is no error.
        let _ = self.supervisor.events.send((news, Arc::new(record)));
    }
}
