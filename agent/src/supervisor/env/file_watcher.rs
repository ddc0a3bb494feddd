//! Waits for files to change. While no task waits, nothing here wakes.

use crate::linux::{files, sys};
use crate::supervisor::sync::lock;
use anyhow::Result;
use futures_util::future::select_all;
use rustix::fs::inotify;
use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::io::{Interest, unix::AsyncFd};
use tokio::sync::watch;
use tokio::time::sleep;

/// How often a file is looked at when inotify cannot watch it.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// One inotify instance for all units.
pub struct FileWatcher {
    inotify: AsyncFd<OwnedFd>,
    watches: Mutex<HashMap<i32, watch::Sender<()>>>,
}

pub struct Subscription {
    source: Arc<FileWatcher>,
    watches: Vec<(i32, watch::Receiver<()>)>,
    polls: bool,
}

impl FileWatcher {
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
