//! One cgroup v2 directory: making it, reading its counters, and ending its processes.

use super::shortage::is_shortage;
use super::{files, fuse};
use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Resource, Rlimit, Signal, pidfd_open, pidfd_send_signal, prlimit};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

pub const ROOT: &str = "/sys/fs/cgroup";
pub const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];

/// A cgroup, identified by its path in the hierarchy as /proc/PID/cgroup shows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cgroup(PathBuf);

#[derive(Clone, Debug, Default)]
pub struct Usage {
    pub memory_bytes: u64,
    pub cpu_micros: u64,
    pub cpu_throttled_micros: u64,
    pub tasks: u64,
    pub pids: Vec<Pid>,
}

impl Cgroup {
    pub fn at(path: impl AsRef<Path>) -> Self {
        Self(Path::new("/").join(path))
    }

    /// The cgroup of a process, even of a zombie. `None` if the process is gone.
    pub fn of(pid: Pid) -> Result<Option<Self>> {
        let text = match files::read(format!("/proc/{}/cgroup", pid.as_raw_pid())) {
            Err(error) if is_shortage(&error) => return Err(error),
            read => read.unwrap_or_default(),
        };
        let path = text.lines().find_map(|line| line.strip_prefix("0::"));
        Ok(path.map(|path| Self::at(path.trim_end_matches(" (deleted)"))))
    }

    pub fn child(&self, name: &str) -> Self {
        Self(self.0.join(name))
    }

    pub fn sibling(&self, name: &str) -> Self {
        Self(self.0.with_file_name(name))
    }

