//! Creates, blocks, clears and cleans up a unit's target. Every step is idempotent.
//!
//! Between runs a dead mount blocks the target, so that writes fail. Some daemons refuse to mount on a mount point.
//! So during a restart the directory is bare, and the immutable flag guards it instead.

use super::pins::{Held, Pins};
use super::probe::{Located, Presence, locate, top};
use super::{consumers, guard};
use crate::linux::mount::PathFd;
use crate::linux::{files, fuse, mount_table, sys};
use crate::unit::{MountId, ResolvedBind};
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, Mode, mkdirat, unlinkat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

/// A target, and the paths of its pins and its guard's journal entry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TargetPaths {
    pub target: PathBuf,
    pub created_dirs: CreatedDirs,
    /// The group of a daemon that is not root.
    pub group: Option<u32>,
    pub pins: PathBuf,
    pub guard_journal: PathBuf,
}

/// Which directories the agent makes before a mount, and removes after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CreatedDirs {
    Nothing,
    Target,
    TargetAndParent,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum BlockOutcome {
    Blocked {
        mount: MountId,
        stranded: Vec<String>,
    },
    /// The target was removed, or holds someone else's mount.
    TakenAway,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ClearOutcome {
    Cleared,
    TakenAway,
}

/// The target was bare when the run began, so a mount there of the expected kind is the run's.
pub fn find_mount(target: &Path, only_fuse: bool) -> Result<Option<MountId>> {
    let Some((mount, _)) = top(target)? else { return Ok(None) };
    Ok((!only_fuse || is_fuse(mount)?).then_some(mount))
}

pub fn is_fuse(mount: MountId) -> Result<bool> {
    Ok(mount_table::find(mount.id)?.is_some_and(|entry| entry.is_fuse()))
}

/// Makes a directory in a parent that is reached through no symbolic link.
pub fn make_directory(path: &Path) -> Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).context("it has no parent")?;
    rustix::process::umask(Mode::empty());
    let made = PathFd::open(parent).and_then(|parent| mkdirat(parent, name, Mode::from_raw_mode(0o750)));
    rustix::process::umask(Mode::from_raw_mode(0o077));
    made.or_else(|error| if error == Errno::EXIST { Ok(()) } else { Err(error) })
        .with_context(|| format!("cannot make {path:?}"))
}

/// A plain `rmdir`. A directory that holds files, or someone else's mount, stays.
pub fn remove_directory(path: &Path) {
    if let Some((parent, name)) = path.parent().zip(path.file_name()) {
        let _ = PathFd::open(parent).and_then(|parent| unlinkat(parent, name, AtFlags::REMOVEDIR));
    }
}

/// Unmounts `mount` and no other.
pub fn unmount(target: &Path, mount: MountId) -> Result<Presence> {
    let Located { presence, top } = locate(target, mount)?;
    // Someone else may have unmounted it just now.
    if let Some(Err(error)) = top.map(PathFd::detach)
        && locate(target, mount)?.presence != Presence::Gone
    {
        return Err(error.context(format!("{target:?} is still mounted")));
    }
    if presence == Presence::Gone {
        unmount_if_moved(mount)?;
    }
    Ok(presence)
}

/// Unmounts a mount that was moved, or whose parent folder was renamed. Only its unique ID can identify it then.
pub fn unmount_if_moved(mount: MountId) -> Result<()> {
    let is_mounted = || mount.unique.and_then(sys::is_mounted) == Some(true);
    if is_mounted()
        && let Some(entry) = mount_table::find(mount.id)?
    {
        locate(&entry.point, mount)?.top.map_or(Ok(()), PathFd::detach)?;
        ensure!(
            !is_mounted(),
            "it was moved to {:?}, where another mount hides it; unmount that one",
            entry.point
        );
    }
    Ok(())
}

impl TargetPaths {
    pub fn make(&self) -> Result<()> {
        self.created_paths().into_iter().rev().try_for_each(make_directory)?;
        match self.group {
            // If the target is already mounted, its permissions are the daemon's to set.
            Some(group) if self.is_chosen() && top(&self.target)?.is_none() => {
                // `fusermount` and libfuse refuse a mount point that their user may not write to.
                let mut folders = self.created_paths().into_iter().zip([0o770, 0o750]);
                folders.try_for_each(|(folder, mode)| files::open_to_group(folder, group, mode))
            }
            _ => Ok(()),
        }
    }

    /// The directories that the agent creates, innermost first.
    fn created_paths(&self) -> Vec<&Path> {
        let count = match self.created_dirs {
            CreatedDirs::Nothing => 0,
            CreatedDirs::Target => 1,
            CreatedDirs::TargetAndParent => 2,
        };
        self.target.ancestors().take(count).collect()
    }

