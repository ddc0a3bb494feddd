//! Creates, inspects and aborts FUSE connections.

use super::files::unless_missing;
use super::mount::PathFd;
use crate::unit::{FuseOptions, User, mount_options};
use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, StatxFlags, major, minor, openat, statx};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

pub const DEVICE: &str = "/dev/fuse";
/// The mount point argument for a daemon that inherits its connection.
pub const PASSED: &str = "/dev/fd/3";
pub const MAGIC: u32 = 0x6573_5546;

pub fn open_device() -> Result<File> {
    File::options().read(true).write(true).open(DEVICE).with_context(|| format!("cannot open {DEVICE}"))
}

pub fn is_device(file: &OwnedFd) -> bool {
    statx(file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).is_ok_and(|found| {
        let kind = FileType::from_raw_mode(found.stx_mode.into());
        (kind, found.stx_rdev_major, found.stx_rdev_minor) == (FileType::CharacterDevice, 10, 229)
    })
}

/// Puts the requests that a dead daemon had read back in the queue, marked as resent. Before Linux 6.9 it does nothing.
pub fn resend(device: impl AsFd) {
    const NOTIFY_RESEND: u32 = 7;
    let _ = rustix::io::write(device, [16, NOTIFY_RESEND, 0, 0].map(u32::to_ne_bytes).as_flattened());
}

/// A detached mount that never had a daemon. Every call on it fails with ENOTCONN.
pub fn dead_mount() -> Result<PathFd> {
    new_mount(&open_device()?)
}

/// A detached mount that all users can access. Its daemon will run as `user`.
pub fn new_shared_mount(device: impl AsFd, options: &FuseOptions, user: Option<User>) -> Result<PathFd> {
    let User { uid, gid } = user.unwrap_or(User { uid: 0, gid: 0 });
    let [number, uid, gid] =
        [device.as_fd().as_raw_fd().unsigned_abs(), uid, gid].map(|number| number.to_string());
    let source = options.source.as_deref().or(options.subtype.as_deref()).unwrap_or(DEVICE);
    let mut parameters = vec![("allow_other", None)];
    let fixed =
        [("source", source), ("fd", &number), ("rootmode", "40000"), ("user_id", &uid), ("group_id", &gid)];
    parameters.extend(fixed.map(|(name, value)| (name, Some(value))));
    parameters.extend(options.subtype.as_deref().map(|subtype| ("subtype", Some(subtype))));
    parameters.extend(mount_options::of_file_system(options.flags).map(|name| (name, None)));
    parameters.extend(options.data.iter().map(|option| match option.split_once('=') {
        Some((name, value)) => (name, Some(value)),
        None => (option.as_str(), None),
    }));
    let mount = PathFd::new_mount("fuse", parameters)?;
    mount.restrict(options.flags).map(|()| mount)
}

/// Keeps a connection open across the next `execve`, as `PASSED`.
pub fn pass_on(device: OwnedFd) -> Result<()> {
    let placed = match device.as_raw_fd() {
        3 => device,
        _ => rustix::io::fcntl_dupfd_cloexec(&device, 3)?,
    };
    ensure!(placed.as_raw_fd() == 3, "{PASSED} is in use");
    rustix::io::fcntl_setfd(&placed, rustix::io::FdFlags::empty())?;
    std::mem::forget(placed);
    Ok(())
}

/// A detached mount that only root can access. Its requests are read from `device`.
pub fn new_mount(device: &File) -> Result<PathFd> {
    let number = device.as_raw_fd().to_string();
    let options = [
        ("source", "mountwarden"),
        ("fd", &number),
        ("rootmode", "40000"),
        ("user_id", "0"),
        ("group_id", "0"),
    ];
    PathFd::new_mount("fuse", options.map(|(name, value)| (name, Some(value))))
}

/// A handle on one connection. The handle keeps referring to that connection after its device number is reused.
pub struct Connection {
    folder: OwnedFd,
}

impl Connection {
    /// Opens whichever connection has this device number now. fusectl need not be mounted.
    pub fn open(device: u64) -> Result<Self> {
        let control = PathFd::new_mount("fusectl", [])?;
        let number = u64::from(major(device)) << 20 | u64::from(minor(device));
        let folder = openat(&control, number.to_string(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        Ok(Self { folder: folder.with_context(|| format!("cannot open FUSE connection {number}"))? })
    }

    /// Whether a mount or an open file still holds the connection, and so its device number.
    pub fn is_held(&self) -> Result<bool> {
        Ok(self.waiting()?.is_some())
    }

    /// How many requests the daemon has yet to answer. `None` once nothing holds the connection.
    pub fn waiting(&self) -> Result<Option<u64>> {
        // The files of a connection that is gone are missing, or read as empty.
        let text = unless_missing(self.file("waiting", OFlags::RDONLY).and_then(io::read_to_string));
        Ok(text.context("cannot look at the FUSE connection")?.and_then(|text| text.trim().parse().ok()))
    }

    /// Fails every call that waits for the daemon, and all later ones.
    pub fn abort(&self) -> Result<()> {
        let aborted = self.file("abort", OFlags::WRONLY).and_then(|mut file| file.write_all(b"1"));
        unless_missing(aborted).map(drop).context("cannot abort the FUSE connection")
    }

    fn file(&self, name: &str, access: OFlags) -> io::Result<File> {
        Ok(openat(&self.folder, name, access | OFlags::CLOEXEC, Mode::empty())?.into())
    }
}

impl From<OwnedFd> for Connection {
    fn from(folder: OwnedFd) -> Self {
        Self { folder }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}
