//! FUSE connections: making one, and aborting one.

use super::mount::Place;
use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, major, minor, openat};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};

pub const DEVICE: &str = "/dev/fuse";
pub const MAGIC: u32 = 0x6573_5546;

pub fn open_device() -> Result<File> {
    File::options().read(true).write(true).open(DEVICE).with_context(|| format!("cannot open {DEVICE}"))
}

/// A mount, attached nowhere, that never had a daemon: every call on it fails with ENOTCONN.
pub fn dead_mount() -> Result<Place> {
    new_mount(&open_device()?)
}

/// A mount for root alone, attached nowhere, whose requests come out of `device`.
pub fn new_mount(device: &File) -> Result<Place> {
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
    folder: OwnedFd,
}

impl Connection {
    /// Opens whichever connection has this device number now. fusectl need not be mounted.
    pub fn open(device: u64) -> Result<Self> {
        let control = Place::new_mount("fusectl", [])?;
        let number = u64::from(major(device)) << 20 | u64::from(minor(device));
        let folder = openat(&control, number.to_string(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        Ok(Self { folder: folder.with_context(|| format!("cannot open FUSE connection {number}"))? })
    }

    /// Whether some mount or open file still holds it, and so its device number.
    pub fn is_held(&self) -> bool {
        // The files of a connection that is gone are missing, or read as empty.
        self.file("waiting", OFlags::RDONLY).and_then(|mut file| file.read_exact(&mut [0])).is_ok()
    }

    /// Fails every call that waits for the daemon, and all later ones.
    pub fn abort(&self) -> Result<()> {
        match self.file("abort", OFlags::WRONLY).and_then(|mut file| file.write_all(b"1")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            aborted => aborted.context("cannot abort the FUSE connection"),
        }
    }

    fn file(&self, name: &str, access: OFlags) -> io::Result<File> {
        Ok(openat(&self.folder, name, access | OFlags::CLOEXEC, Mode::empty())?.into())
    }
}
