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
    // A stream socket that is in use refuses this kind of connection in its own way, and at once.
    let is_socket = path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
    let refusal = is_socket.then(|| packets::connect(path, SocketFlags::NONBLOCK).err()).flatten();
    ensure!(
        refusal.is_none_or(|error| error.raw_os_error() != Some(libc::EPROTOTYPE)),
        "{path:?} is a socket that systemd or another program listens on; choose another path"
    );
    let listener = caller::listen(path, grant, |path| Ok(UnixListener::bind(path)?))?;
    let manager =
        Manager::new(supervisor, grant, path.parent().unwrap_or(path).canonicalize()?.join("system"));
    tokio::spawn(signals::announce(Arc::clone(&manager), supervisor.units().watch()));
    tokio::spawn(async move {
        loop {
            tokio::spawn(converse(Arc::clone(&manager), caller::accept(&listener).await));
        }
    });
    Ok(())
}

/// Any fault of the caller's ends its connection, and nothing else.
async fn converse(manager: Arc<Manager>, stream: UnixStream) -> Result<()> {
    let caller = Caller::on(&stream, &manager.grant)?;
    caller.check()?;
    // Before the handshake ends, after which the caller counts on them.
    let mut signals = manager.signals.subscribe();
    let (input, mut output) = stream.into_split();
    let mut input = BufReader::with_capacity(1024, input);
    timeout(HANDSHAKE_TIMEOUT, wire::shake_hands(&mut input, &mut output, caller.uid)).await??;

    // As a stream, so that a message which is half read survives the `select`.
    let messages = stream::unfold(input, async |mut input| Some((wire::read(&mut input).await, input)));
    let (mut messages, mut calls) = (Box::pin(messages), FuturesUnordered::new());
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
