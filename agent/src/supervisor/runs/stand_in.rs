//! The supervisor's side of one stand-in: its cgroup, its socket and its report.

use super::Run;
use crate::keeper::launch::Launch;
use crate::linux::cgroup::Cgroup;
use crate::linux::{files, host, packets};
use crate::protocol::keeper::Reply;
use crate::protocol::stand_in::{NAME, Order, Successor, Work};
use crate::supervisor::env::Env;
use crate::supervisor::record::Record;
use crate::unit::{Limits, MountId, PauseReport, STAND_IN_MEMORY};
use anyhow::{Context, Result, ensure};
use rustix::net::SocketFlags;
use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

/// Most of it is page cache, which the kernel reclaims.
const MEMORY_LIMIT: u64 = 64 << 20;
const MAX_THREADS: u64 = 64;
const MAX_OPEN_FILES: u64 = 20_000;
const MAX_PLACES: usize = 8;
/// To read /proc, open files by handle, take a lease, clone mounts and act as callers.
const CAPABILITIES: [&str; 8] = [
    "CAP_DAC_OVERRIDE",
    "CAP_DAC_READ_SEARCH",
    "CAP_LEASE",
    "CAP_SETGID",
    "CAP_SETPCAP",
    "CAP_SETUID",
    "CAP_SYS_ADMIN",
    "CAP_SYS_PTRACE",
];

pub struct StandInRun<'a>(Run<'a>);

/// The connection on which a stand-in replies to one order.
pub struct Replies(packets::Socket);

impl Replies {
    pub async fn next(&self) -> Result<()> {
        let reply = packets::await_reply::<Reply<()>>(&self.0).await?;
        reply.context("the stand-in has ended")?.map_err(anyhow::Error::msg)
    }
}

impl<'a> StandInRun<'a> {
    /// The stand-in for the unit's run with the number `run`.
    pub fn of(env: &'a Env, record: &Record, run: u32) -> Self {
        let mut own = Run::of_command(env, record, &format!("{run}-{NAME}"));
        // It may have been started before kubelet made `kubepods`.
        let earlier = env.cgroups().all_locations().map(|place| place.child(own.cgroup.name()));
        own.cgroup = earlier.into_iter().find(Cgroup::exists).unwrap_or(own.cgroup);
        Self(own)
    }

    pub fn run(&self) -> &Run<'a> {
        &self.0
    }

    /// Starts the process, unless an earlier agent has.
    pub async fn spawn(&self, record: &Record) -> Result<()> {
        let Run { env, cgroup, pod, .. } = &self.0;
        if self.0.is_populated().await {
            return Ok(());
        }
        if self.0.has_begun() {
            self.remove().await?;
        }
        let limits = Limits {
            memory_request: STAND_IN_MEMORY,
            memory_limit: MEMORY_LIMIT,
            swap_limit: 0,
            pids_limit: MAX_THREADS,
            ..record.limits
        };
        env.cgroups().make_run(pod.as_ref(), cgroup, &limits)?;
        super::ExitRecord::create(&self.0.exit_record_path())?;
        let launch = Launch {
            argv: vec![
                host::OWN_BINARY.to_owned(),
                NAME.to_owned(),
                "--".to_owned(),
                record.key.name.to_string(),
            ],
            env: BTreeMap::new(),
            secret_env: BTreeMap::new(),
            runtime_root: None,
            bin: env.run_dir().bin(),
            log: env.run_dir().log(record.id),
            open_files: MAX_OPEN_FILES.min(record.limits.open_files_limit.max(1024)),
            oom_score_adj: limits.oom_score_adj(env.budget()),
            capabilities: Some(CAPABILITIES.map(str::to_owned).into()),
            drop_sys_resource: true,
            user: None,
            fuse: None,
            service: None,
        };
        let (ours, theirs) = packets::pair()?;
        packets::send(&ours, &[libc::STDIN_FILENO], &[packets::listen(&self.file("sock"))?.as_fd()])?;
        ensure!(env.keeper().spawn(cgroup, &launch, Some(theirs)).await?, "the stand-in died at once");
        Ok(())
    }

    /// Has the keeper hand over the `daemon`'s connection, and returns once the stand-in holds the old mount.
    pub async fn begin(
        &self,
        record: &Record,
        daemon: &Cgroup,
        mount: MountId,
        limit: Duration,
    ) -> Result<()> {
        let env = self.0.env;
        let whole_binds =
            record.status.binds.iter().filter(|bound| bound.bind.subpath.as_os_str().is_empty());
        let binds = whole_binds.filter_map(|bound| Some((bound.path.clone(), bound.mount?)));
        let replies = self.order(&Order::Begin(Work {
            device: mount.device,
            places: record
                .target
                .clone()
                .zip(Some(mount))
                .into_iter()
                .chain(binds)
                .take(MAX_PLACES)
                .collect(),
            pins: env.run_dir().pins(record.id),
            limit,
            ready_at: record.ready_at.unwrap_or(record.since),
            report: self.file("json"),
            problem: self.file("why"),
        }))?;
        env.keeper().release(daemon, Some(replies.0.as_fd())).await?;
        replies.next().await
    }

    pub fn resume(&self, successor: &Successor) -> Result<Replies> {
        self.order(&Order::Resume(successor.clone()))
    }

    /// Returns once the stand-in has failed its callers. A killed one would do that only after its threads had ended.
    pub async fn dismiss(&self) {
        if let Ok(replies) = self.order(&Order::End) {
            let _ = replies.next().await;
        }
    }

    pub fn report(&self) -> PauseReport {
        let report = files::read_json(&self.file("json")).ok().flatten().unwrap_or_default();
        PauseReport { problem: files::read(self.file("why")).ok(), ..report }
    }

    pub async fn remove(&self) -> Result<()> {
        self.0.remove().await?;
        ["sock", "json", "why", "draft"].iter().try_for_each(|extension| files::remove(&self.file(extension)))
    }

    fn order(&self, order: &Order) -> Result<Replies> {
        let socket = packets::connect(&self.file("sock"), SocketFlags::NONBLOCK)
            .context("cannot reach the stand-in")?;
        packets::send(&socket, order, &[])?;
        Ok(Replies(packets::register(socket)?))
    }

    fn file(&self, extension: &str) -> PathBuf {
        self.0.env.run_dir().stand_ins().join(self.0.cgroup.name()).with_extension(extension)
    }
}
