//! Decides which calls by path are sent on to the new mount, though the stand-in could serve them.
//!
//! On ESTALE the kernel walks a call's path again, once. A path from the root then leads to the new mount, where the
//! caller can also write and lock. A path from an old folder leads back here, and must then be served.

use super::nodes::Node;
use super::wire::{Operation, Request};
use crate::linux::open_files;
use crate::linux::path_bytes::AnyPath;
use crate::sync::lock;
use rustix::fs::FileType;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

/// The kernel meets ESTALE for a cached name with one more lookup, before it walks the path again.
const REDIRECTS_PER_WALK: u8 = 2;

pub struct Redirects {
    device: u64,
    /// The threads that waited in the pause.
    paused: Mutex<HashMap<u32, Walk>>,
    /// The paths that a consumer had hidden under another mount. That mount has left the old volume with the swap.
    covered: Mutex<HashSet<PathBuf>>,
}

#[derive(Clone, Copy)]
enum Walk {
    /// The caller holds no folder of the old mount. It gets this many more ESTALEs.
    FromRoot(u8),
    /// The caller may be walking from an old folder. Only its open is redirected, since that is surely the last step.
    Unknown,
}

impl Redirects {
    pub fn new(device: u64) -> Self {
        Self { device, paused: Mutex::default(), covered: Mutex::default() }
    }

    pub fn cover(&self, paths: &[AnyPath]) {
        let relative = |AnyPath(path): &AnyPath| path.strip_prefix("/").unwrap_or(path).to_owned();
        lock(&self.covered).extend(paths.iter().map(relative));
    }

    pub fn note_paused_caller(&self, pid: u32) {
        if pid != 0 && !lock(&self.paused).contains_key(&pid) {
            let holds_folder = open_files::holds_folder(pid, self.device);
            lock(&self.paused)
                .insert(pid, if holds_folder { Walk::Unknown } else { Walk::FromRoot(REDIRECTS_PER_WALK) });
        }
    }

    pub fn apply_to(&self, request: &Request, node: &Node) -> bool {
        let is_covered = match &request.operation {
            Operation::Read(_) | Operation::ReadDir { .. } => return false,
            // Only an open by handle looks these up, and it could leave a consumer's subdirectory.
            Operation::Lookup(name) => name == "." || name == ".." || self.is_covered(&node.path.join(name)),
            Operation::Open | Operation::ReadLink => self.is_covered(&node.path),
            _ => false,
        };
        is_covered
            || match lock(&self.paused).get(&request.pid) {
                Some(Walk::FromRoot(_)) if node.kind() == FileType::Directory => true,
                walk => walk.is_some() && request.operation == Operation::Open,
            }
    }

    /// Call this for every ESTALE, because the kernel retries only once.
    pub fn note_retry(&self, request: &Request) {
        let mut paused = lock(&self.paused);
        if let Some(Walk::FromRoot(left @ 2..)) = paused.remove(&request.pid)
            && matches!(request.operation, Operation::Lookup(_))
        {
            paused.insert(request.pid, Walk::FromRoot(left - 1));
        }
    }

    fn is_covered(&self, path: &Path) -> bool {
        let covered = lock(&self.covered);
        path.ancestors().any(|ancestor| covered.contains(ancestor))
    }
}
