//! Finds the mount namespaces that hold a mount, and the volumes that are nested inside it there.

use crate::linux::mount::Place;
use crate::linux::mount_table::{self, Entry, Propagation, Settings};
use crate::linux::namespace::{Host, Namespace};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

/// A mount somewhere below a consumer's copy of the dead mount.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nested {
    pub namespace: u64,
    /// The mount ID and device of that copy, and the path from it. The kernel reuses the other two
    /// numbers at once, but the device is pinned.
    pub under: (u64, u64),
    pub path: PathBuf,
    pub id: u64,
    pub device: u64,
    pub root: PathBuf,
    pub settings: Settings,
    pub origin: Option<Origin>,
}

/// Where the host shows the same files. No path leads through a dead mount, so a nested volume is
/// fetched from here.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    point: PathBuf,
    id: u64,
    root: PathBuf,
}

/// Names each namespace that has a FUSE mount of `device`, or a mount of it if it is a disk. A disk
/// that the host still has is in use by others, whose mounts cannot be told from the unit's.
pub fn holders(device: u64) -> Result<Vec<String>> {
    let is_disk = rustix::fs::major(device) != 0;
    if is_disk && mount_table::read()?.iter().any(|entry| entry.device == device) {
        return Ok(Vec::new());
    }
    let host = Host::here()?;
    let mut holders = Vec::new();
    host.for_each_namespace(|namespace| {
        let table = host.table_of(namespace).unwrap_or_default();
        if let Some(entry) = table.iter().find(|entry| entry.device == device && (is_disk || entry.is_fuse()))
        {
            holders.push(format!("{} at {:?}", namespace.label, entry.point));
        }
    });
    Ok(holders)
}

/// What the kernel will soon forget about the mounts of `device`: all that is nested in them, and
/// which are slaves, since a slave turns private when its master goes. A slave is given as nested in itself.
pub fn survey(device: u64) -> Result<Vec<Nested>> {
    let (host, host_table) = (Host::here()?, mount_table::read()?);
    let mut found = Vec::new();
    host.for_each_namespace(|namespace| {
        let table = host.table_of(namespace).unwrap_or_default();
        for entry in table.iter().filter(|entry| entry.device == device) {
            let family = family_of(entry, namespace, &table, &host_table);
            found.extend(
                family.into_iter().skip(usize::from(entry.settings.propagation != Propagation::Slave)),
            );
        }
    });
    Ok(found)
}

/// `outer` and the mounts below it, parents first.
pub fn family_of(outer: &Entry, namespace: &Namespace, table: &[Entry], host_table: &[Entry]) -> Vec<Nested> {
    let mut family = vec![outer];
    let mut next = 0;
    while let Some(&parent) = family.get(next) {
        family.extend(table.iter().filter(|entry| entry.parent == parent.id && entry.id != parent.id));
        next += 1;
    }
    let describe = |entry: &Entry| Nested {
        namespace: namespace.inode,
        under: (outer.id, outer.device),
        path: entry.point.strip_prefix(&outer.point).unwrap_or(&entry.point).to_owned(),
        id: entry.id,
        device: entry.device,
        root: entry.root.clone(),
        settings: entry.settings.clone(),
        origin: host_table
            .iter()
            .filter(|origin| origin.device == entry.device && entry.root.starts_with(&origin.root))
            .filter(|origin| family.iter().all(|member| member.id != origin.id))
            .max_by_key(|origin| origin.root.as_os_str().len())
            .map(|origin| Origin { point: origin.point.clone(), id: origin.id, root: origin.root.clone() }),
    };
    family.iter().copied().map(describe).collect()
}

impl Nested {
    /// Opens its files on the host, if the mount that showed them there is still the same.
    pub fn open_origin(&self) -> Result<Place> {
        let origin = self.origin.as_ref().context("the host does not show it")?;
        let mount = Place::open(&origin.point)?;
        let place = mount.beneath(self.root.strip_prefix(&origin.root).unwrap_or(Path::new("")))?;
        let facts = place.facts()?;
        ensure!(facts.mount_id == origin.id && facts.device == self.device, "the host no longer shows it");
        Ok(place)
    }
}