    /// Leaves a dead mount on the target: the run's own, or else a placeholder. If the run's mount is gone from the
    /// target, one of `binds` may still hold it.
    pub fn block(
        &self,
        mount: Option<MountId>,
        binds: &[ResolvedBind],
        caller_may_unmount: bool,
        is_paused: bool,
    ) -> Result<BlockOutcome> {
        let pins = Pins::at(&self.pins);
        let blocking_mount = match (mount, top(&self.target)?) {
            (Some(mount), Some((found, _))) if found == mount => mount,
            (Some(mount), Some(_)) if locate(&self.target, mount)?.presence == Presence::Hidden => mount,
            // An earlier agent attached this placeholder, and was then killed.
            (_, Some((found, _))) if pins.placeholder() == Some(found) => found,
            (_, Some(_)) => return Ok(BlockOutcome::TakenAway),
            // However the daemon ended, the driver may have unmounted the target and be about to remove it.
            (Some(_), None) if caller_may_unmount => return Ok(BlockOutcome::TakenAway),
            (_, None) => {
                if self.is_chosen() {
                    self.make()?;
                }
                let directory = match PathFd::open(&self.target) {
                    Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NOTCONN) => {
                        return Ok(BlockOutcome::TakenAway);
                    }
                    opened => opened.with_context(|| format!("cannot open {:?}", self.target))?,
                };
                // A copy of a pin needs no pin of its own, however many restarts fail.
                let placeholder = pins.any_whole()?.map_or_else(fuse::dead_mount, |pin| pin.clone_mount())?;
                let stat = placeholder.stat()?;
                pins.note_placeholder(stat.into())?;
                placeholder.attach(&directory)?;
                stat.into()
            }
        };
        guard::lift(&self.guard_journal)?;
        let lost = mount.filter(|lost| lost.device != blocking_mount.device);
        let stranded = lost.map_or(Ok(Vec::new()), |lost| self.pin_lost(lost, binds, is_paused))?;
        consumers::record_nested_mounts(&pins, Some(blocking_mount.device))?;
        Ok(BlockOutcome::Blocked { mount: blocking_mount, stranded })
    }

    /// Pins the lost mount through a bind. If no bind or pin holds the mount, returns its consumers, which cannot be
    /// repaired safely.
    fn pin_lost(&self, lost: MountId, binds: &[ResolvedBind], is_paused: bool) -> Result<Vec<String>> {
        let pins = Pins::at(&self.pins);
        for resolved in binds {
            if let Some(bind) = resolved.mount.filter(|bind| bind.device == lost.device)
                && let Some(mount_fd) = locate(&resolved.path, bind)?.top
            {
                // Someone outside the unit may have the connection open.
                if !is_paused {
                    fuse::Connection::open(lost.device)?.abort()?;
                }
                return pins.pin_copy(lost.device, &mount_fd.clone_mount()?).map(|()| Vec::new());
            }
        }
        if pins.devices()?.contains(&lost.device) {
            return Ok(Vec::new());
        }
        let why = "the daemon removed its own mount, so that its copies cannot be told from other volumes";
        Ok(consumers::holders(lost.device)?.iter().map(|holder| format!("{holder}: {why}")).collect())
    }

    /// Whether the agent chose the target. No one else knows such a target, so it needs no guard and cannot be taken
    /// away.
    pub(super) fn is_chosen(&self) -> bool {
        self.created_dirs == CreatedDirs::TargetAndParent
    }

    /// Removes the dead mount, if there is one, and guards the directory until the next run has mounted. If that run
    /// `is_staged`, the old mount stays until the new one replaces it.
    pub fn clear(&self, mount: Option<MountId>, is_staged: bool) -> Result<ClearOutcome> {
        let pins = Pins::at(&self.pins);
        if let Some(mount) = mount {
            match locate(&self.target, mount)? {
                Located { top: Some(dead), .. } => {
                    // Any other file system's number is shared with mounts that are not the unit's.
                    ensure!(
                        is_fuse(mount)?,
                        "only a FUSE mount can be restarted; stop the unit, and start it anew"
                    );
                    pins.pin(mount.device, &dead)?;
                    if !self.is_chosen() {
                        guard::raise(&self.target, &self.guard_journal)?;
                    }
                    if is_staged {
                        return Ok(ClearOutcome::Cleared);
                    }
                    dead.detach()?;
                }
                Located { presence: Presence::Hidden, .. } => {
                    bail!("another mount hides the unit's on {:?}; unmount it", self.target)
                }
                // A raised guard would mean that an earlier agent unmounted the target, and was then killed.
                _ if !self.is_chosen() && !guard::is_raised(&self.guard_journal) => {
                    return Ok(ClearOutcome::TakenAway);
                }
                _ => {}
            }
        }
        self.make()?;
        let directory =
            PathFd::open(&self.target).with_context(|| format!("cannot open {:?}", self.target))?;
        ensure!(!directory.stat()?.is_mount_root, "{:?} holds someone else's mount; unmount it", self.target);
        Ok(ClearOutcome::Cleared)
    }

    /// Ends a restart. The pins that are `still_held` stay, so that the next repair tries again.
    pub fn finish_restart(&self, still_held: Option<&Held>) -> Result<()> {
        guard::lift(&self.guard_journal)?;
        still_held.map_or(Ok(()), |keep| Pins::at(&self.pins).release(keep))
    }

    /// Removes everything of the unit's from the target. If the unit `may_restart`, the dead mounts that consumers
    /// hold stay pinned.
    pub fn clean_up(&self, mount: Option<MountId>, may_restart: bool) -> Result<()> {
        let pins = Pins::at(&self.pins);
        // The guard is lifted first, so that a caller who sees the mount disappear can remove the directory.
        guard::lift(&self.guard_journal)?;
        if may_restart
            && let Some(mount) = mount
            && let Some(dead) = locate(&self.target, mount)?.top
        {
            pins.pin(mount.device, &dead)?;
        }
        if let Some(mount) = mount
            && unmount(&self.target, mount)? == Presence::Hidden
        {
            bail!("another mount hides the unit's on {:?}; unmount it", self.target);
        }
        // A stop may have overtaken the helper that made a placeholder.
        if let Some(placeholder) = pins.placeholder() {
            unmount(&self.target, placeholder)?;
        }
        self.created_paths().into_iter().for_each(remove_directory);
        pins.release(&if may_restart { consumers::held(&pins)? } else { Held::default() })
    }
}
