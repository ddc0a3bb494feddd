//! Sets up the run folder: the agent's own mounts, its programs, and the lock that makes it the only one.

use crate::layout::{FUSERMOUNT_NAMES, RunDir};
use crate::linux::mount::PathFd;
use crate::linux::mount_table::Propagation;
use crate::linux::{files, host};
use crate::unit::Digest;
use anyhow::{Context, Result, bail};
use rustix::mount::{MountFlags, mount, mount_remount};
use sha2::{Digest as _, Sha256};
use std::ffi::CString;
use std::fs::{File, TryLockError};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

const FOR_PROGRAMS: MountFlags = crate::unit::mount_options::SAFE_FLAGS;
const FOR_DATA: MountFlags = FOR_PROGRAMS.union(MountFlags::NOEXEC);

pub fn open(path: &Path) -> Result<RunDir> {
    files::make_folder(path, 0o755)?;
    Ok(RunDir::new(path.canonicalize()?))
}

pub fn take_lock(dir: &RunDir) -> Result<File> {
    // A daemon that is not root needs to search this folder, to reach its secrets and its target.
    files::make_folder(&dir.state(), 0o711)?;
    let path = dir.supervisor_lock();
    let lock = File::options()
        .create(true)
        .append(true)
        .open(&path)
        .with_context(|| format!("cannot open {path:?}"))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => {
            bail!(
                "another agent is already running on {:?}; stop it first, or give this one its own --run-dir",
                dir.path()
            )
        }
        Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {path:?}")),
    }
}

pub fn prepare(dir: &RunDir, log_space: u64) -> Result<()> {
    files::make_folder(&dir.bin(), 0o755)?;
    mount_own(&dir.tmpfs(), "tmpfs", FOR_DATA, &format!("size={log_space},mode=700"), Propagation::Private)?;
    mount_own(&dir.all_secrets(), "ramfs", FOR_DATA, "mode=711", Propagation::Private)?;
    mount_own(&dir.stages(), "tmpfs", FOR_DATA, "size=4k,mode=711", Propagation::Shared)?;
    let folders =
        [dir.records(), dir.runs(), dir.stand_ins(), dir.forced_stops(), dir.logs(), dir.all_pins()];
    folders.iter().try_for_each(|folder| files::make_folder(folder, 0o700))?;

    let program = std::env::current_exe().context("cannot find the agent's own binary")?;
    link_fusermount(dir, &program)?;
    files::list(&dir.binaries()).iter().filter(|old| **old != program).try_for_each(|old| files::remove(old))
}

/// Copies the agent's binary to a folder that outlives its container, and returns the copy's path.
///
/// The folder is a tmpfs of its own: /run is often `noexec`, and a program on /var would keep that busy at shutdown.
pub fn install_binary(run_dir: &Path, binary: &[u8]) -> Result<PathBuf> {
    let folder = open(run_dir)?.binaries();
    mount_own(&folder, "tmpfs", FOR_PROGRAMS, "size=128m,mode=755", Propagation::Private)?;
    let path = folder.join(Digest::of(Sha256::new_with_prefix(binary)).hex());
    if !path.exists() {
        files::replace(&path, binary)?;
    }
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755))?;
    Ok(path)
}

/// Mounts a file system of the agent's own, unless an earlier agent has.
fn mount_own(
    point: &Path,
    kind: &str,
    flags: MountFlags,
    options: &str,
    propagation: Propagation,
) -> Result<()> {
    files::make_folder(point, 0o700)?;
    if PathFd::open(point)?.stat()?.is_mount_root {
        // A tmpfs cannot shrink below what it holds. If the remount fails, the old size stays until the next start.
        let _ = mount_remount(point, flags, options);
    } else {
        mount("mountwarden", point, kind, flags, &*CString::new(options)?)
            .with_context(|| format!("cannot mount a {kind} on {point:?}"))?;
        // The mount is made private first, so that mounts under it reach no other namespace.
        // In container mode they must reach the host, or they would end with the container.
        if !host::is_container_mode() {
            PathFd::open(point)?.set_propagation(Propagation::Private)?;
        }
    }
    PathFd::open(point)?.set_propagation(propagation)
}

/// These are links and not copies, because /run is often `noexec`. Each is replaced atomically, for running daemons.
fn link_fusermount(dir: &RunDir, program: &Path) -> Result<()> {
    let draft = dir.bin().join(".draft");
    for name in FUSERMOUNT_NAMES {
        files::remove(&draft)?;
        std::os::unix::fs::symlink(program, &draft)
            .and_then(|()| std::fs::rename(&draft, dir.bin().join(name)))
            .with_context(|| format!("cannot link {name} in {:?}", dir.bin()))?;
    }
    Ok(())
}
