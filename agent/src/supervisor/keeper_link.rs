//! The supervisor's side of the keeper: it starts one or takes one over, replaces one that dies,
//! and gives it orders.

use super::shortage::{self, outlast};
use super::subtree::Subtree;
use crate::helper::{HelperLock, Job, LockClass};
use crate::keeper::launch::Launch;
use crate::layout::{RunDir, UnitId};
use crate::linux::cgroup::Cgroup;
use crate::linux::host::OWN_BINARY;
use crate::linux::shortage::is_shortage;
use crate::linux::{descriptors, packets, sys};
use crate::protocol::keeper::{CANNOT_FORK, Order, Reply, keeper_argv};
use crate::unit::{Code, Refusal};
use anyhow::{Context, Result, anyhow};
use futures_util::future::{BoxFuture, Either, FutureExt, select};
use futures_util::{Stream, StreamExt};
use rustix::net::SocketFlags;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use std::fs::File;
use std::hash::Hash;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const INPUT_TIMEOUT: Duration = Duration::from_secs(60);
/// A dead keeper's helpers have ended by then, unless they hang.
const HELPERS_TIME: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(200);
/// How often a job is sent whose helper dies, or runs out of something.
const MAX_ATTEMPTS: u32 = 5;
/// A timer and a helper that together are later than this show that the agent itself was held up.
const USUAL_LATENESS: Duration = Duration::from_secs(1);
const LOST: &str = "the agent's helper was lost; try again";
const OUTPUT_CHUNK_BYTES: usize = 64 << 10;

type Connection = packets::Socket;
/// The descriptors of an order, after its channel.
type Passed<'a> = [Option<BorrowedFd<'a>>; 2];

pub struct KeeperLink {
    dir: RunDir,
    connection: watch::Sender<Arc<Connection>>,
}

/// The supervisor's end of a child's channel. Dropping it abandons the child.
struct Channel(BufReader<UnixStream>);

/// What a helper writes, as it comes. Dropping it ends the helper.
pub struct Output {
    data: UnixStream,
    channel: Channel,
}

impl Output {
    /// `None` once the helper has written all.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        let mut chunk = Vec::with_capacity(OUTPUT_CHUNK_BYTES);
        Ok((self.data.read_buf(&mut chunk).await? > 0).then_some(chunk))
    }

    pub async fn result<T: DeserializeOwned>(mut self) -> Result<T> {
        self.channel.read().await?.context(LOST)
    }
}

impl KeeperLink {
    pub async fn open(dir: RunDir, cgroups: Subtree) -> Result<Arc<Self>> {
        let connection = watch::Sender::new(Arc::new(establish(&dir, &cgroups).await?));
        let link = Arc::new(Self { dir, connection });
        tokio::spawn(Arc::clone(&link).replace_when_dead(cgroups));
        Ok(link)
    }

    /// Returns once the program is executing, or false if its process was lost before that.
    pub async fn spawn(&self, cgroup: &Cgroup, launch: &Launch, stdio: Option<OwnedFd>) -> Result<bool> {
        let order = Order::Spawn { run: cgroup.name().to_owned() };
        let folder = outlast(|| cgroup.open()).await?;
        let mut channel = self.order(&order, [Some(folder.as_fd()), stdio.as_ref().map(AsFd::as_fd)]).await?;
        drop((folder, stdio));
        channel.write(launch).await?;
        Ok(channel.read::<()>().await?.is_some() && channel.read::<()>().await?.is_none())
    }

    /// Runs a job in a helper, after any earlier helper of `subject` in the same lane has ended.
    /// A job can be repeated, so one whose helper is lost is sent again, a few times.
    pub async fn ask<T: DeserializeOwned>(&self, subject: impl Hash, job: &Job) -> Result<T> {
        self.ask_with(subject, job, None).await
    }

    pub async fn ask_with<T: DeserializeOwned>(
        &self,
        subject: impl Hash,
        job: &Job,
        passed: Option<BorrowedFd<'_>>,
    ) -> Result<T> {
        parse(&self.exchange(HelperLock::of(subject, job.lane()), job, passed).await?)
    }

