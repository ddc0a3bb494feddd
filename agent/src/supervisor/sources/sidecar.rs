//! A mount whose daemon runs in a pod's sidecar.
//!
//! A container cannot be made without its volumes. So the first mount exists before its daemon, and calls on it wait.
//! After a crash they fail at once, until a sidecar asks for a new mount.

use crate::helper::{MountOutcome, ServeUntil, SidecarMount, jobs};
use crate::linux::fuse::{self, Connection};
use crate::linux::host;
use crate::supervisor::env::shortage::retry_in_shortage;
use crate::supervisor::record::Record;
use crate::supervisor::sync::lock;
use crate::supervisor::table::UnitTable;
use crate::supervisor::unit::Unit;
use crate::unit::{Bind, Cause, Event, Health, Phase, Refusal, Sidecar, Spec};
use anyhow::{Context, Result};
use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::{Instant, sleep};

pub(super) const FOLDER_FIELD: &str = "spec.sidecar.folder";
const WAITING: &str = "it waits for its sidecar to ask for the connection";
const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct SidecarSource {
    /// The FUSE connection of the first mount, until the sidecar asks for it.
    unclaimed: Mutex<Option<Arc<File>>>,
}

impl SidecarSource {
    /// A repair needs a daemon that answers, so every run but the first waits for one.
    pub(super) async fn start(&self, unit: &Unit, record: &Record) -> Result<Event> {
        let target = unit.target_paths()?.target;
        let device = retry_in_shortage(fuse::open_device).await?;
        let is_first = !record.status.served;
        let job = jobs::MountForSidecar { target: target.clone(), sidecar: resolved(record)?, is_first };
        let (mount, device) = match unit.ask_with(job, Some(device.as_fd())).await? {
            SidecarMount::New(mount) => (mount, Some(device)),
            SidecarMount::Existing(mount) => {
                // If a helper died after it had mounted, this is the mount's connection, and no one would serve it.
                drop(device);
                (mount, None)
            }
        };
        if is_first {
            self.set_unclaimed(unit, device);
            return Ok(Event::Ready(Some(mount)));
        }
        if let Some(device) = device {
            serve_socket(unit, record, Some(&device), ServeUntil::NextMount).await?;
        }
        Ok(match unit.ask(jobs::AwaitMount { target, finished: true, flags: record.forced_flags }).await? {
            MountOutcome::Alive(mount) => Event::Ready(Some(mount)),
            MountOutcome::Dead | MountOutcome::Missing => Event::Ended(Cause::DeadMount),
        })
    }

    /// Returns when the mount must be given up.
    pub(super) async fn watch(&self, unit: &Unit, record: &Record) -> Result<Event> {
        let unclaimed = lock(&self.unclaimed).clone();
        if let Some(device) = unclaimed {
            let why =
                host::check_static().map_or_else(|error| format!("{WAITING}; {error}"), |()| WAITING.into());
            unit.apply(Event::Checked(Health::Degraded(why)));
            tokio::select! {
                served = serve_socket(unit, record, Some(&device), ServeUntil::FirstMount) => served?,
                () = until_start_timeout(unit, record) => return Ok(Event::Ended(Cause::StartTimeout)),
            }
            // If the agent kept a copy of the connection, the callers of a dead daemon would hang.
            self.set_unclaimed(unit, None);
        }
        unit.probes().request_check();
        serve_socket(unit, record, None, ServeUntil::MountOrUnmount).await?;
        Ok(Event::Ended(Cause::DeadMount))
    }

    pub(super) fn set_unclaimed(&self, unit: &Unit, device: Option<File>) {
        unit.probes().set_awaits_daemon(device.is_some());
        *lock(&self.unclaimed) = device.map(Arc::new);
    }
}

/// Waits until a sidecar asks for a new mount.
pub(super) async fn await_return(unit: &Unit, record: &Record) {
    while serve_socket(unit, record, None, ServeUntil::NextMount).await.is_err() {
        sleep(RETRY_DELAY).await;
    }
}

/// Whether the unit waits for its sidecar to come back, with this bind in place. Repeating the bind must succeed
/// then: the pod needs its volume before any sidecar can start.
pub fn holds_bind_while_down(record: &Record, bind: &Bind) -> bool {
    let is_made = record.status.binds.iter().any(|bound| bound.is_made_for(bind));
    record.spec.sidecar().is_some() && record.status.phase == Phase::BackingOff && is_made
}

/// Refuses a new sidecar unit whose resolved `folder` is another's.
pub fn check_folder_is_free(units: &UnitTable, spec: &Spec, folder: Option<&Path>) -> Result<(), Refusal> {
    let has_folder = |other: &Record| {
        other.spec.sidecar().is_some() && other.source.as_deref() == folder && !other.status.is_over()
    };
    if spec.sidecar().is_some() && units.first(has_folder).is_some() {
        return Err(Refusal::invalid(FOLDER_FIELD, "another unit has its socket there; give each its own"));
    }
    Ok(())
}

async fn serve_socket(unit: &Unit, record: &Record, device: Option<&File>, until: ServeUntil) -> Result<()> {
    unit.ask_with(jobs::ServeSidecarSocket { sidecar: resolved(record)?, until }, device.map(AsFd::as_fd))
        .await
}

/// An image may take any time to pull, so the clock runs only while some process waits on the mount.
async fn until_start_timeout(unit: &Unit, record: &Record) {
    let waiting = || Connection::open(record.status.mount?.device).ok()?.waiting().ok()?;
    let mut idle_at = Instant::now();
    while idle_at.elapsed() < record.spec.start_timeout() {
        sleep(unit.env().settings().probe_interval).await;
        // The kernel's own first request is always waiting.
        if waiting().is_none_or(|requests| requests <= 1) {
            idle_at = Instant::now();
        }
    }
}

fn resolved(record: &Record) -> Result<Sidecar> {
    let (sidecar, folder) =
        record.spec.sidecar().zip(record.source.clone()).context("the unit has no sidecar")?;
    Ok(Sidecar { folder, options: sidecar.options.clone() })
}
