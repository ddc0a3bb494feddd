//! Tells a denial by SELinux from a lack of privilege, since their errors are the same and their remedies differ.

use super::cgroup::Cgroup;
use super::{files, fuse};
use anyhow::{Result, bail};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities};
use std::path::PathBuf;

/// Tries what a policy for containers forbids. To a privileged process, only a security module answers EACCES.
pub fn check() -> Result<()> {
    let privileges = CapabilitySet::SYS_ADMIN | CapabilitySet::SYS_PTRACE | CapabilitySet::DAC_OVERRIDE;
    let is_privileged = capabilities(None).is_ok_and(|sets| sets.effective.contains(privileges));
    let Some(domain) = confining_domain().filter(|_| is_privileged) else { return Ok(()) };
    let trials = [
        (PathBuf::from("/proc/1/ns/mnt"), OFlags::RDONLY),
        (Cgroup::at("/").file("cgroup.subtree_control"), OFlags::WRONLY),
        (PathBuf::from(fuse::DEVICE), OFlags::RDWR),
    ];
    for (path, access) in trials {
        if open(&path, access | OFlags::CLOEXEC, Mode::empty()).is_err_and(|errno| errno == Errno::ACCESS) {
            bail!(
                "SELinux denies {path:?} to the domain {domain}, although the agent is privileged. Run the agent in a \
                 domain that may manage the host, such as spc_t. Talos has none, so boot it without enforcing=1"
            );
        }
    }
    Ok(())
}

/// A label is `user:role:type:level`. Containers seldom have selinuxfs, so only a clear 0 counts as permissive.
fn confining_domain() -> Option<String> {
    if files::read("/sys/fs/selinux/enforce").is_ok_and(|mode| mode.trim() == "0") {
        return None;
    }
    let label = files::read("/proc/self/attr/current").ok()?;
    let domain = label.trim_end_matches(['\0', '\n']).split(':').nth(2)?;
    domain.ends_with("_t").then(|| domain.to_owned())
}
