//! Keeps logs small by punching a hole over their oldest part. A file's length only grows, so writers are never
//! disturbed and a reader's offset stays valid.

use crate::linux::files;
use anyhow::Result;
use rustix::fs::{FallocateFlags, fallocate, inotify, statvfs};
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A log is trimmed to this size once it has grown to twice this size.
const KEEP_BYTES: u64 = 256 << 10;

pub struct Trimmer {
    folder: PathBuf,
    writes: OwnedFd,
}

impl Trimmer {
    pub fn watch(folder: PathBuf) -> Result<Self> {
        let writes = files::open_inotify()?;
        inotify::add_watch(&writes, &folder, inotify::WatchFlags::MODIFY)?;
        let trimmer = Self { folder, writes };
        trimmer.trim(files::list(&trimmer.folder));
        Ok(trimmer)
    }

    /// Handles only one batch of events, so that a flood cannot starve the keeper's other work.
    pub fn trim_written(&self) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(&self.writes, &mut buffer);
        let mut written = BTreeSet::new();
        while let Ok(event) = events.next() {
            match event.file_name() {
                Some(name) => written.extend([self.folder.join(OsStr::from_bytes(name.to_bytes()))]),
                None => written.extend(files::list(&self.folder)),
            }
            if events.is_buffer_empty() {
                break;
            }
        }
        self.trim(written);
    }

    fn trim(&self, logs: impl IntoIterator<Item = PathBuf>) {
        for log in logs {
            let _ = trim_log(&log, 2 * KEEP_BYTES, KEEP_BYTES);
        }
        // If over half of the space is used, the logs share a quarter of the space equally.
        if let Ok(space) = statvfs(&self.folder)
            && space.f_bfree < space.f_blocks / 2
        {
            let logs = files::list(&self.folder);
            let share = (space.f_blocks * space.f_frsize / 4 / logs.len().max(1) as u64).min(KEEP_BYTES);
            for log in logs {
                let _ = trim_log(&log, share + 2 * space.f_frsize, share);
            }
        }
    }
}

impl AsFd for Trimmer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.writes.as_fd()
    }
}

/// If a log holds more than `threshold` bytes, trims it to its last `keep` bytes, at a page boundary.
fn trim_log(log: &Path, threshold: u64, keep: u64) -> std::io::Result<()> {
    let metadata = std::fs::metadata(log)?;
    if metadata.blocks() * 512 > threshold {
        let end = metadata.len().saturating_sub(keep);
        let file = File::options().write(true).open(log)?;
        let hole = end - end % rustix::param::page_size() as u64;
        fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, hole)?;
    }
    Ok(())
}
