//! Probes one unit's mount, in a helper of its own.

use crate::helper::{ProbeResult, jobs};
use crate::supervisor::record::Record;
use crate::supervisor::unit::Unit;
use crate::unit::MountId;
use std::time::Duration;
use tokio::time::timeout;

const CALLERS_SLACK: Duration = Duration::from_secs(3);

pub async fn probe(unit: &Unit, mount: MountId) -> ProbeResult {
    if unit.probes().awaits_daemon() {
        return ProbeResult::Alive(None);
    }
    let probe = async {
        let Ok(paths) = unit.target_paths() else { return ProbeResult::TimedOut };
        let caller_may_unmount = unit.read(|record| record.spec.caller_may_unmount());
        let result = unit.ask(jobs::Probe { target: paths.target, mount, caller_may_unmount });
        match unit.env().keeper().fair_timeout(unit.env().settings().probe_timeout, result).await {
            Some(Ok(result)) => result,
            // The agent's own trouble says nothing about the daemon.
            Some(Err(error)) => ProbeResult::Obstructed(format!("it cannot be probed: {error:#}")),
            None => ProbeResult::TimedOut,
        }
    };
    unit.probes().share(probe).await
}

/// Returns `TimedOut` at once if the mount is down, or is known to hang.
pub async fn probe_for_caller(unit: &Unit) -> ProbeResult {
    let Some(mount) = unit.read(Record::responsive_mount) else { return ProbeResult::TimedOut };
    // A probe waits for as long as the agent is held up, and a caller must not.
    let held_up =
        |_| ProbeResult::Obstructed("the agent cannot probe it now; see the agent's log".to_owned());
    timeout(unit.env().settings().probe_timeout * 3 + CALLERS_SLACK, probe(unit, mount))
        .await
        .unwrap_or_else(held_up)
}
