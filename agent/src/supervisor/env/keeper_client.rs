//! Has the keeper spawn daemons and run helpers' jobs, and replaces a keeper that dies.

use super::cgroup_tree::CgroupTree;
use super::keeper_connection::{Channel, Connection, Passed, establish, is_hangup, parse, send};
use super::probers::Probers;
use super::shortage::{self, retry_in_shortage};
use crate::helper::jobs::{self, AnyJob};
use crate::helper::{HelperLock, Job};
use crate::keeper::launch::Launch;
use crate::layout::{RunDir, UnitId};
use crate::linux::cgroup::Cgroup;
use crate::linux::shortage::is_shortage;
use crate::protocol::keeper::{CANNOT_FORK, Order};
use crate::unit::{Code, Refusal};
use anyhow::{Context, Result, anyhow};
use futures_util::future::{BoxFuture, Either, FutureExt, select};
use futures_util::{Stream, StreamExt};
use serde::de::{DeserializeOwned, IgnoredAny};
use std::fs::File;
use std::hash::Hash;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

const INPUT_TIMEOUT: Duration = Duration::from_secs(60);
/// A dead keeper's helpers have ended after this time, unless they hang.
const HELPERS_TIME: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(200);
/// How many times a job is sent if its helper dies, or meets a shortage.
const MAX_ATTEMPTS: u32 = 5;
/// If a timer and a ping together are later than this, the agent itself was held up.
const USUAL_LATENESS: Duration = Duration::from_secs(1);
const LOST: &str = "the agent's helper was lost; try again";
const OUTPUT_CHUNK_BYTES: usize = 64 << 10;

pub struct KeeperClient {
    dir: RunDir,
    connection: watch::Sender<Arc<Connection>>,
    probers: Arc<Probers>,
}

/// The bytes that a helper writes, and then its result. Dropping this ends the helper.
pub struct JobOutput<T> {
    data: UnixStream,
    channel: Channel,
    result: PhantomData<T>,
}

impl<T: DeserializeOwned> JobOutput<T> {
    /// `None` once the helper has written everything.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        let mut chunk = Vec::with_capacity(OUTPUT_CHUNK_BYTES);
        Ok((self.data.read_buf(&mut chunk).await? > 0).then_some(chunk))
    }

    pub async fn result(mut self) -> Result<T> {
        self.channel.read().await?.context(LOST)
    }
}

impl KeeperClient {
    pub async fn open(dir: RunDir, cgroups: CgroupTree) -> Result<Arc<Self>> {
        let connection = watch::Sender::new(Arc::new(establish(&dir, &cgroups).await?));
        let client = Arc::new(Self { dir, connection, probers: Arc::default() });
        tokio::spawn(Arc::clone(&client).replace_when_dead(cgroups));
        Ok(client)
    }

    /// Says whether more probes are to come, so that a prober is worth keeping.
    pub fn expect_probes(&self, are_expected: bool) {
        self.probers.set_wanted(are_expected);
    }

    /// Returns true once the program is executing, or false if its process died before that.
    pub async fn spawn(&self, cgroup: &Cgroup, launch: &Launch, stdio: Option<OwnedFd>) -> Result<bool> {
        let order = Order::Spawn { run: cgroup.name().to_owned() };
        let folder = retry_in_shortage(|| cgroup.open()).await?;
        let mut channel = self.order(&order, [Some(folder.as_fd()), stdio.as_ref().map(AsFd::as_fd)]).await?;
        drop((folder, stdio));
        channel.write(launch).await?;
        Ok(channel.read::<()>().await?.is_some() && channel.read::<()>().await?.is_none())
    }

    /// Runs a job in a helper, after any earlier helper with the same subject and lock class has ended.
    /// Jobs are idempotent, so one whose helper dies is sent again, a few times.
    pub fn ask<J: Job + Into<AnyJob>>(
        &self,
        subject: impl Hash,
        job: J,
    ) -> impl Future<Output = Result<J::Output>> {
        self.ask_with(subject, job, None)
    }

