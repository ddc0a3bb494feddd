//! systemd's private D-Bus socket, as far as CSI drivers use it. It is peer to peer, with no bus, and
//! every connection gets every signal.

mod manager;
mod objects;
mod properties;
mod signals;
mod wire;

#[cfg(test)]
pub use properties::apply as apply_property;

use crate::front::caller::{self, Caller};
use crate::linux::packets;
use crate::supervisor::Supervisor;
use crate::unit::Grant;
use anyhow::{Result, ensure};
use futures_util::stream::{self, FuturesUnordered, StreamExt};
use manager::Manager;
use rustix::net::SocketFlags;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// A caller that does not read for this long is dropped.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CALLS_AT_ONCE: usize = 256;

pub fn open(supervisor: &Arc<Supervisor>, grant: &Arc<Grant>, path: &Path) -> Result<()> {
    // A stream socket with a listener refuses a packet connection at once, with `EPROTOTYPE`.
    let is_socket = path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
    let refusal = is_socket.then(|| packets::connect(path, SocketFlags::NONBLOCK).err()).flatten();
    ensure!(
        refusal.is_none_or(|error| error.raw_os_error() != Some(libc::EPROTOTYPE)),
        "{path:?} is a socket that systemd or another program listens on; choose another path"
    );
    let listener = caller::listen(path, grant, |path| Ok(UnixListener::bind(path)?))?;
    let manager =
        Manager::new(supervisor, grant, path.parent().unwrap_or(path).canonicalize()?.join("system"));
    tokio::spawn(signals::emit_changes(Arc::clone(&manager), supervisor.units().watch()));
    tokio::spawn(async move {
        loop {
            tokio::spawn(serve_connection(Arc::clone(&manager), caller::accept(&listener).await));
        }
    });
    Ok(())
}

/// A caller's error closes only its own connection.
async fn serve_connection(manager: Arc<Manager>, stream: UnixStream) -> Result<()> {
    let caller = Caller::on(&stream, manager.grant())?;
    caller.check()?;
    // Subscribes before the handshake ends, because the caller expects every signal from then on.
    let mut signals = manager.subscribe();
    let (input, mut output) = stream.into_split();
    let mut input = BufReader::with_capacity(1024, input);
    timeout(HANDSHAKE_TIMEOUT, wire::handshake(&mut input, &mut output, caller.uid)).await??;

    // A stream keeps a partly read message when `select!` takes another branch.
    let messages = stream::unfold(input, async |mut input| Some((wire::read(&mut input).await, input)));
    let mut messages = Box::pin(messages);
    let mut calls = FuturesUnordered::new();
    loop {
        let message = tokio::select! {
            biased;
            Some(reply) = calls.next() => reply,
            signal = signals.recv() => Some(signal?),
            Some(message) = messages.next(), if calls.len() < MAX_CALLS_AT_ONCE => {
                calls.push(Box::pin(manager.answer(&caller, message?)));
                None
            }
        };
        if let Some(message) = message {
            timeout(WRITE_TIMEOUT, output.write_all(message.data())).await??;
        }
    }
}
