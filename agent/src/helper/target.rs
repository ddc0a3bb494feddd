//! What is done to a unit's target, from checking it to clearing it. Every step can be repeated.
//!
//! Between runs a dead mount covers the target. Some daemons refuse to mount on a mount point, so
//! during a restart the directory is bare, and guarded instead.

use super::pins::Pins;
use super::probe::{Presence, locate, top};
use super::{consumers, guard};
use crate::linux::mount::Place;
use crate::linux::{fuse, mount_table};
use crate::unit::MountId;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

/// A target, and where the agent keeps what belongs to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    pub target: PathBuf,
    pub pins: PathBuf,
    pub guard_journal: PathBuf,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Resolved {
    Directory { path: PathBuf, mount: Option<MountId> },
    OutsideRoots,
    Unusable(String),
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

pub fn resolve(path: &Path, roots: &[PathBuf]) -> Result<Resolved> {
    let place = match Place::follow(path) {
        Ok(place) => place,
        Err(rustix::io::Errno::NOENT) => {
            return Ok(Resolved::Unusable("does not exist; make it first".to_owned()));
        }
        Err(error) => return Ok(Resolved::Unusable(format!("is no usable directory: {error}"))),
    };
    let (path, facts) = (place.path()?, place.facts()?);
    let mut roots = roots.iter().filter_map(|root| root.canonicalize().ok());
    Ok(if !roots.any(|root| path.starts_with(&root) && path != root) {
        Resolved::OutsideRoots
    } else if path.to_str().is_none() {
        Resolved::Unusable(format!("leads to {path:?}, which is not UTF-8; rename it"))
    } else {
        Resolved::Directory { path, mount: facts.is_mount_root.then(|| facts.into()) }
    })
}

/// The target was bare when the run began, so a FUSE mount there is the run's.
pub fn claim(target: &Path) -> Result<Option<MountId>> {
    let Some((mount, _)) = top(target)? else { return Ok(None) };
    Ok(mount_table::find(mount.id)?.filter(mount_table::Entry::is_fuse).map(|_| mount))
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
    /// Leaves a dead mount on the target: the run's own, or else a new one.
    pub fn cover(&self, mount: Option<MountId>) -> Result<Covering> {
        let pins = Pins::at(&self.pins);
        let mut stranded = Vec::new();
        let cover = match (mount, top(&self.target)?) {
            (Some(mount), Some((found, _))) if found == mount => mount,
            (Some(mount), Some(_)) if locate(&self.target, mount)?.0 == Presence::Hidden => mount,
            // An agent was killed after it had made this one.
            (_, Some((found, _))) if pins.placeholder() == Some(found) => found,
            (_, Some(_)) => return Ok(Covering::TakenAway),
            (_, None) => {
                let Ok(directory) = Place::open(&self.target) else { return Ok(Covering::TakenAway) };
                let placeholder = Place::from(fuse::dead_mount()?);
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
        // The kernel drops a mount that is nested in a dead one as soon as anyone looks for it.
        pins.remember(consumers::survey_nested(cover.device)?)?;
        Ok(Covering::Covered { mount: cover, stranded })
    }

    /// Takes the dead mount away for the next run, and guards the directory if it had one.
    pub fn uncover(&self, mount: Option<MountId>) -> Result<Uncovering> {
        let pins = Pins::at(&self.pins);
        if let Some(mount) = mount {
            match locate(&self.target, mount)? {
                (_, Some(dead)) => {
                    pins.pin(mount.device, &dead)?;
                    guard::raise(&self.target, &self.guard_journal)?;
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
        pins.release(&[])
    }
}
