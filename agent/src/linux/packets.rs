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
/// The pause after a failed `accept`, which is most likely out of descriptors. Open connections are served meanwhile.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const BACKLOG: i32 = 1024;

/// A socket that tasks can wait for.
pub type Socket = AsyncFd<OwnedFd>;

/// Returns a non-blocking listener. It replaces the file at `path` atomically, because a caller that finds no socket
/// looks elsewhere.
pub fn listen(path: &Path) -> Result<OwnedFd> {
    let draft = path.with_extension("new");
    files::remove(&draft)?;
    let listener = open(SocketFlags::NONBLOCK)?;
    // Also refuse a `path` that is too long to connect to.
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

pub fn pair() -> std::io::Result<(OwnedFd, OwnedFd)> {
    Ok(rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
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

/// Reads a caller's message, and lets the kernel drop any descriptors in it. Closing a file that is on a FUSE mount
/// would wait for the daemon.
pub fn read_request<T: DeserializeOwned>(socket: impl AsFd) -> Result<T> {
    let (_, length) = recv(&socket, &mut [0; 0], RecvFlags::PEEK | RecvFlags::TRUNC | RecvFlags::DONTWAIT)?;
    let mut bytes = vec![0; length.min(MAX_BYTES)];
    recv(&socket, &mut bytes[..], RecvFlags::DONTWAIT)?;
    ensure!(length <= MAX_BYTES, "the request has {length} bytes; the most is {MAX_BYTES}");
    // The parser's error may quote a secret.
    serde_json::from_slice(&bytes)
        .or_else(|_| bail!("the request is malformed, or of a later version than the agent"))
}

/// Waits for a request and reads it. Times out if the caller sends nothing.
pub async fn await_request<T: DeserializeOwned>(socket: &Socket) -> Result<T> {
    let ready = tokio::time::timeout(Duration::from_secs(10), socket.readable());
    let _ready = ready.await.context("no request came")??;
    read_request(socket)
}

/// Waits until the peer closes the connection, without reading any message.
pub async fn until_hung_up(socket: &Socket) {
    while let Ok(mut ready) = socket.readable().await {
        if ready.ready().is_read_closed() {
            return;
        }
        ready.clear_ready();
    }
}

/// Waits for a short message from a trusted peer. `None` if the connection ended instead.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> Result<Option<(T, Vec<OwnedFd>)>> {
    let mut bytes = vec![0; 16 << 10];
    loop {
        match descriptors::receive(&socket, &mut bytes) {
            // The peer closed with a message unread. The kernel reports that once, before the peer's reply.
            Err(rustix::io::Errno::CONNRESET) => {}
            Ok((0, _)) => return Ok(None),
            received => {
                let (length, passed) = received?;
                return Ok(Some((serde_json::from_slice(&bytes[..length])?, passed)));
            }
        }
    }
}

/// Like `receive`, for a task.
pub async fn await_reply<T: DeserializeOwned>(socket: &Socket) -> Result<Option<T>> {
    loop {
        let mut ready = socket.readable().await?;
        match receive(socket) {
            Err(error) if error.downcast_ref() == Some(&rustix::io::Errno::AGAIN) => ready.clear_ready(),
            received => return Ok(received?.map(|(reply, _)| reply)),
        }
    }
}

/// Truncates an error, which may quote the caller's text, so that it fits in a reply even when escaped.
pub fn shortened(message: String) -> String {
    message.chars().take(2400).collect()
}

fn open(flags: SocketFlags) -> rustix::io::Result<OwnedFd> {
    socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC | flags, None)
}
