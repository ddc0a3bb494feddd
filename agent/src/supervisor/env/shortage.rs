//! Waits while the supervisor is out of descriptors, memory or processes.
//!
//! A shortage says nothing about any daemon. So it fails no step, and no timeout counts it.

use crate::linux::shortage::is_shortage;
use crate::supervisor::sync::lock;
use anyhow::Result;
use std::sync::Mutex;
use std::time::Duration;
use tokio::time::{Instant, sleep};

const RETRY_DELAY: Duration = Duration::from_millis(200);
/// Failures that lie closer together are one shortage, and are logged once.
const QUIET_TIME: Duration = Duration::from_secs(10);

static LAST_SEEN: Mutex<Option<Instant>> = Mutex::new(None);

/// Repeats `attempt` for as long as it fails for a shortage.
pub async fn retry_in_shortage<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match attempt() {
            Err(error) if is_shortage(&error) => pause(&error).await,
            result => return result,
        }
    }
}

/// Repeats `look` until it succeeds. Use it for each reading that could get a daemon killed.
pub async fn read_until_ok<T>(mut look: impl FnMut() -> Result<T>) -> T {
    loop {
        match look() {
            Ok(seen) => return seen,
            Err(error) => pause(&error).await,
        }
    }
}

pub async fn pause(error: &anyhow::Error) {
    if lock(&LAST_SEEN).replace(Instant::now()).is_none_or(|last| last.elapsed() > QUIET_TIME) {
        tracing::warn!(
            "the agent is held up, and will try again; running mounts are not affected: {error:#}"
        );
    }
    sleep(RETRY_DELAY).await;
}

pub fn was_seen_since(time: Instant) -> bool {
    lock(&LAST_SEEN).is_some_and(|last| last >= time)
}
