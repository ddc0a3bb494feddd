//! Connects to the keeper: takes over the one that is running, or starts one.

use super::cgroup_tree::CgroupTree;
use crate::helper::jobs::AnyJob;
use crate::layout::RunDir;
use crate::linux::host::OWN_BINARY;
use crate::linux::{descriptors, packets, sys};
use crate::protocol::keeper::{Order, Reply, keeper_argv};
use anyhow::{Context, Result};
use rustix::net::SocketFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::time::timeout;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

pub type Connection = packets::Socket;
/// The descriptors that follow an order's channel.
pub type Passed<'a> = [Option<BorrowedFd<'a>>; 2];

/// The supervisor's end of the channel to a child of the keeper. Dropping it abandons the child.
pub struct Channel(BufReader<UnixStream>);

impl Channel {
    /// If the child has gone, the next read shows that.
    pub async fn write(&mut self, work: &impl Serialize) -> Result<()> {
        let _ = self.0.write_all((serde_json::to_string(work)? + "\n").as_bytes()).await;
        Ok(())
    }

    /// Fails with a hang-up if the helper has gone.
    pub async fn write_job(&mut self, job: &AnyJob, passed: &[BorrowedFd<'_>]) -> std::io::Result<()> {
        // A channel that waits for work is empty, so this never blocks.
        descriptors::send(self.0.get_ref(), &[0], passed)?;
        self.0.write_all((serde_json::to_string(job)? + "\n").as_bytes()).await
    }

    pub async fn write_input(&mut self, data: &[u8]) -> std::io::Result<()> {
        self.0.write_all(data).await
    }

    pub async fn end_input(&mut self) {
        let _ = self.0.shutdown().await;
    }

    /// `None` if the child closed the channel without a reply.
    pub async fn read<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        self.read_line().await.as_deref().map(parse).transpose()
    }

    pub async fn read_line(&mut self) -> Option<String> {
        let mut line = String::new();
        (self.0.read_line(&mut line).await.is_ok() && line.ends_with('\n')).then_some(line)
    }
}

pub fn parse<T: DeserializeOwned>(line: &str) -> Result<T> {
    serde_json::from_str::<Reply<T>>(line)?.map_err(anyhow::Error::msg)
}

/// Connects to a keeper of this very version, which has finished all that it was asked before.
pub async fn establish(dir: &RunDir, cgroups: &CgroupTree) -> Result<Connection> {
    let handshake = async {
        if let Ok(connection) = take_over(dir).await {
            return Ok(connection);
        }
        let connection = start(dir, cgroups)?;
        ping(&connection).await.context("the keeper ended as soon as it was started")?;
        Ok(connection)
    };
    timeout(HANDSHAKE_TIMEOUT, handshake)
        .await
        .context("the keeper does not answer; kill it, which harms no mount")?
}

async fn take_over(dir: &RunDir) -> Result<Connection> {
    // The second connection waits in the backlog, where it outlasts the `execve`.
    let (first, second) = (dial(dir)?, dial(dir)?);
    // Release 0.1.0 replies that it does not know this order.
    send(&first, &Order::Bequeath, [None; 2]).await?.read_line().await;
    let mut channel = send(&first, &Order::Become, [Some(File::open(OWN_BINARY)?.as_fd()), None]).await?;
    // A keeper of another release would not understand the jobs. It keeps its daemons, and a new keeper is started.
    channel.read::<()>().await.inspect_err(|error| tracing::warn!("{error:#}"))?;
    drop(first);
    ping(&second).await?;
    Ok(second)
}

fn start(dir: &RunDir, cgroups: &CgroupTree) -> Result<Connection> {
    let listener = packets::listen(&dir.keeper_socket())?;
    let connection = dial(dir)?;
    let [name, arguments @ ..] = keeper_argv(dir);
    let mut command = Command::new(OWN_BINARY);
    command.arg0(name).args(arguments).arg(cgroups.make_keeper()?.path()).env_clear();
    let keeper = command.stdin(listener).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    reap_later(keeper.context("cannot start the keeper")?)?;
    Ok(connection)
}

fn reap_later(mut child: std::process::Child) -> Result<()> {
    let pidfd = rustix::process::pidfd_open(
        rustix::process::Pid::from_child(&child),
        rustix::process::PidfdFlags::empty(),
    )?;
    let exit = sys::register(pidfd, Interest::READABLE)?;
    tokio::spawn(async move {
        let _ = exit.readable().await;
        let _ = child.try_wait();
    });
    Ok(())
}

async fn ping(connection: &Connection) -> Result<()> {
    send(connection, &Order::Ping, [None; 2]).await?.read().await?.context("it hung up")
}

pub async fn send(connection: &Connection, order: &Order, passed: Passed<'_>) -> std::io::Result<Channel> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    let message = serde_json::to_vec(order)?;
    let passed: Vec<BorrowedFd<'_>> =
        [theirs.as_fd()].into_iter().chain(passed.into_iter().flatten()).collect();
    connection
        .async_io(Interest::WRITABLE, |socket| Ok(descriptors::send(socket, &message, &passed)?))
        .await?;
    ours.set_nonblocking(true)?;
    Ok(Channel(BufReader::with_capacity(512, UnixStream::from_std(ours)?)))
}

pub fn is_hangup(error: &std::io::Error) -> bool {
    matches!(error.kind(), std::io::ErrorKind::BrokenPipe | std::io::ErrorKind::ConnectionReset)
}

fn dial(dir: &RunDir) -> Result<Connection> {
    Ok(packets::register(packets::connect(&dir.keeper_socket(), SocketFlags::NONBLOCK)?)?)
}
