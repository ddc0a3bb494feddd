//! Decides which mounts a repair must replace, and finds the consumers that have them.

use super::consumers;
use super::nested::MAX_MOUNTS;
use super::pins::{Held, Pins};
use crate::linux::mount::PathFd;
use crate::linux::mount_table::{self, Entry};
use crate::linux::namespace::{Host, Namespace};
use crate::linux::path_bytes;
use crate::unit::{Consumer, MountId};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

/// A sandbox's file server is among the first processes of its namespace, and opens its volumes early.
const REVIEWED_PROCESSES: usize = 8;
const REVIEWED_DESCRIPTORS: usize = 1024;
const FILE_SERVERS: [&str; 2] = ["runsc-gofer", "virtiofsd"];

/// A unit's new mount.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewMount {
    pub mount: MountId,
    /// The device and path of the directory under the mount. A container that started during the restart holds this
    /// directory instead of the volume.
    bare_device: u64,
    #[serde(with = "path_bytes")]
    bare_path: PathBuf,
}

/// A swap in progress. The namespace is named by its inode and its label. The kernel reuses the inode at once, but
/// not the first pid, which is in the label.
#[derive(Serialize, Deserialize)]
pub struct Swap {
    pub namespace: (u64, String),
    pub stale: Entry,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Consumers {
    pub new_mount: NewMount,
    pub host: Option<Consumer>,
    /// Consumers with uncached paths come last, because a lookup may cross another mount that hangs.
    pub others: Vec<Consumer>,
    /// The paths of the volume that nested mounts hide.
    pub covered: Vec<path_bytes::AnyPath>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Review {
    pub held: Held,
    /// The consumers that use the volume through an open descriptor, which a swap cannot change.
    pub unreached: Vec<Consumer>,
}

pub struct Staleness<'a> {
    pins: &'a Pins<'a>,
    new_mount: &'a NewMount,
    /// The pinned devices. No other number can be trusted.
    dead: BTreeSet<u64>,
}

impl<'a> Staleness<'a> {
    pub fn now(pins: &'a Pins<'a>, new_mount: &'a NewMount) -> Result<Self> {
        Ok(Self { pins, new_mount, dead: pins.devices()? })
    }

    /// The subdirectory of the volume that a stale mount should show. `None` if the mount is not stale.
    pub fn subpath<'p>(&self, device: u64, root: &'p Path) -> Option<&'p Path> {
        if self.dead.contains(&device) {
            return Some(root);
        }
        if device == self.new_mount.bare_device {
            root.strip_prefix(&self.new_mount.bare_path).ok()
        } else {
            None
        }
    }

    pub fn is_stale(&self, entry: &Entry) -> bool {
        self.subpath(entry.device, &entry.root).is_some() && !self.pins.is_pin(&entry.point)
    }

    /// The stale mounts, outermost first. Mounts that a later mount of the volume hides are left out.
    pub fn visible_stale_mounts<'t>(&self, table: &'t [Entry]) -> Vec<&'t Entry> {
        let children = mount_table::children(table);
        let children_of = |entry: &Entry| children.get(&entry.id).into_iter().flatten().copied();
        let hides = |top: &Entry, under: &Entry| {
            top.point == under.point && (top.device == self.new_mount.mount.device || self.is_stale(top))
        };
        let mut stale: Vec<&Entry> = table.iter().filter(|entry| self.is_stale(entry)).collect();
        let mut below_hidden = HashSet::new();
        let mut to_visit = Vec::new();
        for hidden in stale.iter().filter(|entry| children_of(entry).any(|top| hides(top, entry))) {
            to_visit.extend(children_of(hidden).filter(|child| !hides(child, hidden)));
        }
        while let Some(entry) = to_visit.pop() {
            if below_hidden.insert(entry.id) {
                to_visit.extend(children_of(entry));
            }
        }
        stale.retain(|entry| {
            !below_hidden.contains(&entry.id) && !children_of(entry).any(|top| hides(top, entry))
        });
        stale.sort_by_key(|entry| entry.point.as_os_str().len());
        stale
    }
}

