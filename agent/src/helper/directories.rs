//! Makes, limits and deletes the directories that callers keep below their source roots.

use crate::linux::mount::PathFd;
use crate::linux::quota::Project;
use crate::linux::{files, tree};
use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{Mode, mkdirat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

/// Any user of a pod may write.
const DIRECTORY_MODE: u32 = 0o777;
/// An NFS client that is not root must be able to pass through.
const PARENT_MODE: u32 = 0o711;
/// Empty files take up the disk too, so their number is limited with the size.
const BYTES_PER_FILE: u64 = 4 << 10;
const MIN_FILES: u64 = 4096;

#[derive(Clone, Serialize, Deserialize)]
pub struct SourceDirectory {
    /// Resolved, and under a source root.
    pub root: PathBuf,
    /// Relative to `root`. It has at least one name, and no `..`.
    pub path: PathBuf,
}

impl SourceDirectory {
    pub fn full_path(&self) -> PathBuf {
        self.root.join(&self.path)
    }

    /// Returns whether the file system enforces the size.
    pub fn make(&self, size: Option<u64>, must_exist: bool) -> Result<bool> {
        // The mode is then right from the start, so no kill leaves a directory that pods cannot write to.
        rustix::process::umask(Mode::empty());
        let mut folder = tree::open(self.open_root()?, ".".as_ref())?.context("the root is gone")?;
        let mut names = self.path.iter().peekable();
        while let Some(name) = names.next() {
            // The new directory would share that one's quota.
            ensure!(
                Project::of(&folder).is_none(),
                "it is inside a directory that has a size; choose another"
            );
            if !must_exist {
                let mode = if names.peek().is_some() { PARENT_MODE } else { DIRECTORY_MODE };
                match mkdirat(&folder, name, Mode::from_raw_mode(mode)) {
                    Err(Errno::EXIST) => {}
                    made => made.with_context(|| format!("cannot make {name:?}"))?,
                }
                folder.sync_all()?;
            }
            folder = open_directory(&folder, name.as_ref())?.with_context(|| {
                format!("{name:?} is missing, or is a file, a symbolic link or a mount point; check the disk")
            })?;
        }
        let Some(size) = size else { return Ok(false) };
        let Some(project) = Project::create(&folder)? else { return Ok(false) };
        project.set_limits(Some(size), Some((size / BYTES_PER_FILE).max(MIN_FILES)))?;
        folder.sync_all()?;
        Ok(true)
    }

    /// Works in a clone of the root's mount, which has none of the mounts below it. So it cannot enter one.
    pub fn delete(&self) -> Result<()> {
        let root = self.open_root()?.clone_mount()?;
        let (above, name) = self.path.parent().zip(self.path.file_name()).context("it has no name")?;
        let Some(parent) = open_directory(&root, &Path::new(".").join(above))? else { return Ok(()) };
        // The file system keeps a project's limits even when its files are gone.
        if let Some(top) = open_directory(&parent, name.as_ref())?
            && let Some(project) = Project::of(&top)
            && Project::of(&parent).is_none()
        {
            project.set_limits(None, None)?;
        }
        rustix::process::fchdir(&parent)?;
        match files::unless_missing(std::fs::remove_dir_all(name)) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                Err(anyhow!("something is mounted on it or in it; unmount that first"))
            }
            deleted => Ok(deleted.and_then(|_| parent.sync_all())?),
        }
    }

    fn open_root(&self) -> Result<PathFd> {
        PathFd::open(&self.root).with_context(|| format!("cannot open {:?}", self.root))
    }
}

/// `None` unless the path leads to a directory of the same mount, through no symbolic link.
fn open_directory(parent: impl std::os::fd::AsFd, path: &Path) -> Result<Option<File>> {
    Ok(tree::open(parent, path)?.filter(|file| file.metadata().is_ok_and(|found| found.is_dir())))
}
