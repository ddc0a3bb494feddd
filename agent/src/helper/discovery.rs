//! Finds where a service has mounted, among the directories that its arguments name.

use super::probe::{ProbeResult, query_daemon, top};
use crate::linux::cgroup::Cgroup;
use crate::linux::{fuse, mount_table};
use crate::unit::MountId;
use anyhow::Result;
use rustix::mount::MountFlags;
use serde::{Deserialize, Serialize};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

#[derive(Serialize, Deserialize)]
pub struct DiscoveredMount {
    pub target: PathBuf,
    pub mount: MountId,
}

pub fn discover(
    candidates: &[PathBuf],
    run: &Cgroup,
    flags: MountFlags,
    waits: bool,
    supervisor: &UnixStream,
) -> Result<Option<DiscoveredMount>> {
    let table = std::fs::File::open(mount_table::OWN)?;
    loop {
        for target in candidates {
            let Ok(Some((mount, mount_fd))) = top(target) else { continue };
            // Probes a clone, so that the driver's unmount never finds the mount busy.
            let Ok(clone) = mount_fd.clone_mount() else { continue };
            drop(mount_fd);
            let is_fuse = || {
                rustix::fs::fstatfs(&clone)
                    .map_or(true, |found| u32::try_from(found.f_type) == Ok(fuse::MAGIC))
            };
            // `mount --bind` can show another daemon's FUSE mount, so the run must also have the FUSE device open.
            if is_fuse()
                && matches!(query_daemon(&clone, mount)?, ProbeResult::Alive(_))
                && run.has_fuse_open()?
                && let Some((_, mount_fd)) = top(target)?.filter(|(still, _)| *still == mount)
            {
                mount_fd.restrict(flags)?;
                return Ok(Some(DiscoveredMount { target: target.clone(), mount }));
            }
        }
        if !waits {
            return Ok(None);
        }
        super::abandonment::await_table_change(&table, supervisor)?;
    }
}
