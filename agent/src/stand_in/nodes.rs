//! The nodes of the old mount: those that the dead daemon gave out, and those that the stand-in has added.

use super::wire::Answer;
use crate::linux::file_locks::{self, FileLock};
use crate::sync::lock;
use rustix::fs::{FileType, Statx};
use rustix::io::Errno;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

/// The kernel may never forget a node, so the added ones are dropped by age. A caller then looks the path up again.
const MAX_ADDED_BYTES: usize = 8 << 20;
const MAX_WATCHED_DESCRIPTORS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    Kept,
    /// It has changed or gone. Reads fail.
    Stale,
    /// It is open for writing, or locked. Closes fail too: the daemon may have lost writes that it had acknowledged.
    Broken,
}

#[derive(Clone)]
pub struct Node {
    /// Relative to the volume's root.
    pub path: Arc<Path>,
    pub generation: u32,
    /// The version that the kernel has cached.
    pub known: Statx,
    /// The inode number that a daemon gave it. Only some daemons keep these across runs.
    pub daemons_inode: u64,
    pub fate: Fate,
    /// Files in /proc/PID/fdinfo that would show a lock on it.
    pub descriptors: Vec<PathBuf>,
}

pub struct Nodes {
    device: u64,
    is_writable: bool,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    by_id: HashMap<u64, Node>,
    by_path: HashMap<Arc<Path>, u64>,
    added: HashMap<u64, Use>,
    added_bytes: usize,
    /// Counts up from a random number. The daemon's IDs are small numbers, pointers or hashes.
    counter: u64,
}

#[derive(Default)]
struct Use {
    last: u64,
    open_files: u32,
}

impl Node {
    pub fn new(path: &Path, generation: u32, known: Statx) -> Self {
        Self {
            path: path.into(),
            generation,
            daemons_inode: known.stx_ino,
            known,
            fate: Fate::Kept,
            descriptors: Vec::new(),
        }
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.known.stx_mode.into())
    }

    /// A file is the same if its size and modification time are. The change time is no evidence: the kernel alters
    /// its cached copy at a rename.
    pub fn is_same_as(&self, now: &Statx) -> bool {
        let version = |file: &Statx| (file.stx_size, file.stx_mtime.tv_sec, file.stx_mtime.tv_nsec);
        self.kind() == FileType::from_raw_mode(now.stx_mode.into())
            && (self.kind() == FileType::Directory || version(&self.known) == version(now))
    }

    fn bytes(&self) -> usize {
        2 * size_of::<Self>() + self.path.as_os_str().len()
    }
}

impl Nodes {
    pub fn new(device: u64, is_writable: bool) -> Self {
        let table = Table { counter: RandomState::new().hash_one(()) >> 3 | 1 << 62, ..Table::default() };
        Self { device, is_writable, table: Mutex::new(table) }
    }

    pub fn device(&self) -> u64 {
        self.device
    }

    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    pub fn get(&self, id: u64) -> Option<Node> {
        let mut table = lock(&self.table);
        let now = table.next_number();
        table.added.entry(id).and_modify(|used| used.last = now);
        table.by_id.get(&id).cloned()
    }

    /// The node, if it may be served.
    pub fn kept(&self, id: u64) -> Result<Node, Errno> {
        self.get(id).filter(|node| node.fate == Fate::Kept).ok_or(Errno::STALE)
    }

    pub fn inherit(&self, id: u64, node: Node) {
        lock(&self.table).insert(id, node);
    }

    /// The node for what a lookup has found. A folder must keep its ID, or the kernel drops all that lies below it.
    pub fn find_or_add(&self, path: &Path, found: &Statx) -> (u64, Node) {
        let known = lock(&self.table).by_path.get(path).copied();
        if let Some((id, Ok(node))) = known.map(|id| (id, self.kept(id)))
            && node.is_same_as(found)
        {
            return (id, node);
        }
        let mut table = lock(&self.table);
        table.make_room();
        let id = table.next_number();
        let mut node = Node::new(path, 0, *found);
        // The new daemon's inode numbers may repeat the old daemon's, and programs take equal numbers for one file.
        node.known.stx_ino = id;
        table.added.insert(id, Use { last: id, open_files: 0 });
        table.added_bytes += node.bytes();
        table.insert(id, node.clone());
        (id, node)
    }

