//! Locks and tasks, as the single-threaded supervisor uses them.

use crate::unit::{Code, Refusal};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Runs work that must finish even if its caller goes away.
pub async fn uncancelled<T: Send + 'static>(
    work: impl Future<Output = Result<T, Refusal>> + Send + 'static,
) -> Result<T, Refusal> {
    tokio::spawn(work).await.map_err(|error| Code::Internal.because(error))?
}

/// The mutexes are never contended; tonic only needs the types to be `Sync`. A panic aborts, so none is poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
