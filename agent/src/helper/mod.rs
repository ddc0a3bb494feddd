//! Helpers: forks of the keeper that each do one thing that could block for long, or for ever.
//! The supervisor can abandon a helper, which it could not do with a thread of its own.

mod abandonment;
mod archive;
mod binds;
mod caches;
mod consumers;
mod discovery;
mod guard;
mod kernel_mount;
mod lock;
mod nfs_mount;
mod ownership;
mod pins;
mod probe;
mod repair;
mod resolve;
mod runtime;
mod set_aside;
mod sidecar;
mod stale;
mod target;
mod trees;

pub use caches::CacheUsage;
pub use lock::HelperLock;
pub use pins::Held;
pub use probe::{BatchProbeItem, Presence, ProbeResult, SLOW_PROBE, Statistics};
pub use repair::Outcome;
pub use resolve::{Resolved, Role};
pub use runtime::Unpacked;
pub use set_aside::{Chosen, Listing};
pub use sidecar::{Awaited, mount_fuse};
pub use stale::{Found, NewMount, Review};
pub use target::{BlockingTarget, ClearingTarget, CreatedDirs, TargetPaths};

use crate::layout::{CacheDir, CacheLabel};
use crate::linux::cgroup::Cgroup;
use crate::linux::fuse::Connection;
use crate::linux::{files, limits};
use crate::protocol::keeper::{read_work, reply};
use crate::unit::{Consumer, Digest, Limits, MountId, ResolvedBind, Sidecar, Source, User};
use abandonment::{ensure_wanted, killably};
use anyhow::{Context, Result};
use pins::Pins;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::mount::MountFlags;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};
use std::io::{BufRead, BufReader};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

