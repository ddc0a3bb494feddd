//! Watching over a ready unit until its run ends: probes, signs of strain, and the true reason.

use super::Record;
use super::run::Run;
use super::supervised::Supervised;
use crate::helper::{Job, Presence, ProbeResult, SLOW_PROBE};
use crate::linux::fuse::Connection;
use crate::linux::shortage::is_shortage;
use crate::linux::{cgroup::Cgroup, sys};
use crate::unit::{Cause, Event, Health, MountId, Phase, STEADY_AFTER, UnitStatus};
use anyhow::Result;
use futures_util::future::{FutureExt, OptionFuture, select_all};
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use tokio::io::Interest;
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep, timeout};

/// Strain is reported once it has lasted this long.
const LONG_STRAIN: Duration = Duration::from_secs(10);
/// The percentage of time spent waiting for memory that counts as strain. Even a unit that must
/// read all of its files again and again waits for only about a tenth.
const MEMORY_STRAIN: f64 = 5.0;
/// A wrapper and its daemon are a few processes; more are left to the periodic probe.
const MAX_WATCHED_PROCESSES: usize = 8;
const CALLERS_SLACK: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Probes {
    /// When the latest began, and its answer. Callers that queue here share the next one.
    latest: Mutex<Option<(Instant, Option<ProbeResult>)>>,
    /// A caller's probe found what the checkups should see at once.
    pub alarm: Notify,
    /// Whether the next checkup is more than a probe interval away.
    pub is_patrolled: AtomicBool,
}

impl Supervised {
    /// Asks the daemon now. `None` means that it did not answer in time.
    async fn probe(&self, mount: MountId) -> Option<ProbeResult> {
        if self.awaits_sidecar() {
            return Some(ProbeResult::Alive(None));
        }
        let asked = Instant::now();
        let mut latest = self.probes.latest.lock().await;
        if let Some((_, answer)) = latest.as_ref().filter(|(began, _)| *began > asked) {
            return answer.clone();
        }
        let caller_may_unmount = self.read(|record| record.spec.is_service());
        let (began, job) =
            (Instant::now(), Job::Probe { target: self.paths().ok()?.target, mount, caller_may_unmount });
        let answer = self.node().keeper.timeout(self.node().settings.probe_timeout, self.ask(job)).await;
        // The agent's own trouble says nothing of the daemon.
        let answer = answer.map(|answer| {
            answer.unwrap_or_else(|error| ProbeResult::Obstructed(format!("it cannot be probed: {error:#}")))
        });
        *latest = Some((began, answer.clone()));
        answer
    }

    /// A caller's probe. One of a mount that is down, or known to hang, is `None` at once.
    pub(super) async fn probe_if_healthy(&self) -> Option<ProbeResult> {
        let is_healthy =
            |status: &UnitStatus| status.phase == Phase::Running && status.health != Health::Unresponsive;
        let probe =
            self.probe(self.read(|record| record.status.mount.filter(|_| is_healthy(&record.status)))?);
        // A probe waits for as long as the agent is held up, and a caller must not.
        let held_up = |_| {
            Some(ProbeResult::Obstructed("the agent cannot probe it now; see the agent's log".to_owned()))
        };
        timeout(self.node().settings.probe_timeout * 3 + CALLERS_SLACK, probe).await.unwrap_or_else(held_up)
    }

    pub(super) async fn supervise(self: &Arc<Self>, record: &Record) -> Result<Event> {
        // Whoever waits for the start gets its reply first.
        tokio::task::yield_now().await;
        let run = Run::of(self.node(), record)?;
        let steady = async {
            sleep(STEADY_AFTER).await;
            self.apply(Event::Steady);
            pending().await
        };
        let ended = async {
            let cause = run.ended().await;
            if record.spec.has_daemon() {
                return cause;
            }
            // A helper's mount may need none of its processes. Only a probe can tell.
            let _ = run.cgroup.kill();
            self.probes.alarm.notify_one();
            pending().await
        };
        let unmounted = async {
            let Some(mount) = record.status.mount else { return pending().await };
            self.node().mount_changes.until_unlisted(mount).await;
        };
        let service = record.spec.service.as_deref().filter(|_| !record.spec.mounts());
        let cause = tokio::select! {
            cause = ended, if service.is_none() => cause,
            Some(event) = OptionFuture::from(service.map(|service| self.tend_service(record, &run, service).boxed())) => {
                return Ok(event);
            }
            Some(cause) = OptionFuture::from(record.spec.sidecar().map(|_| self.tend_sidecar(record).boxed())) => cause?,
            Some(Err(error)) = OptionFuture::from(record.status.repair.as_ref().map(|_| self.repair_waiting(record).boxed())) => return Err(error),
            cause = self.checkups(record, &run) => cause,
            () = unmounted => Cause::Unmounted,
            () = steady, if record.status.failures > 0 => Cause::Unknown,
        };
        let is_lost = match (&cause, record.status.mount, record.target.clone()) {
            // An unmount makes a daemon leave quietly.
            (Cause::Exited(0) | Cause::Unknown, Some(mount), Some(target)) => {
                let located = self.ask::<Presence>(Job::Locate { target, mount }).boxed();
                let located = self.node().keeper.timeout(self.node().settings.probe_timeout, located).await;
                matches!(located, Some(Ok(Presence::Gone)))
            }
            _ => cause == Cause::Unmounted,
        };
        if is_lost {
            return Ok(Event::Ended(self.explain_lost_mount(record, &run).boxed().await));
        }
        Ok(Event::Ended(if run.has_begun() || cause != Cause::Unknown { cause } else { Cause::DeadMount }))
    }

