//! Swaps a unit's new mount into every namespace that still holds a dead one.
//!
//! A remount on the host does not reach a running container. So for each stale mount a replacement
//! is built on the host, with the same subdirectory, flags and nested volumes, and is then put in
//! its place from inside the container's namespace. A consumer is repaired whole or left as it is.

use super::consumers::{Nested, family_of};
use super::pins::Pins;
use super::probe::locate;
use super::target::Site;
use crate::linux::mount::Place;
use crate::linux::mount_table::{self, Entry, Propagation, Settings};
use crate::linux::namespace::{Host, Namespace};
use crate::unit::{MountId, RepairReport, mount_options};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// A swap that is under way. The kernel reuses a namespace's inode at once, but not its first pid.
#[derive(Serialize, Deserialize)]
struct Swap {
    namespace: (u64, String),
    stale: Entry,
}

struct Repair<'a> {
    host: Host,
    host_table: Vec<Entry>,
    pins: Pins<'a>,
    /// The pinned devices. No other number can be trusted.
    dead: BTreeMap<u64, Place>,
    /// The device and path of the directory under the target, which a container that started
    /// during the restart holds instead of the volume.
    bare: (u64, PathBuf),
    fresh: Place,
    fresh_device: u64,
    remembered: Vec<Nested>,
}

/// Also returns the dead devices that some consumer still holds.
pub fn repair(site: &Site, mount: MountId) -> Result<(RepairReport, Vec<u64>)> {
    let fresh = locate(&site.target, mount)?.1.context("the new mount is gone")?;
    let (pins, host_table) = (Pins::at(&site.pins), mount_table::read()?);
    let repair = Repair {
        host: Host::here()?,
        dead: pins.open(),
        bare: directory_under(mount, &host_table).context("the new mount is gone")?,
        remembered: pins.remembered(),
        fresh_device: mount.device,
        host_table,
        pins,
        fresh,
    };

    let mut report = RepairReport::default();
    let mut still_held = Vec::new();
    if let Some(Swap { namespace: (inode, label), stale }) = repair.pins.interrupted_swap() {
        repair.host.for_each_namespace(|namespace| {
            if (namespace.inode, &namespace.label) == (inode, &label)
                && let Err(error) = repair.finish(namespace, &stale)
            {
                report.failures.push(format!("{label} at {:?}: {error:#}", stale.point));
            }
        });
    }
    let mut tend = |namespace: &Namespace| {
        let results = repair.namespace(namespace);
        let mut failures = Vec::new();
        for (entry, error) in
            results.iter().filter_map(|(entry, result)| Some((entry, result.as_ref().err()?)))
        {
            still_held.extend(repair.dead.contains_key(&entry.device).then_some(entry.device));
            failures.push(format!("{} at {:?}: {error:#}", namespace.label, entry.point));
        }
        report.repaired += u32::from(failures.is_empty() && !results.is_empty());
        report.failures.extend(failures.into_iter().take(1));
    };
    // The way to a consumer's mount may lead through another that hangs, so such consumers go last.
    let mut postponed = Vec::new();
    repair.host.for_each_namespace(|namespace| {
        if repair.is_within_reach(namespace) { tend(namespace) } else { postponed.push(namespace.inode) }
    });
    if !postponed.is_empty() {
        repair.host.for_each_namespace(|namespace| {
            if postponed.contains(&namespace.inode) {
                tend(namespace);
            }
        });
    }
    Ok((report, still_held))
}

fn directory_under(mount: MountId, table: &[Entry]) -> Option<(u64, PathBuf)> {
    let entry = table.iter().find(|entry| entry.id == mount.id)?;
    let parent = table.iter().find(|parent| parent.id == entry.parent)?;
    Some((parent.device, parent.root.join(entry.point.strip_prefix(&parent.point).ok()?)))
}

