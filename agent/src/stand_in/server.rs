//! Answers requests on the old mount from the newest mount, on a few threads.

use super::caller::Caller;
use super::connection::Connection;
use super::listing::{self, Start, Time};
use super::new_mount::{FileKey, NewFile, NewMount, attributes};
use super::nodes::{Fate, Node, Nodes};
use super::redirects::Redirects;
use super::wire::{self, Answer, KEEP_CACHE, Operation, ROOT, Range, Request};
use crate::linux::file_locks;
use crate::linux::mount::PathFd;
use crate::protocol::stand_in::Successor;
use crate::sync::lock;
use rustix::fs::{self, Access, AtFlags, CWD, FileType, Statx};
use rustix::io::{Errno, Result, pread, retry_on_intr};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

const THREADS: usize = 16;
/// For how long the kernel may cache a name or attributes.
const VALID_SECONDS: u64 = 1;
/// While there are requests, the node's whole list of locks is read this often. It is slow to read.
const LOCK_CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub struct Server {
    connection: Arc<Connection>,
    nodes: Arc<Nodes>,
    redirects: Redirects,
    queue: (Sender<Request>, Mutex<Receiver<Request>>),
    mount: Mutex<Option<Arc<NewMount>>>,
    /// For the listings that began on a new mount.
    listings: Mutex<HashMap<FileKey, Start>>,
    /// The buffers of earlier reads. A new one would be mapped, faulted in and unmapped for each read.
    spare_buffers: Mutex<Vec<Vec<u8>>>,
    locks_checked_at: Mutex<Instant>,
    old_daemon_ready: Time,
    paused_at: Time,
}

impl Server {
    pub fn new(
        connection: &Arc<Connection>,
        nodes: &Arc<Nodes>,
        ready_at: SystemTime,
        paused_at: Instant,
    ) -> Arc<Self> {
        let (sender, receiver) = mpsc::channel();
        Arc::new(Self {
            connection: Arc::clone(connection),
            nodes: Arc::clone(nodes),
            redirects: Redirects::new(nodes.device()),
            queue: (sender, Mutex::new(receiver)),
            mount: Mutex::default(),
            listings: Mutex::default(),
            spare_buffers: Mutex::default(),
            locks_checked_at: Mutex::new(paused_at),
            old_daemon_ready: time(ready_at),
            paused_at: time(SystemTime::now() - paused_at.elapsed()),
        })
    }

    pub fn is_serving(&self) -> bool {
        lock(&self.mount).is_some()
    }

    /// Serves from another mount. The files on the previous one are closed, so that its own stand-in can exit.
    pub fn resume(self: &Arc<Self>, successor: &Successor) -> anyhow::Result<()> {
        let began_after = self.mount().map_or(self.paused_at, |previous| previous.ready_by());
        let mount = Arc::new(NewMount::open(successor, began_after, time(SystemTime::now()))?);
        self.redirects.resume(&successor.covered);
        let previous = lock(&self.mount).replace(mount);
        for _ in (0..THREADS).filter(|_| previous.is_none()) {
            let server = Arc::clone(self);
            std::thread::Builder::new().spawn(move || server.work())?;
        }
        Ok(())
    }

    pub fn enqueue(&self, request: Request) {
        let _ = self.queue.0.send(request);
    }

    /// Condemns a node that the new mount lacks, or has in another version.
    pub fn check(&self, id: u64) {
        let check = || self.find(&*self.mount()?, id, &self.nodes.kept(id)?);
        if matches!(check(), Err(Errno::STALE)) {
            self.nodes.condemn(id, Fate::Stale);
        }
    }

    fn mount(&self) -> Result<Arc<NewMount>> {
        lock(&self.mount).clone().ok_or(Errno::NOTCONN)
    }

    fn work(&self) {
        let next = || lock(&self.queue.1).recv().ok();
        while let Some(request) = next() {
            if let Err(error) = self.honour_locks(request.node) {
                self.connection.exit(Err(error));
            }
            let answer =
                self.answer(&request).map_err(|error| if error == Errno::NOSYS { Errno::IO } else { error });
            if answer == Err(Errno::STALE) {
                self.redirects.note_retry(&request);
            }
            self.connection.reply(request.unique, &answer);
            if let (Operation::Read(_), Ok(buffer)) = (&request.operation, answer) {
                lock(&self.spare_buffers).push(buffer);
            }
        }
    }

