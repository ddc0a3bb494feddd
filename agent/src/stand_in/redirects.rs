//! Decides which calls by path are sent on to the new mount, though the stand-in could serve them.
//!
//! On ESTALE the kernel walks a call's path again, once. A path from the root then leads to the new mount, where the
//! caller can also write and lock. A path from an old folder leads back here, and must then be served.

use super::nodes::Node;
use super::wire::{Operation, Request};
use crate::linux::path_bytes::AnyPath;
use crate::linux::{open_files, process};
use crate::sync::lock;
use rustix::fs::FileType;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

/// The calls that began in the pause arrive within this time after it. Some had waited behind another call's lock.
const WINDOW: Duration = Duration::from_secs(5);

pub struct Redirects {
    device: u64,
    resumed_at: OnceLock<Instant>,
    /// By thread.
    walks: Mutex<HashMap<u32, Walk>>,
    /// The paths that a consumer had hidden under another mount. That mount has left the old volume with the swap.
    covered: Mutex<HashSet<PathBuf>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Walk {
    /// The caller holds no folder of the old mount, so its path came through the mount point.
    FromRoot,
    /// Its lookup got ESTALE. If that name was cached, the kernel looks it up once more before it starts over.
    FromRootOnceMore,
    /// The caller may be walking from an old folder. Only its open is redirected, since that is surely the last step.
    Unknown,
    Retried,
}

impl Redirects {
    pub fn new(device: u64) -> Self {
        Self { device, resumed_at: OnceLock::new(), walks: Mutex::default(), covered: Mutex::default() }
    }

    pub fn resume(&self, covered: &[AnyPath]) {
        self.resumed_at.get_or_init(Instant::now);
        let relative = |AnyPath(path): &AnyPath| path.strip_prefix("/").unwrap_or(path).to_owned();
        lock(&self.covered).extend(covered.iter().map(relative));
    }

    pub fn apply_to(&self, request: &Request, node: &Node) -> bool {
        let is_open = request.operation == Operation::Open;
        let is_lookup = matches!(request.operation, Operation::Lookup(_));
        let is_covered = match &request.operation {
            Operation::Read(_) | Operation::ReadDir { .. } => return false,
            // Only an open by handle looks these up, and it could leave a consumer's subdirectory.
            Operation::Lookup(name) => name == "." || name == ".." || self.is_covered(&node.path.join(name)),
            Operation::Open | Operation::ReadLink => self.is_covered(&node.path),
            _ => false,
        };
        is_covered
            || (is_open || node.kind() == FileType::Directory)
                && match self.walk_of(request.pid) {
                    Walk::FromRoot | Walk::FromRootOnceMore => {
                        !is_lookup || retries_after_any_lookup(request.pid)
                    }
                    Walk::Unknown => is_open,
                    Walk::Retried => false,
                }
    }

    /// Call this for every ESTALE, because the kernel retries only once.
    pub fn note_retry(&self, request: &Request) {
        if self.is_in_window() {
            let looks_again = matches!(request.operation, Operation::Lookup(_))
                && self.walk_of(request.pid) == Walk::FromRoot;
            lock(&self.walks)
                .insert(request.pid, if looks_again { Walk::FromRootOnceMore } else { Walk::Retried });
        }
    }

    fn walk_of(&self, pid: u32) -> Walk {
        if pid == 0 || !self.is_in_window() {
            return Walk::Retried;
        }
        let known = lock(&self.walks).get(&pid).copied();
        known.unwrap_or_else(|| {
            if open_files::holds_folder(pid, self.device) { Walk::Unknown } else { Walk::FromRoot }
        })
    }

    fn is_in_window(&self) -> bool {
        self.resumed_at.get().is_some_and(|time| time.elapsed() < WINDOW)
    }

    fn is_covered(&self, path: &Path) -> bool {
        let covered = lock(&self.covered);
        path.ancestors().any(|ancestor| covered.contains(ancestor))
    }
}

/// `mkdir`, `mknod`, `link` and `symlink` do not retry if the lookup of their last name fails. They need no redirect,
/// since the change itself gets ESTALE. These calls would leave their caller holding a folder of the old mount.
fn retries_after_any_lookup(pid: u32) -> bool {
    process::system_call(pid)
        .is_some_and(|call| [libc::SYS_openat, libc::SYS_openat2, libc::SYS_chdir].contains(&call))
}
