//! The agent's own file trees, caches and runtimes: making, measuring and deleting them.
//!
//! A tree is walked in a clone of its mount alone, and no symbolic link is followed. So nothing that
//! is mounted in it, or that it points to, can be reached.

use crate::layout::CacheDir;
use crate::linux::files;
use crate::linux::mount::Place;
use crate::unit::Key;
use anyhow::{Context, Result};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub fn make_cache(cache: &CacheDir, key: &Key) -> Result<()> {
    if !cache.label().exists() {
        files::replace_durably(&cache.label(), &serde_json::to_vec(key)?)?;
    }
    files::make_folder(&cache.files(), 0o700)
}

pub fn measure(folder: &Path) -> Result<u64> {
    let (_mount, name) = enter_parent(folder)?;
    let (mut bytes, mut folders) = (0, vec![name]);
    while let Some(folder) = folders.pop() {
        for (path, found) in files::list(&folder)
            .into_iter()
            .filter_map(|path| path.symlink_metadata().ok().map(|found| (path, found)))
        {
            bytes += found.blocks() * 512;
            folders.extend(found.is_dir().then_some(path));
        }
    }
    Ok(bytes)
}

/// It stops with an error at a directory that something is mounted on.
pub fn delete(folder: &Path) -> Result<()> {
    let (_mount, name) = enter_parent(folder)?;
    match std::fs::remove_dir_all(name) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot delete {folder:?}")),
    }
}

fn enter_parent(folder: &Path) -> Result<(Place, PathBuf)> {
    let (parent, name) = folder.parent().zip(folder.file_name()).context("the folder has no parent")?;
    let mount = Place::follow(parent).with_context(|| format!("cannot open {parent:?}"))?.clone_mount()?;
    rustix::process::fchdir(&mount)?;
    Ok((mount, name.into()))
}
