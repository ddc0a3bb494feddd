//! Who is calling, and the log of what each caller changes.

use crate::unit::{Grant, Labels};
use std::sync::Arc;
use tonic::{Request, Response, Status};

/// A request is logged before it is checked, so its text may be of any length.
const MAX_LOGGED_CHARS: usize = 4096;

#[derive(Clone)]
pub struct Caller {
    /// That of the socket which it called.
    pub grant: Arc<Grant>,
    pub uid: u32,
    /// 0 if it is outside the agent's PID namespace.
    pub pid: i32,
}

impl Caller {
    pub fn of<T>(request: Request<T>) -> Result<(Self, T), Status> {
        let caller = request
            .extensions()
            .get::<Self>()
            .cloned()
            .ok_or_else(|| Status::internal("the caller is unknown"))?;
        let (owner, uid, pid) = (&caller.grant.owner, caller.uid, caller.pid);
        caller
            .grant
            .check_caller(uid)
            .inspect_err(|refusal| tracing::warn!(%owner, uid, pid, "refused: {refusal}"))?;
        Ok((caller, request.into_inner()))
    }

    /// Logs a change when it is asked for, since the caller may not wait for it, and again if it is refused.
    pub async fn change<T>(
        &self,
        call: &str,
        subject: &str,
        labels: &Labels,
        work: impl Future<Output = Result<T, Status>>,
    ) -> Result<Response<T>, Status> {
        let what: String =
            format!("{call} {subject:?} labels={labels:?}").chars().take(MAX_LOGGED_CHARS).collect();
        let (owner, uid, pid) = (&self.grant.owner, self.uid, self.pid);
        tracing::info!(%owner, uid, pid, "{what}");
        let refused = |status: &Status| tracing::warn!(%owner, uid, pid, code = ?status.code(), why = status.message(), "refused: {what}");
        work.await.inspect_err(refused).map(Response::new)
    }
}
