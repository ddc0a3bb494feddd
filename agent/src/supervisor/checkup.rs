//! Watching over a ready unit until its run ends: probes, signs of strain, and the true reason.

use super::Record;
use super::run::Run;
use super::supervised::Supervised;
use crate::helper::{Answer, Job, Presence};
use crate::linux::{cgroup::Cgroup, sys};
use crate::unit::{Cause, Event, Health, MountId, STEADY_AFTER};
use anyhow::Result;
use futures_util::future::select_all;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::Interest;
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep, timeout};

/// Strain is reported once it has lasted this long.
const LONG_STRAIN: Duration = Duration::from_secs(10);
/// The percentage of time spent waiting for memory that counts as strain.
const MEMORY_STRAIN: f64 = 20.0;
/// A wrapper and its daemon are a few processes; more are left to the periodic probe.
const MAX_WATCHED_PROCESSES: usize = 8;

#[derive(Default)]
pub struct Probes {
    /// When the latest began, and its answer. Callers that queue here share the next one.
    latest: Mutex<Option<(Instant, Option<Answer>)>>,
    /// A caller's probe found what the checkups should see at once.
    pub alarm: Notify,
}

impl Supervised {
    /// Asks the daemon now. `None` means that it did not answer in time.
    pub(super) async fn probe(&self, mount: MountId) -> Option<Answer> {
        let asked = Instant::now();
        let mut latest = self.probes.latest.lock().await;
        if let Some((_, answer)) = latest.filter(|(began, _)| *began > asked) {
            return answer;
        }
        let (began, job) = (Instant::now(), Job::Probe { target: self.site().ok()?.target, mount });
        let answer = timeout(self.node().settings.probe_timeout, self.ask(job))
            .await
            .ok()
            .and_then(|answer| answer.inspect_err(|error| tracing::error!("cannot probe: {error:#}")).ok());
        *latest = Some((began, answer));
        answer
    }

    pub(super) async fn supervise(self: &Arc<Self>, record: &Record) -> Result<Cause> {
        let run = Run::of(self.node(), record)?;
        let steady = async {
            sleep(STEADY_AFTER).await;
            self.apply(Event::Steady);
            pending().await
        };
        let unmounted = async {
            let Some(mount) = record.life.mount else { return pending().await };
            self.node().mount_changes.until_unlisted(mount).await;
        };
        let cause = tokio::select! {
            cause = run.ended() => cause,
            cause = self.checkups(record, &run) => cause,
            () = unmounted => run.explain_lost_mount().await,
            () = steady, if record.life.failures > 0 => Cause::Unknown,
        };
        // An unmount from outside makes a daemon leave quietly. One that crashes may unmount as it goes.
        if let (Some(mount), Some(target), Cause::Exited(0) | Cause::Unknown) =
            (record.life.mount, record.target.clone(), &cause)
        {
            let located =
                timeout(self.node().settings.probe_timeout, self.ask(Job::Locate { target, mount })).await;
            if matches!(located, Ok(Ok(Presence::Gone))) {
                return Ok(Cause::Unmounted);
            }
        }
        Ok(cause)
    }

    /// Returns only when the mount is lost.
    async fn checkups(self: &Arc<Self>, record: &Record, run: &Run<'_>) -> Cause {
        let interval = self.node().settings.probe_interval;
        let mut strain = Strain::default();
        let mut silent_since = None;
        // Units that were adopted together must not all be probed together.
        let mut delay = interval.mul_f64(record.id.fraction());
        loop {
            run.cgroup.hold_oom_score(record.limits.oom_score_adj(self.node().budget()));
            tokio::select! {
                () = sleep(delay) => {}
                () = self.probes.alarm.notified() => {}
                () = any_exit(&run.cgroup), if record.life.mount.is_some() => {}
            }
            delay = interval;
            let answer = match record.life.mount {
                Some(mount) => self.probe(mount).await,
                None => Some(Answer::Alive),
            };
            let health = match answer {
                Some(Answer::Alive) => strain.measure(&run.cgroup).map_or(Health::Ok, Health::Degraded),
                Some(Answer::Hidden) => {
                    Health::Degraded("another mount hides it; unmount that one".to_owned())
                }
                Some(Answer::Dead) => return run.explain_dead_mount().await,
                Some(Answer::Gone) => return run.explain_lost_mount().await,
                None => Health::Unresponsive,
            };
            silent_since = answer.is_none().then(|| silent_since.unwrap_or_else(Instant::now));
            self.apply(Event::Checked(health));
            if let (Some(since), Some(limit)) = (silent_since, record.spec.restart.unresponsive_after)
                && since.elapsed() >= limit
            {
                return Cause::Unresponsive;
            }
        }
    }
}

/// A daemon under a wrapper can die with no sign but its own exit.
async fn any_exit(cgroup: &Cgroup) {
    let pids = cgroup.pids();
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
        let [periods, throttled] =
            ["nr_periods", "nr_throttled"].map(|name| cgroup.counter("cpu.stat", name));
        let mostly_throttled =
            throttled.saturating_sub(self.throttled) * 2 > periods.saturating_sub(self.periods);
        (self.periods, self.throttled) = (periods, throttled);
        let strain = if mostly_throttled {
            Some("it is throttled at its CPU limit; raise the limit")
        } else {
            (cgroup.memory_pressure() >= MEMORY_STRAIN)
                .then_some("it keeps waiting for memory; raise its limit or the budget")
        };
        self.since = strain.map(|_| self.since.unwrap_or_else(Instant::now));
        strain.filter(|_| self.since.is_some_and(|since| since.elapsed() >= LONG_STRAIN)).map(str::to_owned)
    }
}
