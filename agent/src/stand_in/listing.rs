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

/// The entries that were last read from an open folder. Many daemons cannot seek, and the kernel asks again for
/// whatever did not fit in its caller's buffer.
#[derive(Default)]
pub struct Listing {
    has_begun: bool,
    /// The offset of the first entry.
    offset: u64,
    entries: Vec<Entry>,
}

struct Entry {
    inode: u64,
    next_offset: u64,
    mode: u32,
    name: Vec<u8>,
}

impl Listing {
    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    /// Reads a newly opened folder up to `offset`. Seeking there at once crashes sshfs.
    pub fn read_up_to(&mut self, folder: &OwnedFd, offset: u64) -> Result<()> {
        while self.index_of(offset).is_none() {
            self.read_more(folder)?;
            self.entries.first().ok_or(Errno::STALE)?;
        }
        self.has_begun = true;
        Ok(())
    }

    pub fn read(&mut self, folder: &OwnedFd, range: Range, with_attributes: bool) -> Answer {
        let mut first = self.index_of(range.offset).filter(|_| range.offset != 0);
        if first.is_none() {
            seek(folder, SeekFrom::Start(range.offset))?;
            *self = Self { has_begun: true, offset: range.offset, entries: Vec::new() };
        }
        first = first.filter(|index| *index < self.entries.len());
        if first.is_none() {
            self.read_more(folder)?;
        }
        let mut reply = Vec::new();
        for Entry { inode, next_offset, mode, name } in &self.entries[first.unwrap_or(0)..] {
            let encoded = wire::directory_entry(*inode, *next_offset, *mode, name, with_attributes);
            if reply.len() + encoded.len() > range.size as usize {
                break;
            }
            reply.extend(encoded);
        }
        Ok(reply)
    }

    fn index_of(&self, offset: u64) -> Option<usize> {
        [self.offset]
            .into_iter()
            .chain(self.entries.iter().map(|entry| entry.next_offset))
            .position(|known| known == offset)
    }

    fn read_more(&mut self, folder: &OwnedFd) -> Result<()> {
        self.offset = self.entries.last().map_or(self.offset, |last| last.next_offset);
        self.entries.clear();
        let mut buffer = Vec::with_capacity(BUFFER_BYTES);
        let mut found = RawDir::new(folder, buffer.spare_capacity_mut());
        while let Some(entry) = found.next().transpose()? {
            let kind = Some(entry.file_type()).filter(|kind| *kind != FileType::Unknown);
            self.entries.push(Entry {
                inode: entry.ino(),
                next_offset: entry.next_entry_cookie(),
                mode: kind.map_or(0, FileType::as_raw_mode),
                name: entry.file_name().to_bytes().to_owned(),
            });
            if found.is_buffer_empty() {
                break;
            }
        }
        Ok(())
    }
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