    /// Returns the new file's handle.
    pub fn open(&self, id: u64) -> u64 {
        let mut table = lock(&self.table);
        table.added.entry(id).and_modify(|used| used.open_files += 1);
        table.next_number()
    }

    pub fn close(&self, id: u64) {
        lock(&self.table)
            .added
            .entry(id)
            .and_modify(|used| used.open_files = used.open_files.saturating_sub(1));
    }

    pub fn watch_descriptor(&self, id: u64, fdinfo: PathBuf) {
        if let Some(node) = lock(&self.table).by_id.get_mut(&id)
            && node.descriptors.len() < MAX_WATCHED_DESCRIPTORS
        {
            node.descriptors.push(fdinfo);
        }
    }

    pub fn condemn(&self, id: u64, fate: Fate) {
        lock(&self.table).by_id.entry(id).and_modify(|node| node.fate = node.fate.max(fate));
    }

    /// A lock on the old mount excludes no one on the new mount, so its holder must not go on. Where files can be
    /// written, a lock may guard any other file, and the stand-in must give up.
    pub fn honour(&self, locks: &[FileLock]) -> anyhow::Result<()> {
        let Some(first) = locks.first() else { return Ok(()) };
        let is_locked = |node: &&mut Node| locks.iter().any(|held| held.inode == node.known.stx_ino);
        lock(&self.table).by_id.values_mut().filter(is_locked).for_each(|node| node.fate = Fate::Broken);
        anyhow::ensure!(!self.is_writable, "{} had a lock on the volume", first.holder());
        Ok(())
    }

    /// The kernel grants a lock on an old file without asking, so this is called before each request on the node.
    pub fn honour_new_locks(&self, id: u64) -> anyhow::Result<()> {
        let mut descriptors = self.get(id).into_iter().flat_map(|node| node.descriptors);
        descriptors.try_for_each(|fdinfo| self.honour(&file_locks::of_descriptor(&fdinfo, self.device)))
    }

    /// A close does not say how its file was opened, so an unknown node counts as broken.
    pub fn answer_flush(&self, id: u64) -> Answer {
        let is_broken = self.get(id).map_or(self.is_writable, |node| node.fate == Fate::Broken);
        if is_broken { Err(Errno::IO) } else { Ok(Vec::new()) }
    }
}

impl Table {
    fn next_number(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    fn insert(&mut self, id: u64, node: Node) {
        self.by_path.insert(Arc::clone(&node.path), id);
        self.by_id.insert(id, node);
    }

    /// Drops the older half of the added nodes that are not open.
    fn make_room(&mut self) {
        if self.added_bytes < MAX_ADDED_BYTES {
            return;
        }
        let mut idle: Vec<(u64, u64)> = self
            .added
            .iter()
            .filter(|(_, used)| used.open_files == 0)
            .map(|(id, used)| (used.last, *id))
            .collect();
        idle.sort_unstable();
        for (_, id) in &idle[..idle.len() / 2] {
            self.added.remove(id);
            let Some(node) = self.by_id.remove(id) else { continue };
            self.added_bytes -= node.bytes();
            if self.by_path.get(&node.path) == Some(id) {
                self.by_path.remove(&node.path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

    #[test]
    fn a_walk_of_any_size_keeps_the_inherited_the_open_and_the_recent_nodes() {
        let folder = statx(CWD, "/", AtFlags::empty(), StatxFlags::BASIC_STATS).unwrap();
        let nodes = Nodes::new(1, true);
        nodes.inherit(7, Node::new("old".as_ref(), 3, folder));
        let [open, used, idle] =
            ["open", "used", "idle"].map(|name| nodes.find_or_add(name.as_ref(), &folder).0);
        nodes.open(open);
        for number in 0..40_000 {
            nodes.find_or_add(number.to_string().as_ref(), &folder);
            nodes.get(used);
        }
        assert_eq!([7, open, used, idle].map(|id| nodes.get(id).is_some()), [true, true, true, false]);
        assert_eq!(nodes.find_or_add("old".as_ref(), &folder).0, 7);
        assert!(lock(&nodes.table).by_path.len() < 20_000);
    }
}
