//! Finds out whether a mount is there, and whether its daemon answers.
//!
//! `stat` is answered from a cache, and `statfs` by path succeeds on the bare directory. So a probe
//! opens the target, asks `fstatfs`, and then checks that the same mount is still in place.

use super::lock::HelperLock;
use crate::linux::mount::PathFd;
use crate::linux::{fuse, mount_table, process, sys};
use crate::unit::MountId;
use anyhow::{Context, Result};
use rustix::fs::{AtFlags, StatFs, StatxFlags, fstatfs, statx};
use rustix::io::Errno;
use rustix::mount::MountFlags;
use serde::{Deserialize, Serialize};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Presence {
    /// The target shows the mount.
    OnTop,
    /// The mount exists, but another mount hides it.
    Hidden,
    Gone,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProbeResult {
    /// Without statistics if the daemon chose to answer with an error.
    Alive(Option<Statistics>),
    Dead,
    Gone,
    /// The daemon could not be probed, for this reason.
    Obstructed(String),
    /// The supervisor stopped waiting for the helper.
    TimedOut,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Statistics {
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub available_bytes: u64,
    pub total_inodes: u64,
    pub free_inodes: u64,
}

/// The mount that the target shows, if it is a mount point.
pub fn top(target: &Path) -> Result<Option<(MountId, PathFd)>> {
    let mount_fd = match PathFd::open(target) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NOTCONN) => return Ok(None),
        opened => opened.with_context(|| format!("cannot open {target:?}"))?,
    };
    let stat = mount_fd.stat()?;
    Ok(stat.is_mount_root.then(|| (stat.into(), mount_fd)))
}

pub struct Located {
    pub presence: Presence,
    /// The mount itself, if it is on top.
    pub top: Option<PathFd>,
}

pub fn locate(target: &Path, mount: MountId) -> Result<Located> {
    let on_top = |mount_fd| Ok(Located { presence: Presence::OnTop, top: Some(mount_fd) });
    let presence = match top(target)? {
        Some((found, mount_fd)) if found == mount => return on_top(mount_fd),
        Some((found, mount_fd))
            if found == (MountId { unique: None, ..mount }) && mount_fd.stat()?.is_damaged =>
        {
            return on_top(mount_fd);
        }
        // The kernel has given the ID to another mount.
        Some((found, _)) if found.id == mount.id => Presence::Gone,
        _ if mount.unique.and_then(sys::is_mounted) == Some(false) => Presence::Gone,
        _ => {
            let listed = mount_table::find(mount.id)?
                .is_some_and(|entry| entry.device == mount.device && entry.point == target);
            if listed { Presence::Hidden } else { Presence::Gone }
        }
    };
    Ok(Located { presence, top: None })
}

pub fn probe(target: &Path, mount: MountId, caller_may_unmount: bool) -> Result<ProbeResult> {
    let outcome = locate(target, mount)?
        .top
        .map(|mount_fd| query_daemon(&clone_if_caller_may_unmount(mount_fd, caller_may_unmount), mount))
        .transpose()?;
    Ok(match (locate(target, mount)?.presence, outcome) {
        (Presence::OnTop, Some(outcome)) => outcome,
        (Presence::Gone, _) => ProbeResult::Gone,
        _ => ProbeResult::Obstructed("another mount hides it; unmount that one".to_owned()),
    })
}

/// A daemon that takes longer would hold up a batch.
pub const SLOW_PROBE: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
pub struct BatchProbeItem {
    pub target: PathBuf,
    pub mount: MountId,
    pub caller_may_unmount: bool,
    /// The unit's probe lock. A batch that hangs on this mount keeps it, and so counts as the unit's one helper.
    pub lock: HelperLock,
}

#[derive(Serialize, Deserialize)]
pub struct BatchResult {
    /// The indexes of the mounts that failed, or took longer than `SLOW_PROBE`.
    pub suspects: Vec<usize>,
    /// How many mounts were probed before the time ran out.
    pub probed: usize,
}

