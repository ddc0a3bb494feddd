//! A mount whose daemon runs in a pod's sidecar.
//!
//! Containers cannot be made without their volumes, so the first mount is there before its daemon, and
//! calls on it wait. After a crash they fail at once, until a sidecar asks for a fresh mount.

use super::shortage::outlast;
use super::supervised::Supervised;
use super::{Record, lock};
use crate::helper::{Awaited, Job, ProbeResult};
use crate::linux::fuse::{self, Connection};
use crate::unit::{Cause, Event, Health, MountId, Sidecar};
use anyhow::{Context, Result};
use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use tokio::time::{Instant, sleep};

const WAITING: &str = "it waits for its sidecar to ask for the connection";

impl Supervised {
    pub(super) fn awaits_sidecar(&self) -> bool {
        lock(&self.unserved).is_some()
    }

    /// `Starting`. Repair needs a daemon that answers, so a later run waits for one.
    pub(super) async fn mount_for_sidecar(&self, record: &Record) -> Result<Event> {
        let (target, device) = (self.paths()?.target, outlast(fuse::open_device).await?);
        let job = Job::MountForSidecar {
            target: target.clone(),
            sidecar: resolved(record)?,
            is_first: !record.status.served,
        };
        let (mount, is_ours): (MountId, bool) = self.ask_with(job, Some(device.as_fd())).await?;
        if !record.status.served {
            *lock(&self.unserved) = is_ours.then(|| Arc::new(device));
            return Ok(Event::Ready(Some(mount)));
        }
        if is_ours {
            self.greet(record, Some(&device), Awaited::Return).await?;
        }
        drop(device);
        Ok(match self.ask(Job::AwaitMount { target, finished: true, flags: record.forced_flags }).await? {
            Some((mount, ProbeResult::Alive(_))) => Event::Ready(Some(mount)),
            _ => Event::Ended(Cause::DeadMount),
        })
    }

    /// `Running`. Returns when the mount is to be given up.
    pub(super) async fn tend_sidecar(self: &Arc<Self>, record: &Record) -> Result<Cause> {
        let unserved = lock(&self.unserved).clone();
        if let Some(device) = unserved {
            self.apply(Event::Checked(Health::Degraded(WAITING.to_owned())));
            tokio::select! {
                greeted = self.greet(record, Some(&device), Awaited::First) => greeted?,
                () = self.until_kept_waiting(record) => return Ok(Cause::StartTimeout),
            }
            // With a copy left open, the callers of a dead daemon would hang.
            lock(&self.unserved).take();
            self.probes.alarm.notify_one();
        }
        self.greet(record, None, Awaited::End).await.map(|()| Cause::DeadMount)
    }

    pub(super) async fn greet(&self, record: &Record, device: Option<&File>, awaited: Awaited) -> Result<()> {
        self.ask_with(Job::Greet { sidecar: resolved(record)?, awaited }, device.map(AsFd::as_fd)).await
    }

    /// An image may take any time to pull, so the clock runs only while some process waits on the mount.
    async fn until_kept_waiting(&self, record: &Record) {
        let waiting = || Connection::open(record.status.mount?.device).ok()?.waiting().ok()?;
        let mut free_at = Instant::now();
        while free_at.elapsed() < record.spec.start_timeout() {
            sleep(self.node().settings.probe_interval).await;
            // The kernel's own first request is always there.
            if waiting().is_none_or(|requests| requests <= 1) {
                free_at = Instant::now();
            }
        }
    }
}

fn resolved(record: &Record) -> Result<Sidecar> {
    let (sidecar, folder) =
        record.spec.sidecar().zip(record.source.clone()).context("the unit has no sidecar")?;
    Ok(Sidecar { folder, options: sidecar.options.clone() })
}
