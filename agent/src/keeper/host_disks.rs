//! Kills the units if the host unmounts its disks for a shutdown while no supervisor is running.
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

/// The mounts that hold the data folder and the mount roots. Once these are gone, no unit is of any use.
pub struct HostDisks {
    table: File,
    mounts: Vec<Entry>,
}

impl HostDisks {
    /// Records which folders to watch. The supervisor calls this, with paths that have no symbolic link.
    pub fn save_folders(dir: &RunDir, folders: &[PathBuf]) -> Result<()> {
        files::replace(&dir.host_disks(), &serde_json::to_vec(folders)?)
    }

    pub fn watch(dir: &RunDir) -> Option<Self> {
        let folders: Vec<PathBuf> = files::read_json(&dir.host_disks()).ok()??;
        let table = File::open(mount_table::OWN).ok()?;
        let entries = mount_table::read().ok()?;
        let mounts = folders.iter().map(|folder| mount_table::holding(&entries, folder).cloned());
        let mounts: Vec<Entry> = mounts.collect::<Option<_>>()?;
        let can_be_unmounted = !mounts.is_empty() && mounts.iter().all(|mount| mount.point != Path::new("/"));
        can_be_unmounted.then_some(Self { table, mounts })
    }

    /// Returns whether they are gone.
    pub fn end_units_if_gone(&self, dir: &RunDir) -> bool {
        let is_host_disk = |entry: &Entry| {
            self.mounts.iter().any(|mount| (mount.device, &mount.point) == (entry.device, &entry.point))
        };
        let Ok(table) = mount_table::read() else { return false };
        if table.iter().any(is_host_disk) {
            return false;
        }
        let pids =
            namespace::all_pids().into_iter().flatten().filter_map(|pid| Pid::from_raw(pid.try_into().ok()?));
        pids.filter_map(|pid| exits::run_of(dir, pid)).for_each(|(run, ..)| _ = run.kill());
        // A staged local directory would keep its disk busy.
        for stage in staged(dir, table).iter().rev() {
            let _ = unmount(&stage.point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        }
        true
    }
}

/// Whether any staged mount is left. If the mount has no daemon, only the keeper would remove it.
pub fn any_staged(dir: &RunDir) -> bool {
    mount_table::read().is_ok_and(|table| !staged(dir, table).is_empty())
}

fn staged(dir: &RunDir, mut table: Vec<Entry>) -> Vec<Entry> {
    let stages = dir.stages();
    table.retain(|mount| mount.point.parent().and_then(Path::parent) == Some(&stages));
    table
}

/// Polls as `POLLPRI` whenever the mount table has changed.
impl AsFd for HostDisks {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.table.as_fd()
    }
}
