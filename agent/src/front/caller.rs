//! Identifies the caller on a socket, and logs the changes that it requests.

use crate::linux::files;
use crate::unit::{Grant, Labels, Owner, Refusal};
use anyhow::Context;
use rustix::fs::Mode;
use rustix::process::umask;
use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use tonic::{Request, Status};

/// A request is logged before it is checked, so its text may be of any length.
const MAX_LOGGED_CHARS: usize = 4096;
/// The limit for each process, so that a driver which leaks connections cannot use up the agent's descriptors.
const MAX_CONNECTIONS: usize = 512;

static CONNECTIONS: Mutex<BTreeMap<(Owner, u32, i32), Weak<()>>> = Mutex::new(BTreeMap::new());

#[derive(Clone)]
pub struct Caller {
    /// The grant of the socket that the caller connected to.
    pub grant: Arc<Grant>,
    pub uid: u32,
    /// 0 if the caller is outside the agent's PID namespace.
    pub pid: i32,
    is_repeating: bool,
    _connection: Arc<ConnectionToken>,
}

/// Counts as one open connection, however often its `Caller` is cloned.
struct ConnectionToken {
    _counter: Arc<()>,
}

impl Caller {
    pub fn on(socket: impl AsFd, grant: &Arc<Grant>) -> anyhow::Result<Self> {
        let peer = nix::sys::socket::getsockopt(&socket, nix::sys::socket::sockopt::PeerCredentials)?;
        let (uid, pid) = (peer.uid(), peer.pid());
        let mut all = CONNECTIONS.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|_, connections| connections.strong_count() > 0);
        // All callers from outside the agent's PID namespace share pid 0.
        let process = (grant.owner.clone(), uid, pid);
        let connections = all.get(&process).and_then(Weak::upgrade).unwrap_or_default();
        if Arc::strong_count(&connections) > MAX_CONNECTIONS {
            tracing::warn!(owner = %grant.owner, uid, pid, "refused: the process has {MAX_CONNECTIONS} connections open; have it close some");
            anyhow::bail!("this process has too many connections open");
        }
        all.insert(process, Arc::downgrade(&connections));
        Ok(Self {
            grant: Arc::clone(grant),
            uid,
            pid,
            is_repeating: false,
            _connection: Arc::new(ConnectionToken { _counter: connections }),
        })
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

    /// A request for what is already there is logged only if it is refused.
    pub fn repeating_if(self, is_repeating: bool) -> Self {
        Self { is_repeating, ..self }
    }

    /// Logs a change that cannot be refused.
    pub fn note(&self, what: &str) {
        let (owner, uid, pid) = (&self.grant.owner, self.uid, self.pid);
        tracing::info!(%owner, uid, pid, "{what}");
    }

    /// Logs a change as it is requested, since the caller may not wait for the result. A refusal is logged too.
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
        if !self.is_repeating {
            self.note(&what);
        }
        let refused = |status: &Status| tracing::warn!(%owner, uid, pid, code = ?status.code(), why = status.message(), "refused: {what}");
        work.await.inspect_err(refused)
    }
}

/// Creates the socket for a grant's callers, replacing that of an earlier agent.
pub fn listen<T>(
    path: &Path,
    grant: &Grant,
    bind: impl FnOnce(&Path) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    files::make_folder(path.parent().context("the socket has no folder")?, 0o755)?;
    files::remove(path)?;
    // Uses the umask, because `chmod` would follow a link that a driver has swapped in. Callers are checked in any
    // case.
    let previous_umask =
        umask(Mode::from_raw_mode(if grant.uids.iter().any(|uid| *uid != 0) { 0o111 } else { 0o077 }));
    let listener = bind(path).with_context(|| format!("cannot listen on {path:?}"));
    umask(previous_umask);
    listener
}

pub async fn accept(listener: &tokio::net::UnixListener) -> tokio::net::UnixStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(_) => tokio::time::sleep(crate::linux::packets::ACCEPT_PAUSE).await,
        }
    }
}