/// Each names its result. `flags` are the bits of the `MountFlags` that the policy forces.
#[derive(Debug, Serialize, Deserialize)]
pub enum Job {
    /// `()`: shows that helpers are being answered.
    Nothing,
    /// `Resolved`: what a caller's path leads to.
    Resolve { path: PathBuf, role: Role, roots: Vec<PathBuf> },
    /// `()`: makes the directories that a run needs.
    Prepare {
        paths: Option<TargetPaths>,
        cache: Option<(CacheDir, CacheLabel)>,
        cache_size: Option<u64>,
        user: Option<User>,
    },
    /// `Option<(MountId, ProbeResult)>`: the run's mount, once it answers or is dead.
    AwaitMount { target: PathBuf, finished: bool, flags: u32 },
    /// `MountId`. The source's path is resolved.
    Mount { target: PathBuf, source: Source, flags: u32, owning_group: Option<u32>, timeout: Duration },
    /// `Option<(PathBuf, MountId)>`: where a service has mounted.
    Discover { candidates: Vec<PathBuf>, run: Cgroup, flags: u32, waits: bool },
    /// `MountId`, for a daemon that has no privileges. It is passed the connection.
    MountFuse { target: PathBuf, options: String, user: User },
    /// `(MountId, bool)`. It is passed the connection. The sidecar's folder is resolved.
    MountForSidecar { target: PathBuf, sidecar: Sidecar, is_first: bool },
    /// `()`. It may be passed a connection.
    Greet { sidecar: Sidecar, awaited: Awaited },
    /// `ProbeResult`.
    Probe { target: PathBuf, mount: MountId, caller_may_unmount: bool },
    /// `(Vec<usize>, usize)`. It is passed the file of turns.
    Sweep { stopovers: Vec<BatchProbeItem>, time: Duration },
    /// `Presence`.
    Locate { target: PathBuf, mount: MountId },
    /// `Option<MountId>`: the mount that a run made and never reported.
    Claim { target: PathBuf, only_fuse: bool },
    /// `Presence` before the unmount.
    Unmount { target: PathBuf, mount: MountId },
    /// `Vec<Result<MountId, String>>`. Unless it is to `insist`, it leaves out those that someone unmounted.
    Bind { paths: TargetPaths, mount: MountId, binds: Vec<ResolvedBind>, insist: bool, has_daemon: bool },
    /// `()`.
    Unbind { paths: TargetPaths, mount: Option<MountId>, binds: Vec<ResolvedBind> },
    /// `Vec<String>`: the consumers that hold a device.
    Holders { device: u64 },
    /// `BlockingTarget`.
    Cover { paths: TargetPaths, mount: Option<MountId>, binds: Vec<ResolvedBind>, caller_may_unmount: bool },
    /// `ClearingTarget`.
    Uncover { paths: TargetPaths, mount: Option<MountId> },
    /// `()`. It is passed the connection, which only consumers still hold.
    PinFromConsumer { paths: TargetPaths, device: u64 },
    /// `Found`.
    FindConsumers { paths: TargetPaths, mount: MountId },
    /// `Outcome`.
    Repair { paths: TargetPaths, fresh: NewMount, consumer: Consumer },
    /// `Review`.
    Review { paths: TargetPaths },
    /// `()`. `None` keeps every pin.
    Settle { paths: TargetPaths, still_held: Option<Held> },
    /// `()`.
    Release { paths: TargetPaths, mount: Option<MountId>, binds: Vec<ResolvedBind>, may_return: bool },
    /// `()`.
    Guard { directory: PathBuf, journal: PathBuf },
    /// `bool`: whether the flag that a journal entry names could be reached.
    Unguard { journal: PathBuf },
    /// `()`. Lowering a memory limit waits for the kernel to write pages back.
    SetLimits { cgroup: Cgroup, limits: Limits },
    /// `Unpacked`. The archive is the job's input.
    Unpack { folder: PathBuf, digest: Option<Digest>, max_bytes: u64 },
    /// `CacheUsage`.
    MeasureCache { cache: CacheDir, run: Option<Cgroup> },
    /// `()`.
    EnforceCacheSize { cache: CacheDir, size: u64 },
    /// `()`.
    KeepOnlySetAside { cache: CacheDir },
    /// `Listing`.
    ListSetAside { caches: Chosen },
    /// `Vec<String>`: the problems. It is passed the socket to write the tar to.
    ExportSetAside { caches: Chosen, whole_cache: bool },
    /// `()`.
    RemoveSetAside { cache: CacheDir },
    /// `()`. The folder may be a cache.
    Delete { folder: PathBuf },
}

/// A unit has at most one helper in each lane. Those that change its mounts share one, so that a
/// helper which was abandoned has ended before the next begins. Those that ask a daemon or a server
/// stay out of that lane, because they may hang until it has done its work.
#[derive(Clone, Copy, Debug, Hash)]
pub enum LockClass {
    Resolve,
    Await,
    Probe,
    Change,
    Survey,
    Bind,
    Limits,
    Files,
    Greet,
}

impl Job {
    pub fn lane(&self) -> LockClass {
        use Job::*;
        match self {
            Nothing | Resolve { .. } => LockClass::Resolve,
            AwaitMount { .. } | Mount { .. } | Discover { .. } => LockClass::Await,
            Greet { .. } => LockClass::Greet,
            Probe { .. } | Sweep { .. } => LockClass::Probe,
            Holders { .. } | FindConsumers { .. } | Repair { .. } | Review { .. } => LockClass::Survey,
            PinFromConsumer { .. } => LockClass::Survey,
            Bind { .. } => LockClass::Bind,
            SetLimits { .. } | EnforceCacheSize { .. } => LockClass::Limits,
            Unpack { .. } | Delete { .. } | MeasureCache { .. } | KeepOnlySetAside { .. } => LockClass::Files,
            ListSetAside { .. } | ExportSetAside { .. } | RemoveSetAside { .. } => LockClass::Files,
            Prepare { .. } | Locate { .. } | Claim { .. } | Unmount { .. } | Unbind { .. } => {
                LockClass::Change
            }
            Cover { .. } | Uncover { .. } | Settle { .. } | Release { .. } => LockClass::Change,
            Guard { .. } | Unguard { .. } | MountFuse { .. } | MountForSidecar { .. } => LockClass::Change,
        }
    }

