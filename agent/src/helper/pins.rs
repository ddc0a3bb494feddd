//! Pins: private binds that keep a unit's dead mounts from being freed until their consumers are repaired.
//!
//! The kernel reuses a device number at once. While a pin holds the number, every mount with that number is a copy of
//! the unit's dead mount. So another tenant's volume cannot be mistaken for a copy. A pin would keep a daemon from
//! exiting at an unmount, so a live mount is pinned only for a planned restart.

use super::nested::Nested;
use super::probe::top;
use crate::linux::files;
use crate::linux::mount::PathFd;
use crate::linux::mount_table::Propagation;
use crate::linux::path_bytes::AnyPath;
use crate::unit::MountId;
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// The file extension of a pin that was cloned from a bind or a consumer. Such a pin may show only part of the
/// volume.
const COPY_EXTENSION: &str = "copy";
/// The most space on the tmpfs that a note on one consumer may take.
const MAX_NOTE_BYTES: usize = 1 << 20;
/// Even with every byte escaped, these fit in one order to a stand-in.
const MAX_COVERED_BYTES: usize = 30_000;
/// 0.1.0 kept the nested mounts of all consumers in one note.
const SHARED_NESTED_NOTE: &str = "nested.json";

/// A folder with one pin for each device, named by its number, and notes for the repair.
pub struct Pins<'a>(&'a Path);

/// The dead mounts that are still held, and the namespaces that hold them.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Held {
    pub devices: BTreeSet<u64>,
    pub namespaces: BTreeSet<u64>,
}

struct OpenPin {
    path: PathBuf,
    device: u64,
    mount_fd: PathFd,
}

impl<'a> Pins<'a> {
    pub fn at(folder: &'a Path) -> Self {
        Self(folder)
    }

    pub fn pin(&self, device: u64, dead: &PathFd) -> Result<()> {
        self.attach(device, "", &dead.clone_mount()?)
    }

    /// Pins a clone of a bind, or of a consumer's mount.
    pub fn pin_copy(&self, device: u64, clone: &PathFd) -> Result<()> {
        self.attach(device, COPY_EXTENSION, clone)
    }

    fn attach(&self, device: u64, extension: &str, clone: &PathFd) -> Result<()> {
        if self.devices()?.contains(&device) {
            return Ok(());
        }
        clone.set_propagation(Propagation::Private)?;
        clone.attach(&self.make_point(&self.0.join(device.to_string()).with_extension(extension))?)
    }

    pub fn devices(&self) -> Result<BTreeSet<u64>> {
        Ok(self.open()?.into_iter().map(|pin| pin.device).collect())
    }

    /// A pin that shows all of its volume, as the target did.
    pub fn any_whole(&self) -> Result<Option<PathFd>> {
        Ok(self.open()?.into_iter().find(|pin| pin.path.extension().is_none()).map(|pin| pin.mount_fd))
    }

    pub fn of_device(&self, device: u64) -> Result<Option<PathFd>> {
        Ok(self.open()?.into_iter().find(|pin| pin.device == device).map(|pin| pin.mount_fd))
    }

    fn open(&self) -> Result<Vec<OpenPin>> {
        let mut pins = Vec::new();
        for path in files::try_list(self.0)? {
            if let Some(device) = device_of(&path)
                && let Some((_, mount_fd)) = top(&path)?.filter(|(pin, _)| pin.device == device)
            {
                pins.push(OpenPin { path, device, mount_fd });
            }
        }
        Ok(pins)
    }

    /// Whether a mount point is a pin of any unit, as a namespace that copied the host's shows it.
    pub fn is_pin(&self, point: &Path) -> bool {
        self.0.parent().is_some_and(|all| point.starts_with(all))
    }

    /// A private, empty directory on which to assemble a consumer's new mounts.
    pub fn make_assembly_point(&self, namespace: u64) -> Result<(PathBuf, PathFd)> {
        let path = self.note("assembly", namespace);
        self.make_point(&path).map(|point| (path, point))
    }

    fn make_point(&self, path: &Path) -> Result<PathFd> {
        remove(path)?;
        files::make_folder(self.0, 0o700)?;
        files::make_folder(path, 0o700)?;
        PathFd::open(path).with_context(|| format!("cannot open {path:?}"))
    }

    /// Call this before attaching the placeholder, so that the next helper recognizes the mount as the unit's.
    pub fn note_placeholder(&self, mount: MountId) -> Result<()> {
        self.write_as_link(&self.placeholder_note(), &serde_json::to_string(&mount)?)
    }

    pub fn placeholder(&self) -> Option<MountId> {
        serde_json::from_str(std::fs::read_link(self.placeholder_note()).ok()?.to_str()?).ok()
    }

    /// Runs a swap that leaves its mount point bare for an instant. If the helper is killed then, the next helper
    /// finds the note. The swap runs even if there is no room for the note.
    pub fn during_swap(
        &self,
        namespace: Option<u64>,
        note: &impl Serialize,
        swap: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let _ = self.write(&self.swap_note(namespace), note);
        swap().and_then(|()| self.end_swap(namespace))
    }

