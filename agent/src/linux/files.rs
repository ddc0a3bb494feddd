//! Small file operations whose errors name the path.

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, inotify};
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

pub fn read(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    read_short(path).with_context(|| format!("cannot read {path:?}"))
}

/// Reads a procfs or cgroup file with short lines. These report no size, so `fs::read` would take twice the system
/// calls. Each start reads dozens.
pub fn read_short(path: &Path) -> io::Result<String> {
    let file = rustix::fs::open(path, OFlags::CLOEXEC, Mode::empty())?;
    let mut text = Vec::new();
    let mut buffer = [0; 512];
    loop {
        let length = rustix::io::retry_on_intr(|| rustix::io::read(&file, &mut buffer))?;
        text.extend(&buffer[..length]);
        // The kernel fills the buffer unless the file ends, or has a line of several kibibytes.
        if length < buffer.len() {
            return String::from_utf8(text).map_err(io::Error::other);
        }
    }
}

pub fn open_inotify() -> Result<OwnedFd> {
    inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)
        .context("cannot use inotify; raise the sysctl fs.inotify.max_user_instances")
}

/// Writes to a file that the kernel provides.
pub fn set(path: impl AsRef<Path>, value: &str) -> Result<()> {
    let path = path.as_ref();
    let file = fs::OpenOptions::new().write(true).open(path);
    file.and_then(|mut file| file.write_all(value.as_bytes()))
        .with_context(|| format!("cannot write {value:?} to {path:?}"))
}

/// Replaces a file atomically: a reader finds the old contents or the new, even if the writer is killed.
pub fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    let draft = path.with_extension("draft");
    let result = fs::write(&draft, contents).and_then(|()| fs::rename(&draft, path));
    if result.is_err() {
        let _ = fs::remove_file(&draft);
    }
    result.with_context(|| format!("cannot write {path:?}"))
}

/// Like `replace`, but the file also survives a power cut. Creates the folder if it is missing.
pub fn replace_durably(path: &Path, contents: &[u8]) -> Result<()> {
    let folder = path.parent().context("the file has no folder")?;
    make_folder(folder, 0o700)?;
    let draft = path.with_extension("draft");
    let write = || {
        let mut file = fs::File::create(&draft)?;
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        // The folders may be new as well.
        folder.ancestors().take(4).try_for_each(|folder| fs::File::open(folder)?.sync_all())
    };
    write().inspect_err(|_| _ = fs::remove_file(&draft)).with_context(|| format!("cannot write {path:?}"))
}

/// A hidden temporary name for `path`, for use in a folder that another program reads.
pub fn hidden_draft(path: &Path) -> PathBuf {
    path.with_file_name(format!(".{}.draft", name(path)))
}

/// `None` if the file is missing or damaged.
pub fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let bytes = unless_missing(fs::read(path)).with_context(|| format!("cannot read {path:?}"))?;
    Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
}

/// Makes a folder with exactly this mode, whatever the umask. Missing parents get 0755.
pub fn make_folder(path: &Path, mode: u32) -> Result<()> {
    let make = || DirBuilder::new().mode(mode).create(path);
    let made = match (make(), path.parent()) {
        (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound => {
            make_folder(parent, 0o755).map(|()| make())?
        }
        (made, _) => made,
    };
    match made {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode))),
    }
    .with_context(|| format!("cannot make the folder {path:?}"))
}

/// Gives a group access to a folder. Root remains the owner.
pub fn open_to_group(folder: &Path, gid: u32, mode: u32) -> Result<()> {
    std::os::unix::fs::chown(folder, None, Some(gid))
        .and_then(|()| fs::set_permissions(folder, Permissions::from_mode(mode)))
        .with_context(|| format!("cannot open {folder:?} to the group {gid}"))
}

/// The entries of a folder, or none if it is missing.
pub fn try_list(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    Ok(unless_missing(paths).with_context(|| format!("cannot list {folder:?}"))?.unwrap_or_default())
}

/// Like `try_list`, but an unreadable folder is also empty. Use it only for work that is safe to skip.
pub fn list(folder: &Path) -> Vec<PathBuf> {
    try_list(folder).unwrap_or_default()
}

/// The last component as text, for names that the agent made itself.
pub fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

pub fn remove(path: &Path) -> Result<()> {
    unless_missing(fs::remove_file(path)).map(drop).with_context(|| format!("cannot remove {path:?}"))
}

/// A plain `rmdir`. The agent never deletes recursively where a mount could be.
pub fn remove_folder(path: &Path) -> Result<()> {
    unless_missing(fs::remove_dir(path)).map(drop).with_context(|| format!("cannot remove {path:?}"))
}

pub fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    result.map(Some).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(None) } else { Err(error) })
}
