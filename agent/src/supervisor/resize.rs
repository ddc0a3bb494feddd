//! Changing a unit's limits under its running daemon.

use super::{Record, Supervisor, uncancelled};
use crate::helper::Job;
use crate::linux::{cgroup::Cgroup, limits::set_cpu_weight};
use crate::unit::quantity::show_bytes;
use crate::unit::{Code, Key, Limits, Refusal, Resources};
use std::sync::Arc;

impl Supervisor {
    pub async fn set_limits(self: &Arc<Self>, key: &Key, change: Resources) -> Result<Record, Refusal> {
        let (this, unit) = (Arc::clone(self), self.require(key)?);
        uncancelled(async move {
            let _turn = unit.resizing.lock().await;
            let old = unit.record();
            let limits = this.admit_change(&old, &change)?;
            // The record goes first, so that a run which begins meanwhile has the new limits too.
            unit.edit(|record| {
                record.limits = limits;
                if change.cpu_request.is_some() {
                    Arc::make_mut(&mut record.spec)
                        .service
                        .iter_mut()
                        .for_each(|service| service.cpu_weight = None);
                }
            })?;
            let Some(cgroup) = old.cgroup.filter(Cgroup::exists) else { return Ok(unit.record()) };
            let enforce = async |limits| {
                unit.ask::<()>(Job::SetLimits { cgroup: cgroup.clone(), limits }).await?;
                let weight = unit.read(|record| record.spec.service.as_ref()?.cpu_weight);
                weight.map_or(Ok(()), |weight| set_cpu_weight(&cgroup, weight))?;
                cgroup.set_oom_score(limits.oom_score_adj(this.node.budget()));
                change
                    .open_files_limit
                    .map_or(Ok(()), |_| cgroup.set_open_files_limit(limits.open_files_limit))
            };
            match enforce(limits).await {
                Err(error) if cgroup.exists() => {
                    unit.edit(|record| {
                        record.limits = old.limits;
                        if let Some(service) = &old.spec.service {
                            Arc::make_mut(&mut record.spec).service = Some(service.clone());
                        }
                    })?;
                    let _ = enforce(old.limits).await;
                    Err(Code::FailedPrecondition.because(format!("{error:#}")))
                }
                _ => Ok(unit.record()),
            }
        })
        .await
    }

    fn admit_change(&self, unit: &Record, change: &Resources) -> Result<Limits, Refusal> {
        let (name, limits) = (&unit.key.name, unit.limits.changed_by(change));
        if unit.spec.program().is_none() {
            return Err(Refusal::invalid("name", format!("{name} has no program, and so no limits")));
        }
        Resources::from(limits).check("resources.")?;
        if unit.status.is_over() {
            return Err(
                Code::FailedPrecondition.because(format!("{name} has ended; start it with the new limits"))
            );
        }
        // The kernel would meet such a limit by killing the daemon.
        let held = |cgroup: &Cgroup| cgroup.counters("memory.stat", ["anon", "shmem", "kernel"]);
        let held = unit.cgroup.as_ref().map(held).transpose()?.into_iter().flatten().sum();
        if limits.memory_limit < unit.limits.memory_limit.min(held) {
            return Err(Code::FailedPrecondition
                .because(format!("{name} holds {} of memory; ask for more than that", show_bytes(held))));
        }
        self.check_budget(&unit.key.owner, limits.memory_request.saturating_sub(unit.limits.memory_request))?;
        Ok(limits)
    }
}
