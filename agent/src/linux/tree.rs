//! Walks a file tree that other processes may be changing. The walk uses descriptors, follows no symbolic link, and
//! enters no other mount.

use super::files::unless_missing;
use anyhow::{Context, Result, ensure};
use rustix::fs::{
    AtFlags, Dir, FileType, Gid, Mode, OFlags, ResolveFlags, Stat, Uid, chownat, openat2, statat,
};
use rustix::io::Errno;
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// No path within `PATH_MAX` is deeper, and each level takes a descriptor.
const MAX_DEPTH: usize = 2048;

pub struct Entry<'a> {
    parent: BorrowedFd<'a>,
    name: &'a OsStr,
    /// Relative to the top of the walk.
    pub path: &'a Path,
    pub stat: Stat,
}

impl Entry<'_> {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    /// Follows no symbolic link.
    pub fn chown(&self, uid: u32, gid: u32) -> Result<()> {
        let (uid, gid) = (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
        let changed = chownat(self.parent, self.name, uid, gid, AtFlags::SYMLINK_NOFOLLOW);
        unless_missing(changed.map_err(Into::into))
            .map(drop)
            .with_context(|| format!("cannot chown {:?}", self.path))
    }

    /// Opens a directory or a regular file for reading. `None` for other types, and if the file is gone.
    pub fn open(&self) -> Result<Option<File>> {
        match self.kind() {
            FileType::Directory | FileType::RegularFile => open(self.parent, self.name.as_ref()),
            _ => Ok(None),
        }
    }
}

/// Opens a path below `parent` for reading. `None` if it is missing, or leads through a link or a mount.
pub fn open(parent: impl AsFd, path: &Path) -> Result<Option<File>> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let rules = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    match openat2(parent, path, flags, Mode::empty(), rules) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV) => Ok(None),
        opened => Ok(Some(opened.with_context(|| format!("cannot open {path:?}"))?.into())),
    }
}

/// Visits everything below `top`, each directory before its contents. Skips files that are deleted meanwhile.
pub fn walk(top: &File, mut visit: impl FnMut(&Entry<'_>) -> Result<()>) -> Result<()> {
    let mut folders = vec![Dir::read_from(top)?];
    let mut path = PathBuf::new();
    while let Some(folder) = folders.last_mut() {
        let found = match folder.read() {
            None | Some(Err(Errno::NOENT)) => {
                folders.pop();
                path.pop();
                continue;
            }
            Some(found) => found?,
        };
        let name = OsStr::from_bytes(found.file_name().to_bytes());
        if name == "." || name == ".." {
            continue;
        }
        let parent = folder.fd()?;
        let stat = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).map_err(std::io::Error::from);
        let Some(stat) = unless_missing(stat)? else { continue };
        path.push(name);
        let entry = Entry { parent, name, path: &path, stat };
        visit(&entry)?;
        let below = if entry.kind() == FileType::Directory { entry.open()? } else { None };
        match below {
            Some(below) => {
                ensure!(folders.len() < MAX_DEPTH, "its folders are nested more than {MAX_DEPTH} deep");
                folders.push(Dir::new(below)?);
            }
            None => _ = path.pop(),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_walk_gives_each_path_once_and_follows_no_link() {
        let top = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(top.path().join("a/b")).unwrap();
        ["a/b/c", "a/d", "e"].iter().for_each(|file| std::fs::write(top.path().join(file), "").unwrap());
        std::os::unix::fs::symlink("a", top.path().join("link")).unwrap();
        let folder = File::open(top.path()).unwrap();
        let mut paths = Vec::new();
        walk(&folder, |entry| {
            paths.push(entry.path.to_str().unwrap().to_owned());
            Ok(())
        })
        .unwrap();
        paths.sort();
        assert_eq!(paths, ["a", "a/b", "a/b/c", "a/d", "e", "link"]);
        assert!(open(&folder, "link/d".as_ref()).unwrap().is_none());
    }
}
