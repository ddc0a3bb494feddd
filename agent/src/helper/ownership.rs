//! Gives the files of a disk or a local directory to a group, as kubelet does for a pod's fsGroup.

use crate::linux::mount::PathFd;
use crate::linux::tree;
use anyhow::{Context, Result};
use std::fs::{File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

const READ_AND_WRITE: u32 = 0o660;
/// With set-group-ID, so that new files get the group too.
const DIRECTORY_BITS: u32 = 0o2770;

/// The top directory is changed last, so a tree whose top is already correct needs no walk.
pub fn give_to_group(mount: &PathFd, gid: u32) -> Result<()> {
    let top = tree::open(mount, ".".as_ref())?.context("the source is gone")?;
    if has_group_access(&top, gid)? {
        return Ok(());
    }
    tree::walk(&top, |entry| {
        let granted = entry.open()?.map_or(Ok(()), |file| grant_group_access(&file, gid));
        granted.with_context(|| format!("cannot give {:?} to the group {gid}", entry.path))
    })?;
    grant_group_access(&top, gid).with_context(|| format!("cannot give the source to the group {gid}"))
}

fn has_group_access(file: &File, gid: u32) -> Result<bool> {
    let found = file.metadata()?;
    Ok(found.gid() == gid && found.mode() == mode_with_group_access(&found))
}

fn grant_group_access(file: &File, gid: u32) -> Result<()> {
    if !has_group_access(file, gid)? {
        fchown(file, None, Some(gid))?;
        // Read again, because chown has cleared a program's set-ID bits.
        file.set_permissions(Permissions::from_mode(mode_with_group_access(&file.metadata()?)))?;
    }
    Ok(())
}

fn mode_with_group_access(found: &std::fs::Metadata) -> u32 {
    found.mode() | if found.is_dir() { DIRECTORY_BITS } else { READ_AND_WRITE }
}
