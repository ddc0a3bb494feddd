//! The locks that allow one helper at a time for each subject and class. Each is one byte of a shared file.
//!
//! A lock travels with its job, and the helper holds it until the job is done. So a helper that hangs is never
//! joined by a second one, even after the agent has restarted.

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, fcntl};
use serde::{Deserialize, Serialize};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsFd;

/// The jobs that change a unit's mounts share one class, so that an abandoned one has ended before the next begins.
/// The jobs that ask a daemon or a server are in other classes, because they may hang until such a change is made.
///
/// Keep the order of the variants: a helper of an earlier release may still hold its lock.
#[derive(Clone, Copy, Debug, Hash)]
pub enum LockClass {
    Resolve,
    Await,
    Probe,
    Change,
    Survey,
    Bind,
    Limits,
    Files,
    SidecarSocket,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct HelperLock(u64);

impl HelperLock {
    pub fn of(subject: impl Hash, class: LockClass) -> Self {
        let mut hasher = DefaultHasher::new();
        (subject, class).hash(&mut hasher);
        Self(hasher.finish() >> 2)
    }

    pub fn try_lock(self, file: impl AsFd) -> Result<bool> {
        self.set(file, libc::F_WRLCK)
    }

    pub fn unlock(self, file: impl AsFd) -> Result<()> {
        self.set(file, libc::F_UNLCK).map(drop)
    }

    fn set(self, file: impl AsFd, kind: i32) -> Result<bool> {
        let byte = libc::flock {
            l_type: kind.try_into()?,
            l_whence: 0,
            l_start: self.0.try_into()?,
            l_len: 1,
            l_pid: 0,
        };
        match fcntl(file, FcntlArg::F_OFD_SETLK(&byte)) {
            Err(nix::errno::Errno::EAGAIN) => Ok(false),
            locked => locked.map(|_| true).context("cannot lock the helpers' file"),
        }
    }
}
