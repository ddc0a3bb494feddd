//! A pause: the time from a daemon's end until its callers are served from the next run's mount, or fail.

use super::MountId;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::time::{Duration, SystemTime};

/// The longest pause, unless the unit says otherwise.
pub const DEFAULT_PAUSE_LIMIT: Duration = Duration::from_secs(30);
/// What each stand-in takes from the budget while it runs.
pub const STAND_IN_MEMORY: u64 = 4 << 20;

/// A process that answers the FUSE connection of a run that has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StandIn {
    pub run: u32,
    pub mount: MountId,
    pub began: SystemTime,
    /// Whether its callers still wait for a new mount.
    pub is_waiting: bool,
}

/// A stand-in of an earlier release may have written this.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PauseReport {
    pub length: Duration,
    pub kept: u32,
    pub broken: u32,
    /// Why no file was kept.
    pub problem: Option<String>,
    pub is_planned: bool,
    pub ended_at: Option<SystemTime>,
}

impl PauseReport {
    /// The report once all of its files have broken.
    pub fn given_up(self, why: impl Into<String>) -> Self {
        let problem = self.problem.or(Some(why.into()));
        Self { kept: 0, broken: self.broken.saturating_add(self.kept), problem, ..self }
    }

    /// One report for two stand-ins.
    pub fn merge(self, other: Self) -> Self {
        Self {
            length: self.length.max(other.length),
            kept: self.kept.saturating_add(other.kept),
            broken: self.broken.saturating_add(other.broken),
            problem: self.problem.or(other.problem),
            ..self
        }
    }
}

impl fmt::Display for PauseReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kept, broken, .. } = self;
        write!(f, "paused for {:.2} s; open files: {kept} kept, {broken} broken", self.length.as_secs_f64())?;
        self.problem.iter().try_for_each(|problem| write!(f, ", because {problem}"))
    }
}
