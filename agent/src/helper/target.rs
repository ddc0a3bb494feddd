//! What is done to a unit's target, from making it to clearing it. Every step can be repeated.
//!
//! Between runs a dead mount covers the target. Some daemons refuse to mount on a mount point, so
//! during a restart the directory is bare, and guarded instead.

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

/// A target, and where the agent keeps what belongs to it.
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
    Bare,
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

/// Someone may have moved a mount, or renamed a folder above it. Only its unique ID can tell.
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
        self.made().into_iter().rev().try_for_each(make_directory)?;
        match self.group.filter(|_| self.is_chosen()) {
            // What is mounted there already is its daemon's.
            Some(group) if top(&self.target)?.is_none() => {
                // `fusermount` and libfuse refuse a mount point that their user may not write to.
                let mut folders = self.made().into_iter().zip([0o770, 0o750]);
                folders.try_for_each(|(folder, mode)| files::open_to_group(folder, group, mode))
            }
            _ => Ok(()),
        }
    }

    /// The innermost comes first.
    fn made(&self) -> Vec<&Path> {
        let count = match self.created_dirs {
            CreatedDirs::Nothing => 0,
            CreatedDirs::Target => 1,
            CreatedDirs::TargetAndParent => 2,
        };
        self.target.ancestors().take(count).collect()
    }

    /// Leaves a dead mount on the target: the run's own, or else a new one. If the run's is gone from the
    /// target, one of `binds` may still hold it.
    pub fn block(
        &self,
        mount: Option<MountId>,
        binds: &[ResolvedBind],
        caller_may_unmount: bool,
    ) -> Result<BlockOutcome> {
        let pins = Pins::at(&self.pins);
        let cover = match (mount, top(&self.target)?) {
            (Some(mount), Some((found, _))) if found == mount => mount,
            (Some(mount), Some(_)) if locate(&self.target, mount)?.presence == Presence::Hidden => mount,
            // An agent was killed after it had made this one.
            (_, Some((found, _))) if pins.placeholder() == Some(found) => found,
            (_, Some(_)) => return Ok(BlockOutcome::TakenAway),
            // However its daemon ended, its driver may have unmounted it, and is about to remove the target.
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
        let lost = mount.filter(|lost| lost.device != cover.device);
        let stranded = lost.map_or(Ok(Vec::new()), |lost| self.pin_lost(lost, binds))?;
        consumers::survey(&pins, Some(cover.device))?;
        Ok(BlockOutcome::Blocked { mount: cover, stranded })
    }

    /// Returns the consumers that no repair may touch, because nothing of the unit's holds their mount.
    fn pin_lost(&self, lost: MountId, binds: &[ResolvedBind]) -> Result<Vec<String>> {
        let pins = Pins::at(&self.pins);
        for bound in binds {
            if let Some(bind) = bound.mount.filter(|bind| bind.device == lost.device)
                && let Some(place) = locate(&bound.path, bind)?.top
            {
                // Someone outside the unit may have the connection open.
                fuse::Connection::open(lost.device)?.abort()?;
                return pins.pin_copy(lost.device, &place.clone_mount()?).map(|()| Vec::new());
            }
        }
        if pins.devices()?.contains(&lost.device) {
            return Ok(Vec::new());
        }
        let why = "the daemon removed its own mount, so that its copies cannot be told from other volumes";
        Ok(consumers::holders(lost.device)?.iter().map(|holder| format!("{holder}: {why}")).collect())
    }

    /// No one else knows of such a target, so it needs no guard, and no one can have taken it away.
    fn is_chosen(&self) -> bool {
        self.created_dirs == CreatedDirs::TargetAndParent
    }

    /// Takes the dead mount away for the next run, and guards the directory if it had one.
    pub fn clear(&self, mount: Option<MountId>) -> Result<ClearOutcome> {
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
                    dead.detach()?;
                }
                Located { presence: Presence::Hidden, .. } => {
                    bail!("another mount hides the unit's on {:?}; unmount it", self.target)
                }
                // Unless an agent was killed after it had unmounted.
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
        Ok(ClearOutcome::Bare)
    }

    /// Ends a restart. The pins that are `still_held` stay, so that the next repair tries again.
    pub fn finish_restart(&self, still_held: Option<&Held>) -> Result<()> {
        guard::lift(&self.guard_journal)?;
        still_held.map_or(Ok(()), |keep| Pins::at(&self.pins).release(keep))
    }

    /// Leaves nothing of the unit's at the target. If the unit `may_restart`, the dead mounts that consumers
    /// hold stay pinned.
    pub fn clean_up(&self, mount: Option<MountId>, may_restart: bool) -> Result<()> {
        let pins = Pins::at(&self.pins);
        // First, so that whoever sees the mount go can remove the directory.
        guard::lift(&self.guard_journal)?;
        if let Some(mount) = mount.filter(|_| may_restart)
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
        self.made().into_iter().for_each(remove_directory);
        pins.release(&if may_restart { consumers::held(&pins)? } else { Held::default() })
    }
}
