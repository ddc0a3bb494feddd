//! The test daemon's file system: a minimal passthrough to a folder. Nothing is cached, so every call shows whether the
//! daemon is alive.

use crate::{faults, log};
use fuser::*;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

const TTL: &Duration = &Duration::ZERO;

pub struct Files {
    /// An inode's number is its position in this list, counted from 1.
    paths: Mutex<Vec<PathBuf>>,
    /// One descriptor for each open file, as in a real daemon.
    handles: Mutex<Vec<Option<File>>>,
    target: PathBuf,
    chatty: bool,
}

impl Files {
    pub fn new(folder: &Path, target: &Path, chatty: bool) -> Self {
        Self {
            paths: Mutex::new(vec![folder.to_owned()]),
            handles: Mutex::default(),
            target: target.to_owned(),
            chatty,
        }
    }

    fn path(&self, inode: INodeNo) -> PathBuf {
        if self.chatty {
            log(&format!("a request for inode {}{:2000}", inode.0, ""));
        }
        self.paths.lock().unwrap()[usize::try_from(inode.0).unwrap() - 1].clone()
    }

    fn attributes(&self, path: &Path) -> io::Result<FileAttr> {
        let found = fs::symlink_metadata(path)?;
        let mut paths = self.paths.lock().unwrap();
        let index = paths.iter().position(|known| known == path).unwrap_or_else(|| {
            paths.push(path.to_owned());
            paths.len() - 1
        });
        Ok(FileAttr {
            ino: INodeNo(index as u64 + 1),
            size: found.len(),
            blocks: found.blocks(),
            atime: UNIX_EPOCH,
            mtime: found.modified()?,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: FileType::from_std(found.file_type()).unwrap(),
            perm: 0o777,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            flags: 0,
            blksize: 4096,
        })
    }

    fn open_file(&self, path: &Path) -> io::Result<FileHandle> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let mut handles = self.handles.lock().unwrap();
        handles.push(Some(file));
        Ok(FileHandle(handles.len() as u64 - 1))
    }

    fn handle<T>(&self, handle: FileHandle, work: impl FnOnce(&mut Option<File>) -> T) -> T {
        work(&mut self.handles.lock().unwrap()[usize::try_from(handle.0).unwrap()])
    }
}

/// Sends a result as the reply: either the value or the error.
macro_rules! answer {
    ($reply:ident, $result:expr, |$value:pat_param| $success:expr) => {
        match $result {
            Ok($value) => $success,
            Err(error) => $reply.error(Errno::from(error)),
        }
    };
}

impl Filesystem for Files {
    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match name.to_str().and_then(|name| name.strip_prefix('!')) {
            // Once the daemon has read a request, the caller cannot be killed until the daemon answers.
            Some("swallow") => faults::freeze(),
            Some("who") => {
                log(&format!("caller {}", request.pid()));
                reply.error(Errno::ENOENT);
            }
            Some(order) => {
                reply.error(Errno::ENOENT);
                faults::carry_out(order, &self.target);
            }
            None => answer!(reply, self.attributes(&self.path(parent).join(name)), |found| reply.entry(
                TTL,
                &found,
                Generation(0)
            )),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        answer!(reply, self.attributes(&self.path(inode)), |found| reply.attr(TTL, &found));
    }

    fn setattr(
        &self,
        _: &Request,
        inode: INodeNo,
        _: Option<u32>,
        _: Option<u32>,
        _: Option<u32>,
        size: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let path = self.path(inode);
        let resized = size.map_or(Ok(()), |size| File::options().write(true).open(&path)?.set_len(size));
        answer!(reply, resized.and_then(|()| self.attributes(&path)), |found| reply.attr(TTL, &found));
    }

    fn readlink(&self, _: &Request, inode: INodeNo, reply: ReplyData) {
        answer!(reply, fs::read_link(self.path(inode)), |link| reply
            .data(link.as_os_str().as_encoded_bytes()));
    }

    fn readdir(&self, _: &Request, inode: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let entries = fs::read_dir(self.path(inode)).into_iter().flatten().flatten();
        for (entry, next) in entries.zip(1..).filter(|(_, next)| *next > offset) {
            if self
                .attributes(&entry.path())
                .is_ok_and(|found| reply.add(found.ino, next, found.kind, entry.file_name()))
            {
                break;
            }
        }
        reply.ok();
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let removed = fs::remove_file(self.path(parent).join(name));
        if name == "swallowed" {
            faults::freeze();
        }
        answer!(reply, removed, |()| reply.ok());
    }

    fn create(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        _: u32,
        _: u32,
        _: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let path = self.path(parent).join(name);
        let made = self.open_file(&path).and_then(|handle| Ok((self.attributes(&path)?, handle)));
        answer!(reply, made, |(found, handle)| reply.created(
            TTL,
            &found,
            Generation(0),
            handle,
            FopenFlags::FOPEN_DIRECT_IO
        ));
    }

    fn open(&self, _: &Request, inode: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        answer!(reply, self.open_file(&self.path(inode)), |handle| reply
            .opened(handle, FopenFlags::FOPEN_DIRECT_IO));
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        if fs::remove_file(self.paths.lock().unwrap()[0].join("swallow-read")).is_ok() {
            faults::freeze();
        }
        let mut data = vec![0; size as usize];
        let read = self.handle(handle, |file| file.as_ref().unwrap().read_at(&mut data, offset));
        answer!(reply, read, |length| reply.data(&data[..length]));
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        if self.path(inode).ends_with("swallowed") {
            faults::freeze();
        }
        let written = self.handle(handle, |file| file.as_ref().unwrap().write_all_at(data, offset));
        answer!(reply, written, |()| reply.written(data.len().try_into().unwrap()));
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.handle(handle, Option::take);
        reply.ok();
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        // Without a reply, the caller waits unkillably until the connection is aborted.
        if self.path(INodeNo::ROOT).join("swallow-statfs").exists() {
            return std::mem::forget(reply);
        }
        reply.statfs(1000, 600, 500, 100, 60, 4096, 255, 4096);
    }
}