    /// Returns the line of a helper that succeeded. It is boxed and not generic, so that each caller stays small.
    fn exchange<'a>(
        &'a self,
        turn: HelperLock,
        job: &'a Job,
        passed: Option<BorrowedFd<'a>>,
    ) -> BoxFuture<'a, Result<String>> {
        Box::pin(self.send_until_answered(turn, job, passed))
    }

    async fn send_until_answered(
        &self,
        turn: HelperLock,
        job: &Job,
        passed: Option<BorrowedFd<'_>>,
    ) -> Result<String> {
        let mut attempts = 0;
        loop {
            let line = self.begin(turn, job, passed).await?.read_line().await;
            let answer = line.map(|line| parse::<IgnoredAny>(&line).map(|_| line)).transpose();
            let error = match answer {
                Ok(Some(result)) => return Ok(result),
                Ok(None) => anyhow!("it died"),
                Err(error) if !is_shortage(&error) => return Err(error),
                Err(error) if error.to_string().starts_with(CANNOT_FORK) => {
                    shortage::pause(&error).await;
                    continue;
                }
                Err(error) => error,
            };
            attempts += 1;
            tracing::warn!(job = job.name(), attempts, "a helper failed: {error:#}");
            if attempts == MAX_ATTEMPTS {
                return Err(
                    error.context(format!("the agent's helper for {} failed {attempts} times", job.name()))
                );
            }
            sleep(RETRY_DELAY * (1 << (attempts - 1))).await;
        }
    }

    /// `None` if `work` takes longer than `sleep_fairly`.
    pub async fn timeout<T>(&self, time: Duration, work: impl Future<Output = T>) -> Option<T> {
        match select(std::pin::pin!(work), self.sleep_fairly(time).boxed()).await {
            Either::Left((result, _)) => Some(result),
            Either::Right(_) => None,
        }
    }

    /// Sleeps for the time that a daemon is given. That begins anew if the agent could not have heard
    /// the daemon: for as long as it is short of something, and once if it was held up.
    pub async fn sleep_fairly(&self, time: Duration) {
        let mut was_held_up = false;
        loop {
            let began = Instant::now();
            sleep(time).await;
            let _ = self
                .exchange(HelperLock::of(UnitId::generate(), LockClass::Resolve), &Job::Nothing, None)
                .await;
            let is_late = began.elapsed() > time + USUAL_LATENESS;
            if !shortage::was_seen_since(began) && (!is_late || std::mem::replace(&mut was_held_up, true)) {
                return;
            }
        }
    }

    /// The same for a job that has input, and so cannot be repeated.
    pub async fn feed<T: DeserializeOwned>(
        &self,
        subject: impl Hash,
        job: &Job,
        mut input: impl Stream<Item = Result<Vec<u8>, Refusal>> + Unpin,
    ) -> Result<T, Refusal> {
        let (mut channel, mut broke_off) =
            (self.begin(HelperLock::of(subject, job.lane()), job, None).await?, Ok(()));
        let stalled = || Some(Err(Code::Aborted.because("nothing was sent for a minute; try again")));
        while let Some(data) = timeout(INPUT_TIMEOUT, input.next()).await.unwrap_or_else(|_| stalled()) {
            match data {
                Ok(data) if channel.0.write_all(&data).await.is_ok() => continue,
                ended => broke_off = ended.map(drop),
            }
            break;
        }
        // Either way the helper must have ended before its caller cleans up after it.
        let _ = channel.0.shutdown().await;
        let result = channel.read().await;
        broke_off?;
        result?.ok_or_else(|| Code::Aborted.because(LOST))
    }

    /// The same for a job that has output.
    pub async fn stream(&self, subject: impl Hash, job: &Job) -> Result<Output> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let channel = self.begin(HelperLock::of(subject, job.lane()), job, Some(theirs.as_fd())).await?;
        ours.set_nonblocking(true)?;
        Ok(Output { data: UnixStream::from_std(ours)?, channel })
    }

    async fn begin(&self, turn: HelperLock, job: &Job, passed: Option<BorrowedFd<'_>>) -> Result<Channel> {
        let lock = self.take_turn(turn).await?;
        let mut channel = self.order(&Order::Helper, [Some(lock.as_fd()), passed]).await?;
        channel.write(job).await.map(|()| channel)
    }

    /// Returns once the keeper has noted every exit so far.
    pub async fn catch_up(&self) {
        if let Ok(mut channel) = self.order(&Order::Ping, [None; 2]).await {
            let _ = channel.read::<()>().await;
        }
    }

    async fn order(&self, order: &Order, passed: Passed<'_>) -> Result<Channel> {
        let mut connections = self.connection.subscribe();
        loop {
            let connection = Arc::clone(&connections.borrow_and_update());
            match send(&connection, order, passed).await.context("cannot reach the keeper") {
                Err(error) if error.downcast_ref().is_some_and(is_hangup) => connections.changed().await?,
                Err(error) if is_shortage(&error) => shortage::pause(&error).await,
                sent => return sent,
            }
        }
    }

    pub fn open_turns(&self) -> Result<File> {
        let path = self.dir.helper_locks();
        File::options().create(true).append(true).open(&path).with_context(|| format!("cannot open {path:?}"))
    }

    async fn take_turn(&self, turn: HelperLock) -> Result<File> {
        let (file, mut delay) = (outlast(|| self.open_turns()).await?, Duration::from_millis(1));
        while !turn.try_take(&file)? {
            sleep(delay).await;
            delay = (delay * 2).min(Duration::from_millis(500));
        }
        Ok(file)
    }

    async fn replace_when_dead(self: Arc<Self>, cgroups: Subtree) {
        loop {
            // The keeper never writes here, so this is a hang-up.
            let dead = Arc::clone(&self.connection.borrow());
            if timeout(HELPERS_TIME, dead.readable()).await.is_err() {
                cgroups.remove_old_keepers();
                let _ = dead.readable().await;
            }
            tracing::warn!("the keeper has died; starting another");
            let mut delay = RETRY_DELAY;
            let connection = loop {
                match establish(&self.dir, &cgroups).await {
                    Ok(connection) => break connection,
                    Err(error) => tracing::error!("{error:#}"),
                }
                sleep(delay).await;
                delay = (delay * 2).min(Duration::from_secs(5));
            };
            self.connection.send_replace(Arc::new(connection));
        }
    }
}

