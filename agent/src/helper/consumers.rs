//! Finds the mount namespaces that hold a mount, and the volumes that are nested inside it there.

use super::nested::{MAX_MOUNTS, family_of};
use super::pins::{Held, Pins};
use crate::linux::fuse::Connection;
use crate::linux::mount::PathFd;
use crate::linux::mount_table::{self, Entry, Propagation};
use crate::linux::namespace::{Host, Namespace};
use anyhow::{Result, ensure};
use std::collections::BTreeSet;
use std::path::Path;

/// Names each namespace that has a FUSE mount of `device`, or a mount of it if it is a disk. A disk
/// that the host still has is in use by others, whose mounts cannot be told from the unit's.
pub fn holders(device: u64) -> Result<Vec<String>> {
    let is_disk = rustix::fs::major(device) != 0;
    if is_disk && mount_table::read()?.iter().any(|entry| entry.device == device) {
        return Ok(Vec::new());
    }
    let (host, mut holders) = (Host::here()?, Vec::new());
    let is_its = |entry: &Entry| entry.device == device && (is_disk || entry.is_fuse());
    host.for_each_namespace(|namespace| {
        let table = host.table_of(namespace, is_its).unwrap_or_default();
        holders.extend(table.into_iter().find(is_its).map(|entry| describe(&namespace.label, &entry.point)));
    })?;
    Ok(holders)
}

/// A tenant chooses the path, and its length.
pub fn describe(label: &str, point: &Path) -> String {
    format!("{label} at {}", format!("{point:?}").chars().take(300).collect::<String>())
}

/// Pins the mount of a connection that only consumers still hold.
pub fn pin_from_consumer(pins: &Pins<'_>, device: u64, connection: &Connection) -> Result<()> {
    let (host, mut found) = (Host::here()?, None);
    // The second way may hang.
    for open in [PathFd::open_cached, PathFd::open] {
        let clone = |entry: &Entry| {
            let place = open(&entry.point).ok()?;
            (place.stat().ok()?.device == device).then(|| place.clone_mount().ok())?
        };
        host.for_each_namespace(|namespace| {
            if found.is_none() {
                let table = host.table_of(namespace, |entry| entry.device == device).unwrap_or_default();
                let mut mounts = table.iter().filter(|entry| entry.device == device).take(MAX_MOUNTS);
                found = host.visit(namespace, || Ok(mounts.find_map(clone))).ok().flatten();
            }
        })?;
    }
    // While the connection lasts, its number cannot be another's.
    match found {
        Some(clone) if connection.is_held()? => {
            pins.pin_copy(device, &clone).and_then(|()| survey(pins, None))
        }
        _ => Ok(()),
    }
}

/// Which pinned mounts some consumer holds. One whose table cannot be read may hold any.
pub fn held(pins: &Pins<'_>) -> Result<Held> {
    let (host, dead, mut held) = (Host::here()?, pins.devices()?, Held::default());
    if dead.is_empty() {
        return Ok(held);
    }
    let is_dead = |entry: &Entry| dead.contains(&entry.device) && !pins.is_pin(&entry.point);
    host.for_each_namespace(|namespace| {
        let devices: BTreeSet<u64> = match host.table_of(namespace, is_dead) {
            Ok(table) => table.into_iter().filter(is_dead).map(|entry| entry.device).collect(),
            Err(_) => dead.clone(),
        };
        held.namespaces.extend((!devices.is_empty()).then_some(namespace.inode));
        held.devices.extend(devices);
    })?;
    Ok(held)
}

/// Notes what the kernel will soon forget about the mounts of the pins and of `cover`: all that is nested
/// in them, and which are slaves, since a slave turns private when its master goes. A slave is given as
/// nested in itself. One consumer's trouble leaves only that consumer out.
pub fn survey(pins: &Pins<'_>, cover: Option<u64>) -> Result<()> {
    let (host, host_table, mut dead) = (Host::here()?, mount_table::read()?, pins.devices()?);
    dead.extend(cover);
    let is_dead = |entry: &Entry| dead.contains(&entry.device) && !pins.is_pin(&entry.point);
    let note = |namespace: &Namespace| {
        let table = host.table_of(namespace, is_dead)?;
        let (children, mut seen) = (mount_table::children(&table), Vec::new());
        for entry in table.iter().filter(|entry| is_dead(entry)) {
            let family = family_of(entry, namespace.inode, &children, &host_table)?;
            seen.extend(
                family.into_iter().skip(usize::from(entry.settings.propagation != Propagation::Slave)),
            );
            ensure!(seen.len() <= 4 * MAX_MOUNTS, "there are too many");
        }
        let has_nested = seen.iter().any(|nested| nested.id != nested.under.0);
        pins.remember(namespace.inode, seen).or_else(|error| if has_nested { Err(error) } else { Ok(()) })
    };
    let mut result = Ok(());
    host.for_each_namespace(|namespace| match note(namespace) {
        Err(error) if crate::linux::shortage::is_shortage(&error) => result = Err(error),
        Err(error) => _ = pins.give_up_on(namespace.inode, &error),
        Ok(()) => {}
    })?;
    result
}
