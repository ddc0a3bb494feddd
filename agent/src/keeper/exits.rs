//! Reaps children, and writes how each run ended to the run's exit record.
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

/// Exit records are padded to one size and rewritten in place, which also works on a full file system.
const RECORD_BYTES: usize = 256;
/// A process that ends this soon after a failure is assumed to have ended because of the failure.
const FAILURE_WINDOW: Duration = Duration::from_secs(2);

/// How a run ended. A newer keeper must be able to read an older keeper's records.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExitRecord {
    /// The spawned process, until it is reaped. The pid is only compared, never signalled.
    first_pid: Option<i32>,
    /// How the spawned process ended.
    pub first: Option<ExitStatus>,
    /// The exit that best explains the end of the run, and its time since boot.
    #[serde(rename = "telling")]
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
        (self.finished || !status.is_success() && now < time + FAILURE_WINDOW).then_some(status)
    }

    fn add_exit(&mut self, pid: i32, status: ExitStatus, now: Duration) {
        let is_first = self.first_pid.take_if(|first| *first == pid).is_some();
        if is_first {
            self.first = Some(status);
        }
        let follows_failure =
            self.deciding.is_some_and(|(earlier, time)| !earlier.is_success() && now < time + FAILURE_WINDOW);
        if !follows_failure || is_first && !status.is_success() {
            self.deciding = Some((status, now));
        }
    }

    fn padded(&self) -> Result<String> {
        Ok(format!("{:RECORD_BYTES$}", serde_json::to_string(self)?))
    }

    /// Never creates the file: the supervisor removes it when done with the run, and it must stay removed.
    fn rewrite(&self, path: &Path) -> Result<()> {
        Ok(File::options().write(true).open(path)?.write_all_at(self.padded()?.as_bytes(), 0)?)
    }
}

pub fn record_spawn(path: &Path, spawn: impl FnOnce() -> Result<Pid>) -> Result<()> {
    let _ = ExitRecord { first_pid: Some(spawn()?.as_raw_pid()), ..ExitRecord::default() }.rewrite(path);
    Ok(())
}

/// Reaps every zombie, and returns whether any child is left. `on_exit` gets the run of each zombie that has one.
pub fn reap(dir: &RunDir, mut on_exit: impl FnMut(&Cgroup)) -> bool {
    loop {
        match sys::peek_zombie() {
            Ok(Some((pid, killed, number))) => {
                let status = if killed { ExitStatus::Signalled(number) } else { ExitStatus::Exited(number) };
                record_exit(dir, pid, status).iter().for_each(&mut on_exit);
                let _ = waitpid(Some(pid), WaitOptions::NOHANG);
            }
            Ok(None) => return true,
            Err(_) => return false,
        }
    }
}

/// Whether any run may still be alive. Its log needs trimming even if the run is not this keeper's child.
pub fn any_unfinished(dir: &RunDir) -> bool {
    files::list(&dir.runs())
        .iter()
        .any(|path| ExitRecord::read(path).ok().flatten().is_some_and(|record| !record.finished))
}

/// Finds the run that a process belongs to. Returns the run's cgroup, and the path and contents of its exit record.
pub(super) fn run_of(dir: &RunDir, pid: Pid) -> Option<(Cgroup, PathBuf, ExitRecord)> {
    Cgroup::of(pid).ok()??.ancestors().filter(|cgroup| UnitId::of(cgroup.name()).is_some()).find_map(
        |cgroup| {
            let path = dir.runs().join(cgroup.name());
            ExitRecord::read(&path).ok()?.map(|record| (cgroup, path, record))
        },
    )
}

fn record_exit(dir: &RunDir, pid: Pid, status: ExitStatus) -> Option<Cgroup> {
    let (run, path, mut record) = run_of(dir, pid)?;
    record.add_exit(pid.as_raw_pid(), status, since_boot());
    record.finished = run.is_populated().is_ok_and(|is_populated| !is_populated);
    let _ = record.rewrite(&path);
    Some(run)
}

pub(super) fn since_boot() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::{ExitStatus::*, *};

    /// The status of a run whose first process is pid 1, after exits of (pid, status, second).
    fn status_after(exits: &[(i32, ExitStatus, u64)]) -> Option<ExitStatus> {
        let mut record = ExitRecord { first_pid: Some(1), finished: true, ..ExitRecord::default() };
        for (pid, status, second) in exits {
            record.add_exit(*pid, *status, Duration::from_secs(*second));
        }
        assert_eq!(record.padded().unwrap().len(), RECORD_BYTES);
        record.status_at(Duration::from_secs(1000))
    }

    #[test]
    fn an_exit_record_of_the_first_release_opens_whole() {
        let stored = r#"{"first_pid":7,"first":{"Exited":0},"telling":[{"Signalled":9},{"secs":5,"nanos":0}],"finished":true}"#;
        let record: ExitRecord = serde_json::from_str(stored).unwrap();
        assert_eq!(record.status(), Some(Signalled(9)));
        assert_eq!(serde_json::to_string(&record).unwrap(), stored);
    }

    #[test]
    fn a_forked_daemons_exit_counts_and_not_its_parents() {
        assert_eq!(status_after(&[(1, Exited(0), 0), (2, Signalled(11), 50)]), Some(Signalled(11)));
    }

    #[test]
    fn exits_that_follow_a_crash_do_not_hide_it() {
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
        let mut record = ExitRecord { first_pid: Some(1), ..ExitRecord::default() };
        record.add_exit(1, Exited(0), Duration::ZERO);
        assert_eq!(record.status_at(Duration::from_secs(1)), None);
    }
}
