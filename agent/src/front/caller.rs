//! Who is calling, and the log of what each caller changes.

use crate::linux::files;
use crate::unit::{Grant, Labels, Refusal};
use anyhow::Context;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use tonic::{Request, Status};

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
    pub fn on(socket: impl AsFd, grant: &Arc<Grant>) -> std::io::Result<Self> {
        let peer = nix::sys::socket::getsockopt(&socket, nix::sys::socket::sockopt::PeerCredentials)?;
        Ok(Self { grant: Arc::clone(grant), uid: peer.uid(), pid: peer.pid() })
    }

    pub fn check(&self) -> Result<(), Refusal> {
        let (owner, uid, pid) = (&self.grant.owner, self.uid, self.pid);
        self.grant
            .check_caller(uid)
            .inspect_err(|refusal| tracing::warn!(%owner, uid, pid, "refused: {refusal}"))
    }

    pub fn of<T>(request: Request<T>) -> Result<(Self, T), Status> {
        let caller = request
            .extensions()
            .get::<Self>()
            .cloned()
            .ok_or_else(|| Status::internal("the caller is unknown"))?;
        caller.check()?;
        Ok((caller, request.into_inner()))
    }

    /// Logs a change when it is asked for, since the caller may not wait for it, and again if it is refused.
    pub async fn change<T>(
        &self,
        call: &str,
        subject: &str,
        labels: &Labels,
        work: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let what: String =
            format!("{call} {subject:?} labels={labels:?}").chars().take(MAX_LOGGED_CHARS).collect();
        let (owner, uid, pid) = (&self.grant.owner, self.uid, self.pid);
        tracing::info!(%owner, uid, pid, "{what}");
        let refused = |status: &Status| tracing::warn!(%owner, uid, pid, code = ?status.code(), why = status.message(), "refused: {what}");
        work.await.inspect_err(refused)
    }
}

/// Makes a socket for a grant's callers, in the place of an earlier agent's.
pub fn listen<T>(
    path: &Path,
    grant: &Grant,
    bind: impl FnOnce(&Path) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    files::make_folder(path.parent().context("the socket has no folder")?, 0o755)?;
    files::remove(path)?;
    let listener = bind(path).with_context(|| format!("cannot listen on {path:?}"))?;
    // The agent's umask has kept it to root. Each caller's credentials are checked in any case.
    if grant.uids.iter().any(|uid| *uid != 0) {
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o666))?;
    }
    Ok(listener)
}