    fn honour_locks(&self, id: u64) -> anyhow::Result<()> {
        self.nodes.honour_new_locks(id)?;
        let is_due = {
            let mut checked_at = lock(&self.locks_checked_at);
            (checked_at.elapsed() >= LOCK_CHECK_INTERVAL).then(|| *checked_at = Instant::now()).is_some()
        };
        if is_due { self.nodes.honour(&file_locks::on_device(self.nodes.device())?) } else { Ok(()) }
    }

    /// A call that failed on a mount which has been replaced meanwhile is made again.
    fn answer(&self, request: &Request) -> Answer {
        loop {
            let mount = self.mount()?;
            let answer = self.answer_from(&mount, request);
            if answer.is_ok() || Arc::ptr_eq(&mount, &self.mount()?) {
                return answer;
            }
        }
    }

    fn answer_from(&self, mount: &NewMount, request: &Request) -> Answer {
        let id = request.node;
        let node = match request.operation {
            Operation::Flush => return self.nodes.answer_flush(id),
            Operation::Release { handle } => return Ok(self.release(mount, (id, handle))),
            _ => self.nodes.kept(id)?,
        };
        if self.redirects.apply_to(request, &node) {
            return Err(Errno::STALE);
        }
        match &request.operation {
            Operation::Read(range) => self.read(mount, request, &node, *range),
            Operation::ReadDir { range, with_attributes } => {
                self.list(mount, request, &node, *range, *with_attributes)
            }
            Operation::GetAttr => {
                Caller::assume(request)?;
                let now = match mount.any_file_of(id) {
                    Some(file) => self.verify(id, &node, &file.descriptor)?,
                    None => self.find(mount, id, &node)?.1,
                };
                Ok(wire::attributes_reply(&as_node(now, &node), VALID_SECONDS))
            }
            Operation::StatFs => Caller::assume(request)
                .and_then(|_| fs::fstatfs(mount.root()))
                .map(|found| wire::statfs_reply(&found)),
            _ => self.answer_by_path(mount, request, &node),
        }
    }

    fn answer_by_path(&self, mount: &NewMount, request: &Request, node: &Node) -> Answer {
        let id = request.node;
        let caller = Caller::assume(request)?;
        let (found, now) = self.find(mount, id, node)?;
        // A folder has no version, so another may have taken its place. The caller must be able to reach that one.
        if node.kind() == FileType::Directory && now.stx_ino != node.daemons_inode {
            caller.checked(|| mount.find(node))?;
        }
        match &request.operation {
            Operation::Lookup(name) => {
                let now = attributes(caller.checked(|| found.entry(name.as_ref()))?)?;
                let (id, node) = self.nodes.find_or_add(&node.path.join(name), &now);
                Ok(wire::entry_reply(id, node.generation, &as_node(now, &node), VALID_SECONDS))
            }
            Operation::Open if matches!(node.kind(), FileType::RegularFile | FileType::Directory) => {
                let handle = self.nodes.open(id);
                mount.open_file((id, handle), &found, &caller).inspect_err(|_| self.nodes.close(id))?;
                // A folder's cached listing may be out of date.
                Ok(wire::open_reply(handle, if node.kind() == FileType::Directory { 0 } else { KEEP_CACHE }))
            }
            Operation::ReadLink => {
                Ok(caller.checked(|| fs::readlinkat(&found, "", Vec::new()))?.into_bytes())
            }
            Operation::Access(mask) => {
                let check = || {
                    fs::accessat(CWD, found.proc_link(), Access::from_bits_truncate(*mask), AtFlags::EACCESS)
                };
                caller.checked(check).map(|()| Vec::new())
            }
            Operation::GetXattr { name, size } => {
                caller.checked(|| extended_attribute(&found, name.as_deref(), *size))
            }
            _ => Err(Errno::STALE),
        }
    }

