//! Looks at a list of waiters after each change of the mount table. While no task waits, nothing here wakes.

use super::shortage;
use crate::linux::{mount_table, sys};
use crate::supervisor::sync::lock;
use anyhow::Result;
use futures_util::future::FutureExt;
use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::io::Interest;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{Instant, sleep};

/// What each task waits for. Dropping its sender wakes it.
pub type Waiters<T> = Vec<(T, oneshot::Sender<()>)>;

pub struct TableScanner<T> {
    /// Removes the waiters whose wait is over.
    scan: fn(&mut Waiters<T>) -> Result<()>,
    /// The least and the most time from a change to its scan. Changes within that time share one scan.
    delay: Range<Duration>,
    scans: watch::Sender<()>,
    waiters: Mutex<Waiters<T>>,
    wanted: Notify,
}

impl<T: Send + 'static> TableScanner<T> {
    pub fn start(delay: Range<Duration>, scan: fn(&mut Waiters<T>) -> Result<()>) -> Arc<Self> {
        let (scans, waiters, wanted) = Default::default();
        let scanner = Arc::new(Self { scan, delay, scans, waiters, wanted });
        tokio::spawn(Arc::clone(&scanner).run());
        scanner
    }

    /// The receiver wakes after each scan. One scan comes soon, and one follows each change of the table.
    pub fn scans(&self) -> watch::Receiver<()> {
        self.wanted.notify_one();
        self.scans.subscribe()
    }

    pub async fn wait(&self, subject: T) {
        let (_scanning, (sender, dropped)) = (self.scans(), oneshot::channel());
        lock(&self.waiters).push((subject, sender));
        let _ = dropped.await;
    }

    async fn run(self: Arc<Self>) {
        loop {
            self.wanted.notified().await;
            let scan = async {
                while let Err(error) = self.scan_at_each_change().await {
                    shortage::pause(&error.context("cannot watch the mount table")).await;
                }
            };
            tokio::select! {
                () = scan => {}
                () = self.scans.closed() => {}
            }
        }
    }

    async fn scan_at_each_change(&self) -> Result<()> {
        let table = sys::register(File::open(mount_table::OWN)?.into(), Interest::PRIORITY)?;
        let mut rested = Instant::now();
        loop {
            let delay = rested.duration_since(Instant::now()).clamp(self.delay.start, self.delay.end);
            if !delay.is_zero() {
                sleep(delay).await;
            }
            // What has happened meanwhile is covered by this scan.
            let _ = table
                .ready(Interest::PRIORITY)
                .now_or_never()
                .map(|ready| ready.map(|mut ready| ready.clear_ready()));
            let _ = self.wanted.notified().now_or_never();
            let began = Instant::now();
            self.scan()?;
            // On a node with a huge and busy table, scans take a twentieth of the time at most.
            rested = began + began.elapsed() * 20;
            tokio::select! {
                ready = table.ready(Interest::PRIORITY) => ready?.clear_ready(),
                () = self.wanted.notified() => {}
            }
        }
    }

    fn scan(&self) -> Result<()> {
        let mut waiters = lock(&self.waiters);
        waiters.retain(|(_, waiter)| !waiter.is_closed());
        (self.scan)(&mut waiters)?;
        self.scans.send_replace(());
        Ok(())
    }
}
