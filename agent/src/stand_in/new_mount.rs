//! The newest mount of the volume, and the files that the stand-in has open on it.

use super::caller::Caller;
use super::listing::{Listing, Time};
use super::nodes::Node;
use crate::helper::top;
use crate::linux::mount::PathFd;
use crate::linux::mount_table::Propagation;
use crate::protocol::stand_in::Successor;
use crate::sync::lock;
use anyhow::Context;
use rustix::fs::{AtFlags, Statx, StatxFlags, statx};
use rustix::io::{Errno, Result};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex};

/// A daemon can tell the kernel to send no open and no release. A file that is closed here is opened again when needed.
const MAX_OPEN_FILES: usize = 16_384;

/// A node, and the handle that the caller's file has on the old mount.
pub type FileKey = (u64, u64);

pub struct NewMount {
    root: PathFd,
    /// Its daemon began between these two times.
    began_after: Time,
    ready_by: Time,
    files: Mutex<BTreeMap<FileKey, Arc<NewFile>>>,
}

pub struct NewFile {
    pub descriptor: OwnedFd,
    pub listing: Mutex<Listing>,
}

impl NewMount {
    /// Uses a clone, so that the target is never busy.
    pub fn open(successor: &Successor, began_after: Time, ready_by: Time) -> anyhow::Result<Self> {
        // A mount's unique ID shows only to some users, so the device is compared.
        let found = top(&successor.target)?.filter(|(mount, _)| mount.device == successor.mount.device);
        let root = found.context("the new mount is gone")?.1.clone_mount()?;
        root.set_propagation(Propagation::Private)?;
        Ok(Self { root, began_after, ready_by, files: Mutex::default() })
    }

    pub fn root(&self) -> &PathFd {
        &self.root
    }

    pub fn began_after(&self) -> Time {
        self.began_after
    }

    pub fn ready_by(&self) -> Time {
        self.ready_by
    }

    /// Finds the node's path. The kernel also calls a file deleted whose name it has only forgotten.
    pub fn find(&self, node: &Node) -> Result<PathFd> {
        let path = node.path.as_os_str().as_bytes();
        let paths = [Some(path), path.strip_suffix(b" (deleted)")].into_iter().flatten();
        let mut found = paths.map(|path| self.root.entry(OsStr::from_bytes(path).as_ref()));
        let is_missing =
            |result: &Result<PathFd>| matches!(result, Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP));
        found.find(|result| !is_missing(result)).unwrap_or(Err(Errno::STALE))
    }

    pub fn file(&self, key: FileKey) -> Option<Arc<NewFile>> {
        lock(&self.files).get(&key).cloned()
    }

    /// An open file follows its node through a rename.
    pub fn any_file_of(&self, node: u64) -> Option<Arc<NewFile>> {
        lock(&self.files).range((node, 0)..=(node, u64::MAX)).next().map(|(_, file)| Arc::clone(file))
    }

    pub fn open_file(&self, key: FileKey, found: &PathFd, caller: &Caller) -> Result<Arc<NewFile>> {
        let opened =
            Arc::new(NewFile { descriptor: caller.checked(|| found.reopen())?, listing: Mutex::default() });
        // A close waits for the daemon, so the files that are dropped here outlive the lock.
        let (file, _evicted) = {
            let mut files = lock(&self.files);
            let evicted = if files.len() < MAX_OPEN_FILES { None } else { files.pop_first() };
            (Arc::clone(files.entry(key).or_insert_with(|| Arc::clone(&opened))), evicted)
        };
        Ok(file)
    }

    pub fn close_file(&self, key: FileKey) {
        let file = lock(&self.files).remove(&key);
        drop(file);
    }
}

pub fn attributes(file: impl AsFd) -> Result<Statx> {
    statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS)
}
