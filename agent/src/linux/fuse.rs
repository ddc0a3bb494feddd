//! FUSE connections: making one, and aborting one.

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, major, minor, openat};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount, fsopen,
};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

pub const DEVICE: &str = "/dev/fuse";
pub const MAGIC: u32 = 0x6573_5546;

pub fn open_device() -> Result<File> {
    File::options().read(true).write(true).open(DEVICE).with_context(|| format!("cannot open {DEVICE}"))
}

/// A mount, attached nowhere, that never had a daemon: every call on it fails with ENOTCONN.
pub fn dead_mount() -> Result<OwnedFd> {
    let device = open_device()?;
    let number = device.as_raw_fd().to_string();
    let options = [
        ("source", "mountwarden"),
        ("fd", &number),
        ("rootmode", "40000"),
        ("user_id", "0"),
        ("group_id", "0"),
    ];
    new_mount("fuse", &options)
}

/// A handle on one connection. It stays with that connection when the number is used again.
pub struct Connection {
    abort: File,
    waiting: File,
}

impl Connection {
    /// Opens whichever connection has this device number now. fusectl need not be mounted.
    pub fn open(device: u64) -> Result<Self> {
        let control = new_mount("fusectl", &[])?;
        let number = u64::from(major(device)) << 20 | u64::from(minor(device));
        let open = |file, access| {
            openat(&control, format!("{number}/{file}"), access | OFlags::CLOEXEC, Mode::empty())
                .map(File::from)
                .with_context(|| format!("cannot open FUSE connection {number}"))
        };
        Ok(Self { abort: open("abort", OFlags::WRONLY)?, waiting: open("waiting", OFlags::RDONLY)? })
    }

    /// Whether some mount or open file still holds it, and so its device number.
    pub fn is_held(&self) -> bool {
        self.waiting.read_at(&mut [0], 0).is_ok_and(|length| length > 0)
    }

    /// Fails every call that waits for the daemon, and all later ones.
    pub fn abort(&self) -> Result<()> {
        (&self.abort).write(b"1").map(drop).context("cannot abort the FUSE connection")
    }
}

fn new_mount(kind: &str, options: &[(&str, &str)]) -> Result<OwnedFd> {
    let make = || {
        let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
        options.iter().try_for_each(|(name, value)| fsconfig_set_string(&context, *name, *value))?;
        fsconfig_create(&context)?;
        fsmount(
            &context,
            FsMountFlags::FSMOUNT_CLOEXEC,
            MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV,
        )
    };
    make().with_context(|| format!("cannot make a {kind} mount"))
}
