//! Guards a bare target with the immutable flag, which stops even root from writing in it and still
//! lets a daemon mount on it.
//!
//! The flag also blocks kubelet's `rmdir`, and outlasts a power cut. So a journal entry on disk names
//! the directory from before the flag is set until after it is cleared.

use crate::linux::mount::PathFd;
use crate::linux::{files, mount_table};
use anyhow::{Context, Result};
use rustix::fs::{IFlags, Mode, OFlags, ioctl_getflags, ioctl_setflags, openat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::path::{Path, PathBuf};

#[derive(Serialize, Deserialize)]
struct Entry {
    /// `None` if the agent set no flag. A flag that was already set is the operator's, and must stay.
    directory: Option<PathBuf>,
    /// Where the directory's file system is mounted. At boot, the agent may start before that mount exists. In
    /// another agent's namespace this path may not be a mount point, so it is checked only if the flag is not found.
    mount_point: PathBuf,
}

pub fn is_raised(journal: &Path) -> bool {
    journal.exists()
}

pub fn raise(target: &Path, journal: &Path) -> Result<()> {
    let raise = || {
        let directory = bare_directory(target)?.context("it is gone")?;
        let flags = ioctl_getflags(&directory)?;
        if !is_raised(journal) {
            let table = mount_table::read()?;
            let mount = target
                .parent()
                .and_then(|parent| mount_table::holding(&table, parent))
                .context("no mount holds its parent directory")?;
            let directory = (!flags.contains(IFlags::IMMUTABLE)).then(|| target.to_owned());
            files::replace_durably(
                journal,
                &serde_json::to_vec(&Entry { directory, mount_point: mount.point.clone() })?,
            )?;
        }
        anyhow::Ok(ioctl_setflags(&directory, flags | IFlags::IMMUTABLE)?)
    };
    raise().with_context(|| {
        format!("cannot make {target:?} immutable for the restart, which needs room in --data-dir and a file system like ext4 or XFS")
    })
}

#[derive(Serialize, Deserialize)]
pub enum Lifted {
    Done,
    /// The directory's file system is not mounted yet, so the journal entry is kept.
    NotYet,
}

pub fn lift(journal: &Path) -> Result<Lifted> {
    if !is_raised(journal) {
        return Ok(Lifted::Done);
    }
    let Some(Entry { directory: Some(target), mount_point }) = files::read_json(journal)? else {
        return files::remove(journal).map(|()| Lifted::Done);
    };
    if let Some(directory) = bare_directory(&target)?
        && let Ok(flags) = ioctl_getflags(&directory)
        && flags.contains(IFlags::IMMUTABLE)
    {
        ioctl_setflags(&directory, flags - IFlags::IMMUTABLE)
            .map_err(std::io::Error::from)
            .and_then(|()| directory.sync_all())
            .with_context(|| format!("cannot clear the immutable flag of {target:?}"))?;
    } else if super::probe::top(&mount_point)?.is_none() {
        return Ok(Lifted::NotYet);
    }
    files::remove(journal).map(|()| Lifted::Done)
}

/// Opens the directory under any mount on `target`, through a non-recursive clone of its parent.
fn bare_directory(target: &Path) -> Result<Option<File>> {
    let (Some(parent), Some(name)) = (target.parent(), target.file_name()) else { return Ok(None) };
    let parent = match PathFd::open(parent) {
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
        opened => opened.with_context(|| format!("cannot open {parent:?}"))?.clone_mount()?,
    };
    match openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        opened => Ok(Some(opened.with_context(|| format!("cannot open {target:?}"))?.into())),
    }
}
