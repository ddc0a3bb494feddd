//! FUSE connections: making one, and aborting one.

use super::mount::Place;
use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, major, minor, openat};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;

pub const DEVICE: &str = "/dev/fuse";
pub const MAGIC: u32 = 0x6573_5546;

pub fn open_device() -> Result<File> {
    File::options().read(true).write(true).open(DEVICE).with_context(|| format!("cannot open {DEVICE}"))
}

/// A mount, attached nowhere, that never had a daemon: every call on it fails with ENOTCONN.
pub fn dead_mount() -> Result<Place> {
    let device = open_device()?;
    let number = device.as_raw_fd().to_string();
    let options = [
        ("source", "mountwarden"),
        ("fd", &number),
        ("rootmode", "40000"),
        ("user_id", "0"),
        ("group_id", "0"),
    ];
    Place::new_mount("fuse", options.map(|(name, value)| (name, Some(value))))
}

/// A handle on one connection. It stays with that connection when the number is used again.
pub struct Connection {
    abort: File,
}

impl Connection {
    /// Opens whichever connection has this device number now. fusectl need not be mounted.
    pub fn open(device: u64) -> Result<Self> {
        let control = Place::new_mount("fusectl", [])?;
        let number = u64::from(major(device)) << 20 | u64::from(minor(device));
        let abort =
            openat(&control, format!("{number}/abort"), OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
        Ok(Self { abort: abort.with_context(|| format!("cannot open FUSE connection {number}"))?.into() })
    }

    /// Whether some mount or open file still holds it, and so its device number.
    pub fn is_held(&self) -> bool {
        let link = std::fs::read_link(format!("/proc/self/fd/{}", self.abort.as_raw_fd()));
        link.is_ok_and(|path| path.ends_with("abort"))
    }

    /// Fails every call that waits for the daemon, and all later ones.
    pub fn abort(&self) -> Result<()> {
        (&self.abort).write(b"1").map(drop).context("cannot abort the FUSE connection")
    }
}