    fn read(&self, mount: &NewMount, request: &Request, node: &Node, range: Range) -> Answer {
        let file = self.file(mount, request, node, range.handle)?;
        let mut data = lock(&self.spare_buffers).pop().unwrap_or_default();
        data.resize(range.size as usize, 0);
        // The kernel takes a short reply for the end of the file.
        let mut filled = 0;
        while filled < data.len() {
            let offset = range.offset.saturating_add(filled as u64);
            match retry_on_intr(|| pread(&file.descriptor, &mut data[filled..], offset))? {
                0 => data.truncate(filled),
                length => filled += length,
            }
        }
        // The check comes after the read, so that no byte of a later version gets through.
        self.verify(request.node, node, &file.descriptor).map(|_| data)
    }

    fn list(
        &self,
        mount: &NewMount,
        request: &Request,
        node: &Node,
        range: Range,
        with_attributes: bool,
    ) -> Answer {
        let key = (request.node, range.handle);
        let folder = self.file(mount, request, node, range.handle)?;
        let mut listed = lock(&folder.listing);
        if range.offset == 0 {
            let modified = listing::time(attributes(&folder.descriptor)?.stx_mtime);
            lock(&self.listings).insert(key, Start { modified, daemon_ready: mount.ready_by() });
        } else if !listed.has_begun() {
            let inherited =
                Start { modified: listing::time(node.known.stx_mtime), daemon_ready: self.old_daemon_ready };
            let start = lock(&self.listings).get(&key).copied().unwrap_or(inherited);
            let now = attributes(&folder.descriptor)?;
            if !start.is_unchanged(&now, (request.node == ROOT).then(|| mount.began_after())) {
                return Err(Errno::STALE);
            }
            listed.read_up_to(&folder.descriptor, range.offset)?;
        }
        listed.read(&folder.descriptor, range, with_attributes)
    }

    fn release(&self, mount: &NewMount, key: FileKey) -> Vec<u8> {
        lock(&self.listings).remove(&key);
        self.nodes.close(key.0);
        mount.close_file(key);
        Vec::new()
    }

    /// The file on the new mount that stands for a caller's open file.
    fn file(&self, mount: &NewMount, request: &Request, node: &Node, handle: u64) -> Result<Arc<NewFile>> {
        let key = (request.node, handle);
        if let Some(file) = mount.file(key) {
            return Caller::assume_ids(request).map(|()| file);
        }
        let caller = Caller::assume(request)?;
        mount.open_file(key, &self.find(mount, request.node, node)?.0, &caller)
    }

    fn find(&self, mount: &NewMount, id: u64, node: &Node) -> Result<(PathFd, Statx)> {
        let found = mount.find(node)?;
        let now = self.verify(id, node, &found)?;
        Ok((found, now))
    }

    /// Returns the file's attributes if it is still the version that the kernel has cached.
    fn verify(&self, id: u64, node: &Node, file: impl AsFd) -> Result<Statx> {
        let now =
            attributes(file).map_err(|error| if error == Errno::NOENT { Errno::STALE } else { error })?;
        if !node.is_same_as(&now) {
            self.nodes.condemn(id, Fate::Stale);
            return Err(Errno::STALE);
        }
        Ok(now)
    }
}

/// A node keeps its inode number.
fn as_node(mut attributes: Statx, node: &Node) -> Statx {
    attributes.stx_ino = node.known.stx_ino;
    attributes
}

fn extended_attribute(file: &PathFd, name: Option<&OsStr>, size: u32) -> Answer {
    let mut value = vec![0; size as usize];
    let length = match name {
        Some(name) => fs::getxattr(file.proc_link(), name, &mut value[..]),
        None => fs::listxattr(file.proc_link(), &mut value[..]),
    };
    // The kernel would fail a permission check that needs an ACL.
    let length = length
        .map_err(|error| if error == Errno::NOTSUP && name.is_some() { Errno::NODATA } else { error })?;
    value.truncate(length);
    Ok(if size == 0 { wire::size_reply(length) } else { value })
}

fn time(time: SystemTime) -> Time {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    (since.as_secs().cast_signed(), since.subsec_nanos())
}
