//! Continues the listing of a folder on the new mount.
//!
//! An offset is whatever the daemon chose, and often only a position. In a folder that has changed, it would skip or
//! repeat entries without an error.

use super::wire::{self, Answer, Range};
use rustix::fs::{FileType, RawDir, SeekFrom, Statx, StatxTimestamp, seek};
use rustix::io::{Errno, Result};
use std::os::fd::OwnedFd;

const BUFFER_BYTES: usize = 32 << 10;

/// Seconds and nanoseconds.
pub type Time = (i64, u32);

/// What was known of a folder when its listing began.
#[derive(Clone, Copy)]
pub struct Start {
    pub modified: Time,
    /// When the daemon of that time became ready.
    pub daemon_ready: Time,
}

pub fn time(time: StatxTimestamp) -> Time {
    (time.tv_sec, time.tv_nsec)
}

impl Start {
    /// `new_daemon_began` is given for the root, to which many daemons give the time of their start.
    pub fn is_unchanged(self, now: &Statx, new_daemon_began: Option<Time>) -> bool {
        let (modified, listed) = (time(now.stx_mtime), time(now.stx_atime));
        // The kernel's cached time may be from after the change. A real folder then shows that no one has listed it since.
        let changed_after_listing = modified > listed && modified > self.daemon_ready;
        let is_invented = new_daemon_began.is_some_and(|began| {
            self.modified <= self.daemon_ready && modified.0 >= began.0 && modified == listed
        });
        modified == self.modified && !changed_after_listing || is_invented
    }
}

/// Reads a newly opened folder up to the entry that ends at `offset`. Seeking there at once crashes sshfs.
pub fn read_up_to(folder: &OwnedFd, offset: u64) -> Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER_BYTES);
    let mut entries = RawDir::new(folder, buffer.spare_capacity_mut());
    while entries.next().ok_or(Errno::STALE)??.next_entry_cookie() != offset {}
    Ok(())
}

pub fn read(folder: &OwnedFd, range: Range, with_attributes: bool) -> Answer {
    seek(folder, SeekFrom::Start(range.offset))?;
    let size = range.size as usize;
    let mut buffer = Vec::with_capacity(size.clamp(4096, BUFFER_BYTES));
    let mut entries = RawDir::new(folder, buffer.spare_capacity_mut());
    let mut reply = Vec::new();
    while let Some(entry) = entries.next().transpose()? {
        let mode = Some(entry.file_type())
            .filter(|kind| *kind != FileType::Unknown)
            .map_or(0, FileType::as_raw_mode);
        let name = entry.file_name().to_bytes();
        let encoded =
            wire::directory_entry(entry.ino(), entry.next_entry_cookie(), mode, name, with_attributes);
        if reply.len() + encoded.len() > size {
            break;
        }
        reply.extend(encoded);
        if entries.is_buffer_empty() {
            break;
        }
    }
    Ok(reply)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

    #[test]
    fn a_listing_goes_on_only_in_a_folder_that_shows_no_change() {
        // The old daemon was ready at 100, and the new one began at 200.
        let goes_on = |cached: i64, modified: i64, listed: i64, is_root: bool| {
            let mut now = statx(CWD, "/", AtFlags::empty(), StatxFlags::BASIC_STATS).unwrap();
            (now.stx_mtime.tv_sec, now.stx_mtime.tv_nsec) = (modified, 0);
            (now.stx_atime.tv_sec, now.stx_atime.tv_nsec) = (listed, 0);
            Start { modified: (cached, 0), daemon_ready: (100, 0) }
                .is_unchanged(&now, is_root.then_some((200, 0)))
        };
        assert!(goes_on(50, 50, 10, false), "an old folder on a noatime disk");
        assert!(goes_on(150, 150, 160, false), "filled, and then listed");
        assert!(goes_on(99, 201, 201, true), "a root with the daemon's start time");
        assert!(!goes_on(50, 170, 180, true), "changed before the crash");
        assert!(!goes_on(170, 170, 160, false), "changed in mid-listing, and then looked at");
        assert!(!goes_on(50, 201, 201, false), "changed after the crash");
    }
}