    /// Returns only when the mount is lost.
    async fn checkups(self: &Arc<Self>, record: &Record, run: &Run<'_>) -> Cause {
        let interval = self.node().settings.probe_interval;
        let mut strain = Strain::default();
        let mut silent_since = None;
        // Units that were adopted together must not all be probed together.
        let mut share = record.id.fraction();
        let mut is_calm = record.status.health == Health::Ok;
        loop {
            let rounds =
                if is_calm && !self.awaits_sidecar() { self.supervisor.rounds_per_checkup() } else { 1 };
            let delay = interval.saturating_mul(rounds).mul_f64(std::mem::replace(&mut share, 1.0));
            self.probes.is_patrolled.store(rounds > 1, Relaxed);
            if rounds > 1 {
                self.supervisor.patrol_wanted.notify_one();
            }
            run.cgroup.set_oom_score(self.read(|now| now.limits).oom_score_adj(self.node().budget()));
            let was_patrolled = tokio::select! {
                () = sleep(delay) => rounds > 1,
                () = self.probes.alarm.notified() => false,
                () = any_exit(&run.cgroup), if record.status.mount.is_some() => false,
            };
            self.probes.is_patrolled.store(false, Relaxed);
            if self.awaits_sidecar() {
                continue;
            }
            let asked = Instant::now();
            let answer = match record.status.mount.filter(|_| !was_patrolled) {
                Some(mount) => self.probe(mount).boxed().await,
                None => Some(ProbeResult::Alive(None)),
            };
            silent_since = answer.is_none().then(|| silent_since.unwrap_or_else(Instant::now));
            self.apply(Event::Checked(match answer {
                Some(ProbeResult::Alive(_)) => {
                    strain.measure(&run.cgroup).map_or(Health::Ok, Health::Degraded)
                }
                Some(ProbeResult::Obstructed(why)) => Health::Degraded(why),
                Some(ProbeResult::Dead) => return run.explain_dead_mount().boxed().await,
                Some(ProbeResult::Gone) => return Cause::Unmounted,
                None => Health::Unresponsive,
            }));
            is_calm = strain.since.is_none()
                && asked.elapsed() < SLOW_PROBE
                && self.read(|now| now.status.health == Health::Ok);
            if let (Some(since), Some(limit)) = (silent_since, record.spec.restart.unresponsive_after)
                && since.elapsed() >= limit
                && record.status.mount.is_some_and(owes_an_answer)
            {
                return Cause::Unresponsive;
            }
        }
    }
}

/// A probe also hangs on the way to the mount, which is no fault of its daemon. Only FUSE can tell.
fn owes_an_answer(mount: MountId) -> bool {
    let waiting = Connection::open(mount.device).and_then(|connection| connection.waiting());
    waiting.map_or_else(|error| !is_shortage(&error), |waiting| waiting != Some(0))
}

/// A daemon under a wrapper can die with no sign but its own exit.
async fn any_exit(cgroup: &Cgroup) {
    let pids = cgroup.pids().unwrap_or_default();
    if !(2..=MAX_WATCHED_PROCESSES).contains(&pids.len()) {
        return pending().await;
    }
    let open = |pid| sys::register(cgroup.pidfd(pid)?, Interest::READABLE).ok();
    if let Some(processes) = pids.into_iter().map(open).collect::<Option<Vec<_>>>() {
        let _ = select_all(processes.iter().map(|process| Box::pin(process.readable()))).await;
    }
    // A unit whose processes come and go all the time must not be probed all the time.
    sleep(Duration::from_millis(200)).await;
}

/// Notices a unit that is held back by a limit for long.
#[derive(Default)]
struct Strain {
    periods: u64,
    throttled: u64,
    since: Option<Instant>,
}

impl Strain {
    fn measure(&mut self, cgroup: &Cgroup) -> Option<String> {
        let [periods, throttled] = cgroup.counters("cpu.stat", ["nr_periods", "nr_throttled"]).ok()?;
        let mostly_throttled =
            throttled.saturating_sub(self.throttled) * 2 > periods.saturating_sub(self.periods);
        (self.periods, self.throttled) = (periods, throttled);
        let strain = if mostly_throttled {
            Some("it is throttled at its CPU limit; raise the limit")
        } else {
            (cgroup.pressure("memory.pressure", "avg10") >= Some(MEMORY_STRAIN))
                .then_some("it keeps waiting for memory; raise its limit or the budget")
        };
        self.since = strain.map(|_| self.since.unwrap_or_else(Instant::now));
        strain.filter(|_| self.since.is_some_and(|since| since.elapsed() >= LONG_STRAIN)).map(str::to_owned)
    }
}
