//! The file locks that the kernel keeps. A lock that a FUSE daemon keeps by itself does not show here.

use super::{files, process};
use anyhow::{Context, Result};
use std::fs::File;
use std::io::Read;
use std::path::Path;

#[derive(Debug, PartialEq, Eq)]
pub struct FileLock {
    /// `None` for a lock that belongs to an open file, and not to a process.
    pid: Option<u32>,
    pub inode: u64,
}

impl FileLock {
    pub fn holder(&self) -> String {
        self.pid.and_then(process::label).unwrap_or_else(|| "a process".to_owned())
    }
}

/// The locks on a device, held or awaited. The kernel takes milliseconds to answer.
///
/// Each read gives at most a page, and the next one goes on by position. So in a longer list, the release of any lock
/// on the node can hide another. `of_descriptor` misses none.
pub fn on_device(device: u64) -> Result<Vec<FileLock>> {
    // A lock and all its waiters are one record, which is too long for `files::read`.
    // Without room in the text, the first read would ask for only a few bytes.
    let mut text = String::with_capacity(8 << 10);
    let read = File::open("/proc/locks").and_then(|mut file| file.read_to_string(&mut text));
    read.context("cannot read /proc/locks")?;
    Ok(parse(&text, device))
}

/// The locks on a device that were taken through one descriptor, given by its file in /proc/PID/fdinfo.
pub fn of_descriptor(fdinfo: &Path, device: u64) -> Vec<FileLock> {
    parse(&files::read_short(fdinfo).unwrap_or_default(), device)
}

fn parse(text: &str, device: u64) -> Vec<FileLock> {
    let prefix = format!(" {:02x}:{:02x}:", rustix::fs::major(device), rustix::fs::minor(device));
    let lock = |line: &str| {
        let (before, after) = line.split_once(&prefix).filter(|_| !line.contains("LEASE"))?;
        Some(FileLock {
            pid: before.rsplit(' ').next()?.parse().ok(),
            inode: after.split(' ').next()?.parse().ok()?,
        })
    };
    text.lines().filter_map(lock).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locks_of_every_kind_are_found_and_leases_and_other_devices_are_not() {
        let text = "1: FLOCK  ADVISORY  WRITE 70 00:2f:5 0 EOF\n1: -> POSIX  ADVISORY  READ 71 00:2f:6 0 9\n\
                    lock:\t2: OFDLCK ADVISORY  READ -1 00:2f:7 0 EOF\n3: LEASE  ACTIVE    READ 9 00:2f:8 0 EOF\n\
                    4: FLOCK  ADVISORY  WRITE 70 100:2f:9 0 EOF\n";
        let expected = [(Some(70), 5), (Some(71), 6), (None, 7)].map(|(pid, inode)| FileLock { pid, inode });
        assert_eq!(parse(text, 0x2f), expected);
    }
}
