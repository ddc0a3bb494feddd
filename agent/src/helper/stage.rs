//! Keeps a caller's target covered while its daemon is replaced, so that calls by path wait and do not fail.
//!
//! Many daemons refuse to mount on a mount point. So the new daemon mounts on a *stage* in the agent's own folder, and
//! its mount is then swapped in. Many also unmount their target when they are signalled, so they get a decoy to remove.

use super::guard;
use super::pins::Pins;
use super::probe::{locate, top};
use super::target::{TargetPaths, remove_directory};
use crate::linux::mount::PathFd;
use crate::linux::mount_table;
use crate::unit::MountId;
use anyhow::{Context, Result, ensure};
use std::path::Path;

/// Swaps the stage's mount into the target if `is_ready`, and removes the stage. A swap that is half done is finished
/// in any case. Returns the mount on the target, if that is the unit's.
pub fn leave(paths: &TargetPaths, stage: &Path, is_ready: bool) -> Result<Option<MountId>> {
    let pins = Pins::at(&paths.pins);
    if let Some((new, staged)) = top(stage)? {
        let clone = || {
            let clone = staged.clone_mount()?;
            pins.note_placeholder(clone.stat()?.into()).map(|()| clone)
        };
        let is_beneath = |old: MountId| {
            let table = mount_table::read()?;
            let parent = table.iter().find(|entry| entry.id == old.id).map(|entry| entry.parent);
            anyhow::Ok(table.iter().any(|entry| Some(entry.id) == parent && entry.device == new.device))
        };
        match top(&paths.target)? {
            Some((found, _)) if found.device == new.device => {}
            Some((old, old_fd)) if is_beneath(old)? => old_fd.detach()?,
            _ if !is_ready => {}
            Some((old, old_fd)) => {
                let is_own = pins.devices()?.contains(&old.device);
                ensure!(is_own, "{:?} holds someone else's mount; unmount it", paths.target);
                let clone = clone()?;
                if clone.attach_beneath(&old_fd) {
                    old_fd.detach()?
                } else {
                    clone.replace(old_fd, &paths.target)?
                }
            }
            None => clone()?.attach(&PathFd::open(&paths.target).context("the target is gone")?)?,
        }
        staged.detach()?;
    }
    stage.ancestors().take(2).for_each(remove_directory);
    let old = pins.devices()?;
    let is_own = |mount: &MountId| old.contains(&mount.device) || pins.placeholder() == Some(*mount);
    Ok(top(&paths.target)?.map(|(mount, _)| mount).filter(is_own))
}

/// Pins a live mount, so that its consumers can be repaired whatever its daemon unmounts.
pub fn shield(paths: &TargetPaths, mount: MountId) -> Result<()> {
    let Some(live) = locate(&paths.target, mount)?.top else { return Ok(()) };
    let pins = Pins::at(&paths.pins);
    pins.pin(mount.device, &live)?;
    if paths.is_chosen() {
        return Ok(());
    }
    guard::raise(&paths.target, &paths.guard_journal)?;
    pins.of_device(mount.device)?.context("the pin is gone")?.clone_mount()?.attach(&live)
}

/// Removes the decoy, if the daemon has not.
pub fn unshield(paths: &TargetPaths, mount: MountId) -> Result<()> {
    match top(&paths.target)? {
        Some((found, decoy)) if found.device == mount.device && found.id != mount.id => decoy.detach(),
        _ => Ok(()),
    }
}
