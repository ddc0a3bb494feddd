//! Creates, limits, measures and empties cache folders.

use super::trees;
use crate::layout::{CacheDir, CacheLabel, SET_ASIDE, inside};
use crate::linux::cgroup::Cgroup;
use crate::linux::quota::Project;
use crate::linux::{files, tree};
use crate::unit::User;
use anyhow::{Context, Result};
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A daemon that starts on a full cache needs room to put its files in order.
const START_HEADROOM: u64 = 64 << 20;
/// Empty files take up the disk too, so their number is limited with the size.
const BYTES_PER_FILE: u64 = 16 << 10;
const MIN_FILES: u64 = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheUsage {
    pub used_bytes: u64,
    /// Counts every entry but directories, including set-aside files.
    pub files: u64,
    pub set_aside_files: u64,
    /// The limit that the file system enforces.
    pub quota_bytes: Option<u64>,
    /// Differs once anything in the cache has changed.
    pub fingerprint: u64,
}

#[derive(Serialize, Deserialize)]
pub struct CacheSetup {
    pub cache: CacheDir,
    pub label: CacheLabel,
    pub user: Option<User>,
    pub size: Option<u64>,
}

/// Makes the folder for a run that is about to start.
pub fn prepare(&CacheSetup { ref cache, ref label, user, size }: &CacheSetup) -> Result<()> {
    // A daemon that is not root must be able to traverse these folders.
    let mut parents = cache.0.parent().into_iter().chain([&*cache.0]);
    parents.try_for_each(|folder| files::make_folder(folder, 0o711))?;
    let stored = cache.read_label()?;
    if stored.as_ref() != Some(label) {
        let written = cache.write_label(label);
        // Only a first label is required: a full disk must not keep a daemon from uploading the files that filled it.
        if stored.is_none() {
            written?;
        }
    }
    files::make_folder(&cache.files(), 0o700)?;
    let top = open_files(cache)?;
    change_owner(&cache.files(), &top, user).context("cannot give the cache to the daemon's user")?;
    match size {
        Some(size) => Project::create(&top)?.map_or(Ok(()), |project| {
            let room = project.used_bytes().saturating_add(START_HEADROOM);
            project.set_limits(Some(capped(&cache.0, size)?.max(room)), None)
        }),
        None => lift_quota(cache),
    }
}

/// Changes the owner of a cache, which another user's daemon may have written. The top directory comes last, so that
/// an interrupted walk is repeated. Its entries are checked too, because 0.1.0 changed only the top directory.
fn change_owner(folder: &Path, top: &File, user: Option<User>) -> Result<()> {
    let User { uid, gid } = user.unwrap_or(User { uid: 0, gid: 0 });
    let has_other_owner = |path: &PathBuf| path.symlink_metadata().is_ok_and(|found| found.uid() != uid);
    if top.metadata()?.uid() != uid || user.is_some() && files::try_list(folder)?.iter().any(has_other_owner)
    {
        tree::walk(top, |entry| entry.chown(uid, gid))?;
    }
    Ok(std::os::unix::fs::fchown(top, Some(uid), Some(gid))?)
}

/// Removes the extra room that `prepare` allowed for the start.
pub fn enforce_size(cache: &CacheDir, size: u64) -> Result<()> {
    let top = open_files(cache)?;
    let Some(project) = Project::of(&top) else { return Ok(()) };
    let size = capped(&cache.0, size)?;
    project.set_limits(Some(size), Some((size / BYTES_PER_FILE).max(MIN_FILES)))
}

/// The file system keeps a project's limits even when its files are gone.
pub fn lift_quota(cache: &CacheDir) -> Result<()> {
    let top = trees::open(&cache.files())?;
    top.as_ref().and_then(Project::of).map_or(Ok(()), |project| project.set_limits(None, None))
}

/// Half of the file system is left to others, whatever size was asked for.
fn capped(outside_project: &Path, size: u64) -> Result<u64> {
    let disk = rustix::fs::statvfs(outside_project)?;
    Ok(size.min(disk.f_blocks.saturating_mul(disk.f_frsize) / 2))
}

pub fn measure(cache: &CacheDir, run: Option<&Cgroup>) -> Result<CacheUsage> {
    let mut usage = CacheUsage::default();
    let mut hasher = DefaultHasher::new();
    let Some(top) = trees::open(&cache.files())? else { return Ok(usage) };
    let changed = |stat: &rustix::fs::Stat| (stat.st_ino, stat.st_size, stat.st_ctime, stat.st_ctime_nsec);
    changed(&rustix::fs::fstat(&top)?).hash(&mut hasher);
    tree::walk(&top, |entry| {
        changed(&entry.stat).hash(&mut hasher);
        usage.used_bytes += u64::try_from(entry.stat.st_blocks)? * 512;
        usage.files += u64::from(entry.kind() != FileType::Directory);
        usage.set_aside_files += u64::from(is_set_aside(entry));
        Ok(())
    })?;
    usage.used_bytes += run.map_or(Ok(0), |run| deleted_but_open(cache, run))?;
    let quota_bytes = Project::of(&top).and_then(|project| project.limit_bytes());
    Ok(CacheUsage { quota_bytes, fingerprint: hasher.finish(), ..usage })
}

/// The size of the run's deleted but open files in the cache. s3fs keeps only such files.
fn deleted_but_open(cache: &CacheDir, run: &Cgroup) -> Result<u64> {
    // Filters by path before `stat`, since a file elsewhere may be on a mount that hangs.
    let is_in_cache = |descriptor: &PathBuf| {
        descriptor
            .read_link()
            .is_ok_and(|file| file.starts_with(cache.files()) || file.starts_with(inside::CACHE))
    };
    let deleted = run.open_files()?.filter(is_in_cache).filter_map(|descriptor| descriptor.metadata().ok());
    let blocks: HashMap<u64, u64> =
        deleted.filter(|file| file.nlink() == 0).map(|file| (file.ino(), file.blocks())).collect();
    Ok(blocks.values().sum::<u64>() * 512)
}

pub fn is_set_aside(entry: &tree::Entry<'_>) -> bool {
    entry.kind() == FileType::RegularFile
        && entry.path.parent().is_some_and(|parent| parent.starts_with(SET_ASIDE))
}

/// Deletes all but the set-aside files.
pub fn keep_only_set_aside(cache: &CacheDir) -> Result<()> {
    for path in files::try_list(&cache.files())?.iter().filter(|path| !path.ends_with(SET_ASIDE)) {
        if path.symlink_metadata()?.is_dir() { trees::delete(path)? } else { files::remove(path)? }
    }
    Ok(())
}

fn open_files(cache: &CacheDir) -> Result<File> {
    trees::open(&cache.files())?.with_context(|| format!("{:?} is gone", cache.files()))
}
