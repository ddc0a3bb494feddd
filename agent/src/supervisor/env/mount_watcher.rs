//! Waits for mounts to come and go. It asks no daemon.

use super::table_scanner::{TableScanner, Waiters};
use crate::linux::mount::PathFd;
use crate::linux::{mount_table, sys};
use crate::unit::MountId;
use anyhow::Result;
use rustix::io::Errno;
use std::collections::HashSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;

/// A caller waits for a start.
const ARRIVAL_DELAY: Range<Duration> = Duration::ZERO..Duration::from_millis(250);
const DEPARTURE_DELAY: Range<Duration> = Duration::from_millis(100)..Duration::from_secs(5);

pub struct MountWatcher {
    arrivals: Arc<TableScanner<Vec<PathBuf>>>,
    departures: Arc<TableScanner<MountId>>,
}

impl MountWatcher {
    pub fn open() -> Self {
        Self {
            arrivals: TableScanner::start(ARRIVAL_DELAY, keep_bare),
            departures: TableScanner::start(DEPARTURE_DELAY, keep_mounted),
        }
    }

    /// The receiver wakes soon, and after each change of the mount table.
    pub fn scans(&self) -> watch::Receiver<()> {
        self.departures.scans()
    }

    /// Returns once one of the targets may have a mount, which only a helper can confirm. Without this, each start
    /// would hold a helper that wakes at every other start's mount.
    pub async fn while_bare(&self, targets: Vec<PathBuf>) {
        self.arrivals.wait(targets).await;
    }

    pub async fn until_unmounted(&self, mount: MountId) {
        self.departures.wait(mount).await;
    }
}

fn keep_bare(waiters: &mut Waiters<Vec<PathBuf>>) -> Result<()> {
    waiters.retain(|(targets, _)| targets.iter().all(|target| is_surely_bare(target)));
    Ok(())
}

fn is_surely_bare(target: &Path) -> bool {
    PathFd::open_cached(target)
        .map_or_else(|error| error == Errno::NOENT, |opened| opened.is_bare_directory())
}

/// Reads the whole table only if the kernel cannot be asked about a single mount.
fn keep_mounted(waiters: &mut Waiters<MountId>) -> Result<()> {
    let mut unknown = HashSet::new();
    waiters.retain(|(mount, _)| {
        mount.unique.and_then(sys::is_mounted).unwrap_or_else(|| {
            unknown.insert((mount.id, mount.device));
            true
        })
    });
    if !unknown.is_empty() {
        mount_table::read()?.iter().for_each(|entry| _ = unknown.remove(&(entry.id, entry.device)));
        waiters.retain(|(mount, _)| !unknown.contains(&(mount.id, mount.device)));
    }
    Ok(())
}