/// The swap that a killed helper left half done. 0.1.0 noted it without a namespace.
pub fn interrupted_swap(pins: &Pins<'_>, consumer: &Consumer) -> Result<Option<Entry>> {
    let notes = [pins.interrupted_swap::<Swap>(Some(consumer.inode))?, pins.interrupted_swap(None)?];
    let is_for_consumer =
        |Swap { namespace: (inode, label), .. }: &Swap| (*inode, label) == (consumer.inode, &consumer.label);
    Ok(notes.into_iter().flatten().find(is_for_consumer).map(|swap| swap.stale))
}

pub fn find(pins: &Pins<'_>, mount: MountId) -> Result<Consumers> {
    let new_mount = directory_under(mount, &mount_table::read()?).context("the new mount is gone")?;
    let host = Host::here()?;
    let staleness = Staleness::now(pins, &new_mount)?;
    // `None` for a namespace that is no consumer.
    let has_cached_paths = |namespace: &Namespace| {
        let table = host.table_of(namespace, |entry| staleness.is_stale(entry))?;
        let stale = staleness.visible_stale_mounts(&table);
        if stale.is_empty() && interrupted_swap(pins, &namespace.consumer())?.is_none() {
            return Ok(None);
        }
        let is_cached = |entry: &&Entry| PathFd::open_cached(&entry.point).is_ok();
        host.visit(namespace, || Ok(Some(stale.iter().take(MAX_MOUNTS).all(is_cached))))
    };
    let mut own = None;
    let mut others = Vec::new();
    // A consumer whose mount table is unreadable is kept, so that its own repair reports the error.
    host.for_each_namespace(|namespace| match has_cached_paths(namespace).unwrap_or(Some(false)) {
        Some(_) if host.is(namespace) => own = Some(namespace.consumer()),
        Some(is_cached) => others.push((!is_cached, namespace.consumer())),
        None => {}
    })?;
    others.sort_by_key(|(may_hang, _)| *may_hang);
    let others = others.into_iter().map(|(_, consumer)| consumer).collect();
    Ok(Consumers { host: own, others, new_mount, covered: pins.covered_paths()? })
}

fn directory_under(mount: MountId, table: &[Entry]) -> Option<NewMount> {
    let entry = table.iter().find(|entry| (entry.id, entry.device) == (mount.id, mount.device))?;
    let parent = table.iter().find(|parent| parent.id == entry.parent)?;
    let bare_path = parent.root.join(entry.point.strip_prefix(&parent.point).ok()?);
    Some(NewMount { mount, bare_device: parent.device, bare_path })
}

/// Finds the dead mounts that are still held after the swaps. gVisor's and Kata's file servers hold a volume's root
/// open, and serve their sandbox from that descriptor. On the devices that a stand-in has `served`, only they count:
/// any other holder of the root goes on reading.
pub fn review(pins: &Pins<'_>, served: &[u64]) -> Result<Review> {
    let dead = pins.devices()?;
    let mut held = consumers::held(pins)?;
    let mut unreached = Vec::new();
    let dead_root = |link: PathBuf| {
        // The root of a detached mount has one of these names. Any other file may be on a mount that hangs.
        link.read_link().ok().filter(|name| matches!(name.to_str(), Some("/" | "/ (deleted)")))?;
        Some(PathFd::of_link(&link).ok()?.stat().ok()?.device).filter(|device| dead.contains(device))
    };
    for (inode, pids) in Host::here()?.others()? {
        for pid in pids.into_iter().take(REVIEWED_PROCESSES) {
            let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
            let links = descriptors.take(REVIEWED_DESCRIPTORS).map(|descriptor| descriptor.path());
            let mut held_roots = links.chain([format!("/proc/{pid}/root").into()]).filter_map(dead_root);
            if let Some(device) = held_roots.find(|device| !served.contains(device) || is_file_server(pid)) {
                held.devices.insert(device);
                unreached.extend(Namespace::among(inode, &[pid]).map(|namespace| namespace.consumer()));
                break;
            }
        }
    }
    Ok(Review { held, unreached })
}

fn is_file_server(pid: u32) -> bool {
    let command = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let program = String::from_utf8_lossy(command.split(|byte| *byte == 0).next().unwrap_or_default());
    FILE_SERVERS.iter().any(|name| program.ends_with(name))
}
