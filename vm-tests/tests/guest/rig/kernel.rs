//! Reads the kernel's state: mounts, cgroups and processes.

use super::{Signal, fs, wait_until};
use rustix::fs::{IFlags, ioctl_getflags};
use rustix::process::{Pid, kill_process};
use std::fs::File;
use std::path::Path;

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub id: u64,
    pub device: String,
    pub point: String,
    pub options: String,
    pub tags: String,
    pub kind: String,
    pub super_options: String,
}

/// Whether this is the guest of the suite `old-kernel`.
pub fn is_old_kernel() -> bool {
    read("/proc/sys/kernel/osrelease").starts_with("6.1.")
}

pub fn mounts_of(process: &str) -> Vec<Mount> {
    let parse = |line: &str| {
        let (left, right) = line.split_once(" - ").unwrap();
        let (left, right): (Vec<_>, Vec<_>) = (left.split(' ').collect(), right.split(' ').collect());
        Mount {
            id: left[0].parse().unwrap(),
            device: left[2].into(),
            point: left[4].replace(r"\040", " "),
            options: left[5].into(),
            tags: left[6..].join(" "),
            kind: right[0].into(),
            super_options: right[2].into(),
        }
    };
    read(format!("/proc/{process}/mountinfo")).lines().map(parse).collect()
}

pub fn mounts() -> Vec<Mount> {
    mounts_of("self")
}

pub fn mounts_at(point: &str) -> Vec<Mount> {
    mounts().into_iter().filter(|mount| mount.point == point).collect()
}

#[track_caller]
pub fn the_mount_at(point: &str) -> Mount {
    let [mount] = &mounts_at(point)[..] else { panic!("not one mount at {point}: {:#?}", mounts()) };
    mount.clone()
}

pub fn unmount(point: &str) {
    // Retry, because a probe can keep the mount busy for an instant.
    wait_until("the unmount", || rustix::mount::unmount(point, rustix::mount::UnmountFlags::empty()).is_ok());
}

pub fn unmount_all_under(folders: &[&str]) {
    while let Some(mount) =
        mounts().iter().rfind(|mount| folders.iter().any(|folder| mount.point.starts_with(folder)))
    {
        rustix::mount::unmount(&mount.point, rustix::mount::UnmountFlags::DETACH).unwrap();
    }
}

pub fn mount_tmpfs(point: &str, options: &std::ffi::CStr) {
    fs::create_dir_all(point).unwrap();
    rustix::mount::mount("test", point, "tmpfs", rustix::mount::MountFlags::empty(), options).unwrap();
}

pub fn is_immutable(directory: &str) -> bool {
    ioctl_getflags(File::open(directory).unwrap()).unwrap().contains(IFlags::IMMUTABLE)
}

/// Whether a call on the path fails because its daemon has gone.
pub fn is_dead(path: &str) -> bool {
    rustix::fs::statfs(path).err() == Some(rustix::io::Errno::NOTCONN)
}

#[track_caller]
pub fn read(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{path:?}: {error}")).trim_end().to_owned()
}

pub fn exists(path: &str) -> bool {
    fs::symlink_metadata(path).is_ok()
}

/// The names in a folder, sorted.
#[track_caller]
pub fn names(folder: &str) -> Vec<String> {
    fs::read_dir(folder).unwrap_or_else(|error| panic!("{folder}: {error}"));
    names_if_any(folder)
}

/// Like `names`, for a folder that may be missing.
pub fn names_if_any(folder: &str) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

/// The rest of the line that starts with `name`, in a file like /proc/PID/status.
#[track_caller]
pub fn field(path: &str, name: &str) -> String {
    read(path)
        .lines()
        .find_map(|line| line.strip_prefix(name))
        .unwrap_or_else(|| panic!("no {name} in {path}"))
        .trim()
        .to_owned()
}

#[track_caller]
pub fn number(path: &str, name: &str) -> u64 {
    field(path, name).split_whitespace().next().unwrap().parse().unwrap()
}

/// The folder of a process's cgroup.
pub fn cgroup_of(pid: u32) -> String {
    format!("/sys/fs/cgroup{}", field(&format!("/proc/{pid}/cgroup"), "0::"))
}

pub fn members(cgroup: &str) -> Vec<u32> {
    fs::read_to_string(format!("{cgroup}/cgroup.procs"))
        .unwrap_or_default()
        .lines()
        .map(|pid| pid.parse().unwrap())
        .collect()
}

pub fn command_line(pid: u32) -> Vec<String> {
    fs::read_to_string(format!("/proc/{pid}/cmdline"))
        .unwrap_or_default()
        .split_terminator('\0')
        .map(str::to_owned)
        .collect()
}

#[track_caller]
pub fn variable(pid: u32, name: &str) -> String {
    let environment = read(format!("/proc/{pid}/environ"));
    environment.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('=')).unwrap().to_owned()
}

pub fn parent_of(pid: u32) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}

/// Whether a process has a FUSE connection open.
pub fn has_connection(pid: u32) -> bool {
    let is_device = |number: &String| {
        fs::read_link(format!("/proc/{pid}/fd/{number}")).is_ok_and(|file| file == Path::new("/dev/fuse"))
    };
    names_if_any(&format!("/proc/{pid}/fd")).iter().any(is_device)
}

/// The CPU time that a process has used, in clock ticks.
pub fn cpu_ticks(pid: u32) -> u64 {
    read(format!("/proc/{pid}/stat"))
        .split(' ')
        .skip(13)
        .take(2)
        .map(|ticks| ticks.parse::<u64>().unwrap())
        .sum()
}

/// A zombie does not count as alive.
pub fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| !status.contains("State:\tZ"))
}

/// Until then its pid is taken, and a killed thread can still take a FUSE request, which Linux 6.1 then fails.
pub fn await_reaped(pid: u32) {
    wait_until("the process to be reaped", || !exists(&format!("/proc/{pid}")));
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid.try_into().unwrap()).unwrap(), signal).unwrap();
}

pub fn kill_cgroup(cgroup: &str) {
    if fs::write(format!("{cgroup}/cgroup.kill"), "1").is_ok() {
        wait_until("a cgroup to empty", || {
            !fs::read_to_string(format!("{cgroup}/cgroup.events"))
                .is_ok_and(|text| text.contains("populated 1"))
        });
    }
}

pub fn remove_cgroup(cgroup: &str) {
    let children = fs::read_dir(cgroup)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.is_dir());
    children.for_each(|child| remove_cgroup(child.to_str().unwrap()));
    let _ = fs::remove_dir(cgroup);
}

/// Mounts fusectl away from its usual path, so that it is unmounted when the test ends.
pub fn mount_fusectl() {
    fs::create_dir("/var/scratch/fusectl").unwrap();
    rustix::mount::mount("none", "/var/scratch/fusectl", "fusectl", rustix::mount::MountFlags::empty(), None)
        .unwrap();
}

/// The mount's folder in fusectl.
pub fn connection_of(point: &str) -> String {
    format!("/var/scratch/fusectl/{}", the_mount_at(point).device.strip_prefix("0:").unwrap())
}