impl Repair<'_> {
    /// Tries each stale mount once. The table is read anew each time, because a swap takes nested
    /// mounts with it and may propagate.
    fn namespace(&self, namespace: &Namespace) -> Vec<(Entry, Result<()>)> {
        let mut results: Vec<(Entry, Result<()>)> = Vec::new();
        loop {
            let table = self.host.table_of(namespace).unwrap_or_default();
            let untried = |entry: &&Entry| results.iter().all(|(tried, _)| tried != *entry);
            let stale = table.iter().filter(|entry| self.is_stale(entry, &table)).filter(untried);
            let Some(entry) = stale.min_by_key(|entry| entry.point.as_os_str().len()) else { return results };
            results.push((entry.clone(), self.swap(namespace, entry, &table)));
        }
    }

    fn is_within_reach(&self, namespace: &Namespace) -> bool {
        let table = self.host.table_of(namespace).unwrap_or_default();
        let mut stale = table.iter().filter(|entry| self.is_stale(entry, &table));
        stale.all(|entry| self.host.visit(namespace, || Ok(Place::open_cached(&entry.point)?)).is_ok())
    }

    fn is_stale(&self, entry: &Entry, table: &[Entry]) -> bool {
        // Propagation has already put the new mount on top of it.
        let healed = || {
            table.iter().any(|top| {
                top.parent == entry.id && top.point == entry.point && top.device == self.fresh_device
            })
        };
        self.subpath(entry.device, &entry.root).is_some() && !self.pins.is_pin(&entry.point) && !healed()
    }

    /// The part of the volume that a mount was meant to show, if it is a stale one.
    fn subpath<'a>(&self, device: u64, root: &'a Path) -> Option<&'a Path> {
        if self.dead.contains_key(&device) {
            return Some(root);
        }
        root.strip_prefix(&self.bare.1).ok().filter(|_| device == self.bare.0)
    }

    fn swap(&self, namespace: &Namespace, stale: &Entry, table: &[Entry]) -> Result<()> {
        let open_stale = || {
            let place = Place::open(&stale.point).context("cannot reach it")?;
            ensure!(place.facts()?.mount_id == stale.id, "another mount hides it");
            Ok(place)
        };
        let old = self.host.visit(namespace, open_stale)?;
        // A helper that was killed in mid-swap has left the replacement in place, underneath.
        let half_done = table.iter().any(|under| {
            under.id == stale.parent && under.point == stale.point && under.device == self.fresh_device
        });
        if half_done {
            return self.host.visit(namespace, || old.detach());
        }
        let replacement = self.replacement(namespace, stale, table)?;
        if self.host.visit(namespace, || Ok(replacement.attach_beneath(&old)))? {
            return self.host.visit(namespace, || old.detach());
        }
        // What is nested in it goes with it.
        let _ = self.pins.remember(family_of(stale, namespace, table, &self.host_table).split_off(1));
        let note = Swap { namespace: (namespace.inode, namespace.label.clone()), stale: stale.clone() };
        self.pins.during_swap(&note, || self.host.visit(namespace, || replacement.replace(old, &stale.point)))
    }

    /// Mounts the replacement where a helper that was killed had only taken the stale mount away.
    fn finish(&self, namespace: &Namespace, stale: &Entry) -> Result<()> {
        let table = self.host.table_of(namespace)?;
        if table.iter().any(|entry| entry.parent == stale.parent && entry.point == stale.point) {
            return Ok(());
        }
        let replacement = self.replacement(namespace, stale, &[])?;
        self.host.visit(namespace, || replacement.attach(&Place::open(&stale.point)?))
    }

    fn replacement(&self, namespace: &Namespace, stale: &Entry, table: &[Entry]) -> Result<Place> {
        let subpath = self.subpath(stale.device, &stale.root).context("it is not stale")?;
        let is_of_stale =
            |seen: &&Nested| (seen.namespace, seen.under) == (namespace.inode, (stale.id, stale.device));
        let (itself, earlier): (Vec<&Nested>, Vec<&Nested>) =
            self.remembered.iter().filter(is_of_stale).partition(|seen| seen.id == stale.id);
        let top = self.fresh.beneath(subpath)?.clone_mount()?;
        self.configure(&top, itself.first().map_or(&stale.settings, |seen| &seen.settings), namespace)?;

        let mut nested = family_of(stale, namespace, table, &self.host_table).split_off(1);
        // The kernel drops a mount that is nested in a dead one as soon as anyone looks for it.
        let dropped: Vec<Nested> = earlier
            .into_iter()
            .filter(|seen| nested.iter().all(|now| now.path != seen.path))
            .cloned()
            .collect();
        nested.extend(dropped);
        if nested.is_empty() {
            return Ok(top);
        }
        // Before Linux 6.15 nothing can be mounted on a clone that is attached nowhere.
        nested.sort_by_key(|nested| nested.path.components().count());
        top.attach(&self.pins.make_point("assembly")?)?;
        let assembled = nested.iter().try_for_each(|nested| {
            let attach = || {
                let mount = self.clone_nested(namespace, stale, nested)?;
                self.configure(&mount, &nested.settings, namespace)?;
                mount.attach(&top.beneath(&nested.path)?)
            };
            attach().with_context(|| format!("cannot keep the volume that is nested at {:?}", nested.path))
        });
        let tree = assembled.and_then(|()| top.clone_tree());
        // Were it still shared, unmounting what is nested in it would reach its peers.
        top.set_propagation(Propagation::Private)?;
        top.detach()?;
        tree
    }

    fn configure(&self, clone: &Place, settings: &Settings, namespace: &Namespace) -> Result<()> {
        // A container's shared mount need not have been the host's peer, and must not become one.
        let propagation = match settings.propagation {
            Propagation::Shared if !self.host.is(namespace) => Propagation::Slave,
            same => same,
        };
        let flags = settings.options.split(',').filter_map(mount_options::flag);
        clone.restrict(flags.filter_map(|(flag, on)| on.then_some(flag)).collect())?;
        clone.set_propagation(propagation)
    }

    fn clone_nested(&self, namespace: &Namespace, stale: &Entry, nested: &Nested) -> Result<Place> {
        if let Some(subpath) = self.subpath(nested.device, &nested.root) {
            return self.fresh.beneath(subpath)?.clone_mount();
        }
        let in_place = self.host.visit(namespace, || {
            let place = Place::open_cached(&stale.point.join(&nested.path))?;
            ensure!(place.facts()?.mount_id == nested.id, "it is gone");
            place.clone_mount()
        });
        in_place.or_else(|_| nested.open_origin()?.clone_mount())
    }
}
