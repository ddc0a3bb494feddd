//! Tells which mounts a repair must replace, and finds the consumers that have them.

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

/// A unit's new mount.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewMount {
    pub mount: MountId,
    /// The device and path of the directory under it, which a container that started during the
    /// restart holds instead of the volume.
    bare_device: u64,
    #[serde(with = "path_bytes")]
    bare_path: PathBuf,
}

/// A swap that is under way. The kernel reuses a namespace's inode at once, but not its first pid.
#[derive(Serialize, Deserialize)]
pub struct Swap {
    pub namespace: (u64, String),
    pub stale: Entry,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Consumers {
    pub new_mount: NewMount,
    pub host: Option<Consumer>,
    /// The way to a consumer's mount may lead through another that hangs, so such consumers come last.
    pub others: Vec<Consumer>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Review {
    pub held: Held,
    /// Those that reach the volume through a descriptor, which no swap changes.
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

    /// The part of the volume that a mount was meant to show, if it is a stale one.
    pub fn subpath<'p>(&self, device: u64, root: &'p Path) -> Option<&'p Path> {
        if self.dead.contains(&device) {
            return Some(root);
        }
        root.strip_prefix(&self.new_mount.bare_path).ok().filter(|_| device == self.new_mount.bare_device)
    }

    pub fn is_stale(&self, entry: &Entry) -> bool {
        self.subpath(entry.device, &entry.root).is_some() && !self.pins.is_pin(&entry.point)
    }

    /// The stale mounts, outermost first, but for those that a later mount of the volume covers.
    pub fn in_sight<'t>(&self, table: &'t [Entry]) -> Vec<&'t Entry> {
        let children = mount_table::children(table);
        let on = |entry: &Entry| children.get(&entry.id).into_iter().flatten().copied();
        let covers = |top: &Entry, under: &Entry| {
            top.point == under.point && (top.device == self.new_mount.mount.device || self.is_stale(top))
        };
        let mut stale: Vec<&Entry> = table.iter().filter(|entry| self.is_stale(entry)).collect();
        let (mut buried, mut below) = (HashSet::new(), Vec::new());
        for covered in stale.iter().filter(|entry| on(entry).any(|top| covers(top, entry))) {
            below.extend(on(covered).filter(|child| !covers(child, covered)));
        }
        while let Some(entry) = below.pop() {
            if buried.insert(entry.id) {
                below.extend(on(entry));
            }
        }
        stale.retain(|entry| !buried.contains(&entry.id) && !on(entry).any(|top| covers(top, entry)));
        stale.sort_by_key(|entry| entry.point.as_os_str().len());
        stale
    }
}

/// The swap that a killed helper left half done. 0.1.0 noted it without a namespace.
pub fn interrupted_swap(pins: &Pins<'_>, consumer: &Consumer) -> Result<Option<Entry>> {
    let notes = [pins.interrupted_swap::<Swap>(Some(consumer.inode))?, pins.interrupted_swap(None)?];
    let is_its =
        |Swap { namespace: (inode, label), .. }: &Swap| (*inode, label) == (consumer.inode, &consumer.label);
    Ok(notes.into_iter().flatten().find(is_its).map(|swap| swap.stale))
}

pub fn find(pins: &Pins<'_>, mount: MountId) -> Result<Consumers> {
    let new_mount = directory_under(mount, &mount_table::read()?).context("the new mount is gone")?;
    let (host, staleness) = (Host::here()?, Staleness::now(pins, &new_mount)?);
    // `None` for a namespace that is no consumer.
    let is_within_reach = |namespace: &Namespace| {
        let table = host.table_of(namespace, |entry| staleness.is_stale(entry))?;
        let stale = staleness.in_sight(&table);
        if stale.is_empty() && interrupted_swap(pins, &namespace.consumer())?.is_none() {
            return Ok(None);
        }
        let is_cached = |entry: &&Entry| PathFd::open_cached(&entry.point).is_ok();
        host.visit(namespace, || Ok(Some(stale.iter().take(MAX_MOUNTS).all(is_cached))))
    };
    let (mut own, mut others) = (None, Vec::new());
    // A table that cannot be read is for the consumer's own repair to report.
    host.for_each_namespace(|namespace| match is_within_reach(namespace).unwrap_or(Some(false)) {
        Some(_) if host.is(namespace) => own = Some(namespace.consumer()),
        Some(is_near) => others.push((!is_near, namespace.consumer())),
        None => {}
    })?;
    others.sort_by_key(|(is_far, _)| *is_far);
    Ok(Consumers { host: own, others: others.into_iter().map(|(_, consumer)| consumer).collect(), new_mount })
}

fn directory_under(mount: MountId, table: &[Entry]) -> Option<NewMount> {
    let entry = table.iter().find(|entry| (entry.id, entry.device) == (mount.id, mount.device))?;
    let parent = table.iter().find(|parent| parent.id == entry.parent)?;
    let bare_path = parent.root.join(entry.point.strip_prefix(&parent.point).ok()?);
    Some(NewMount { mount, bare_device: parent.device, bare_path })
}

/// Looks at what the swaps have left. gVisor's and Kata's file servers hold a volume's root open, and
/// serve their sandbox from that.
pub fn review(pins: &Pins<'_>) -> Result<Review> {
    let (dead, mut held, mut unreached) = (pins.devices()?, consumers::held(pins)?, Vec::new());
    let dead_root = |link: PathBuf| {
        // The root of an unmounted mount is named so. Any other file may be on a mount that hangs.
        link.read_link().ok().filter(|name| matches!(name.to_str(), Some("/" | "/ (deleted)")))?;
        Some(PathFd::of_link(&link).ok()?.stat().ok()?.device).filter(|device| dead.contains(device))
    };
    for (inode, pids) in Host::here()?.others()? {
        for pid in pids.into_iter().take(REVIEWED_PROCESSES) {
            let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
            let links = descriptors.take(REVIEWED_DESCRIPTORS).map(|descriptor| descriptor.path());
            if let Some(device) = links.chain([format!("/proc/{pid}/root").into()]).find_map(dead_root) {
                held.devices.insert(device);
                unreached.extend(Namespace::among(inode, &[pid]).map(|namespace| namespace.consumer()));
                break;
            }
        }
    }
    Ok(Review { held, unreached })
}
