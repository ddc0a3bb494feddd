//! The agent's own file trees, caches and runtimes: making, measuring and deleting them.
//!
//! A tree is walked in a clone of its mount alone, and no symbolic link is followed. So nothing that
//! is mounted in it, or that it points to, can be reached.

use crate::layout::CacheDir;
use crate::linux::files;
use crate::linux::mount::Place;
use crate::unit::{Key, User};
use anyhow::{Context, Result};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub fn make_cache(cache: &CacheDir, key: &Key, user: Option<User>) -> Result<()> {
    // A daemon that is not root passes through these.
    cache
        .0
        .parent()
        .into_iter()
        .chain([&*cache.0])
        .try_for_each(|folder| files::make_folder(folder, 0o711))?;
    if !cache.label().exists() {
        files::replace_durably(&cache.label(), &serde_json::to_vec(key)?)?;
    }
    files::make_folder(&cache.files(), 0o700)?;
    let User { uid, gid } = user.unwrap_or(User { uid: 0, gid: 0 });
    Ok(std::os::unix::fs::lchown(cache.files(), Some(uid), Some(gid))?)
}

pub fn measure(folder: &Path) -> Result<u64> {
    let mut bytes = 0;
    walk(folder, |found| bytes += found.blocks() * 512).map(|()| bytes)
}

/// Whether it has more than empty folders.
pub fn holds_files(folder: &Path) -> Result<bool> {
    let mut holds = false;
    walk(folder, |found| holds |= !found.is_dir()).map(|()| holds)
}

/// What is deleted meanwhile is passed over.
fn walk(folder: &Path, mut visit: impl FnMut(&Metadata)) -> Result<()> {
    let (_mount, name) = enter_parent(folder)?;
    let mut folders = vec![name];
    while let Some(folder) = folders.pop() {
        for entry in files::unless_missing(std::fs::read_dir(&folder))?.into_iter().flatten() {
            let entry = entry?;
            if let Some(found) = files::unless_missing(entry.metadata())? {
                visit(&found);
                folders.extend(found.is_dir().then(|| entry.path()));
            }
        }
    }
    Ok(())
}

/// It stops with an error at a directory that something is mounted on.
pub fn delete(folder: &Path) -> Result<()> {
    let (_mount, name) = enter_parent(folder)?;
    files::unless_missing(std::fs::remove_dir_all(name))
        .map(drop)
        .with_context(|| format!("cannot delete {folder:?}"))
}

fn enter_parent(folder: &Path) -> Result<(Place, PathBuf)> {
    let (parent, name) = folder.parent().zip(folder.file_name()).context("the folder has no parent")?;
    let mount = Place::follow(parent).with_context(|| format!("cannot open {parent:?}"))?.clone_mount()?;
    rustix::process::fchdir(&mount)?;
    Ok((mount, name.into()))
}
