//! The deadlines of a stop. A later request can bring them forward, and never puts them off.

use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

#[derive(Default)]
pub struct StopDeadlines(watch::Sender<Option<Times>>);

#[derive(Clone, Copy)]
struct Times {
    terminate: Instant,
    kill: Instant,
}

impl StopDeadlines {
    /// A daemon has four fifths of the grace period to exit by itself.
    pub(super) fn set(&self, grace: Duration) {
        let new = Times { terminate: Instant::now() + grace * 4 / 5, kill: Instant::now() + grace };
        self.0.send_modify(|times| {
            let old = times.unwrap_or(new);
            *times =
                Some(Times { terminate: old.terminate.min(new.terminate), kill: old.kill.min(new.kill) });
        });
    }

    pub(super) fn clear(&self) {
        self.0.send_replace(None);
    }

    /// Waits until it is time for SIGTERM. Returns at once if no stop is under way.
    pub async fn until_terminate(&self) {
        self.until(|times| times.terminate).await;
    }

    /// Waits until it is time for SIGKILL. Returns at once if no stop is under way.
    pub async fn until_kill(&self) {
        self.until(|times| times.kill).await;
    }

    async fn until(&self, deadline: fn(Times) -> Instant) {
        let mut times = self.0.subscribe();
        loop {
            let due = times.borrow_and_update().map_or_else(Instant::now, deadline);
            tokio::select! {
                () = sleep_until(due) => return,
                _ = times.changed() => {}
            }
        }
    }
}
