//! Learns from the kernel what a node ID of the old mount stands for.
//!
//! A file handle is a node ID and its generation. Opening it on a pin gives the node's present path and its cached
//! attributes. /proc has the handles of nearly all open files, and the others are guessed.

use super::nodes::{Fate, Node, Nodes};
use super::wire::{self, Answer, KEEP_CACHE, NO_FLUSH, Operation, ROOT, Request};
use crate::helper::{Pins, locate};
use crate::linux::mount::PathFd;
use crate::linux::mount_table::{self, Entry, Propagation};
use crate::linux::open_files::OpenFile;
use crate::linux::sys::{self, FuseHandle};
use crate::protocol::stand_in::Work;
use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{AtFlags, FileType, FlockOperation, Mode, OFlags, Statx, StatxFlags, flock, openat, statx};
use rustix::io::Errno;
use std::collections::{BTreeSet, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::mpsc::{self, Sender};

/// Most daemons use one generation. Others count up, so the numbers after the highest known one are tried too.
const GUESSES: u32 = 1024;
/// The answer to the stand-in's own lock request. No lock that the kernel keeps gives it.
const ASKED_THE_DAEMON: Errno = Errno::REMOTE;

/// A private clone of the old mount. The connection cannot end while it is open.
pub struct Pin {
    root: PathFd,
    entry: Entry,
}

impl Pin {
    pub fn take(work: &Work) -> Result<Self> {
        let placed = work.places.iter().filter_map(|(path, mount)| locate(path, *mount).ok()?.top);
        let table = mount_table::read()?;
        let whole = |mount: PathFd| {
            let id = mount.stat().ok()?.mount_id;
            let is_whole = |entry: &&Entry| {
                (entry.id, entry.device) == (id, work.device) && entry.root == Path::new("/")
            };
            Some((table.iter().find(is_whole)?.clone(), mount.clone_mount().ok()?))
        };
        let (entry, root) = placed
            .chain(Pins::at(&work.pins).of_device(work.device)?)
            .find_map(whole)
            .context("the daemon removed its own mount, and no bind shows all of it")?;
        root.set_propagation(Propagation::Private)?;
        Ok(Self { root, entry })
    }

    pub fn is_writable(&self) -> bool {
        !self.entry.has_super_flag("ro")
    }

    /// `None` if every user may use the mount.
    pub fn only_user(&self) -> Option<(u32, u32)> {
        (!self.entry.has_super_flag("allow_other")).then(|| self.entry.fuse_owner())
    }
}

/// Recognizes and answers the requests that learning causes. A request's pid depends on who mounted, so the learning
/// thread has a random group. The kernel leaves the group out for a daemon that allows ID maps.
pub struct OwnRequests {
    gid: u32,
    thread: OnceLock<u32>,
}

impl OwnRequests {
    pub fn new() -> Self {
        let random = RandomState::new().hash_one(()) >> 34;
        Self { gid: u32::try_from(random).unwrap_or(0) | 1 << 31, thread: OnceLock::new() }
    }

    pub fn include(&self, request: &Request) -> bool {
        request.gid == self.gid || request.gid == u32::MAX && self.thread.get() == Some(&request.pid)
    }

    /// No answer changes what the kernel has cached, except for a broken file; see `OldMount::poison`.
    pub fn answer(request: &Request, nodes: &Nodes) -> Answer {
        match request.operation {
            Operation::Open => Ok(wire::open_reply(u64::MAX, KEEP_CACHE | NO_FLUSH)),
            Operation::GetAttr => {
                let Node { mut known, fate, .. } = nodes.get(request.node).ok_or(Errno::IO)?;
                if fate == Fate::Broken
                    && FileType::from_raw_mode(known.stx_mode.into()) == FileType::RegularFile
                {
                    known.stx_mode = 0o010_000;
                }
                Ok(wire::attributes_reply(&known, 0))
            }
            Operation::Flush | Operation::Access(_) => Ok(Vec::new()),
            // With this error the kernel caches no ACL, and goes on to check capabilities.
            Operation::GetXattr { .. } => Err(Errno::ACCESS),
            Operation::Lock => Err(ASKED_THE_DAEMON),
            _ => Err(Errno::STALE),
        }
    }

    fn mark_this_thread(&self) {
        self.thread.get_or_init(|| rustix::thread::gettid().as_raw_pid().unsigned_abs());
        nix::unistd::setfsgid(self.gid.into());
    }
}

pub struct OldMount<'a> {
    /// The root, opened for reading. Its clone stays attached for as long as `_pin` is open.
    root: OwnedFd,
    _pin: Pin,
    nodes: &'a Nodes,
    generations: BTreeSet<u32>,
    unguessable: HashSet<u64>,
    /// With the writeback cache, a close waits for any call on the file that the stand-in is holding.
    to_close: Sender<OwnedFd>,
}

impl<'a> OldMount<'a> {
    /// From here on, this thread's requests are `own_requests`.
    pub fn open(pin: Pin, nodes: &'a Nodes, own_requests: &OwnRequests) -> Result<Self> {
        own_requests.mark_this_thread();
        nodes.inherit(ROOT, Node::new(Path::new(""), 0, cached_attributes(&pin.root)?));
        ensure!(FuseHandle::of(pin.root.as_fd()).is_ok(), "the daemon has turned off file handles");
        let root = pin.root.reopen().context("cannot open the old mount")?;
        let (to_close, files) = mpsc::channel();
        std::thread::Builder::new().spawn(move || files.into_iter().for_each(drop))?;
        Ok(Self {
            root,
            _pin: pin,
            nodes,
            generations: BTreeSet::from([0, 1]),
            unguessable: HashSet::new(),
            to_close,
        })
    }

