//! Makes and removes a unit's binds. Both can be repeated.

use super::pins::Pins;
use super::probe::{Presence, ProbeResult, ask, locate, top};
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
    ensure!(!has_daemon || ask(&source, mount)? != ProbeResult::Dead, "the unit's mount is dead");
    let devices = devices(paths, Some(mount))?;
    let pins = Pins::at(&paths.pins);
    let interrupted: Option<PathBuf> = pins.interrupted_swap(None)?;
    let make = |bound: &ResolvedBind| {
        let was_swapping = interrupted.as_ref() == Some(&bound.path);
        let stale = match (top(&bound.path)?, bound.mount) {
            (Some((found, _)), _) if !is_ours(bound, found, &devices)? => {
                bail!("it holds someone else's mount")
            }
            (Some((found, _)), _) if found.device == mount.device => return Ok(found),
            (Some((_, stale)), _) => Some(stale),
            (None, Some(unmounted)) if !remake_unmounted && !was_swapping => return Ok(unmounted),
            (None, _) => None,
        };
        let part = source.beneath(&bound.bind.subpath).context("the subpath is unusable")?;
        ensure!(
            bound.bind.subpath.as_os_str().is_empty() || part.kind()? == FileType::Directory,
            "the subpath is no directory"
        );
        let clone = part.clone_tree()?;
        // What one pod mounts or unmounts inside its bind is no other's business.
        clone.set_propagation(Propagation::Private)?;
        clone.restrict(if bound.bind.read_only { MountFlags::RDONLY } else { MountFlags::empty() })?;
        super::abandonment::ensure_wanted(supervisor)?;
        match stale {
            Some(stale) if clone.attach_beneath(&stale) => stale.detach()?,
            Some(stale) => pins.during_swap(None, &bound.path, || clone.replace(stale, &bound.path))?,
            None => {
                if bound.bind.create {
                    make_directory(&bound.path)?;
                }
                clone.attach(&PathFd::open(&bound.path).context("cannot open it")?)?;
            }
        }
        Ok(clone.stat()?.into())
    };
    let made = binds
        .iter()
        .map(|bound| make(bound).map_err(|error| format!("cannot bind {:?}: {error:#}", bound.path)))
        .collect();
    interrupted.map_or(Ok(()), |_| pins.end_swap(None)).map(|()| made)
}

/// Tries them all, and fails with the first that remains.
pub fn remove(paths: &TargetPaths, mount: Option<MountId>, binds: &[ResolvedBind]) -> Result<()> {
    let devices = if binds.is_empty() { Vec::new() } else { devices(paths, mount)? };
    let remove = |bound: &ResolvedBind| {
        while let Some((found, place)) = top(&bound.path)? {
            if !is_ours(bound, found, &devices)? {
                let is_hidden = bound.mount.map(|ours| locate(&bound.path, ours)).transpose()?;
                ensure!(
                    is_hidden.is_none_or(|ours| ours.presence == Presence::Gone),
                    "another mount hides it; unmount that one"
                );
                break;
            }
            place.detach()?;
        }
        bound.mount.map_or(Ok(()), unmount_if_moved)?;
        if bound.bind.create {
            remove_directory(&bound.path);
        }
        Ok(())
    };
    let results: Vec<Result<()>> = binds
        .iter()
        .map(|bound| remove(bound).with_context(|| format!("cannot unbind {:?}", bound.path)))
        .collect();
    results.into_iter().collect()
}

/// The device numbers that are known to be the unit's, because it still holds them.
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
fn is_ours(bound: &ResolvedBind, found: MountId, devices: &[u64]) -> Result<bool> {
    Ok(bound.mount == Some(found)
        || devices.contains(&found.device)
            && (bound.mount.is_none_or(|known| known.device != found.device) || is_fuse(found)?))
}
