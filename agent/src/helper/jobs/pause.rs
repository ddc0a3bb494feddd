//! Jobs that keep open files working through a crash or a planned restart.

use crate::helper::job::{Job, JobIo};
use crate::helper::lock::LockClass;
use crate::helper::stage;
use crate::helper::target::TargetPaths;
use crate::linux::cgroup::Cgroup;
use crate::linux::{descriptors, file_locks, fuse, open_files, packets, process};
use crate::unit::MountId;
use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};
use serde::{Deserialize, Serialize};
use std::os::fd::AsFd;
use std::path::PathBuf;

const CANNOT_COPY: &str = "cannot copy the daemon's FUSE descriptor; the agent needs CAP_SYS_PTRACE, and kernel.yama.ptrace_scope below 3";

/// Sends copies of a run's FUSE descriptors to the job's socket, and returns how many.
///
/// This takes a helper: a daemon could swap in a file of its own mount, and closing that would block.
#[derive(Serialize, Deserialize)]
pub struct CopyConnection {
    pub run: Cgroup,
}

impl Job for CopyConnection {
    type Output = usize;
    const LOCK: LockClass = LockClass::Resolve;

    fn run(self, io: JobIo<'_>) -> Result<Self::Output> {
        let mut copies = Vec::new();
        for (pid, number) in self.run.fuse_descriptors()?.take(descriptors::MAX) {
            match self.run.pidfd(pid).map(|process| pidfd_getfd(process, number, PidfdGetfdFlags::empty())) {
                None | Some(Err(Errno::SRCH | Errno::BADF)) => {}
                Some(copy) => copies.push(copy.context(CANNOT_COPY)?),
            }
        }
        copies.retain(fuse::is_device);
        packets::send(io.descriptor()?, &(), &Vec::from_iter(copies.iter().map(AsFd::as_fd)))?;
        Ok(copies.len())
    }
}

/// Names a process that has a file of the mount open for writing, or locked.
#[derive(Serialize, Deserialize)]
pub struct FindWriter {
    pub device: u64,
}

impl Job for FindWriter {
    type Output = Option<String>;
    const LOCK: LockClass = LockClass::Survey;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        let files = open_files::on_device(self.device)?;
        let describe = |file: &open_files::OpenFile, how: &str| {
            let path: String = format!("{:?}", file.link.read_link().ok()?).chars().take(300).collect();
            Some(format!("{} has {path} {how}", process::label(file.pid)?))
        };
        let is_locked = |file: &&open_files::OpenFile| {
            file.fdinfo().is_some_and(|fdinfo| !file_locks::of_descriptor(&fdinfo, self.device).is_empty())
        };
        let writer =
            files.iter().filter(|file| file.is_writable).find_map(|file| describe(file, "open for writing"));
        let named =
            writer.or_else(|| files.iter().filter(is_locked).find_map(|file| describe(file, "locked")));
        if named.is_some() {
            return Ok(named);
        }
        // A mapping keeps a lock alive after its descriptor is closed.
        Ok(file_locks::on_device(self.device)?
            .first()
            .map(|lock| format!("{} has a file locked", lock.holder())))
    }
}

/// Prepares a target for its daemon's exit.
#[derive(Serialize, Deserialize)]
pub struct Shield {
    pub paths: TargetPaths,
    pub mount: MountId,
}

impl Job for Shield {
    type Output = ();
    const LOCK: LockClass = LockClass::Change;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        stage::shield(&self.paths, self.mount)
    }
}

/// Uncovers the mount that `Shield` covered.
#[derive(Serialize, Deserialize)]
pub struct Unshield {
    pub paths: TargetPaths,
    pub mount: MountId,
}

impl Job for Unshield {
    type Output = ();
    const LOCK: LockClass = LockClass::Change;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        stage::unshield(&self.paths, self.mount)
    }
}

/// Removes a stage, and returns the mount on the target.
#[derive(Serialize, Deserialize)]
pub struct LeaveStage {
    pub paths: TargetPaths,
    pub stage: PathBuf,
    /// Whether the stage's mount replaces the target's.
    pub is_ready: bool,
}

impl Job for LeaveStage {
    type Output = Option<MountId>;
    const LOCK: LockClass = LockClass::Change;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        stage::leave(&self.paths, &self.stage, self.is_ready)
    }
}
