//! The mounts that the agent makes itself: tmpfs, NFS, a block device, a local directory.
//!
//! Each mount is fully set up before it is attached, so that an attempt which hangs has changed nothing.

use super::probe::top;
use super::{nfs_mount, ownership};
use crate::linux::files;
use crate::linux::mount::PathFd;
use crate::linux::mount_table::Propagation;
use crate::unit::{KernelMount, MountId, Source, mount_options};
use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::FileType;
use rustix::mount::MountFlags;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

pub fn mount(
    target: &Path,
    source: &Source,
    forced: MountFlags,
    owning_group: Option<u32>,
    timeout: Duration,
    supervisor: &UnixStream,
) -> Result<MountId> {
    // An earlier agent mounted this, and was then killed.
    if let Some((mount, _)) = top(target)? {
        return Ok(mount);
    }
    // Without the alarm, the kernel would retry a silent server long after the start has failed.
    nix::unistd::alarm::set(u32::try_from(timeout.as_secs())?.saturating_add(1));
    let mount = match source {
        Source::Kernel(mount) => make(mount)?,
        Source::Directory { path, require_mount_point } => clone(path, *require_mount_point)?,
        Source::Program(_) | Source::Sidecar(_) => bail!("this mount needs a daemon"),
    };
    mount.restrict(forced)?;
    owning_group.map_or(Ok(()), |gid| ownership::give_to_group(&mount, gid))?;
    super::abandonment::ensure_wanted(supervisor)?;
    mount.attach(&PathFd::open(target).with_context(|| format!("cannot open {target:?}"))?)?;
    Ok(mount.stat()?.into())
}

fn clone(path: &Path, require_mount_point: bool) -> Result<PathFd> {
    let directory = PathFd::open(path).with_context(|| format!("cannot open the source {path:?}"))?;
    ensure!(
        !require_mount_point || directory.stat()?.is_mount_root,
        "the source {path:?} is not a mount point; mount its disk first"
    );
    let clone = directory.clone_tree()?;
    // Otherwise unmounting the clone would also unmount what is below the source.
    clone.set_propagation(Propagation::Private)?;
    Ok(clone)
}

fn make(mount: &KernelMount) -> Result<PathFd> {
    let options = mount_options::for_kernel(&mount.options).map_err(|why| anyhow!(why))?;
    let source = if mount.source.is_empty() { &mount.kind } else { &mount.source };
    let mut parameters = vec![("source", Some(source.as_str()))];
    parameters.extend(mount_options::of_file_system(options.flags).map(|name| (name, None)));
    let made = if mount.is_nfs() {
        nfs_mount::make(mount, &parameters, options.parameters)
    } else {
        if mount.is_on_device() {
            check_device(mount)?;
        }
        parameters.extend(options.parameters.iter().map(|(name, value)| (name.as_str(), value.as_deref())));
        PathFd::new_mount(&mount.kind, parameters)
    };
    let made = made.with_context(|| format!("cannot mount {source:?}"))?;
    made.restrict(options.flags).map(|()| made)
}

/// Requires a block device and a type that uses one. A type such as `proc` ignores its source, and would bypass the
/// source roots.
fn check_device(mount: &KernelMount) -> Result<()> {
    let source = &mount.source;
    let device =
        PathFd::open(source.as_ref()).with_context(|| format!("cannot open the source {source:?}"))?;
    ensure!(device.kind()? == FileType::BlockDevice, "the source {source:?} is not a block device");
    // Makes the kernel load the type's module, so that /proc/filesystems lists the type.
    let _ = rustix::mount::fsopen(&mount.kind, rustix::mount::FsOpenFlags::FSOPEN_CLOEXEC);
    let is_listed =
        files::read("/proc/filesystems")?.lines().any(|line| line.strip_prefix('\t') == Some(&mount.kind));
    ensure!(
        is_listed,
        "this kernel has no {} file system for block devices; check the type, or load its module",
        mount.kind
    );
    Ok(())
}
