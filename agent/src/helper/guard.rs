//! Guards a bare target with the immutable flag, which stops even root from writing in it and still
//! lets a daemon mount on it.
//!
//! The flag also blocks kubelet's `rmdir`, and outlasts a power cut. So a journal entry on disk names
//! the directory from before the flag is set until after it is cleared.

use crate::linux::files;
use crate::linux::mount::Place;
use anyhow::{Context, Result};
use rustix::fs::{IFlags, Mode, OFlags, ioctl_getflags, ioctl_setflags, openat};
use rustix::io::Errno;
use std::fs::File;
use std::io::Write;
use std::path::Path;

pub fn is_raised(journal: &Path) -> bool {
    journal.exists()
}

pub fn raise(target: &Path, journal: &Path) -> Result<()> {
    let raise = || {
        let directory = bare_directory(target)?.context("it is gone")?;
        let flags = ioctl_getflags(&directory)?;
        // A flag that is not ours must stay, so its entry names no directory.
        let theirs = flags.contains(IFlags::IMMUTABLE) && !is_raised(journal);
        if !is_raised(journal) {
            write_journal(journal, if theirs { Path::new("") } else { target })?;
        }
        anyhow::Ok(ioctl_setflags(&directory, flags | IFlags::IMMUTABLE)?)
    };
    raise().with_context(|| {
        format!("cannot make {target:?} immutable for the restart, which needs a file system like ext4, XFS or tmpfs")
    })
}

pub fn lift(journal: &Path) -> Result<()> {
    let Ok(target) = std::fs::read_to_string(journal) else { return Ok(()) };
    if let Some(directory) = bare_directory(target.as_ref())?
        && let Ok(flags) = ioctl_getflags(&directory)
        && flags.contains(IFlags::IMMUTABLE)
    {
        ioctl_setflags(&directory, flags - IFlags::IMMUTABLE)
            .map_err(std::io::Error::from)
            .and_then(|()| directory.sync_all())
            .with_context(|| format!("cannot clear the immutable flag of {target:?}"))?;
    }
    files::remove(journal)
}

/// Opens the directory under whatever is mounted on it, through a clone of its parent alone.
fn bare_directory(target: &Path) -> Result<Option<File>> {
    let (Some(parent), Some(name)) = (target.parent(), target.file_name()) else { return Ok(None) };
    let parent = match Place::open(parent) {
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
        opened => opened.with_context(|| format!("cannot open {parent:?}"))?.clone_mount()?,
    };
    match openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        opened => Ok(Some(opened.with_context(|| format!("cannot open {target:?}"))?.into())),
    }
}

fn write_journal(journal: &Path, target: &Path) -> Result<()> {
    let folder = journal.parent().context("the journal has no folder")?;
    files::make_folder(folder, 0o700)?;
    // The entry appears whole or not at all. An abandoned draft is an entry that is swept like any other.
    let draft = journal.with_extension("draft");
    let write = || {
        let mut file = File::create(&draft)?;
        file.write_all(target.as_os_str().as_encoded_bytes())?;
        file.sync_all()?;
        std::fs::rename(&draft, journal)?;
        // The folders may be new as well.
        folder.ancestors().take(3).try_for_each(|folder| File::open(folder)?.sync_all())
    };
    write().with_context(|| format!("cannot write {journal:?}"))
}
