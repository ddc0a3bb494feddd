//! Makes and removes a unit's binds. Both operations are idempotent.

use super::pins::Pins;
use super::probe::{Presence, ProbeResult, locate, query_daemon, top};
use super::target::{TargetPaths, is_fuse, make_directory, remove_directory, unmount_if_moved};
use crate::linux::mount::PathFd;
use crate::linux::mount_table::Propagation;
use crate::unit::{MountId, ResolvedBind};
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::FileType;
use rustix::mount::MountFlags;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

/// The bind's mount, or why the bind could not be made.
pub type BindResult = Result<MountId, String>;

pub fn make(
    paths: &TargetPaths,
    mount: MountId,
    binds: &[ResolvedBind],
    remake_unmounted: bool,
    has_daemon: bool,
    supervisor: &UnixStream,
) -> Result<Vec<BindResult>> {
    let source = locate(&paths.target, mount)?.top.context("the unit's mount is gone")?;
    ensure!(!has_daemon || query_daemon(&source, mount)? != ProbeResult::Dead, "the unit's mount is dead");
    let devices = devices(paths, Some(mount))?;
    let pins = Pins::at(&paths.pins);
    let interrupted: Option<PathBuf> = pins.interrupted_swap(None)?;
    let make = |resolved: &ResolvedBind| {
        let was_swapping = interrupted.as_ref() == Some(&resolved.path);
        let stale = match (top(&resolved.path)?, resolved.mount) {
            (Some((found, _)), _) if !is_ours(resolved, found, &devices)? => {
                bail!("it holds someone else's mount")
            }
            (Some((found, _)), _) if found.device == mount.device => return Ok(found),
            (Some((_, stale)), _) => Some(stale),
            (None, Some(unmounted)) if !remake_unmounted && !was_swapping => return Ok(unmounted),
            (None, _) => None,
        };
        let subtree = source.beneath(&resolved.bind.subpath).context("the subpath is unusable")?;
        ensure!(
            resolved.bind.subpath.as_os_str().is_empty() || subtree.kind()? == FileType::Directory,
            "the subpath is not a directory"
        );
        let clone = subtree.clone_tree()?;
        // Mounts and unmounts inside one pod's bind must not propagate to other binds.
        clone.set_propagation(Propagation::Private)?;
        clone.restrict(if resolved.bind.read_only { MountFlags::RDONLY } else { MountFlags::empty() })?;
        super::abandonment::ensure_wanted(supervisor)?;
        match stale {
            Some(stale) if clone.attach_beneath(&stale) => stale.detach()?,
            Some(stale) => pins.during_swap(None, &resolved.path, || clone.replace(stale, &resolved.path))?,
            None => {
                if resolved.bind.create {
                    make_directory(&resolved.path)?;
                }
                clone.attach(&PathFd::open(&resolved.path).context("cannot open it")?)?;
            }
        }
        Ok(clone.stat()?.into())
    };
    let made = binds
        .iter()
        .map(|resolved| make(resolved).map_err(|error| format!("cannot bind {:?}: {error:#}", resolved.path)))
        .collect();
    interrupted.map_or(Ok(()), |_| pins.end_swap(None)).map(|()| made)
}

/// Tries to remove every bind, and returns the first error.
pub fn remove(paths: &TargetPaths, mount: Option<MountId>, binds: &[ResolvedBind]) -> Result<()> {
    let devices = if binds.is_empty() { Vec::new() } else { devices(paths, mount)? };
    let remove = |resolved: &ResolvedBind| {
        while let Some((found, mount_fd)) = top(&resolved.path)? {
            if !is_ours(resolved, found, &devices)? {
                let is_hidden = resolved.mount.map(|ours| locate(&resolved.path, ours)).transpose()?;
                ensure!(
                    is_hidden.is_none_or(|ours| ours.presence == Presence::Gone),
                    "another mount hides it; unmount that one"
                );
                break;
            }
            mount_fd.detach()?;
        }
        resolved.mount.map_or(Ok(()), unmount_if_moved)?;
        if resolved.bind.create {
            remove_directory(&resolved.path);
        }
        Ok(())
    };
    let results: Vec<Result<()>> = binds
        .iter()
        .map(|resolved| remove(resolved).with_context(|| format!("cannot unbind {:?}", resolved.path)))
        .collect();
    results.into_iter().collect()
}

/// The device numbers that are known to be the unit's, because its mount or a pin still holds them.
fn devices(paths: &TargetPaths, mount: Option<MountId>) -> Result<Vec<u64>> {
    let mut devices: Vec<u64> = Pins::at(&paths.pins).devices()?.into_iter().collect();
    if let Some(mount) = mount
        && locate(&paths.target, mount)?.presence != Presence::Gone
    {
        devices.push(mount.device);
    }
    Ok(devices)
}

/// Matches by device number when the bind's mount ID is unrecorded, or was changed by a repair. Other mounts share a
/// block device's number, so for a disk this counts only while no ID on that device is recorded.
fn is_ours(resolved: &ResolvedBind, found: MountId, devices: &[u64]) -> Result<bool> {
    Ok(resolved.mount == Some(found)
        || devices.contains(&found.device)
            && (resolved.mount.is_none_or(|known| known.device != found.device) || is_fuse(found)?))
}
