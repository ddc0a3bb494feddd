//! SEQPACKET sockets, on which each message is one JSON value and may carry descriptors.

use super::{descriptors, files, sys};
use anyhow::{Context, Result, bail, ensure};
use rustix::net::{
    AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType, accept_with, bind, recv, socket_with,
};
use serde::{Serialize, de::DeserializeOwned};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;
use tokio::io::{Interest, unix::AsyncFd};

/// Less than the kernel's usual send buffer.
pub const MAX_BYTES: usize = 200_000;
/// An `accept` that fails is out of descriptors, most likely. Those who are connected are served meanwhile.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const BACKLOG: i32 = 1024;

/// A socket that tasks can wait for.
pub type Socket = AsyncFd<OwnedFd>;

/// The listener does not block. It replaces whatever had the path in one step, since a caller that finds
/// no socket looks elsewhere.
pub fn listen(path: &Path) -> Result<OwnedFd> {
    let draft = path.with_extension("new");
    files::remove(&draft)?;
    let listener = open(SocketFlags::NONBLOCK)?;
    // A path that is too long to connect to is refused as well.
    SocketAddrUnix::new(path)
        .and_then(|_| bind(&listener, &SocketAddrUnix::new(&draft)?))
        .and_then(|()| rustix::net::listen(&listener, BACKLOG))
        .and_then(|()| rustix::fs::rename(&draft, path))
        .with_context(|| format!("cannot listen on {path:?}"))?;
    Ok(listener)
}

pub fn connect(path: &Path, flags: SocketFlags) -> std::io::Result<OwnedFd> {
    let socket = open(flags)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket)
}

pub fn register(socket: OwnedFd) -> std::io::Result<Socket> {
    sys::register(socket, Interest::READABLE | Interest::WRITABLE)
}

pub async fn accept(listener: &Socket) -> Socket {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    loop {
        match listener
            .async_io(Interest::READABLE, |socket| Ok(accept_with(socket, flags)?))
            .await
            .and_then(register)
        {
            Ok(connection) => return connection,
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

pub fn send(socket: impl AsFd, message: &impl Serialize, passed: &[BorrowedFd<'_>]) -> Result<()> {
    let bytes = serde_json::to_vec(message)?;
    ensure!(bytes.len() <= MAX_BYTES, "the request has {} bytes; the most is {MAX_BYTES}", bytes.len());
    Ok(descriptors::send(socket, &bytes, passed)?)
}

/// Reads a caller's message, and leaves its descriptors to the kernel to drop: closing a file that is on
/// a FUSE mount would wait for its daemon.
pub fn read_request<T: DeserializeOwned>(socket: impl AsFd) -> Result<T> {
    let (_, length) = recv(&socket, &mut [0; 0], RecvFlags::PEEK | RecvFlags::TRUNC | RecvFlags::DONTWAIT)?;
    let mut bytes = vec![0; length.min(MAX_BYTES)];
    recv(&socket, &mut bytes[..], RecvFlags::DONTWAIT)?;
    ensure!(length <= MAX_BYTES, "the request has {length} bytes; the most is {MAX_BYTES}");
    // The parser's own words may quote a secret.
    serde_json::from_slice(&bytes)
        .or_else(|_| bail!("the request is malformed, or of a later version than the agent"))
}

/// The same, once it has come. A caller that sends nothing is not waited for.
pub async fn await_request<T: DeserializeOwned>(socket: &Socket) -> Result<T> {
    let ready = tokio::time::timeout(Duration::from_secs(10), socket.readable());
    let _ready = ready.await.context("no request came")??;
    read_request(socket)
}

/// Reads nothing.
pub async fn until_hung_up(socket: &Socket) {
    while let Ok(mut ready) = socket.readable().await {
        if ready.ready().is_read_closed() {
            return;
        }
        ready.clear_ready();
    }
}

/// Waits for a short message of one who is trusted. `None` if the connection ended instead.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> Result<Option<(T, Vec<OwnedFd>)>> {
    let mut bytes = vec![0; 16 << 10];
    loop {
        match descriptors::receive(&socket, &mut bytes) {
            // The peer left a message unread. That is reported once, ahead of its reply.
            Err(rustix::io::Errno::CONNRESET) => {}
            Ok((0, _)) => return Ok(None),
            received => {
                let (length, passed) = received?;
                return Ok(Some((serde_json::from_slice(&bytes[..length])?, passed)));
            }
        }
    }
}

/// An error may quote its caller's text, and must fit in a reply however that is escaped.
pub fn shortened(message: String) -> String {
    message.chars().take(2400).collect()
}

fn open(flags: SocketFlags) -> rustix::io::Result<OwnedFd> {
    socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC | flags, None)
}
