//! Finds where a service has mounted, among the directories that its arguments name.

use super::probe::{ProbeResult, ask, top};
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
            let Ok(Some((mount, place))) = top(target) else { continue };
            // Through a clone, so that its driver never finds the mount busy while the daemon is asked.
            let Ok(aside) = place.clone_mount() else { continue };
            drop(place);
            let is_fuse = || {
                rustix::fs::fstatfs(&aside)
                    .map_or(true, |found| u32::try_from(found.f_type) == Ok(fuse::MAGIC))
            };
            // `mount --bind` makes a FUSE mount too, of another's daemon.
            if is_fuse()
                && matches!(ask(&aside, mount)?, ProbeResult::Alive(_))
                && run
                    .open_files()?
                    .any(|file| file.read_link().is_ok_and(|file| file.as_os_str() == fuse::DEVICE))
                && let Some((_, place)) = top(target)?.filter(|(still, _)| *still == mount)
            {
                place.restrict(flags)?;
                return Ok(Some(DiscoveredMount { target: target.clone(), mount }));
            }
        }
        if !waits {
            return Ok(None);
        }
        super::abandonment::await_table_change(&table, supervisor)?;
    }
}
