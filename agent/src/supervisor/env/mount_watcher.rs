//! Waits for the mount table to change. While no task waits, nothing here wakes.

use super::shortage;
use crate::linux::{mount_table, sys};
use crate::supervisor::sync::lock;
use crate::unit::MountId;
use anyhow::Result;
use futures_util::future::FutureExt;
use std::collections::HashSet;
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::io::Interest;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{Instant, sleep};

/// Changes of the mount table that come within this time share one scan.
const SCAN_DELAY: Duration = Duration::from_millis(100);

/// One watch on the mount table for all units.
#[derive(Default)]
pub struct MountWatcher {
    scans: watch::Sender<()>,
    /// Each sender is dropped when its mount has gone.
    waiters: Mutex<Vec<(MountId, oneshot::Sender<()>)>>,
    wanted: Notify,
}

impl MountWatcher {
    pub fn open() -> Arc<Self> {
        let changes = Arc::new(Self::default());
        let scanner = Arc::clone(&changes);
        tokio::spawn(async move {
            loop {
                scanner.wanted.notified().await;
                let scan = async {
                    while let Err(error) = scanner.scan_at_each_change().await {
                        shortage::pause(&error.context("cannot watch the mount table")).await;
                    }
                };
                tokio::select! {
                    () = scan => {}
                    () = scanner.scans.closed() => {}
                }
            }
        });
        changes
    }

    /// The receiver wakes after each scan. One scan comes soon, and one follows each change of the table.
    pub fn scans(&self) -> watch::Receiver<()> {
        self.wanted.notify_one();
        self.scans.subscribe()
    }

    pub async fn until_unmounted(&self, mount: MountId) {
        let (_scanning, (sender, dropped)) = (self.scans(), oneshot::channel());
        lock(&self.waiters).push((mount, sender));
        let _ = dropped.await;
    }

    async fn scan_at_each_change(&self) -> Result<()> {
        let table = sys::register(File::open(mount_table::OWN)?.into(), Interest::PRIORITY)?;
        let mut cost = Duration::ZERO;
        loop {
            // On a node with a huge and busy table, scans take a twentieth of the time at most.
            sleep(SCAN_DELAY.max(cost * 20).min(Duration::from_secs(5))).await;
            // What has happened meanwhile is covered by this scan.
            let _ = table
                .ready(Interest::PRIORITY)
                .now_or_never()
                .map(|ready| ready.map(|mut ready| ready.clear_ready()));
            let _ = self.wanted.notified().now_or_never();
            let began = Instant::now();
            self.scan()?;
            cost = began.elapsed();
            tokio::select! {
                ready = table.ready(Interest::PRIORITY) => ready?.clear_ready(),
                () = self.wanted.notified() => {}
            }
        }
    }

    /// Reads the whole table only if the kernel cannot be asked about a single mount.
    fn scan(&self) -> Result<()> {
        let (mut waiters, mut unknown) = (lock(&self.waiters), HashSet::new());
        waiters.retain(|(mount, waiter)| {
            let look_it_up = || {
                unknown.insert((mount.id, mount.device));
                true
            };
            !waiter.is_closed() && mount.unique.and_then(sys::is_mounted).unwrap_or_else(look_it_up)
        });
        if !unknown.is_empty() {
            mount_table::read()?.iter().for_each(|entry| _ = unknown.remove(&(entry.id, entry.device)));
            waiters.retain(|(mount, _)| !unknown.contains(&(mount.id, mount.device)));
        }
        self.scans.send_replace(());
        Ok(())
    }
}