impl Channel {
    /// A child that has gone shows at the next read.
    async fn write(&mut self, work: &impl Serialize) -> Result<()> {
        let _ = self.0.write_all((serde_json::to_string(work)? + "\n").as_bytes()).await;
        Ok(())
    }

    /// `None` if the channel closed instead.
    async fn read<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        self.read_line().await.as_deref().map(parse).transpose()
    }

    async fn read_line(&mut self) -> Option<String> {
        let mut line = String::new();
        (self.0.read_line(&mut line).await.is_ok() && line.ends_with('\n')).then_some(line)
    }
}

fn parse<T: DeserializeOwned>(line: &str) -> Result<T> {
    serde_json::from_str::<Reply<T>>(line)?.map_err(anyhow::Error::msg)
}

/// Connects to a keeper of this very version, which has finished all that it was asked before.
async fn establish(dir: &RunDir, cgroups: &Subtree) -> Result<Connection> {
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
    let mut channel = send(&first, &Order::Become, [Some(File::open(OWN_BINARY)?.as_fd()), None]).await?;
    if let Err(error) = channel.read::<()>().await {
        tracing::warn!("{error:#}");
    }
    drop(first);
    ping(&second).await?;
    Ok(second)
}

fn start(dir: &RunDir, cgroups: &Subtree) -> Result<Connection> {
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

async fn send(connection: &Connection, order: &Order, passed: Passed<'_>) -> std::io::Result<Channel> {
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

fn is_hangup(error: &std::io::Error) -> bool {
    matches!(error.kind(), std::io::ErrorKind::BrokenPipe | std::io::ErrorKind::ConnectionReset)
}

fn dial(dir: &RunDir) -> Result<Connection> {
    Ok(packets::register(packets::connect(&dir.keeper_socket(), SocketFlags::NONBLOCK)?)?)
}
