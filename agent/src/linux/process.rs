//! What /proc shows of another process, and the identity of this one.

use anyhow::{Context, Result};
use rustix::fs::{Gid, Uid};
use rustix::thread::{
    CapabilitiesSecureBits, set_capabilities_secure_bits, set_thread_res_gid, set_thread_res_uid,
};

/// /proc/PID/status of a process or a thread. It is empty if that has gone.
pub struct Status(String);

impl Status {
    pub fn of(pid: u32) -> Self {
        // The name in it need not be UTF-8.
        let bytes = std::fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
        Self(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub fn numbers(&self, field: &str) -> impl Iterator<Item = u32> {
        self.field(field).split_whitespace().filter_map(|number| number.parse().ok())
    }

    /// A set of signals or capabilities.
    pub fn bits(&self, field: &str) -> u64 {
        u64::from_str_radix(self.field(field), 16).unwrap_or(0)
    }

    /// A process that waits for a hung mount outlasts SIGKILL. Any other deadly signal shows as SIGKILL too.
    pub fn is_killed(&self) -> bool {
        (self.bits("SigPnd") | self.bits("ShdPnd")) >> (libc::SIGKILL - 1) & 1 == 1
    }

    fn field(&self, name: &str) -> &str {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or_default().trim()
    }
}

/// The process's name, escaped. `None` if it has gone.
pub fn name(pid: u32) -> Option<String> {
    Some(std::fs::read(format!("/proc/{pid}/comm")).ok()?.trim_ascii_end().escape_ascii().to_string())
}

/// The number of the system call in which a thread waits.
pub fn system_call(pid: u32) -> Option<libc::c_long> {
    std::fs::read_to_string(format!("/proc/{pid}/syscall")).ok()?.split(' ').next()?.parse().ok()
}

/// Such as `pid 7 (cat)`.
pub fn label(pid: u32) -> Option<String> {
    Some(format!("pid {pid} ({})", name(pid)?))
}

/// Changes this thread's real, effective and saved IDs, as FUSE compares all three. The capabilities are kept.
pub fn switch_user(uid: u32, gid: u32) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)
        .and_then(|()| set_thread_res_gid(gid, gid, gid))
        .and_then(|()| set_thread_res_uid(uid, uid, uid))
        .context("cannot become the mount's user")
}
