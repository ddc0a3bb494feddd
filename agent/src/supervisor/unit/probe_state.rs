//! What the health monitor, the batch prober and callers share about the probes of one mount.

use crate::helper::ProbeResult;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tokio::sync::{Mutex, Notify};
use tokio::time::Instant;

#[derive(Default)]
pub struct ProbeState {
    latest: Mutex<Option<LatestProbe>>,
    check_request: Notify,
    is_batched: AtomicBool,
    awaits_daemon: AtomicBool,
}

struct LatestProbe {
    began: Instant,
    result: ProbeResult,
}

impl ProbeState {
    /// Runs one probe at a time. Callers that queue behind a probe share the result of the next one.
    pub async fn share(&self, probe: impl Future<Output = ProbeResult>) -> ProbeResult {
        let asked = Instant::now();
        let mut latest = self.latest.lock().await;
        if let Some(latest) = latest.as_ref().filter(|latest| latest.began > asked) {
            return latest.result.clone();
        }
        let began = Instant::now();
        latest.insert(LatestProbe { began, result: probe.await }).result.clone()
    }

    /// Has the health monitor check the unit now.
    pub fn request_check(&self) {
        self.check_request.notify_one();
    }

    pub async fn check_requested(&self) {
        self.check_request.notified().await;
    }

    /// Whether the health monitor leaves the mount to the batch prober.
    pub fn is_batched(&self) -> bool {
        self.is_batched.load(Relaxed)
    }

    pub fn set_batched(&self, is_batched: bool) {
        self.is_batched.store(is_batched, Relaxed);
    }

    /// Whether no daemon has the mount's connection yet, so that any request to the mount would wait.
    pub fn awaits_daemon(&self) -> bool {
        self.awaits_daemon.load(Relaxed)
    }

    pub fn set_awaits_daemon(&self, awaits_daemon: bool) {
        self.awaits_daemon.store(awaits_daemon, Relaxed);
    }
}