    pub fn learn_all(&mut self, files: &[OpenFile]) {
        for file in files {
            let id = file.handle.node();
            self.generations.insert(file.handle.generation());
            if self.nodes.get(id).is_none() {
                self.learn(file.handle);
            }
            file.fdinfo().into_iter().for_each(|fdinfo| self.nodes.watch_descriptor(id, fdinfo));
            if file.is_writable {
                self.nodes.condemn(id, Fate::Broken);
                self.poison(id);
            }
        }
    }

    /// Whether the kernel sends this connection's lock requests to the daemon. Neither call takes a lock.
    pub fn daemon_keeps_locks(&self, files: &BTreeSet<u64>) -> bool {
        let asks_daemon = |file: &OwnedFd| {
            let mut any = libc::flock { l_type: 0, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
            let for_range = fcntl(file, FcntlArg::F_OFD_GETLK(&mut any))
                .err()
                .map(|error| Errno::from_raw_os_error(error as i32));
            [for_range, flock(file, FlockOperation::NonBlockingUnlock).err()]
                .contains(&Some(ASKED_THE_DAEMON))
        };
        files.iter().find_map(|id| self.with_file(*id, asks_daemon)).unwrap_or(false)
    }

    /// For a node that /proc did not show.
    pub fn guess(&mut self, id: u64) {
        if self.nodes.get(id).is_some() || self.unguessable.contains(&id) {
            return;
        }
        let highest = self.generations.last().copied().unwrap_or(0);
        let known = self.generations.iter().rev().copied().take(GUESSES as usize);
        let mut candidates = known.chain((1..GUESSES).map(|step| highest.wrapping_add(step)));
        if candidates.find_map(|generation| self.learn(FuseHandle::new(id, generation))).is_none() {
            self.unguessable.insert(id);
        } else if self.has_writer(id) != Some(false) {
            self.nodes.condemn(id, Fate::Broken);
        }
    }

    /// Has the kernel itself fail every call on a broken file, which it does for a file that changes its type. It would
    /// otherwise serve some from its cache, and let a close succeed unasked if the daemon had no flush.
    pub fn poison(&self, id: u64) {
        if let Some(file) =
            self.find_file(id).filter(|_| self.nodes.get(id).is_some_and(|node| node.fate == Fate::Broken))
        {
            let _ = statx(file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, StatxFlags::TYPE);
        }
    }

    /// Asks the kernel, which also knows of a writer that is just closing the file. `None` if it does not say.
    pub fn has_writer(&self, id: u64) -> Option<bool> {
        if !self.nodes.is_writable() || self.nodes.get(id)?.kind() != FileType::RegularFile {
            return Some(false);
        }
        match self.with_file(id, |file| sys::try_read_lease(file.as_fd()))? {
            Ok(()) => Some(false),
            Err(error) => (error.kind() == std::io::ErrorKind::WouldBlock).then_some(true),
        }
    }

    /// Learns a folder's ancestors too, so that `..` works from it.
    fn learn(&self, handle: FuseHandle) -> Option<()> {
        let mut file = PathFd::from(handle.open(self.root.as_fd()).ok()?);
        let mut is_folder = self.add(handle, &file)?;
        while is_folder
            && let Ok(parent) = openat(&file, "..", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            && let Ok(handle) = FuseHandle::of(parent.as_fd())
            && self.nodes.get(handle.node()).is_none()
        {
            file = parent.into();
            is_folder = self.add(handle, &file).is_some();
        }
        Some(())
    }

    /// Returns whether the node is a folder.
    fn add(&self, handle: FuseHandle, file: &PathFd) -> Option<bool> {
        let path = file.path().ok()?;
        let mut node =
            Node::new(path.strip_prefix("/").ok()?, handle.generation(), cached_attributes(file).ok()?);
        // A node that the kernel cannot connect to the root shows as the root.
        if node.known.stx_nlink == 0
            || node.path.as_os_str().is_empty()
            || *node.path == *Path::new(" (deleted)")
        {
            node.fate = Fate::Stale;
        }
        let is_folder = node.kind() == FileType::Directory;
        self.nodes.inherit(handle.node(), node);
        Some(is_folder)
    }

    fn with_file<T>(&self, id: u64, look: impl FnOnce(&OwnedFd) -> T) -> Option<T> {
        let file = self.find_file(id)?.reopen().ok()?;
        let seen = look(&file);
        let _ = self.to_close.send(file);
        Some(seen)
    }

    fn find_file(&self, id: u64) -> Option<PathFd> {
        let node = self.nodes.get(id).filter(|node| node.kind() == FileType::RegularFile)?;
        FuseHandle::new(id, node.generation).open(self.root.as_fd()).ok().map(PathFd::from)
    }
}

fn cached_attributes(file: &PathFd) -> rustix::io::Result<Statx> {
    statx(file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::BASIC_STATS)
}
