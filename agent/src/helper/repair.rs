//! Swaps a unit's new mount into one namespace that still holds a dead one.
//!
//! A remount on the host does not reach a running container. So a replacement for each stale mount is built on the
//! host, with the same subdirectory, flags, locks and nested volumes. The helper then enters the container's
//! namespace and swaps the two. A mount is replaced whole or not at all.
//!
//! The path to a stale mount may cross another volume that hangs. During that lookup the helper holds neither the
//! namespace nor the new mount, so that both can be freed.

use super::abandonment::uninterruptibly;
use super::consumers::describe;
use super::nested::{MAX_MOUNTS, Nested, mount_subtree};
use super::pins::Pins;
use super::probe::locate;
use super::stale::{NewMount, Staleness, Swap, interrupted_swap};
use super::target::TargetPaths;
use crate::linux::mount::PathFd;
use crate::linux::mount_table::{self, Entry, Propagation, Settings};
use crate::linux::namespace::{self, Host, Namespace};
use crate::linux::packets::shortened;
use crate::linux::shortage::is_shortage;
use crate::unit::{Consumer, mount_options};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::path::Path;

#[derive(Debug, Serialize, Deserialize)]
pub enum RepairOutcome {
    Repaired,
    /// The consumer has exited, or mount propagation has repaired it.
    Untouched,
    Failed(String),
}

struct Repair<'a> {
    host: Host,
    consumer: &'a Consumer,
    target: &'a Path,
    pins: Pins<'a>,
    new_mount: &'a NewMount,
}

pub fn repair(paths: &TargetPaths, new_mount: &NewMount, consumer: &Consumer) -> Result<RepairOutcome> {
    let repair = Repair {
        host: Host::here()?,
        consumer,
        target: &paths.target,
        pins: Pins::at(&paths.pins),
        new_mount,
    };
    match repair.swap_all() {
        Ok(false) => Ok(RepairOutcome::Untouched),
        Ok(true) => Ok(RepairOutcome::Repaired),
        Err(_) if repair.host.reopen(consumer)?.is_none() => Ok(RepairOutcome::Untouched),
        Err(error) if is_shortage(&error) => Err(error),
        Err(error) => Ok(RepairOutcome::Failed(shortened(format!("{error:#}")))),
    }
}

