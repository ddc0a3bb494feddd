//! Locks and tasks, as the single-threaded supervisor uses them.

use crate::unit::{Code, Refusal};

// The supervisor's mutexes are never contended; tonic only needs the types to be `Sync`.
pub use crate::sync::lock;

/// Runs work that must finish even if its caller goes away.
pub async fn uncancelled<T: Send + 'static>(
    work: impl Future<Output = Result<T, Refusal>> + Send + 'static,
) -> Result<T, Refusal> {
    tokio::spawn(work).await.map_err(|error| Code::Internal.because(error))?
}