    /// This cgroup, its parent, and so on up to the root.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> {
        self.0.ancestors().map(Self::at)
    }

    pub fn children(&self) -> Result<Vec<Self>> {
        let folders = files::try_list(&self.folder())?.into_iter().filter(|path| path.is_dir());
        Ok(folders.filter_map(|path| Some(Self(self.0.join(path.file_name()?)))).collect())
    }

    pub fn name(&self) -> &str {
        files::name(&self.0)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn folder(&self) -> PathBuf {
        self.file("")
    }

    /// Each start calls this dozens of times, so it joins bytes and parses nothing.
    pub fn file(&self, name: &str) -> PathBuf {
        let own = self.0.as_os_str().as_bytes();
        let slash: &[u8] = if name.is_empty() || own.ends_with(b"/") { b"" } else { b"/" };
        OsString::from_vec([ROOT.as_bytes(), own, slash, name.as_bytes()].concat()).into()
    }

    pub fn exists(&self) -> bool {
        self.folder().is_dir()
    }

    pub fn open(&self) -> Result<OwnedFd> {
        Ok(File::open(self.folder()).with_context(|| format!("cannot open {:?}", self.folder()))?.into())
    }

    pub fn make(&self) -> Result<()> {
        files::make_folder(&self.folder(), 0o755)
    }

    /// Creates the cgroup, and enables the controllers for its children, here and in every ancestor.
    pub fn make_parent(&self) -> Result<()> {
        if self.exists() && self.lacking("cgroup.subtree_control")?.is_empty() {
            return Ok(());
        }
        if let Some(parent) = self.ancestors().nth(1) {
            parent.make_parent()?;
        }
        self.make()?;
        let enable: Vec<String> = CONTROLLERS.iter().map(|name| format!("+{name}")).collect();
        files::set(self.file("cgroup.subtree_control"), &enable.join(" "))
            .context("cannot enable the controllers; every cgroup above the units but the root must be free of processes")
    }

    /// The `CONTROLLERS` that `file` does not list.
    pub fn lacking(&self, file: &str) -> Result<Vec<&'static str>> {
        let listed = files::read(self.file(file))?;
        Ok(CONTROLLERS
            .into_iter()
            .filter(|wanted| !listed.split_whitespace().any(|name| name == *wanted))
            .collect())
    }

    /// Removes the cgroup, and any child cgroups that its processes created.
    pub fn remove(&self) -> Result<()> {
        if files::remove_folder(&self.folder()).is_err() {
            ensure!(!self.is_populated()?, "processes remain in the cgroup {:?}", self.0);
            self.children()?.iter().try_for_each(Self::remove)?;
            files::remove_folder(&self.folder())?;
        }
        Ok(())
    }

    pub fn is_populated(&self) -> Result<bool> {
        Ok(self.counters("cgroup.events", ["populated"])? != [0])
    }

    /// Also true if the kernel found no victim, because every process had exempted itself from the OOM killer.
    pub fn ran_out_of_memory(&self) -> Result<bool> {
        Ok(self.counters("memory.events", ["oom", "oom_kill"])? != [0, 0])
    }

    /// The values of a file's `name value` lines. A missing name reads as 0.
    pub fn counters<const N: usize>(&self, file: &str, names: [&str; N]) -> Result<[u64; N]> {
        let text = self.text(file)?;
        let value = |line: &str, name: &str| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok();
        Ok(names.map(|name| text.lines().find_map(|line| value(line, name)).unwrap_or(0)))
    }

    /// Reads a file that holds one number.
    pub fn number(&self, file: &str) -> Option<u64> {
        self.text(file).ok()?.trim().parse().ok()
    }

    /// Reads a pressure stall figure for `some` processes. `avg10` is a percentage of the last ten seconds, and
    /// `total` is in microseconds. `None` if the kernel does not measure pressure.
    pub fn pressure<T: std::str::FromStr>(&self, file: &str, figure: &str) -> Option<T> {
        let text = self.text(file).ok()?;
        text.split_whitespace().find_map(|word| word.strip_prefix(figure)?.strip_prefix('=')?.parse().ok())
    }

    pub fn usage(&self) -> Option<Usage> {
        let [cpu_micros, cpu_throttled_micros] =
            self.counters("cpu.stat", ["usage_usec", "throttled_usec"]).ok()?;
        Some(Usage {
            memory_bytes: self.number("memory.current")?,
            cpu_micros,
            cpu_throttled_micros,
            tasks: self.number("pids.current")?,
            pids: self.pids().ok()?,
        })
    }

    pub fn pids(&self) -> Result<Vec<Pid>> {
        Ok(self.text("cgroup.procs")?.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)).collect())
    }

    /// Calls `open`, and then checks that the pid still belongs to this cgroup. So a reused pid is never acted on.
    pub fn open_member<T>(&self, pid: Pid, open: impl FnOnce(Pid) -> Option<T>) -> Option<T> {
        let opened = open(pid)?;
        self.has_member(pid).unwrap_or(false).then_some(opened)
    }

    fn has_member(&self, pid: Pid) -> Result<bool> {
        Ok(Self::of(pid)?.is_some_and(|cgroup| cgroup.0.starts_with(&self.0)))
    }

    pub fn pidfd(&self, pid: Pid) -> Option<OwnedFd> {
        self.open_member(pid, |pid| pidfd_open(pid, PidfdFlags::empty()).ok())
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        for pid in self.pids()? {
            let process = match pidfd_open(pid, PidfdFlags::empty()) {
                Err(Errno::SRCH | Errno::INVAL) => continue,
                opened => opened.context("cannot signal a process")?,
            };
            if self.has_member(pid)? {
                // This fails only if the process has just exited.
                let _ = pidfd_send_signal(process, signal);
            }
        }
        self.children()?.iter().try_for_each(|child| child.signal(signal))
    }

    /// The /proc/PID/fd links of the cgroup's processes.
    pub fn open_files(&self) -> Result<impl Iterator<Item = PathBuf>> {
        Ok(self.pids()?.into_iter().flat_map(|pid| files::list(&descriptors_of(pid))))
    }

    /// The process and the number of each descriptor that the cgroup's processes have on the FUSE device.
    pub fn fuse_descriptors(&self) -> Result<impl Iterator<Item = (Pid, RawFd)>> {
        let of_process = |pid: Pid| -> Result<Vec<_>> {
            let links = match files::try_list(&descriptors_of(pid)) {
                Err(error) if is_shortage(&error) => return Err(error),
                links => links.unwrap_or_default(),
            };
            let is_device =
                |link: &&PathBuf| link.read_link().is_ok_and(|file| file.as_os_str() == fuse::DEVICE);
            Ok(links
                .iter()
                .filter(is_device)
                .filter_map(|link| Some((pid, files::name(link).parse().ok()?)))
                .collect())
        };
        Ok(self.pids()?.into_iter().map(of_process).collect::<Result<Vec<_>>>()?.into_iter().flatten())
    }

    pub fn has_fuse_open(&self) -> Result<bool> {
        Ok(self.fuse_descriptors()?.next().is_some())
    }

    pub fn kill(&self) -> Result<()> {
        if self.is_populated()? { files::set(self.file("cgroup.kill"), "1") } else { Ok(()) }
    }

    /// Gives every process this `oom_score_adj`, whatever it has set for itself.
    pub fn set_oom_score(&self, score: i32) {
        for pid in self.pids().unwrap_or_default() {
            let path = format!("/proc/{}/oom_score_adj", pid.as_raw_pid());
            let differs = files::read_short(path.as_ref())
                .is_ok_and(|text| text.trim().parse().is_ok_and(|n: i32| n != score));
            if differs
                && let Some(file) = self.open_member(pid, |_| File::options().write(true).open(path).ok())
            {
                let _ = rustix::io::write(file, score.to_string().as_bytes());
            }
        }
    }

    pub fn set_open_files_limit(&self, limit: u64) -> Result<()> {
        for pid in self.pids()?.into_iter().filter_map(|pid| self.open_member(pid, Some)) {
            match prlimit(Some(pid), Resource::Nofile, Rlimit { current: Some(limit), maximum: Some(limit) })
            {
                Ok(_) | Err(Errno::SRCH) => {}
                Err(error) => return Err(error).with_context(|| format!("cannot allow {limit} open files")),
            }
        }
        Ok(())
    }

    /// The files of a removed cgroup read as empty. Any other error is returned.
    fn text(&self, file: &str) -> Result<String> {
        match files::read_short(&self.file(file)) {
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::NODEV)) => {
                Ok(String::new())
            }
            read => read.with_context(|| format!("cannot read {:?}", self.file(file))),
        }
    }
}

fn descriptors_of(pid: Pid) -> PathBuf {
    format!("/proc/{}/fd", pid.as_raw_pid()).into()
}
