//! Waiting for files and for the mount table to change. With no one waiting, nothing here wakes.

use super::{lock, shortage};
use crate::linux::{files, mount_table, sys};
use crate::unit::MountId;
use anyhow::Result;
use futures_util::future::{FutureExt, select_all};
use rustix::fs::inotify;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::io::{Interest, unix::AsyncFd};
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{Instant, sleep};

/// How often a file is looked at when inotify cannot watch it.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Changes of the mount table that come within this time share one scan.
const SCAN_DELAY: Duration = Duration::from_millis(100);

/// One inotify instance for all units.
pub struct FileChanges {
    inotify: AsyncFd<OwnedFd>,
    watches: Mutex<HashMap<i32, watch::Sender<()>>>,
}

pub struct Subscription {
    source: Arc<FileChanges>,
    watches: Vec<(i32, watch::Receiver<()>)>,
    polls: bool,
}

impl FileChanges {
    pub fn open() -> Result<Arc<Self>> {
        let inotify = files::open_inotify()?;
        let changes = Arc::new(Self {
            inotify: sys::register(inotify, Interest::READABLE)?,
            watches: Mutex::default(),
        });
        tokio::spawn(Arc::clone(&changes).dispatch());
        Ok(changes)
    }

    /// Subscribe first and read the files afterwards, so that no change falls in between.
    pub fn subscribe(self: &Arc<Self>, files: &[PathBuf]) -> Subscription {
        let watch = |file| {
            let id = inotify::add_watch(&self.inotify, file, inotify::WatchFlags::MODIFY).ok()?;
            Some((id, lock(&self.watches).entry(id).or_default().subscribe()))
        };
        let watches: Vec<_> = files.iter().filter_map(watch).collect();
        Subscription {
            source: Arc::clone(self),
            polls: watches.is_empty() || watches.len() < files.len(),
            watches,
        }
    }

    async fn dispatch(self: Arc<Self>) {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        while let Ok(mut ready) = self.inotify.readable().await {
            let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
            loop {
                let Ok(event) = events.next() else { break ready.clear_ready() };
                let watches = lock(&self.watches);
                if event.events().contains(inotify::ReadFlags::QUEUE_OVERFLOW) {
                    watches.values().for_each(|watch| watch.send_replace(()));
                } else if let Some(watch) = watches.get(&event.wd()) {
                    watch.send_replace(());
                }
                if events.is_buffer_empty() {
                    break;
                }
            }
            // A flood of logs must not keep the other tasks waiting.
            tokio::task::yield_now().await;
        }
    }
}

impl Subscription {
    pub async fn changed(&mut self) {
        if self.polls {
            return sleep(POLL_INTERVAL).await;
        }
        let _ = select_all(self.watches.iter_mut().map(|(_, watch)| Box::pin(watch.changed()))).await;
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut watches = lock(&self.source.watches);
        for (id, receiver) in self.watches.drain(..) {
            drop(receiver);
            if watches.get(&id).is_some_and(watch::Sender::is_closed) {
                watches.remove(&id);
                let _ = inotify::remove_watch(&self.source.inotify, id);
            }
        }
    }
}

/// One watch on the mount table for all units.
#[derive(Default)]
pub struct MountChanges {
    scans: watch::Sender<()>,
    /// Each sender is dropped when its mount has gone.
    waiters: Mutex<Vec<(MountId, oneshot::Sender<()>)>>,
    wanted: Notify,
}

impl MountChanges {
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

    /// Changes at each scan, of which one comes soon and then one after each change of the table.
    pub fn scans(&self) -> watch::Receiver<()> {
        self.wanted.notify_one();
        self.scans.subscribe()
    }

    pub async fn until_unlisted(&self, mount: MountId) {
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

    /// Where the kernel can be asked for one mount, the others on the node cost nothing.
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
