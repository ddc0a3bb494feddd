//! Ends the units when a host that shuts down has unmounted its disks while no supervisor is there.
//!
//! Talos stops the agent's pod, and then unmounts /var. A daemon with a root or a cache there would
//! keep the disk in use, and the reboot or the upgrade would fail.

use super::exits;
use crate::layout::RunDir;
use crate::linux::mount_table::{self, Entry};
use crate::linux::{files, namespace};
use anyhow::Result;
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::Pid;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

/// The mounts that hold the data folder and the mount roots. Without them no unit serves anyone.
pub struct HostDisks {
    table: File,
    mounts: Vec<Entry>,
}

impl HostDisks {
    /// The supervisor says which folders those are. They must hold no symbolic link.
    pub fn note(dir: &RunDir, folders: &[PathBuf]) -> Result<()> {
        files::replace(&dir.anchors(), &serde_json::to_vec(folders)?)
    }

    pub fn watch(dir: &RunDir) -> Option<Self> {
        let folders: Vec<PathBuf> = files::read_json(&dir.anchors()).ok()??;
        let (table, entries) = (File::open(mount_table::OWN).ok()?, mount_table::read().ok()?);
        let mounts = folders.iter().map(|folder| mount_table::holding(&entries, folder).cloned());
        let mounts: Vec<Entry> = mounts.collect::<Option<_>>()?;
        let can_go = !mounts.is_empty() && mounts.iter().all(|mount| mount.point != Path::new("/"));
        can_go.then_some(Self { table, mounts })
    }

    pub fn end_units_if_gone(&self, dir: &RunDir) {
        let is_anchor = |entry: &Entry| {
            self.mounts.iter().any(|mount| (mount.device, &mount.point) == (entry.device, &entry.point))
        };
        let Some(table) = mount_table::read().ok().filter(|table| !table.iter().any(is_anchor)) else {
            return;
        };
        let pids =
            namespace::all_pids().into_iter().flatten().filter_map(|pid| Pid::from_raw(pid.try_into().ok()?));
        pids.filter_map(|pid| exits::run_of(dir, pid)).for_each(|(run, ..)| _ = run.kill());
        // A local directory holds its disk from there.
        for stage in staged(dir, table).iter().rev() {
            let _ = unmount(&stage.point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        }
    }
}

/// Whether a mount with no daemon is left that only the keeper would remove.
pub fn any_staged(dir: &RunDir) -> bool {
    mount_table::read().is_ok_and(|table| !staged(dir, table).is_empty())
}

fn staged(dir: &RunDir, mut table: Vec<Entry>) -> Vec<Entry> {
    let stages = dir.stages();
    table.retain(|mount| mount.point.parent().and_then(Path::parent) == Some(&stages));
    table
}

/// It has priority data whenever the mount table has changed.
impl AsFd for HostDisks {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.table.as_fd()
    }
}
