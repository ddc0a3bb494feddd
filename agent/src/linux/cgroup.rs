//! One cgroup v2 directory: making it, reading its counters, and ending its processes.

use super::files;
use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, PidfdFlags, Resource, Rlimit, Signal, pidfd_open, pidfd_send_signal, prlimit};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

pub const ROOT: &str = "/sys/fs/cgroup";
pub const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];

/// Its path within the hierarchy, as /proc/PID/cgroup shows it.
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

    /// The cgroup of a process, even of a zombie.
    pub fn of(pid: Pid) -> Option<Self> {
        let text = files::read_short(format!("/proc/{}/cgroup", pid.as_raw_pid()).as_ref()).ok()?;
        let path = text.lines().find_map(|line| line.strip_prefix("0::"))?;
        Some(Self::at(path.trim_end_matches(" (deleted)")))
    }

    pub fn child(&self, name: &str) -> Self {
        Self(self.0.join(name))
    }

    pub fn sibling(&self, name: &str) -> Self {
        Self(self.0.with_file_name(name))
    }

    /// Itself, its parent, and so on up to the root.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> {
        self.0.ancestors().map(Self::at)
    }

    pub fn children(&self) -> Vec<Self> {
        let folders = files::list(&self.folder()).into_iter().filter(|path| path.is_dir());
        folders.filter_map(|path| Some(Self(self.0.join(path.file_name()?)))).collect()
    }

    pub fn name(&self) -> &str {
        files::name(&self.0)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn folder(&self) -> PathBuf {
        Path::new(ROOT).join(self.0.strip_prefix("/").unwrap_or(&self.0))
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder().join(name)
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

    /// Makes it, and enables the controllers for its children in it and in every ancestor.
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

    /// Those of `CONTROLLERS` that a file does not list.
    pub fn lacking(&self, file: &str) -> Result<Vec<&'static str>> {
        let listed = files::read(self.file(file))?;
        Ok(CONTROLLERS
            .into_iter()
            .filter(|wanted| !listed.split_whitespace().any(|name| name == *wanted))
            .collect())
    }

    /// Removes it, with any that its processes made below it.
    pub fn remove(&self) -> Result<()> {
        if files::remove_folder(&self.folder()).is_err() {
            ensure!(!self.is_populated(), "processes remain in the cgroup {:?}", self.0);
            self.children().iter().try_for_each(Self::remove)?;
            files::remove_folder(&self.folder())?;
        }
        Ok(())
    }

    pub fn is_populated(&self) -> bool {
        self.counter("cgroup.events", "populated") != 0
    }

    /// True too when the kernel found no victim, because every process had made itself immune.
    pub fn ran_out_of_memory(&self) -> bool {
        let events = self.text("memory.events");
        field(&events, "oom") + field(&events, "oom_kill") > 0
    }

    /// A `name value` line of a file; 0 if there is none.
    pub fn counter(&self, file: &str, name: &str) -> u64 {
        field(&self.text(file), name)
    }

    /// A file that holds one number; 0 if it does not.
    pub fn number(&self, file: &str) -> u64 {
        self.text(file).trim().parse().unwrap_or(0)
    }

    /// How long some process has waited: `avg10` is a percentage of the last ten seconds, and `total`
    /// is in microseconds. `None` if the kernel does not measure it.
    pub fn pressure<T: std::str::FromStr>(&self, file: &str, figure: &str) -> Option<T> {
        let text = self.text(file);
        text.split_whitespace().find_map(|word| word.strip_prefix(figure)?.strip_prefix('=')?.parse().ok())
    }

    pub fn usage(&self) -> Option<Usage> {
        let cpu = self.text("cpu.stat");
        Some(Usage {
            memory_bytes: self.text("memory.current").trim().parse().ok()?,
            cpu_micros: field(&cpu, "usage_usec"),
            cpu_throttled_micros: field(&cpu, "throttled_usec"),
            tasks: self.text("pids.current").trim().parse().ok()?,
            pids: self.pids(),
        })
    }

    pub fn pids(&self) -> Vec<Pid> {
        self.text("cgroup.procs").lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)).collect()
    }

    /// Opens something of a process, and then checks that the number still means a member. So a
    /// reused pid is never acted on.
    pub fn open_member<T>(&self, pid: Pid, open: impl FnOnce(Pid) -> Option<T>) -> Option<T> {
        open(pid).filter(|_| Self::of(pid).is_some_and(|cgroup| cgroup.0.starts_with(&self.0)))
    }

    pub fn pidfd(&self, pid: Pid) -> Option<OwnedFd> {
        self.open_member(pid, |pid| pidfd_open(pid, PidfdFlags::empty()).ok())
    }

    pub fn signal(&self, signal: Signal) {
        for process in self.pids().into_iter().filter_map(|pid| self.pidfd(pid)) {
            // It can only fail for a process that has just ended.
            let _ = pidfd_send_signal(process, signal);
        }
        self.children().iter().for_each(|child| child.signal(signal));
    }

    /// Whether one of its processes has this file open.
    pub fn has_open(&self, file: &Path) -> bool {
        let mut links = self
            .pids()
            .into_iter()
            .flat_map(|pid| files::list(format!("/proc/{}/fd", pid.as_raw_pid()).as_ref()));
        links.any(|link| fs::read_link(link).is_ok_and(|open| open == file))
    }

    pub fn kill(&self) -> Result<()> {
        if self.is_populated() { files::set(self.file("cgroup.kill"), "1") } else { Ok(()) }
    }

    /// Gives every process this `oom_score_adj`, whatever it has set for itself.
    pub fn set_oom_score(&self, score: i32) {
        for pid in self.pids() {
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
        for pid in self.pids().into_iter().filter_map(|pid| self.open_member(pid, Some)) {
            match prlimit(Some(pid), Resource::Nofile, Rlimit { current: Some(limit), maximum: Some(limit) })
            {
                Ok(_) | Err(rustix::io::Errno::SRCH) => {}
                Err(error) => return Err(error).with_context(|| format!("cannot allow {limit} open files")),
            }
        }
        Ok(())
    }

    /// A cgroup that is gone reads as empty.
    fn text(&self, file: &str) -> String {
        files::read_short(&self.file(file)).unwrap_or_default()
    }
}

fn field(text: &str, name: &str) -> u64 {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0)
}
