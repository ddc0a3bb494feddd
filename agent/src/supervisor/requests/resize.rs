//! The request that changes a unit's limits while its daemon runs.

use super::admission::{await_reservation, check_growth};
use crate::helper::jobs;
use crate::linux::{cgroup::Cgroup, limits::set_cpu_weight};
use crate::supervisor::handle::Supervisor;
use crate::supervisor::record::Record;
use crate::supervisor::sync::uncancelled;
use crate::supervisor::unit::Unit;
use crate::unit::quantity::show_bytes;
use crate::unit::{Code, Key, Limits, Refusal, Resources};
use anyhow::Result;
use std::sync::Arc;

pub async fn set_limits(
    supervisor: &Arc<Supervisor>,
    key: &Key,
    change: Resources,
) -> Result<Record, Refusal> {
    let unit = supervisor.units().require(key)?;
    let supervisor = Arc::clone(supervisor);
    uncancelled(async move { resize(&supervisor, &unit, &change).await.map(|()| unit.record()) }).await
}

async fn resize(supervisor: &Supervisor, unit: &Unit, change: &Resources) -> Result<(), Refusal> {
    let _lock = unit.lock_limits().await;
    let (old, limits) = loop {
        let old = unit.record();
        let limits = check_change(&old, change)?;
        let more = limits.memory_request.saturating_sub(old.limits.memory_request);
        check_growth(supervisor, &old.key.owner, more)?;
        if !await_reservation(supervisor, more).await? {
            break (old, limits);
        }
    };
    // The record is changed first, so that a run which begins meanwhile has the new limits too.
    unit.edit(|record| {
        record.limits = limits;
        if change.cpu_request.is_some() {
            Arc::make_mut(&mut record.spec).set_cpu_weight(None);
        }
    })?;
    supervisor.units().publish_requests();
    let Some(cgroup) = old.cgroup.filter(Cgroup::exists) else { return Ok(()) };
    match enforce(unit, &cgroup, limits, change).await {
        Err(error) if cgroup.exists() => {
            unit.edit(|record| {
                record.limits = old.limits;
                Arc::make_mut(&mut record.spec).set_cpu_weight(old.spec.cpu_weight());
            })?;
            supervisor.units().publish_requests();
            let _ = enforce(unit, &cgroup, old.limits, change).await;
            Err(Code::FailedPrecondition.because(format!("{error:#}")))
        }
        _ => Ok(()),
    }
}

async fn enforce(unit: &Unit, cgroup: &Cgroup, limits: Limits, change: &Resources) -> Result<()> {
    unit.ask(jobs::SetLimits { cgroup: cgroup.clone(), limits }).await?;
    if let Some(weight) = unit.read(|record| record.spec.cpu_weight()) {
        set_cpu_weight(cgroup, weight)?;
    }
    cgroup.set_oom_score(limits.oom_score_adj(unit.env().budget()));
    if change.open_files_limit.is_some() {
        cgroup.set_open_files_limit(limits.open_files_limit)?;
    }
    Ok(())
}

fn check_change(record: &Record, change: &Resources) -> Result<Limits, Refusal> {
    let name = &record.key.name;
    let limits = record.limits.changed_by(change);
    if record.spec.program().is_none() {
        return Err(Refusal::invalid("name", format!("{name} has no program, and so no limits")));
    }
    Resources::from(limits).check("resources.")?;
    if record.status.is_over() {
        return Err(
            Code::FailedPrecondition.because(format!("{name} has ended; start it with the new limits"))
        );
    }
    // The kernel would meet a limit below the unreclaimable memory by killing the daemon.
    let unreclaimable = |cgroup: &Cgroup| cgroup.counters("memory.stat", ["anon", "shmem", "kernel"]);
    let held = record.cgroup.as_ref().map(unreclaimable).transpose()?.into_iter().flatten().sum();
    if limits.memory_limit < record.limits.memory_limit.min(held) {
        let why = format!("{name} holds {} of memory; ask for more than that", show_bytes(held));
        return Err(Code::FailedPrecondition.because(why));
    }
    Ok(limits)
}
