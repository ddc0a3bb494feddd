//! What is done to a unit's target, from making it to clearing it. Every step can be repeated.
//!
//! Between runs a dead mount covers the target. Some daemons refuse to mount on a mount point, so
//! during a restart the directory is bare, and guarded instead.

use super::pins::Pins;
use super::probe::{Presence, locate, top};
use super::{consumers, guard};
use crate::linux::mount::Place;
use crate::linux::{files, fuse, mount_table};
use crate::unit::MountId;
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, Mode, mkdirat, unlinkat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

/// A target, and where the agent keeps what belongs to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    pub target: PathBuf,
    pub making: Making,
    /// The group of a daemon that is not root.
    pub group: Option<u32>,
    pub pins: PathBuf,
    pub guard_journal: PathBuf,
}

/// Which directories the agent makes before a mount, and removes after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Making {
    Nothing,
    Target,
    TargetAndParent,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Covering {
    Covered {
        mount: MountId,
        stranded: Vec<String>,
    },
    /// The target was removed, or holds someone else's mount.
    TakenAway,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Uncovering {
    Bare,
    TakenAway,
}

/// The target was bare when the run began, so a mount there of the expected kind is the run's.
pub fn claim(target: &Path, only_fuse: bool) -> Result<Option<MountId>> {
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
    let made = Place::open(parent).and_then(|parent| mkdirat(parent, name, Mode::from_raw_mode(0o750)));
    rustix::process::umask(Mode::from_raw_mode(0o077));
    made.or_else(|error| if error == Errno::EXIST { Ok(()) } else { Err(error) })
        .with_context(|| format!("cannot make {path:?}"))
}

/// A plain `rmdir`. A directory that holds files, or someone else's mount, stays.
pub fn remove_directory(path: &Path) {
    if let Some((parent, name)) = path.parent().zip(path.file_name()) {
        let _ = Place::open(parent).and_then(|parent| unlinkat(parent, name, AtFlags::REMOVEDIR));
    }
}

/// Unmounts `mount` and no other.
pub fn unmount(target: &Path, mount: MountId) -> Result<Presence> {
    let (presence, place) = locate(target, mount)?;
    // Someone else may have unmounted it just now.
    if let Some(Err(error)) = place.map(Place::detach)
        && locate(target, mount)?.0 != Presence::Gone
    {
        return Err(error.context(format!("{target:?} is still mounted")));
    }
    Ok(presence)
}

impl Site {
    pub fn make(&self) -> Result<()> {
        self.made().into_iter().rev().try_for_each(make_directory)?;
        match self.group.filter(|_| self.making == Making::TargetAndParent) {
            // What is mounted there already is its daemon's.
            Some(group) if top(&self.target)?.is_none() => {
                self.made().into_iter().try_for_each(|folder| files::open_to_group(folder, group))
            }
            _ => Ok(()),
        }
    }

    /// The innermost comes first.
    fn made(&self) -> Vec<&Path> {
        let count = match self.making {
            Making::Nothing => 0,
            Making::Target => 1,
            Making::TargetAndParent => 2,
        };
        self.target.ancestors().take(count).collect()
    }

    /// Leaves a dead mount on the target: the run's own, or else a new one.
    pub fn cover(&self, mount: Option<MountId>, is_drivers: bool) -> Result<Covering> {
        let pins = Pins::at(&self.pins);
        let mut stranded = Vec::new();
        let cover = match (mount, top(&self.target)?) {
            (Some(mount), Some((found, _))) if found == mount => mount,
            (Some(mount), Some(_)) if locate(&self.target, mount)?.0 == Presence::Hidden => mount,
            // An agent was killed after it had made this one.
            (_, Some((found, _))) if pins.placeholder() == Some(found) => found,
            (_, Some(_)) => return Ok(Covering::TakenAway),
            // However its daemon ended, its driver may have unmounted it, and is about to remove the target.
            (Some(_), None) if is_drivers => return Ok(Covering::TakenAway),
            (_, None) => {
                let Ok(directory) = Place::open(&self.target) else { return Ok(Covering::TakenAway) };
                // A copy of a pin needs no pin of its own, however many restarts fail.
                let placeholder =
                    pins.open().values().next().map_or_else(fuse::dead_mount, Place::clone_mount)?;
                let facts = placeholder.facts()?;
                pins.note_placeholder(facts.into())?;
                placeholder.attach(&directory)?;
                if let Some(lost) =
                    mount.filter(|lost| lost.device != facts.device && !pins.holds(lost.device))
                {
                    let why = "the daemon removed its own mount, so that its copies cannot be told from other volumes";
                    stranded.extend(
                        consumers::holders(lost.device)?.iter().map(|holder| format!("{holder}: {why}")),
                    );
                }
                facts.into()
            }
        };
        guard::lift(&self.guard_journal)?;
        pins.remember(consumers::survey(cover.device)?)?;
        Ok(Covering::Covered { mount: cover, stranded })
    }

    /// Takes the dead mount away for the next run, and guards the directory if it had one.
    pub fn uncover(&self, mount: Option<MountId>) -> Result<Uncovering> {
        let pins = Pins::at(&self.pins);
        if let Some(mount) = mount {
            match locate(&self.target, mount)? {
                (_, Some(dead)) => {
                    // Any other file system's number is shared with mounts that are not the unit's.
                    ensure!(
                        is_fuse(mount)?,
                        "only a FUSE mount can be restarted; stop the unit, and start it anew"
                    );
                    pins.pin(mount.device, &dead)?;
                    match self.making {
                        Making::TargetAndParent => guard::waive(&self.guard_journal)?,
                        Making::Target | Making::Nothing => guard::raise(&self.target, &self.guard_journal)?,
                    }
                    dead.detach()?;
                }
                (Presence::Hidden, None) => {
                    bail!("another mount hides the unit's on {:?}; unmount it", self.target)
                }
                // Unless an agent was killed after it had unmounted.
                (_, None) if !guard::is_raised(&self.guard_journal) => return Ok(Uncovering::TakenAway),
                (_, None) => {}
            }
        }
        self.make()?;
        let directory =
            Place::open(&self.target).with_context(|| format!("cannot open {:?}", self.target))?;
        ensure!(
            !directory.facts()?.is_mount_root,
            "{:?} holds someone else's mount; unmount it",
            self.target
        );
        Ok(Uncovering::Bare)
    }

    /// Ends a restart. The pins of `still_held` stay, so that the next repair tries again.
    pub fn settle(&self, still_held: Option<&[u64]>) -> Result<()> {
        guard::lift(&self.guard_journal)?;
        still_held.map_or(Ok(()), |keep| Pins::at(&self.pins).release(keep))
    }

    /// Leaves nothing of the unit's at the target.
    pub fn release(&self, mount: Option<MountId>) -> Result<()> {
        let pins = Pins::at(&self.pins);
        // First, so that whoever sees the mount go can remove the directory.
        guard::lift(&self.guard_journal)?;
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
        pins.release(&[])
    }
}