impl Repair<'_> {
    /// Tries each stale mount once, and returns whether there was any, or the first failure. The table is
    /// read anew each time, because a swap takes nested mounts with it and may propagate.
    fn swap_all(&self) -> Result<bool> {
        let label = &self.consumer.label;
        let mut tried = Vec::new();
        let mut result = Ok(());
        let interrupted = interrupted_swap(&self.pins, self.consumer)?;
        // This is no try: a helper that was killed before its unmount has left the stale mount in place.
        if let Some(stale) = &interrupted {
            result = self.finish_interrupted_swap(stale).with_context(|| describe(label, &stale.point));
        }
        while let Some((stale, table)) = self.next_stale(&tried).with_context(|| label.clone())? {
            result = result.and(self.swap(&stale, &table).with_context(|| describe(label, &stale.point)));
            tried.push(stale);
        }
        result.map(|()| interrupted.is_some() || !tried.is_empty())
    }

    /// Prefers a mount whose path is cached, because its lookup needs no daemon.
    fn next_stale(&self, tried: &[Entry]) -> Result<Option<(Entry, Vec<Entry>)>> {
        let namespace = self.namespace()?;
        let staleness = Staleness::now(&self.pins, self.new_mount)?;
        let table = self.host.table_of(&namespace, |entry| staleness.is_stale(entry))?;
        let mut stale = staleness.visible_stale_mounts(&table);
        ensure!(
            self.host.is(&namespace) || stale.len() <= MAX_MOUNTS && tried.len() <= 2 * MAX_MOUNTS,
            "it has more than {MAX_MOUNTS} mounts of the volume"
        );
        stale.retain(|entry| !tried.contains(entry));
        let cached =
            self.visit(|| Ok(stale.iter().find(|entry| PathFd::open_cached(&entry.point).is_ok())))?;
        let next = cached.or(stale.first()).map(|entry| (*entry).clone());
        Ok(next.map(|next| (next, table)))
    }

    fn swap(&self, stale: &Entry, table: &[Entry]) -> Result<()> {
        let old = self.open_in_consumer(&stale.point)?;
        // A file that was open for writing refuses `stat` after a pause.
        let is_stale =
            old.mount_id()? == stale.id && old.stat().map_or(true, |stat| stat.device == stale.device);
        ensure!(is_stale, "another mount hides it");
        // A helper that was killed in mid-swap has left the replacement in place, underneath.
        let half_done = table.iter().any(|under| {
            under.id == stale.parent
                && under.point == stale.point
                && under.device == self.new_mount.mount.device
        });
        let is_locked = self.visit(|| Ok(old.is_locked()))?;
        if half_done && !is_locked {
            return self.visit(|| old.detach());
        }
        let children = mount_table::children(table);
        let host_table = if children.contains_key(&stale.id) { mount_table::read()? } else { Vec::new() };
        let nested = mount_subtree(stale, self.consumer.inode, &children, &host_table)?.split_off(1);
        let replacement = self.replacement(stale, nested.clone())?;
        uninterruptibly(|| {
            if is_locked {
                return self.visit(|| replacement.attach(&old));
            }
            if self.visit(|| Ok(replacement.attach_beneath(&old)))? {
                return self.visit(|| old.detach());
            }
            // Unmounting the stale mount also removes its nested mounts, so they are recorded first.
            let inode = self.consumer.inode;
            let _ = self.pins.record_nested(inode, nested);
            let note = Swap { namespace: (inode, self.consumer.label.clone()), stale: stale.clone() };
            self.pins
                .during_swap(Some(inode), &note, || self.visit(|| replacement.replace(old, &stale.point)))
        })
    }

    /// Finishes the swap of a helper that was killed after it had unmounted the stale mount.
    fn finish_interrupted_swap(&self, stale: &Entry) -> Result<()> {
        let table = self.host.table_of(&self.namespace()?, |_| true)?;
        if !table.iter().any(|entry| entry.parent == stale.parent && entry.point == stale.point) {
            let point = self.open_in_consumer(&stale.point)?;
            let replacement = self.replacement(stale, Vec::new())?;
            self.visit(|| replacement.attach(&point))?;
        }
        self.pins.end_swap(Some(self.consumer.inode))
    }

    fn replacement(&self, stale: &Entry, mut nested: Vec<Nested>) -> Result<PathFd> {
        let staleness = Staleness::now(&self.pins, self.new_mount)?;
        let subpath = staleness.subpath(stale.device, &stale.root).context("it is not stale")?;
        let mut recorded = self.pins.recorded_nested(self.consumer.inode)?;
        recorded.retain(|seen| seen.under == (stale.id, stale.device));
        let (own_entries, mut earlier): (Vec<Nested>, Vec<Nested>) =
            recorded.into_iter().partition(|seen| seen.id == stale.id);
        // Adds the recorded mounts, because the first lookup inside a dead mount detaches a mount that is nested
        // there.
        earlier.retain(|seen| nested.iter().all(|now| now.path != seen.path));
        nested.extend(earlier);
        nested.sort_by_key(|nested| nested.path.components().count());
        let clone = |nested: &Nested| {
            let clone = match staleness.subpath(nested.device, &nested.root) {
                Some(subpath) => self.clone_new_mount(subpath, &nested.settings),
                None => self.clone_nested(stale, nested),
            };
            clone.with_context(|| cannot_keep(nested))
        };
        let clones: Vec<PathFd> = nested.iter().map(clone).collect::<Result<_>>()?;
        let propagation = own_entries.first().map_or(&stale.settings, |seen| &seen.settings).propagation;
        let top = self.clone_new_mount(subpath, &Settings { propagation, ..stale.settings.clone() })?;
        let needs_locks = self.host.is_foreign(&self.namespace()?)?;
        if nested.is_empty() && !needs_locks {
            return Ok(top);
        }
        // Before Linux 6.15, nothing can be mounted on a detached clone.
        uninterruptibly(|| {
            let (path, point) = self.pins.make_assembly_point(self.consumer.inode)?;
            top.attach(&point)?;
            let assembled = nested.iter().zip(clones).try_for_each(|(nested, clone)| {
                top.beneath(&nested.path)
                    .and_then(|point| clone.attach(&point))
                    .with_context(|| cannot_keep(nested))
            });
            let tree = assembled.and_then(|()| match needs_locks {
                true => namespace::clone_locked(&path).context("cannot lock its flags"),
                false => top.clone_tree(),
            });
            // If the mount stayed shared, unmounting its nested mounts would propagate to its peers.
            top.set_propagation(Propagation::Private)?;
            top.detach()?;
            tree
        })
    }

    fn clone_new_mount(&self, subpath: &Path, settings: &Settings) -> Result<PathFd> {
        ensure!(!settings.is_id_mapped(), "it has an ID map, which a new mount would lack");
        let new_mount = locate(self.target, self.new_mount.mount)?.top.context("the new mount is gone")?;
        self.configure(new_mount.beneath(subpath)?.clone_mount()?, settings)
    }

    fn clone_nested(&self, stale: &Entry, nested: &Nested) -> Result<PathFd> {
        let in_place = self.visit(|| {
            let mount_fd = PathFd::open_cached(&stale.point.join(&nested.path))?;
            ensure!(mount_fd.stat()?.mount_id == nested.id, "it is gone");
            mount_fd.clone_mount()
        });
        self.configure(in_place.or_else(|_| nested.open_origin()?.clone_mount())?, &nested.settings)
    }

    fn configure(&self, clone: PathFd, settings: &Settings) -> Result<PathFd> {
        let flags = settings.options.split(',').filter_map(mount_options::flag);
        clone.restrict(flags.filter_map(|(flag, on)| on.then_some(flag)).collect())?;
        // A shared mount need not have been a peer of the clone's source, and must not become one.
        match settings.propagation {
            Propagation::Shared if self.consumer.inode == self.host.namespace().inode => {
                clone.set_propagation(Propagation::Private)?;
                clone.set_propagation(Propagation::Shared)?;
            }
            Propagation::Shared => clone.set_propagation(Propagation::Slave)?,
            same => clone.set_propagation(same)?,
        }
        Ok(clone)
    }

    fn open_in_consumer(&self, point: &Path) -> Result<PathFd> {
        self.visit(|| Ok(PathFd::open(Path::new("/"))?))?.beneath(point).context("cannot reach it")
    }

    fn visit<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.host.visit(&self.namespace()?, work)
    }

    fn namespace(&self) -> Result<Namespace> {
        self.host.reopen(self.consumer)?.context("it has ended")
    }
}

fn cannot_keep(nested: &Nested) -> String {
    format!("cannot keep the volume that is nested at {:?}", nested.path)
}