pub fn probe_batch(items: &[BatchProbeItem], time: Duration, locks: BorrowedFd<'_>) -> Result<BatchResult> {
    let mut suspects = Vec::new();
    let began = Instant::now();
    for (index, BatchProbeItem { target, mount, caller_may_unmount, lock }) in items.iter().enumerate() {
        let probe_began = Instant::now();
        if index > 0 && probe_began - began > time {
            return Ok(BatchResult { suspects, probed: index });
        }
        let probe = || {
            let mount_fd = top(target).ok()?.filter(|(found, _)| found == mount)?.1;
            query_daemon(&clone_if_caller_may_unmount(mount_fd, *caller_may_unmount), *mount).ok()
        };
        let is_alive = lock.try_lock(locks)? && matches!(probe(), Some(ProbeResult::Alive(_)));
        if !is_alive || probe_began.elapsed() > SLOW_PROBE {
            suspects.push(index);
        }
        lock.unlock(locks)?;
    }
    Ok(BatchResult { suspects, probed: items.len() })
}

/// Clones a mount that its driver may unmount, so that the probe never makes that unmount fail as busy.
fn clone_if_caller_may_unmount(mount_fd: PathFd, caller_may_unmount: bool) -> PathFd {
    if caller_may_unmount { mount_fd.clone_mount().unwrap_or(mount_fd) } else { mount_fd }
}

#[derive(Serialize, Deserialize)]
pub enum MountOutcome {
    Alive(MountId),
    Dead,
    /// The program has finished, and has mounted nothing.
    Missing,
}

/// Waits until a mount answers or is dead, or until the supervisor hangs up. Only a FUSE mount counts, unless the
/// program that mounts has `finished`.
pub fn await_mount(
    target: &Path,
    finished: bool,
    flags: MountFlags,
    supervisor: &UnixStream,
) -> Result<MountOutcome> {
    let table = std::fs::File::open(mount_table::OWN)?;
    loop {
        if let Some((mount, mount_fd)) = top(target)? {
            // This fails if the mount has just been removed, so the error counts only after the check below.
            let restricted = mount_fd.restrict(flags);
            let outcome = match fstatfs(&mount_fd) {
                Ok(found) if !finished && u32::try_from(found.f_type) != Ok(fuse::MAGIC) => None,
                // The daemon refused the kernel's first request.
                Err(Errno::CONNREFUSED) => Some(ProbeResult::Dead),
                result => Some(interpret(result, &mount_fd, mount)?),
            };
            drop(mount_fd);
            // A daemon that gives up, as s3fs does on a wrong key, may have unmounted by now.
            if let Some(outcome) = outcome
                && locate(target, mount)?.presence == Presence::OnTop
            {
                let is_alive = matches!(outcome, ProbeResult::Alive(_));
                return restricted
                    .map(|()| if is_alive { MountOutcome::Alive(mount) } else { MountOutcome::Dead });
            }
        }
        if finished {
            return Ok(MountOutcome::Missing);
        }
        super::abandonment::await_table_change(&table, supervisor)?;
    }
}

pub fn query_daemon(mount_fd: &PathFd, mount: MountId) -> Result<ProbeResult> {
    interpret(fstatfs(mount_fd), mount_fd, mount)
}

fn interpret(
    mut result: rustix::io::Result<StatFs>,
    mount_fd: &PathFd,
    mount: MountId,
) -> Result<ProbeResult> {
    // Without `allow_other`, the kernel returns zeros to all but the mount's user, and does not ask the daemon.
    if result.is_ok_and(|found| found.f_bsize == 0 && found.f_namelen == 0) {
        result = as_user_of(mount, || fstatfs(mount_fd))?;
    }
    let is_disconnected = |error: Errno| matches!(error, Errno::NOTCONN | Errno::CONNABORTED);
    // A daemon may pass such an error on from its backend, so a second kind of request must fail too.
    let getattr = || statx(mount_fd, "", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, StatxFlags::TYPE);
    Ok(match result {
        Err(error) if is_disconnected(error) && getattr().is_err() => ProbeResult::Dead,
        // An error of the daemon's own choosing is an answer too.
        result => ProbeResult::Alive(result.ok().map(|found| {
            let bytes = |blocks: u64| blocks.saturating_mul(found.f_frsize.unsigned_abs());
            Statistics {
                total_bytes: bytes(found.f_blocks),
                free_bytes: bytes(found.f_bfree),
                available_bytes: bytes(found.f_bavail),
                total_inodes: found.f_files,
                free_inodes: found.f_ffree,
            }
        })),
    })
}

/// Runs `work` as the mount's user.
fn as_user_of<T>(mount: MountId, work: impl FnOnce() -> T) -> Result<T> {
    let (uid, gid) = mount_table::find(mount.id)?.map_or((0, 0), |entry| entry.fuse_owner());
    process::switch_user(uid, gid)?;
    let result = work();
    process::switch_user(0, 0)?;
    Ok(result)
}
