//! The periodic health check of a running unit.

use super::batch_probe::BatchProber;
use super::pressure::Pressure;
use super::probe::probe;
use crate::helper::{ProbeResult, SLOW_PROBE};
use crate::linux::fuse::Connection;
use crate::linux::shortage::is_shortage;
use crate::linux::{cgroup::Cgroup, sys};
use crate::supervisor::record::Record;
use crate::supervisor::runs::Run;
use crate::supervisor::unit::Unit;
use crate::unit::{Cause, Event, Health, MountId};
use futures_util::future::{FutureExt, select_all};
use std::future::pending;
use std::time::Duration;
use tokio::io::Interest;
use tokio::time::{Instant, sleep};

/// A wrapper and its daemon are a few processes. With more, only the periodic probe notices a death.
const MAX_WATCHED_PROCESSES: usize = 8;

/// Keeps the unit's health up to date. Returns only when its mount is dead, gone, or unresponsive for too long.
pub async fn monitor(unit: &Unit, record: &Record, run: &Run<'_>, batch_prober: &BatchProber) -> Cause {
    let probes = unit.probes();
    let mut pressure = Pressure::default();
    let mut silent_since = None;
    // The first delay is cut short, so that units which were adopted together are not all probed together.
    let mut share = record.id.fraction();
    let mut is_calm = record.status.health == Health::Ok;
    loop {
        let rounds = if is_calm && !probes.awaits_daemon() { batch_prober.rounds_per_check() } else { 1 };
        let interval = unit.env().settings().probe_interval.saturating_mul(rounds);
        let mut delay = interval.mul_f64(std::mem::replace(&mut share, 1.0));
        probes.set_batched(rounds > 1);
        if rounds > 1 {
            delay = batch_prober.align(delay);
            batch_prober.wake();
        }
        run.cgroup().set_oom_score(unit.read(|now| now.limits).oom_score_adj(unit.env().budget()));
        let was_batch_probed = tokio::select! {
            () = sleep(delay) => rounds > 1,
            () = probes.check_requested() => false,
            () = any_exit(run.cgroup()), if record.status.mount.is_some() => {
                if run.has_abandoned_connection(record).boxed().await {
                    return run.explain_dead_mount().boxed().await;
                }
                false
            }
        };
        probes.set_batched(false);
        if probes.awaits_daemon() {
            continue;
        }
        let asked = Instant::now();
        let result = match record.status.mount {
            Some(mount) if !was_batch_probed => probe(unit, mount).boxed().await,
            _ => ProbeResult::Alive(None),
        };
        let is_dead = result == ProbeResult::TimedOut && run.has_abandoned_connection(record).boxed().await;
        let result = if is_dead { ProbeResult::Dead } else { result };
        silent_since = (result == ProbeResult::TimedOut).then(|| silent_since.unwrap_or_else(Instant::now));
        unit.apply(Event::Checked(match result {
            ProbeResult::Alive(_) => {
                pressure.measure(run.cgroup()).map_or(Health::Ok, |why| Health::Degraded(why.to_owned()))
            }
            ProbeResult::Obstructed(why) => Health::Degraded(why),
            ProbeResult::Dead => return run.explain_dead_mount().boxed().await,
            ProbeResult::Gone => return Cause::Unmounted,
            ProbeResult::TimedOut => Health::Unresponsive,
        }));
        is_calm = !pressure.is_present()
            && asked.elapsed() < SLOW_PROBE
            && unit.read(|now| now.status.health == Health::Ok);
        if let (Some(since), Some(limit)) = (silent_since, record.spec.restart.unresponsive_after)
            && since.elapsed() >= limit
            && record.status.mount.is_some_and(has_waiting_request)
        {
            return Cause::Unresponsive;
        }
    }
}

/// A probe can also hang on the path to the mount, which is no fault of the daemon. FUSE tells the two apart.
fn has_waiting_request(mount: MountId) -> bool {
    let waiting = Connection::open(mount.device).and_then(|connection| connection.waiting());
    waiting.map_or_else(|error| !is_shortage(&error), |waiting| waiting != Some(0))
}

/// A daemon under a wrapper can die and leave its cgroup populated, so each process is watched.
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
