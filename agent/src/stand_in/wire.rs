//! FUSE's messages, as of protocol 7.9 and later. No library serves a connection whose INIT it has not seen.

use rustix::fs::{StatFs, Statx};
use rustix::io::Errno;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

pub const ROOT: u64 = 1;
pub const KEEP_CACHE: u32 = 1 << 1;
pub const NO_FLUSH: u32 = 1 << 5;
const RESENT: u64 = 1 << 63;
const HEADER_BYTES: usize = 40;
const ENTRY_BYTES: usize = 128;

/// The body of a reply.
pub type Answer = Result<Vec<u8>, Errno>;

#[derive(Debug)]
pub struct Request {
    pub unique: u64,
    pub node: u64,
    pub uid: u32,
    pub gid: u32,
    /// The calling thread, or 0 if it is outside the PID namespace of whoever mounted.
    pub pid: u32,
    pub operation: Operation,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Operation {
    Lookup(OsString),
    GetAttr,
    ReadLink,
    /// A file or a folder, for reading.
    Open,
    Read(Range),
    /// `with_attributes` if the kernel expects room for each entry's attributes.
    ReadDir {
        range: Range,
        with_attributes: bool,
    },
    StatFs,
    /// Without a name, the list of names. A size of 0 asks for the size.
    GetXattr {
        name: Option<OsString>,
        size: u32,
    },
    Access(u32),
    /// A close.
    Flush,
    Release {
        handle: u64,
    },
    Write,
    Lock,
    /// A call that only the new mount can carry out.
    Change,
    /// A call that gets this error whatever its node.
    Refused(Errno),
    /// A message that takes no reply.
    Notice,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    pub handle: u64,
    pub offset: u64,
    pub size: u32,
}

impl Request {
    pub fn parse(message: &[u8]) -> Option<Self> {
        let (header, body) = message.split_at_checked(HEADER_BYTES)?;
        let unique = u64_at(header, 8)?;
        Some(Self {
            unique,
            node: u64_at(header, 16)?,
            uid: u32_at(header, 24)?,
            gid: u32_at(header, 28)?,
            pid: u32_at(header, 32)?,
            operation: Operation::parse(u32_at(header, 4)?, body, unique & RESENT != 0)
                .unwrap_or(Operation::Refused(Errno::IO)),
        })
    }
}

impl Operation {
    fn parse(opcode: u32, body: &[u8], is_resent: bool) -> Option<Self> {
        let range =
            || Some(Range { handle: u64_at(body, 0)?, offset: u64_at(body, 8)?, size: u32_at(body, 16)? });
        let name =
            |at: usize| Some(OsStr::from_bytes(body.get(at..)?.split(|byte| *byte == 0).next()?).to_owned());
        // The dead daemon may have carried out a request that it had read. ESTALE would have it done again.
        let change = if is_resent { Self::Refused(Errno::IO) } else { Self::Change };
        Some(match opcode {
            1 => Self::Lookup(name(0)?),
            2 | 36 | 41 | 42 => Self::Notice, // FORGET, INTERRUPT, NOTIFY_REPLY, BATCH_FORGET
            3 => Self::GetAttr,
            5 => Self::ReadLink,
            14 | 27 => match u32_at(body, 0)?.cast_signed() {
                flags if flags & libc::O_TRUNC != 0 => change,
                flags if flags & (libc::O_WRONLY | libc::O_RDWR) != 0 => Self::Change,
                _ => Self::Open,
            },
            15 => Self::Read(range()?),
            16 | 43 => Self::Write, // and FALLOCATE
            17 => Self::StatFs,
            18 | 29 => Self::Release { handle: u64_at(body, 0)? },
            25 => Self::Flush,
            22 => Self::GetXattr { name: Some(name(8)?), size: u32_at(body, 0)? },
            23 => Self::GetXattr { name: None, size: u32_at(body, 0)? },
            28 | 44 => Self::ReadDir { range: range()?, with_attributes: opcode == 44 },
            31..=33 => Self::Lock,
            34 => Self::Access(u32_at(body, 0)?),
            20 | 30 | 47 | 50 | 53 => Self::Refused(Errno::IO), // FSYNC, FSYNCDIR, COPY_FILE_RANGE twice, SYNCFS
            39 => Self::Refused(Errno::NOTTY),                  // IOCTL
            // The kernel remembers ENOSYS, and for most calls takes it as success. These three have a true fallback.
            40 | 46 | 52 => Self::Refused(Errno::NOSYS), // POLL, LSEEK, STATX
            _ => change,
        })
    }
}

fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn u64_at(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// Each of these structures is some 64-bit fields, and then some 32-bit fields.
fn encode(wide: &[u64], narrow: &[u32]) -> Vec<u8> {
    let wide = wide.iter().flat_map(|field| field.to_ne_bytes());
    wide.chain(narrow.iter().flat_map(|field| field.to_ne_bytes())).collect()
}

pub fn reply_header(unique: u64, answer: &Answer) -> Vec<u8> {
    let length = u32::try_from(16 + answer.as_ref().map_or(0, Vec::len)).unwrap_or(u32::MAX);
    let error = answer.as_ref().err().map_or(0, |error| -error.raw_os_error());
    [encode(&[], &[length, error.cast_unsigned()]), encode(&[unique], &[])].concat()
}

fn attributes(file: &Statx) -> Vec<u8> {
    let times = [file.stx_atime, file.stx_mtime, file.stx_ctime];
    let [atime, mtime, ctime] = times.map(|time| time.tv_sec.cast_unsigned());
    let (major, minor) = (file.stx_rdev_major, file.stx_rdev_minor);
    let rdev = minor & 0xff | major << 8 | (minor & !0xff) << 12;
    let rest = [file.stx_mode.into(), file.stx_nlink, file.stx_uid, file.stx_gid, rdev, file.stx_blksize, 0];
    encode(
        &[file.stx_ino, file.stx_size, file.stx_blocks, atime, mtime, ctime],
        &[&times.map(|time| time.tv_nsec)[..], &rest].concat(),
    )
}

pub fn attributes_reply(file: &Statx, valid_seconds: u64) -> Vec<u8> {
    [encode(&[valid_seconds], &[0, 0]), attributes(file)].concat()
}

pub fn entry_reply(node: u64, generation: u32, file: &Statx, valid_seconds: u64) -> Vec<u8> {
    [encode(&[node, generation.into(), valid_seconds, valid_seconds], &[0, 0]), attributes(file)].concat()
}

pub fn open_reply(handle: u64, flags: u32) -> Vec<u8> {
    encode(&[handle], &[flags, 0])
}

pub fn size_reply(size: usize) -> Vec<u8> {
    encode(&[], &[u32::try_from(size).unwrap_or(u32::MAX), 0])
}

pub fn statfs_reply(found: &StatFs) -> Vec<u8> {
    let sizes = [found.f_bsize, found.f_namelen, found.f_frsize].map(|size| u32::try_from(size).unwrap_or(0));
    encode(
        &[found.f_blocks, found.f_bfree, found.f_bavail, found.f_files, found.f_ffree],
        &[&sizes[..], &[0; 7]].concat(),
    )
}

/// Attributes of zeros tell the kernel to look the entry up by itself.
pub fn directory_entry(
    inode: u64,
    next_offset: u64,
    mode: u32,
    name: &[u8],
    with_attributes: bool,
) -> Vec<u8> {
    let mut entry = vec![0; if with_attributes { ENTRY_BYTES } else { 0 }];
    let kind = (mode & libc::S_IFMT) >> 12;
    entry.extend(encode(&[inode, next_offset], &[u32::try_from(name.len()).unwrap_or(0), kind]));
    entry.extend(name);
    entry.resize(entry.len().next_multiple_of(8), 0);
    entry
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resent_change_fails_and_a_new_one_is_sent_on() {
        let flags = |flags: i32| encode(&[], &[flags.cast_unsigned(), 0]);
        // MKDIR, UNLINK, RENAME, CREATE, SETATTR, and an open that truncates.
        for (opcode, body) in [9, 10, 12, 35, 4, 14].map(|opcode| (opcode, flags(libc::O_TRUNC))) {
            assert_eq!(Operation::parse(opcode, &body, true), Some(Operation::Refused(Errno::IO)));
            assert_eq!(Operation::parse(opcode, &body, false), Some(Operation::Change));
        }
        assert_eq!(Operation::parse(14, &flags(libc::O_RDWR), true), Some(Operation::Change));
        assert_eq!(Operation::parse(14, &flags(libc::O_RDONLY), true), Some(Operation::Open));
    }

    #[test]
    fn only_calls_with_a_fallback_get_enosys() {
        let gets_it = |opcode: &u32| {
            Operation::parse(*opcode, &[0; 64], false) == Some(Operation::Refused(Errno::NOSYS))
        };
        assert_eq!(Vec::from_iter((0..100).filter(gets_it)), [40, 46, 52]);
    }

    proptest::proptest! {
        #[test]
        fn no_message_panics(opcode in 0..60_u32, rest in proptest::collection::vec(0..=255_u8, 0..80)) {
            Request::parse(&[encode(&[], &[0, opcode]), rest].concat());
        }
    }
}
