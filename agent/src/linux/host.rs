//! Checks that the host has what the agent needs. Each error says what is missing, and the remedy.

use super::cgroup::{Cgroup, ROOT};
use super::mount::PathFd;
use super::mount_table::{self, Propagation};
use super::{files, fuse};
use anyhow::{Context, Result, bail, ensure};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::OnceLock;

pub const OWN_BINARY: &str = "/proc/self/exe";
const CGROUP2_MAGIC: u32 = 0x6367_7270;
/// The kernel gives its first PID namespace this fixed inode.
const FIRST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
/// `cgroup.kill` is the newest feature that has no fallback.
const OLDEST_KERNEL: (u32, u32) = (5, 14);

pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

fn kernel_is_at_least(version: (u32, u32)) -> bool {
    let release = kernel_release();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= version
}

pub fn boot_id() -> Result<String> {
    Ok(files::read("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

pub fn memory_bytes() -> u64 {
    let info = rustix::system::sysinfo();
    info.totalram * u64::from(info.mem_unit)
}

/// The most processes and threads that the kernel allows.
pub fn max_tasks() -> u64 {
    let number = |name| files::read(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok();
    ["pid_max", "threads-max"].into_iter().filter_map(number).min().unwrap_or(0)
}

/// Whether the agent is itself PID 1 of its namespace, so that no daemon can outlive it.
pub fn is_container_mode() -> bool {
    static IS_CONTAINER_MODE: OnceLock<bool> = OnceLock::new();
    let program = |path: &str| std::fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    *IS_CONTAINER_MODE
        .get_or_init(|| program("/proc/1/exe").is_some_and(|first| Some(first) == program(OWN_BINARY)))
}

pub fn check_root() -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "this is not the root user. Run the agent as root");
    Ok(())
}

/// Sidecars and runtimes get a copy of the agent as their `fusermount`, in roots that may have no libc.
pub fn check_static() -> Result<()> {
    ensure!(
        cfg!(target_feature = "crt-static"),
        "this agent is not a static binary, so the copy that it hands to a sidecar or a runtime fails with \"No such \
         file or directory\" in a root without its libc. Use the binary of `make dist`, or build with --target \
         {}-unknown-linux-musl",
        std::env::consts::ARCH
    );
    Ok(())
}

pub fn check_kernel() -> Result<()> {
    let (major, minor) = OLDEST_KERNEL;
    ensure!(
        kernel_is_at_least(OLDEST_KERNEL),
        "Linux {} lacks cgroup.kill. Upgrade to Linux {major}.{minor} or later",
        kernel_release()
    );
    Ok(())
}

pub fn check_cgroup_v2() -> Result<()> {
    ensure!(
        rustix::fs::statfs(ROOT).is_ok_and(|found| u32::try_from(found.f_type) == Ok(CGROUP2_MAGIC)),
        "{ROOT} is not cgroup v2, so the memory and cpu controllers cannot be used. Boot with the unified \
         hierarchy (systemd.unified_cgroup_hierarchy=1); in a container, bind the host's {ROOT}"
    );
    let flags = rustix::fs::statvfs(ROOT)?.f_flag;
    ensure!(
        !flags.contains(rustix::fs::StatVfsMountFlags::RDONLY),
        "{ROOT} is read-only. Mount it read-write"
    );
    Ok(())
}

pub fn check_controllers() -> Result<()> {
    let lacking =
        Cgroup::at("/").lacking("cgroup.controllers").unwrap_or_else(|_| super::cgroup::CONTROLLERS.into());
    ensure!(
        lacking.is_empty(),
        "{ROOT} lacks the {} controller, so limits cannot be enforced. Take it out of cgroup_disable= on the \
         kernel's command line, and boot with cgroup_no_v1=all if cgroup v1 holds it",
        lacking.join(" and the ")
    );
    Ok(())
}

pub fn check_fuse() -> Result<()> {
    if let Err(error) = fuse::open_device() {
        bail!("{error:#}. Load the fuse module; in a container, bind the host's {}", fuse::DEVICE);
    }
    Ok(())
}

pub fn check_propagation(mount_root: &Path) -> Result<()> {
    let existing = mount_root.ancestors().find_map(|path| path.canonicalize().ok()).unwrap_or_default();
    let table = mount_table::read()?;
    let mount = mount_table::holding(&table, &existing).context("the mount table has no root")?;
    ensure!(
        mount.settings.propagation == Propagation::Shared,
        "{mount_root:?} is on a mount that is not shared, so kubelet and pods may not see new mounts. Run \
         `mount --make-rshared {}`; in a container, use Bidirectional mount propagation",
        mount.point.display()
    );
    Ok(())
}

/// An agent that has entered the host from its pod is in the node's PID namespace, even if the node is a container.
pub fn check_pid_namespace(entered_host: bool) -> Result<()> {
    ensure!(
        entered_host
            || std::fs::metadata("/proc/self/ns/pid").is_ok_and(|found| found.ino() == FIRST_PID_NAMESPACE),
        "this is not the host's PID namespace, so daemons die with it, see callers from outside it as pid 0 \
         (which cuts some uploads short), and containers outside it cannot be repaired. Run the agent as the \
         DaemonSet, which has hostPID; on Talos 1.14 or later, the extension in host mode will do too"
    );
    Ok(())
}

/// A seccomp filter may block system calls that the kernel supports.
pub fn check_system_calls() -> Result<()> {
    let remedy =
        |call: &str| format!("{call} is not allowed. Run the agent privileged, with no seccomp profile");
    rustix::process::pidfd_open(rustix::process::getpid(), rustix::process::PidfdFlags::empty())
        .with_context(|| remedy("pidfd_open"))?;
    let root = PathFd::open(Path::new("/proc")).with_context(|| remedy("openat2"))?;
    let clone = root.clone_mount().with_context(|| remedy("open_tree"))?;
    clone.set_propagation(Propagation::Private).with_context(|| remedy("mount_setattr"))
}

pub fn check_mounting_beneath() -> Result<()> {
    ensure!(
        kernel_is_at_least((6, 5)),
        "a repair uncovers a container's own directory for an instant. Upgrade to Linux 6.5 or later"
    );
    Ok(())
}

pub fn check_unique_mount_ids() -> Result<()> {
    ensure!(
        PathFd::open(Path::new("/"))
            .is_ok_and(|root| root.stat().is_ok_and(|stat| stat.unique_mount_id.is_some())),
        "a mount that replaces a unit's within an instant can be taken for it. Upgrade to Linux 6.8 or later"
    );
    Ok(())
}

pub fn check_pressure() -> Result<()> {
    ensure!(
        files::read("/proc/pressure/memory").is_ok(),
        "a unit that is short of memory will not show as degraded. Boot with psi=1"
    );
    Ok(())
}
