//! Finds the files of a FUSE mount that processes hold, from /proc. It sends the mount no request.
//!
//! /proc does not show a file that is being closed, or one that is in transit on a socket.

use super::mount::PathFd;
use super::sys::FuseHandle;
use super::{files, namespace};
use anyhow::Result;
use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};
use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

/// A process that waits for a hung mount may keep its memory map locked. It is passed over after this time.
const MAP_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_PASSED_OVER: usize = 8;

pub struct OpenFile {
    pub pid: u32,
    /// The link in /proc that leads to the file.
    pub link: PathBuf,
    pub handle: FuseHandle,
    pub is_writable: bool,
}

impl OpenFile {
    /// The file that lists a descriptor's locks. `None` for a mapping or a working directory.
    pub fn fdinfo(&self) -> Option<PathBuf> {
        let folder = self.link.parent().filter(|folder| folder.ends_with("fd"))?;
        Some(folder.with_file_name("fdinfo").join(self.link.file_name()?))
    }

    fn at(pid: u32, link: PathBuf, device: u64) -> Option<Self> {
        is_on(&link, device).then_some(())?;
        // The link of a descriptor or a mapping has the mode that its file was opened with. Other links have 0777.
        let mode = link.symlink_metadata().ok()?.mode() & 0o777;
        let file = PathFd::of_link_to_any(&link)
            .ok()
            .filter(|file| file.stat().is_ok_and(|now| now.device == device))?;
        let handle = FuseHandle::of(file.as_fd()).ok()?;
        Some(Self { pid, link, handle, is_writable: mode != 0o777 && mode & 0o200 != 0 })
    }
}

/// Descriptors, working and root directories, executables and mappings of every other process.
pub fn on_device(device: u64) -> Result<Vec<OpenFile>> {
    let mut pids = namespace::all_pids()?;
    // Kernel threads and zombies have no executable.
    pids.retain(|pid| {
        *pid != std::process::id() && Path::new(&format!("/proc/{pid}/exe")).read_link().is_ok()
    });
    let mut found = Vec::new();
    for &pid in &pids {
        found.extend(links(pid).filter_map(|link| OpenFile::at(pid, link, device)));
    }
    found.extend(all_mapped(pids, device)?);
    Ok(found)
}

/// Whether a process or a thread could begin a relative path on the device.
pub fn holds_folder(pid: u32, device: u64) -> bool {
    let is_folder = |link: PathBuf| PathFd::of_link(&link).is_ok();
    links(pid).filter(|link| is_on(link, device)).any(is_folder)
}

fn links(pid: u32) -> impl Iterator<Item = PathBuf> {
    let others = ["cwd", "root", "exe"].map(|name| PathBuf::from(format!("/proc/{pid}/{name}")));
    others.into_iter().chain(files::list(format!("/proc/{pid}/fd").as_ref()))
}

/// With an empty mask, no file system asks its server.
fn is_on(link: &Path, device: u64) -> bool {
    statx(CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::empty())
        .is_ok_and(|found| makedev(found.stx_dev_major, found.stx_dev_minor) == device)
}

fn all_mapped(pids: Vec<u32>, device: u64) -> Result<Vec<OpenFile>> {
    let (sender, results) = mpsc::channel();
    let mut left = pids.len();
    let queue = Arc::new((pids, AtomicUsize::new(0)));
    let mut found = Vec::new();
    // Each thread goes on where the one before it got stuck.
    for passed_over in 0..=MAX_PASSED_OVER {
        let (sender, queue) = (sender.clone(), Arc::clone(&queue));
        std::thread::Builder::new().spawn(move || {
            while let Some(&pid) = queue.0.get(queue.1.fetch_add(1, Relaxed))
                && sender.send(mapped(pid, device)).is_ok()
            {}
        })?;
        while left > passed_over
            && let Ok(files) = results.recv_timeout(MAP_TIMEOUT)
        {
            left -= 1;
            found.extend(files);
        }
        if left <= passed_over {
            break;
        }
    }
    Ok(found)
}

fn mapped(pid: u32, device: u64) -> Vec<OpenFile> {
    let wanted = format!("{:02x}:{:02x}", rustix::fs::major(device), rustix::fs::minor(device));
    let Ok(maps) = std::fs::File::open(format!("/proc/{pid}/maps")) else { return Vec::new() };
    let mut seen = HashSet::new();
    let file = |line: Vec<u8>| {
        let line = String::from_utf8_lossy(&line);
        let [range, access, _, on, inode] = line.split(' ').take(5).collect::<Vec<_>>()[..] else {
            return None;
        };
        (on == wanted && seen.insert([access, inode].concat())).then_some(())?;
        // The link's name has no leading zeros.
        let (start, end) = range.split_once('-')?;
        let [start, end] = [start, end].map(|address| address.trim_start_matches('0'));
        OpenFile::at(pid, format!("/proc/{pid}/map_files/{start}-{end}").into(), device)
    };
    BufReader::new(maps).split(b'\n').map_while(Result::ok).filter_map(file).collect()
}
