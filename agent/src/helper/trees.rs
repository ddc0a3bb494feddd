//! Opens and deletes the agent's own file trees: caches and runtimes.
//!
//! A tree is opened through a non-recursive clone of its mount, and no symbolic link is followed. So neither a mount
//! inside the tree nor a link's target can be reached.

use crate::linux::mount::PathFd;
use crate::linux::{files, tree};
use anyhow::{Context, Result};
use std::fs::File;
use std::path::{Path, PathBuf};

/// `None` if the folder is missing.
pub fn open(folder: &Path) -> Result<Option<File>> {
    if folder.parent().is_some_and(|parent| !parent.exists()) {
        return Ok(None);
    }
    let (mount, name) = clone_parent(folder)?;
    tree::open(mount, &name)
}

/// Stops with an error at a mount point.
pub fn delete(folder: &Path) -> Result<()> {
    let (mount, name) = clone_parent(folder)?;
    rustix::process::fchdir(&mount)?;
    files::unless_missing(std::fs::remove_dir_all(name))
        .map(drop)
        .with_context(|| format!("cannot delete {folder:?}"))
}

fn clone_parent(folder: &Path) -> Result<(PathFd, PathBuf)> {
    let (parent, name) = folder.parent().zip(folder.file_name()).context("the folder has no parent")?;
    let mount = PathFd::follow(parent).with_context(|| format!("cannot open {parent:?}"))?.clone_mount()?;
    Ok((mount, name.into()))
}