    /// `namespace` is `None` for the swap of a bind.
    pub fn interrupted_swap<T: DeserializeOwned>(&self, namespace: Option<u64>) -> Result<Option<T>> {
        files::read_json(&self.swap_note(namespace))
    }

    pub fn end_swap(&self, namespace: Option<u64>) -> Result<()> {
        files::remove(&self.swap_note(namespace))?;
        // Fails harmlessly if the folder still holds pins.
        let _ = files::remove_folder(self.0);
        Ok(())
    }

    /// Adds to the recorded nested mounts of a consumer. Earlier entries are kept.
    pub fn record_nested(&self, namespace: u64, seen: Vec<Nested>) -> Result<()> {
        let mut known = self.recorded_nested(namespace)?;
        let new: Vec<Nested> = seen.into_iter().filter(|nested| !known.contains(nested)).collect();
        if new.is_empty() {
            return Ok(());
        }
        known.extend(new);
        self.write(&self.note("nested", namespace), &known)
    }

    /// A consumer with unknown nested mounts must not be repaired, because one of those mounts may hide files.
    pub fn mark_unrepairable(&self, namespace: u64, why: &anyhow::Error) -> Result<()> {
        let why: String = why.root_cause().to_string().chars().take(100).collect();
        self.write_as_link(&self.note("unknown", namespace), &why)
    }

    pub fn recorded_nested(&self, namespace: u64) -> Result<Vec<Nested>> {
        if let Ok(why) = std::fs::read_link(self.note("unknown", namespace)) {
            anyhow::bail!("the mounts that are nested in it could not be noted: {}", why.display());
        }
        let own = files::read_json::<Vec<Nested>>(&self.note("nested", namespace))?;
        let known =
            own.map_or_else(|| files::read_json(&self.0.join(SHARED_NESTED_NOTE)), |own| Ok(Some(own)))?;
        Ok(known.into_iter().flatten().filter(|nested| nested.namespace == namespace).collect())
    }

    /// The paths of the volume that nested mounts hid in any consumer. If some are unknown, that is all of it.
    pub fn covered_paths(&self) -> Result<Vec<AnyPath>> {
        let mut covered = BTreeSet::new();
        for note in files::try_list(self.0)? {
            match files::name(&note).split_once('-') {
                Some(("unknown", _)) => covered.extend([PathBuf::new()]),
                Some(("nested", _)) => covered.extend(
                    files::read_json::<Vec<Nested>>(&note)?.iter().flatten().filter_map(Nested::covers),
                ),
                _ => {}
            }
        }
        let fits = covered.iter().map(|path| path.as_os_str().len() + 4).sum::<usize>() <= MAX_COVERED_BYTES;
        Ok(if fits { covered.into_iter().map(AnyPath).collect() } else { vec![AnyPath(PathBuf::new())] })
    }

    /// Removes all but the pins and notes that the next repair needs.
    pub fn release(&self, held: &Held) -> Result<()> {
        let kinds = ["nested", "unknown", "swap"];
        let notes: BTreeSet<PathBuf> = held
            .namespaces
            .iter()
            .flat_map(|namespace| kinds.map(|kind| self.note(kind, *namespace)))
            .collect();
        let is_needed = |path: &Path| match device_of(path) {
            Some(device) => held.devices.contains(&device),
            None => notes.contains(path) || !notes.is_empty() && path.ends_with(SHARED_NESTED_NOTE),
        };
        let (needed, unneeded): (Vec<PathBuf>, _) =
            files::try_list(self.0)?.into_iter().partition(|path| is_needed(path));
        unneeded.iter().try_for_each(|path| remove(path))?;
        if needed.is_empty() { files::remove_folder(self.0) } else { Ok(()) }
    }

    fn write(&self, path: &Path, note: &impl Serialize) -> Result<()> {
        let bytes = serde_json::to_vec(note)?;
        ensure!(bytes.len() <= MAX_NOTE_BYTES, "the mount paths are too long to record");
        files::make_folder(self.0, 0o700)?;
        files::replace(path, &bytes)
    }

    /// Stores `text` as a symbolic link. A short link needs no page, so this works even when logs have filled the
    /// tmpfs.
    fn write_as_link(&self, path: &Path, text: &str) -> Result<()> {
        files::make_folder(self.0, 0o700)?;
        remove(path)?;
        Ok(std::os::unix::fs::symlink(text, path)?)
    }

    fn placeholder_note(&self) -> PathBuf {
        self.0.join("placeholder")
    }

    fn swap_note(&self, namespace: Option<u64>) -> PathBuf {
        namespace.map_or_else(|| self.0.join("swap.json"), |namespace| self.note("swap", namespace))
    }

    fn note(&self, kind: &str, namespace: u64) -> PathBuf {
        self.0.join(format!("{kind}-{namespace}"))
    }
}

fn device_of(pin: &Path) -> Option<u64> {
    pin.file_stem()?.to_str()?.parse().ok()
}

fn remove(path: &Path) -> Result<()> {
    while let Some((_, mount)) = top(path)? {
        mount.detach()?;
    }
    files::remove(path).or_else(|_| files::remove_folder(path))
}
