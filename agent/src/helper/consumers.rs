//! Finds the mount namespaces that hold a mount, and the volumes that are nested inside it there.

use super::nested::{MAX_MOUNTS, mount_subtree};
use super::pins::{Held, Pins};
use crate::linux::fuse::Connection;
use crate::linux::mount::PathFd;
use crate::linux::mount_table::{self, Entry, Propagation};
use crate::linux::namespace::{Host, Namespace};
use anyhow::{Result, ensure};
use std::collections::BTreeSet;
use std::path::Path;

/// Names each namespace that has a mount of `device`. Only FUSE mounts count, unless the device is a disk. Returns
/// nothing for a disk that the host still mounts: its other users' mounts look the same as the unit's.
pub fn holders(device: u64) -> Result<Vec<String>> {
    let is_disk = rustix::fs::major(device) != 0;
    if is_disk && mount_table::read()?.iter().any(|entry| entry.device == device) {
        return Ok(Vec::new());
    }
    let host = Host::here()?;
    let mut holders = Vec::new();
    let is_match = |entry: &Entry| entry.device == device && (is_disk || entry.is_fuse());
    host.for_each_namespace(|namespace| {
        let table = host.table_of(namespace, is_match).unwrap_or_default();
        holders
            .extend(table.into_iter().find(is_match).map(|entry| describe(&namespace.label, &entry.point)));
    })?;
    Ok(holders)
}

/// Truncates the path, because a tenant chooses its length.
pub fn describe(label: &str, point: &Path) -> String {
    format!("{label} at {}", format!("{point:?}").chars().take(300).collect::<String>())
}

/// Pins the mount of a connection that only consumers still hold.
pub fn pin_from_consumer(pins: &Pins<'_>, device: u64, connection: &Connection) -> Result<()> {
    let host = Host::here()?;
    let mut found = None;
    // The cached lookup comes first, because a full lookup may hang.
    for open in [PathFd::open_cached, PathFd::open] {
        let clone = |entry: &Entry| {
            let mount_fd = open(&entry.point).ok()?;
            (mount_fd.stat().ok()?.device == device).then(|| mount_fd.clone_mount().ok())?
        };
        host.for_each_namespace(|namespace| {
            if found.is_none() {
                let table = host.table_of(namespace, |entry| entry.device == device).unwrap_or_default();
                let mut mounts = table.iter().filter(|entry| entry.device == device).take(MAX_MOUNTS);
                found = host.visit(namespace, || Ok(mounts.find_map(clone))).ok().flatten();
            }
        })?;
    }
    // While the connection is held, its device number cannot have been reused.
    match found {
        Some(clone) if connection.is_held()? => {
            pins.pin_copy(device, &clone).and_then(|()| record_nested_mounts(pins, None))
        }
        _ => Ok(()),
    }
}

/// Finds the pinned mounts that consumers hold. A consumer whose mount table is unreadable counts as holding all of
/// them.
pub fn held(pins: &Pins<'_>) -> Result<Held> {
    let host = Host::here()?;
    let dead = pins.devices()?;
    let mut held = Held::default();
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

/// Records what the kernel will soon forget about the copies of the pinned mounts and of `blocking_device`. That is
/// their nested mounts, and which copies are slaves, since a slave turns private when its master is unmounted. A
/// slave is listed with an empty relative path, to record its propagation. An error in one consumer affects only that
/// consumer.
pub fn record_nested_mounts(pins: &Pins<'_>, blocking_device: Option<u64>) -> Result<()> {
    let host = Host::here()?;
    let host_table = mount_table::read()?;
    let mut dead = pins.devices()?;
    dead.extend(blocking_device);
    let is_dead = |entry: &Entry| dead.contains(&entry.device) && !pins.is_pin(&entry.point);
    let note = |namespace: &Namespace| {
        let table = host.table_of(namespace, is_dead)?;
        let children = mount_table::children(&table);
        let mut seen = Vec::new();
        for entry in table.iter().filter(|entry| is_dead(entry)) {
            let subtree = mount_subtree(entry, namespace.inode, &children, &host_table)?;
            seen.extend(
                subtree.into_iter().skip(usize::from(entry.settings.propagation != Propagation::Slave)),
            );
            ensure!(seen.len() <= 4 * MAX_MOUNTS, "the consumer has too many mounts");
        }
        let has_nested = seen.iter().any(|nested| nested.id != nested.under.0);
        pins.record_nested(namespace.inode, seen)
            .or_else(|error| if has_nested { Err(error) } else { Ok(()) })
    };
    let mut result = Ok(());
    host.for_each_namespace(|namespace| match note(namespace) {
        Err(error) if crate::linux::shortage::is_shortage(&error) => result = Err(error),
        Err(error) => _ = pins.mark_unrepairable(namespace.inode, &error),
        Ok(()) => {}
    })?;
    result
}
