//! Reaps children, and notes in each run's file how it ended.
//!
//! A daemon that forks has several exits. All reach the keeper, which is the subreaper, and each
//! zombie's cgroup tells which run it belonged to.

use crate::layout::{RunDir, UnitId};
use crate::linux::cgroup::Cgroup;
use crate::linux::{files, sys};
use anyhow::{Context, Result};
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Notes are padded to one size and rewritten in place, which works on a full file system too.
const NOTE_BYTES: usize = 256;
/// Processes that end this soon after a failure are taken to have ended because of it.
const AFTERMATH: Duration = Duration::from_secs(2);

/// The keeper's note on a run. A later keeper must be able to read an earlier one's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExitRecord {
    /// The process that was spawned, until it is reaped. It is only compared, never signalled.
    first_pid: Option<i32>,
    /// How that process ended.
    pub first: Option<ExitStatus>,
    /// The exit that best explains the end of the run, and its time since boot.
    deciding: Option<(ExitStatus, Duration)>,
    /// Whether the keeper has reaped the last process.
    pub finished: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExitStatus {
    Exited(i32),
    Signalled(i32),
}

impl ExitStatus {
    pub fn is_success(self) -> bool {
        self == Self::Exited(0)
    }
}

impl ExitRecord {
    pub fn create(path: &Path) -> Result<()> {
        std::fs::write(path, Self::default().padded()?).with_context(|| format!("cannot write {path:?}"))
    }

    pub fn read(path: &Path) -> Result<Option<Self>> {
        files::read_json(path)
    }

    /// The run's exit status, if it has ended or has just lost a process to a failure.
    pub fn status(&self) -> Option<ExitStatus> {
        self.status_at(since_boot())
    }

    fn status_at(&self, now: Duration) -> Option<ExitStatus> {
        let (status, time) = self.deciding?;
        (self.finished || !status.is_success() && now < time + AFTERMATH).then_some(status)
    }

    fn add_exit(&mut self, pid: i32, status: ExitStatus, now: Duration) {
        let is_first = self.first_pid.take_if(|first| *first == pid).is_some();
        if is_first {
            self.first = Some(status);
        }
        let in_aftermath =
            self.deciding.is_some_and(|(earlier, time)| !earlier.is_success() && now < time + AFTERMATH);
        if !in_aftermath || is_first && !status.is_success() {
            self.deciding = Some((status, now));
        }
    }

    fn padded(&self) -> Result<String> {
        Ok(format!("{:NOTE_BYTES$}", serde_json::to_string(self)?))
    }

    /// The supervisor removes the file when it is done with the run, and it must stay removed.
    fn rewrite(&self, path: &Path) -> Result<()> {
        Ok(File::options().write(true).open(path)?.write_all_at(self.padded()?.as_bytes(), 0)?)
    }
}

pub fn note_spawn(path: &Path, spawn: impl FnOnce() -> Result<Pid>) -> Result<()> {
    let _ = ExitRecord { first_pid: Some(spawn()?.as_raw_pid()), ..ExitRecord::default() }.rewrite(path);
    Ok(())
}

/// Reaps every zombie, and returns whether any child is left.
pub fn reap(dir: &RunDir) -> bool {
    loop {
        match sys::peek_zombie() {
            Ok(Some((pid, killed, number))) => {
                note_exit(
                    dir,
                    pid,
                    if killed { ExitStatus::Signalled(number) } else { ExitStatus::Exited(number) },
                );
                let _ = waitpid(Some(pid), WaitOptions::NOHANG);
            }
            Ok(None) => return true,
            Err(_) => return false,
        }
    }
}

/// Whether a run may be alive that is not this keeper's child, whose log still needs trimming.
pub fn any_unfinished(dir: &RunDir) -> bool {
    files::list(&dir.runs())
        .iter()
        .any(|path| ExitRecord::read(path).ok().flatten().is_some_and(|note| !note.finished))
}

/// The cgroup of the run that a process belongs to, and the keeper's note with its path.
pub(super) fn run_of(dir: &RunDir, pid: Pid) -> Option<(Cgroup, PathBuf, ExitRecord)> {
    Cgroup::of(pid).ok()??.ancestors().filter(|cgroup| UnitId::of(cgroup.name()).is_some()).find_map(
        |cgroup| {
            let path = dir.runs().join(cgroup.name());
            ExitRecord::read(&path).ok()?.map(|note| (cgroup, path, note))
        },
    )
}

fn note_exit(dir: &RunDir, pid: Pid, status: ExitStatus) -> Option<()> {
    let (run, path, mut note) = run_of(dir, pid)?;
    note.add_exit(pid.as_raw_pid(), status, since_boot());
    note.finished = run.is_populated().is_ok_and(|is_populated| !is_populated);
    note.rewrite(&path).ok()
}

fn since_boot() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::{ExitStatus::*, *};

    /// The status of a run whose first process is pid 1, after exits of (pid, status, second).
    fn status_after(exits: &[(i32, ExitStatus, u64)]) -> Option<ExitStatus> {
        let mut note = ExitRecord { first_pid: Some(1), finished: true, ..ExitRecord::default() };
        for (pid, status, second) in exits {
            note.add_exit(*pid, *status, Duration::from_secs(*second));
        }
        assert_eq!(note.padded().unwrap().len(), NOTE_BYTES);
        note.status_at(Duration::from_secs(1000))
    }

    #[test]
    fn a_forked_daemons_exit_counts_and_not_its_parents() {
        assert_eq!(status_after(&[(1, Exited(0), 0), (2, Signalled(11), 50)]), Some(Signalled(11)));
    }

    #[test]
    fn those_that_follow_a_crash_do_not_hide_it() {
        assert_eq!(
            status_after(&[(1, Exited(2), 50), (2, Exited(0), 50), (3, Signalled(9), 51)]),
            Some(Exited(2))
        );
    }

    #[test]
    fn an_orphan_that_failed_long_ago_is_forgotten() {
        assert_eq!(status_after(&[(2, Exited(1), 5), (1, Exited(0), 50)]), Some(Exited(0)));
    }

    #[test]
    fn a_parents_success_is_no_status_for_a_run_that_the_keeper_lost() {
        let mut note = ExitRecord { first_pid: Some(1), ..ExitRecord::default() };
        note.add_exit(1, Exited(0), Duration::ZERO);
        assert_eq!(note.status_at(Duration::from_secs(1)), None);
    }
}
