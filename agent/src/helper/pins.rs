//! Pins: private binds that keep a unit's dead mounts in being until their consumers are repaired.
//!
//! The kernel reuses a device number at once. While a pin holds the number, every mount on the node
//! that has it is a copy of the unit's dead mount, and no other tenant's volume can be taken for one.
//! A live mount is never pinned: that would keep its daemon from leaving.

use super::consumers::Nested;
use super::probe::top;
use crate::linux::files;
use crate::linux::mount::Place;
use crate::linux::mount_table::Propagation;
use crate::unit::MountId;
use anyhow::{Context, Result};
use serde::{Serialize, de::DeserializeOwned};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// A folder with one pin for each device, named by its number, and notes for the repair.
pub struct Pins<'a>(&'a Path);

impl<'a> Pins<'a> {
    pub fn at(folder: &'a Path) -> Self {
        Self(folder)
    }

    pub fn pin(&self, device: u64, dead: &Place) -> Result<()> {
        if self.holds(device) {
            return Ok(());
        }
        let pin = dead.clone_mount()?;
        pin.set_propagation(Propagation::Private)?;
        pin.attach(&self.make_point(&device.to_string())?)
    }

    pub fn holds(&self, device: u64) -> bool {
        self.open().contains_key(&device)
    }

    /// The pins by device. An open pin holds its number even after it has been released.
    pub fn open(&self) -> BTreeMap<u64, Place> {
        let pins = files::list(self.0).into_iter().filter_map(|path| {
            let (pin, place) = top(&path).ok()??;
            (files::name(&path) == pin.device.to_string()).then_some((pin.device, place))
        });
        pins.collect()
    }

    /// Whether a mount point is a pin of any unit, as a namespace that copied the host's shows it.
    pub fn is_pin(&self, point: &Path) -> bool {
        self.0.parent().is_some_and(|all| point.starts_with(all))
    }

    /// An empty place to mount on, out of everyone's sight.
    pub fn make_point(&self, name: &str) -> Result<Place> {
        let path = self.0.join(name);
        remove(&path)?;
        files::make_folder(self.0, 0o700)?;
        files::make_folder(&path, 0o700)?;
        Place::open(&path).with_context(|| format!("cannot open {path:?}"))
    }

    /// Noted before the placeholder is attached, so that the next helper knows it for the unit's.
    pub fn note_placeholder(&self, mount: MountId) -> Result<()> {
        files::make_folder(self.0, 0o700)?;
        remove(&self.placeholder_note())?;
        // A short link takes no page, so this works while a flood of logs fills the file system.
        Ok(std::os::unix::fs::symlink(serde_json::to_string(&mount)?, self.placeholder_note())?)
    }

    pub fn placeholder(&self) -> Option<MountId> {
        serde_json::from_str(std::fs::read_link(self.placeholder_note()).ok()?.to_str()?).ok()
    }

    /// Runs a swap that leaves its place bare for an instant. If the helper is killed then, the next
    /// finds the note. A swap is still worth making when there is no room for one.
    pub fn during_swap(&self, note: &impl Serialize, swap: impl FnOnce() -> Result<()>) -> Result<()> {
        let write = || {
            files::make_folder(self.0, 0o700)?;
            files::replace(&self.swap_note(), &serde_json::to_vec(note)?)
        };
        let _ = write();
        swap().and_then(|()| self.end_swap())
    }

    pub fn interrupted_swap<T: DeserializeOwned>(&self) -> Option<T> {
        files::read_json(&self.swap_note())
    }

    pub fn end_swap(&self) -> Result<()> {
        files::remove(&self.swap_note())?;
        // Unless it holds pins.
        let _ = files::remove_folder(self.0);
        Ok(())
    }

    /// Adds to what is known of nested mounts. What was seen earlier is not forgotten.
    pub fn remember(&self, seen: Vec<Nested>) -> Result<()> {
        let mut known = self.remembered();
        let new: Vec<Nested> = seen.into_iter().filter(|nested| !known.contains(nested)).collect();
        if new.is_empty() {
            return Ok(());
        }
        known.extend(new);
        files::make_folder(self.0, 0o700)?;
        files::replace(&self.nested_note(), &serde_json::to_vec(&known)?)
    }

    pub fn remembered(&self) -> Vec<Nested> {
        files::read_json(&self.nested_note()).unwrap_or_default()
    }

    /// Removes all pins but those of `keep`, and with the last one the notes.
    pub fn release(&self, keep: &[u64]) -> Result<()> {
        let mut needed: Vec<PathBuf> = keep.iter().map(|device| self.0.join(device.to_string())).collect();
        if !needed.is_empty() {
            needed.push(self.nested_note());
        }
        files::list(self.0).iter().filter(|path| !needed.contains(path)).try_for_each(|path| remove(path))?;
        if needed.is_empty() { files::remove_folder(self.0) } else { Ok(()) }
    }

    fn placeholder_note(&self) -> PathBuf {
        self.0.join("placeholder")
    }

    fn swap_note(&self) -> PathBuf {
        self.0.join("swap.json")
    }

    fn nested_note(&self) -> PathBuf {
        self.0.join("nested.json")
    }
}

fn remove(path: &Path) -> Result<()> {
    while let Some((_, mount)) = top(path)? {
        mount.detach()?;
    }
    files::remove(path).or_else(|_| files::remove_folder(path))
}
