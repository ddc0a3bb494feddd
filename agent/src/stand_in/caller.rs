//! Gives a thread the identity of a request's caller, so that the new daemon and the kernel check that caller.

use super::wire::Request;
use crate::linux::process::Status;
use rustix::fs::Gid;
use rustix::io::{Errno, Result};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_thread_groups};

/// What the kernel sends to a daemon that allows ID maps.
const UNSTATED: u32 = u32::MAX;
const FILE_CAPABILITIES: CapabilitySet = CapabilitySet::DAC_OVERRIDE.union(CapabilitySet::DAC_READ_SEARCH);

pub struct Caller {
    capabilities: CapabilitySet,
}

impl Caller {
    /// Takes the caller's user and groups. The thread may still search any folder: a caller can hold a file or a
    /// subdirectory without the right to reach it from the volume's root.
    pub fn assume(request: &Request) -> Result<Self> {
        let status = Status::of(request.pid);
        let own_ids = ["Uid", "Gid"].map(|field| status.numbers(field).last());
        let [uid, gid] =
            if request.uid == UNSTATED { own_ids } else { [Some(request.uid), Some(request.gid)] };
        set_ids(uid.ok_or(Errno::ACCESS)?, gid.ok_or(Errno::ACCESS)?)?;
        // The pid may be another namespace's, or its process may have gone.
        let is_caller = own_ids == [uid, gid];
        set_thread_groups(&Vec::from_iter(
            status.numbers("Groups").filter(|_| is_caller).map(Gid::from_raw),
        ))?;
        let held = if is_caller {
            CapabilitySet::from_bits_truncate(status.bits("CapEff"))
        } else {
            FILE_CAPABILITIES
        };
        // Another user's capabilities would be those of a user namespace.
        Ok(Self {
            capabilities: if uid == Some(0) { held & FILE_CAPABILITIES } else { CapabilitySet::empty() },
        })
    }

    /// Enough for a file that is open already.
    pub fn assume_ids(request: &Request) -> Result<()> {
        if request.uid == UNSTATED { Ok(()) } else { set_ids(request.uid, request.gid) }
    }

    /// Runs `access` with no more rights than the caller has.
    pub fn checked<T>(&self, access: impl FnOnce() -> Result<T>) -> Result<T> {
        let all = capabilities(None)?;
        set_capabilities(None, CapabilitySets { effective: self.capabilities, ..all })?;
        let result = access();
        set_capabilities(None, all)?;
        result
    }
}

/// These calls report no error, and return the previous ID.
fn set_ids(uid: u32, gid: u32) -> Result<()> {
    let set = || (nix::unistd::setfsuid(uid.into()).as_raw(), nix::unistd::setfsgid(gid.into()).as_raw());
    set();
    if set() == (uid, gid) { Ok(()) } else { Err(Errno::ACCESS) }
}
