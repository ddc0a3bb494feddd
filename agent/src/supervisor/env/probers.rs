//! The idle probers: helpers that have finished a probe, and spare the next one a fork.
//!
//! A prober that hangs is abandoned like any other helper, and never comes back here.

use super::keeper_connection::Channel;
use crate::supervisor::sync::lock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// Probes that overlap leave several probers. All but one end after this time.
const SPARE_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Probers {
    idle: Mutex<Vec<Channel>>,
    are_wanted: AtomicBool,
}

impl Probers {
    pub fn take(&self) -> Option<Channel> {
        lock(&self.idle).pop()
    }

    pub fn put(self: &Arc<Self>, prober: Channel) {
        let mut idle = lock(&self.idle);
        idle.extend(self.are_wanted.load(Relaxed).then_some(prober));
        if idle.len() == 2 {
            let probers = Arc::clone(self);
            tokio::spawn(async move {
                tokio::time::sleep(SPARE_TIME).await;
                lock(&probers.idle).truncate(1);
            });
        }
    }

    pub fn set_wanted(&self, are_wanted: bool) {
        self.are_wanted.store(are_wanted, Relaxed);
        if !are_wanted {
            self.dismiss();
        }
    }

    pub fn dismiss(&self) {
        lock(&self.idle).clear();
    }
}
