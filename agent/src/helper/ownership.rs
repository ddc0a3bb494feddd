//! Gives the files of a disk or a local directory to a group, as kubelet does for a pod's fsGroup.

use crate::linux::mount::PathFd;
use crate::linux::tree;
use anyhow::{Context, Result};
use std::fs::{File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

const READ_AND_WRITE: u32 = 0o660;
/// With set-group-ID, so that new files get the group too.
const FOR_DIRECTORIES: u32 = 0o2770;

/// The top directory comes last, so a tree whose top has been given needs no walk.
pub fn give_to_group(mount: &PathFd, gid: u32) -> Result<()> {
    let top = tree::open(mount, ".".as_ref())?.context("the source is gone")?;
    if is_given(&top, gid)? {
        return Ok(());
    }
    tree::walk(&top, |entry| {
        let given = entry.open()?.map_or(Ok(()), |file| give(&file, gid));
        given.with_context(|| format!("cannot give {:?} to the group {gid}", entry.path))
    })?;
    give(&top, gid).with_context(|| format!("cannot give the source to the group {gid}"))
}

fn is_given(file: &File, gid: u32) -> Result<bool> {
    let found = file.metadata()?;
    Ok(found.gid() == gid && found.mode() == widened(&found))
}

fn give(file: &File, gid: u32) -> Result<()> {
    if !is_given(file, gid)? {
        fchown(file, None, Some(gid))?;
        // Read again, because chown has cleared a program's set-ID bits.
        file.set_permissions(Permissions::from_mode(widened(&file.metadata()?)))?;
    }
    Ok(())
}

fn widened(found: &std::fs::Metadata) -> u32 {
    found.mode() | if found.is_dir() { FOR_DIRECTORIES } else { READ_AND_WRITE }
}