    pub fn name(&self) -> String {
        serde_json::to_string(self)
            .unwrap_or_default()
            .trim_start_matches(['{', '"'])
            .chars()
            .take_while(char::is_ascii_alphabetic)
            .collect()
    }

    /// Whether it may be killed at any point. The others change what the next job must find in order.
    fn is_killable(&self) -> bool {
        matches!(self.lane(), LockClass::Resolve | LockClass::Survey)
            || matches!(self, Self::MeasureCache { .. } | Self::ListSetAside { .. })
    }

    /// Whether a tenant chooses how much it reads. If memory runs out, it must be killed before any daemon.
    fn reads_tenants_input(&self) -> bool {
        matches!(self.lane(), LockClass::Survey | LockClass::Files) || matches!(self, Self::Cover { .. })
    }

    fn run(self, channel: &UnixStream, input: impl BufRead, passed: Option<BorrowedFd<'_>>) -> Result<Value> {
        let descriptor = || passed.context("the job came without its descriptor");
        let forced = MountFlags::from_bits_retain;
        Ok(match self {
            Self::Nothing => to_value(()),
            Self::Resolve { path, role, roots } => to_value(resolve::resolve(&path, role, &roots)?),
            Self::Prepare { paths, cache, cache_size, user } => {
                paths.iter().try_for_each(TargetPaths::make)?;
                to_value(
                    cache
                        .iter()
                        .try_for_each(|(cache, label)| caches::prepare(cache, label, user, cache_size))?,
                )
            }
            Self::AwaitMount { target, finished, flags } => {
                to_value(probe::await_mount(&target, finished, forced(flags), channel)?)
            }
            Self::Mount { target, source, flags, owning_group, timeout } => to_value(kernel_mount::mount(
                &target,
                &source,
                forced(flags),
                owning_group,
                timeout,
                channel,
            )?),
            Self::Discover { candidates, run, flags, waits } => {
                to_value(discovery::discover(&candidates, &run, forced(flags), waits, channel)?)
            }
            Self::MountFuse { target, options, user } => {
                to_value(mount_fuse(&target, descriptor()?, &options, Some(user))?)
            }
            Self::MountForSidecar { target, sidecar, is_first } => {
                to_value(sidecar::mount_for_sidecar(&target, descriptor()?, &sidecar, is_first)?)
            }
            Self::Greet { sidecar, awaited } => to_value(sidecar::greet(&sidecar, passed, awaited, channel)?),
            Self::Probe { target, mount, caller_may_unmount } => {
                to_value(probe::probe(&target, mount, caller_may_unmount)?)
            }
            Self::Sweep { stopovers, time } => to_value(probe::sweep(&stopovers, time, descriptor()?)?),
            Self::Locate { target, mount } => to_value(probe::locate(&target, mount)?.0),
            Self::Claim { target, only_fuse } => to_value(target::claim(&target, only_fuse)?),
            Self::Unmount { target, mount } => to_value(target::unmount(&target, mount)?),
            Self::Bind { paths, mount, binds, insist, has_daemon } => {
                to_value(binds::make(&paths, mount, &binds, insist, has_daemon, channel)?)
            }
            Self::Unbind { paths, mount, binds } => to_value(binds::remove(&paths, mount, &binds)?),
            Self::Holders { device } => to_value(consumers::holders(device)?),
            Self::Cover { paths, mount, binds, caller_may_unmount } => {
                to_value(paths.cover(mount, &binds, caller_may_unmount)?)
            }
            Self::Uncover { paths, mount } => to_value(paths.uncover(mount)?),
            Self::PinFromConsumer { paths, device } => {
                let connection = Connection::from(descriptor()?.try_clone_to_owned()?);
                to_value(consumers::pin_from_consumer(&Pins::at(&paths.pins), device, &connection)?)
            }
            Self::FindConsumers { paths, mount } => to_value(stale::find(&Pins::at(&paths.pins), mount)?),
            Self::Repair { paths, fresh, consumer } => to_value(repair::repair(&paths, &fresh, &consumer)?),
            Self::Review { paths } => to_value(stale::review(&Pins::at(&paths.pins))?),
            Self::Settle { paths, still_held } => to_value(paths.settle(still_held.as_ref())?),
            Self::Release { paths, mount, binds, may_return } => {
                binds::remove(&paths, mount, &binds)?;
                to_value(paths.release(mount, may_return)?)
            }
            Self::Guard { directory, journal } => to_value(guard::raise(&directory, &journal)?),
            Self::Unguard { journal } => to_value(guard::lift(&journal)?),
            Self::SetLimits { cgroup, limits } => to_value(set_limits(&cgroup, &limits)?),
            Self::Unpack { folder, digest, max_bytes } => {
                to_value(runtime::unpack(input, &folder, digest.as_ref(), max_bytes)?)
            }
            Self::MeasureCache { cache, run } => to_value(caches::measure(&cache, run.as_ref())?),
            Self::EnforceCacheSize { cache, size } => to_value(caches::enforce_size(&cache, size)?),
            Self::KeepOnlySetAside { cache } => to_value(caches::keep_only_set_aside(&cache)?),
            Self::ListSetAside { caches } => to_value(set_aside::list(&caches)?),
            Self::ExportSetAside { caches, whole_cache } => {
                let output = UnixStream::from(descriptor()?.try_clone_to_owned()?);
                to_value(set_aside::export(&caches, whole_cache, output)?)
            }
            Self::RemoveSetAside { cache } => to_value(trees::delete(&cache.set_aside())?),
            Self::Delete { folder } => {
                // A limit that is left behind harms nothing.
                let _ = caches::lift_quota(&CacheDir(folder.clone()));
                to_value(trees::delete(&folder)?)
            }
        }?)
    }
}