    /// Like `ask`, for a job that takes a descriptor.
    pub fn ask_with<'a, J: Job + Into<AnyJob>>(
        &'a self,
        subject: impl Hash,
        job: J,
        passed: Option<BorrowedFd<'a>>,
    ) -> impl Future<Output = Result<J::Output>> {
        self.exchange(HelperLock::of(subject, J::LOCK), job.into(), passed).map(|line| parse(&line?))
    }

    /// Like `ask`, for a job that reads a stream. The stream cannot be sent twice, so the job is not repeated.
    pub async fn ask_with_input<J: Job + Into<AnyJob>>(
        &self,
        subject: impl Hash,
        job: J,
        mut input: impl Stream<Item = Result<Vec<u8>, Refusal>> + Unpin,
    ) -> Result<J::Output, Refusal> {
        let mut channel = self.begin(HelperLock::of(subject, J::LOCK), &job.into(), None).await?;
        let mut sent = Ok(());
        let stalled = || Some(Err(Code::Aborted.because("nothing was sent for a minute; try again")));
        while let Some(data) = timeout(INPUT_TIMEOUT, input.next()).await.unwrap_or_else(|_| stalled()) {
            match data {
                Ok(data) if channel.write_input(&data).await.is_ok() => continue,
                ended => sent = ended.map(drop),
            }
            break;
        }
        // Even if the input failed, the helper must end before the caller cleans up after it.
        channel.end_input().await;
        let result = channel.read().await;
        sent?;
        result?.ok_or_else(|| Code::Aborted.because(LOST))
    }

    /// Like `ask`, for a job that writes a stream. The job is not repeated.
    pub async fn ask_for_output<J: Job + Into<AnyJob>>(
        &self,
        subject: impl Hash,
        job: J,
    ) -> Result<JobOutput<J::Output>> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let channel = self.begin(HelperLock::of(subject, J::LOCK), &job.into(), Some(theirs.as_fd())).await?;
        ours.set_nonblocking(true)?;
        Ok(JobOutput { data: UnixStream::from_std(ours)?, channel, result: PhantomData })
    }

    /// `None` if `work` outlasts `fair_sleep`.
    pub async fn fair_timeout<T>(&self, time: Duration, work: impl Future<Output = T>) -> Option<T> {
        match select(std::pin::pin!(work), self.fair_sleep(time).boxed()).await {
            Either::Left((result, _)) => Some(result),
            Either::Right(_) => None,
        }
    }

    /// Like `fair_timeout`, but running out of time is an error.
    pub async fn within<T>(&self, time: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.fair_timeout(time, work).await.context("it took too long")?
    }

    /// Sleeps for the time that a daemon is given to answer. The time starts over if the agent could have missed
    /// the answer: after each shortage, and once if the agent was held up.
    pub async fn fair_sleep(&self, time: Duration) {
        let mut was_held_up = false;
        loop {
            let began = Instant::now();
            sleep(time).await;
            let _ = self.ask(UnitId::generate(), jobs::Ping).await;
            let is_late = began.elapsed() > time + USUAL_LATENESS;
            if !shortage::was_seen_since(began) && (!is_late || std::mem::replace(&mut was_held_up, true)) {
                return;
            }
        }
    }

    /// Returns the reply of a helper that succeeded. It is boxed and not generic, so that each caller stays small.
    fn exchange<'a>(
        &'a self,
        lock: HelperLock,
        job: AnyJob,
        passed: Option<BorrowedFd<'a>>,
    ) -> BoxFuture<'a, Result<String>> {
        Box::pin(self.send_until_answered(lock, job, passed))
    }

    async fn send_until_answered(
        &self,
        lock: HelperLock,
        job: AnyJob,
        passed: Option<BorrowedFd<'_>>,
    ) -> Result<String> {
        let mut attempts = 0;
        loop {
            let keepers = self.connection.subscribe();
            let mut channel = self.begin(lock, &job, passed).await?;
            let line = channel.read_line().await;
            let answer = line.map(|line| parse::<IgnoredAny>(&line).map(|_| line)).transpose();
            let error = match answer {
                Ok(Some(result)) => {
                    // The prober of a dead keeper would keep that keeper's cgroup from being removed.
                    if job.is_probe() && !keepers.has_changed()? {
                        self.probers.put(channel);
                    }
                    return Ok(result);
                }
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

    async fn begin(&self, lock: HelperLock, job: &AnyJob, passed: Option<BorrowedFd<'_>>) -> Result<Channel> {
        let lock = self.take_lock(lock).await?;
        let passed: Vec<_> = [lock.as_fd()].into_iter().chain(passed).collect();
        while let Some(mut prober) = job.is_probe().then(|| self.probers.take()).flatten() {
            if prober.write_job(job, &passed).await.is_ok() {
                return Ok(prober);
            }
        }
        loop {
            let mut channel = self.order(&Order::Helper, [None; 2]).await?;
            match channel.write_job(job, &passed).await {
                // The next read shows why the helper has gone.
                Err(error) if is_hangup(&error) => return Ok(channel),
                sent => match sent.context("cannot reach a helper") {
                    Err(error) if is_shortage(&error) => shortage::pause(&error).await,
                    sent => return sent.map(|()| channel),
                },
            }
        }
    }

    /// Gives the keeper the FUSE descriptors that wait on `socket`.
    pub async fn keep(&self, run: &Cgroup, limit: Duration, socket: BorrowedFd<'_>) -> Result<()> {
        self.call(&Order::Keep { run: run.clone(), limit }, Some(socket)).await
    }

    pub async fn keeps(&self, run: &Cgroup) -> bool {
        self.call(&Order::Keeps { run: run.clone() }, None).await.unwrap_or(false)
    }

    /// Has the keeper close a run's FUSE descriptors, after it has sent them to `stand_in` if there is one.
    pub async fn release(&self, run: &Cgroup, stand_in: Option<BorrowedFd<'_>>) -> Result<()> {
        self.call(&Order::Release { run: run.clone() }, stand_in).await
    }

    /// Wakes each time that a new keeper has replaced a dead one.
    pub fn replacements(&self) -> watch::Receiver<impl Sized + use<>> {
        self.connection.subscribe()
    }

    async fn call<T: DeserializeOwned>(&self, order: &Order, passed: Option<BorrowedFd<'_>>) -> Result<T> {
        self.order(order, [passed, None]).await?.read().await?.context("the keeper has died")
    }

    /// Returns once the keeper has recorded every exit so far.
    pub async fn catch_up(&self) {
        let _ = self.call::<()>(&Order::Ping, None).await;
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

    pub fn open_lock_file(&self) -> Result<File> {
        let path = self.dir.helper_locks();
        File::options().create(true).append(true).open(&path).with_context(|| format!("cannot open {path:?}"))
    }

    async fn take_lock(&self, lock: HelperLock) -> Result<File> {
        let file = retry_in_shortage(|| self.open_lock_file()).await?;
        let mut delay = Duration::from_millis(1);
        while !lock.try_lock(&file)? {
            sleep(delay).await;
            delay = (delay * 2).min(Duration::from_millis(500));
        }
        Ok(file)
    }

    async fn replace_when_dead(self: Arc<Self>, cgroups: CgroupTree) {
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
            self.probers.dismiss();
            self.connection.send_replace(Arc::new(connection));
        }
    }
}
