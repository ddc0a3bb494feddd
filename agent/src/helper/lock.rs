//! A subject's turn in a lane: a lock on one byte of a shared file.
//!
//! A helper inherits the lock and holds it for as long as it lives, so one that hangs is not joined by
//! another, even after the agent has restarted.

use super::LockClass;
use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, fcntl};
use serde::{Deserialize, Serialize};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsFd;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct HelperLock(u64);

impl HelperLock {
    pub fn of(subject: impl Hash, lane: LockClass) -> Self {
        let mut hasher = DefaultHasher::new();
        (subject, lane).hash(&mut hasher);
        Self(hasher.finish() >> 2)
    }

    pub fn try_take(self, file: impl AsFd) -> Result<bool> {
        self.set(file, libc::F_WRLCK)
    }

    pub fn give_back(self, file: impl AsFd) -> Result<()> {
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