/// The whole life of a helper. It has let go of every mount by the time that it replies.
pub fn run(channel: &UnixStream, passed: Option<BorrowedFd<'_>>) -> i32 {
    let work = || {
        // The keeper's standard input is its listening socket, which must close when the keeper dies.
        rustix::stdio::dup2_stdin(channel)?;
        crate::linux::namespace::work_from_proc()?;
        let mut input = BufReader::new(channel);
        let job: Job = read_work(&mut input)?;
        if job.reads_tenants_input() {
            files::set("/proc/self/oom_score_adj", "1000")?;
        }
        match job.is_killable() {
            true => killably(channel, || job.run(channel, input, passed)),
            false => job.run(channel, input, passed),
        }
    };
    reply(channel, work());
    0
}

/// The supervisor does this itself for a cgroup that is still empty.
pub fn set_limits(cgroup: &Cgroup, limits: &Limits) -> Result<()> {
    limits::set_memory_limit(cgroup, limits.memory_limit)?;
    limits::set_memory_request(cgroup, limits.memory_request)?;
    limits::set_swap_limit(cgroup, limits.swap_limit)?;
    limits::set_cpu_limit(cgroup, limits.cpu_limit)?;
    limits::set_cpu_weight(cgroup, limits.cpu_weight())?;
    limits::set_pids_limit(cgroup, limits.pids_limit)
}

/// Returns when the mount table has changed, and fails when the supervisor has stopped waiting.
fn await_change(table: &std::fs::File, supervisor: &UnixStream) -> Result<()> {
    let mut waits = [PollFd::new(table, PollFlags::PRI), PollFd::new(supervisor, PollFlags::RDHUP)];
    rustix::io::retry_on_intr(|| poll(&mut waits, None))?;
    ensure_wanted(supervisor)
}
