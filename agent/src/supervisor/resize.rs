//! Changing a unit's limits under its running daemon.

use super::{Record, Supervisor, uncancelled};
use crate::helper::Job;
use crate::unit::quantity::show_bytes;
use crate::unit::{Code, Key, Refusal, Resources};

impl Supervisor {
    pub async fn set_limits(&self, key: &Key, change: Resources) -> Result<Record, Refusal> {
        let unit = self.require(key)?;
        let (old, name) = (unit.record(), &key.name);
        if old.spec.program().is_none() {
            return Err(Refusal::invalid("name", format!("{name} has no program, and so no limits")));
        }
        let limits = old.limits.changed_by(&change);
        Resources::from(limits).check("resources.")?;
        if old.life.is_over() {
            return Err(
                Code::FailedPrecondition.because(format!("{name} has ended; start it with the new limits"))
            );
        }
        // The kernel would meet such a limit by killing the daemon.
        let held = old.cgroup.as_ref().map_or(0, |cgroup| {
            ["anon", "shmem", "kernel"].map(|kind| cgroup.counter("memory.stat", kind)).iter().sum()
        });
        if limits.memory_limit < old.limits.memory_limit.min(held) {
            return Err(Code::FailedPrecondition
                .because(format!("{name} holds {} of memory; ask for more than that", show_bytes(held))));
        }
        self.check_budget(&key.owner, limits.memory_request.saturating_sub(old.limits.memory_request))?;

        // The record goes first, so that a run which begins meanwhile has the new limits too.
        unit.edit(|record| record.limits = limits)?;
        uncancelled(async move {
            if let Some(cgroup) = old.cgroup.filter(|cgroup| cgroup.is_populated()) {
                let enforce = async |limits| {
                    unit.ask::<()>(Job::SetLimits { cgroup: cgroup.clone(), limits }).await?;
                    cgroup.set_oom_score(limits.oom_score_adj(unit.node().budget()));
                    change
                        .open_files_limit
                        .map_or(Ok(()), |_| cgroup.set_open_files_limit(limits.open_files_limit))
                };
                if let Err(error) = enforce(limits).await
                    && cgroup.is_populated()
                {
                    unit.edit(|record| record.limits = old.limits)?;
                    let _ = enforce(old.limits).await;
                    return Err(Code::FailedPrecondition.because(format!("{error:#}")));
                }
            }
            Ok(unit.record())
        })
        .await
    }
}
