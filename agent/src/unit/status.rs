//! The status of one unit. Whether it is wanted, running and ready are tracked separately. `machine` changes them.

use super::{Cause, DEFAULT_PAUSE_LIMIT, MountId, PauseReport, RepairReport, ResolvedBind, Spec, StandIn};
use serde::{Deserialize, Serialize};
use std::time::Duration;

const FIRST_DELAY: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(30);
/// A mount that did answer is likely to answer again, and its consumers are waiting.
const MAX_DELAY_AFTER_SERVING: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnitStatus {
    pub wanted: Wanted,
    pub phase: Phase,
    /// The number of the latest run.
    pub run: u32,
    /// Whether the start that was asked for has succeeded. Until then a failure is not retried.
    pub established: bool,
    /// Whether consumers may hold a mount of this unit. If so, the bare target must never be exposed.
    pub served: bool,
    /// The unit's mount at its target, alive or dead.
    pub mount: Option<MountId>,
    pub binds: Vec<ResolvedBind>,
    pub health: Health,
    /// The number of failures since a run last stayed ready for `STEADY_AFTER`.
    pub failures: u32,
    pub ending: Option<Ending>,
    /// Consumers of a dead mount that could not be pinned, which no repair may touch.
    pub stranded: Vec<String>,
    pub repair: Option<RepairReport>,
    /// Whether the stop's flush command has succeeded.
    pub flushed: bool,
    /// Why the stop may have cut an upload short.
    pub forced: Option<String>,
    /// Why the present phase cannot finish.
    pub stuck: Option<String>,
    #[serde(default, rename = "tally")]
    pub counters: Counters,
    /// How a service's program ended, if the service remains active afterwards.
    pub remained: Option<Cause>,
    /// Whether a service's `ExecStopPost` has run.
    #[serde(default, rename = "concluded")]
    pub stop_post_done: bool,
    /// Oldest first.
    #[serde(default)]
    pub stand_ins: Vec<StandIn>,
    #[serde(default)]
    pub last_pause: Option<PauseReport>,
    /// The run that a planned restart ends, until a later run is ready.
    #[serde(default)]
    pub replaced_run: Option<u32>,
}

/// Counts over all of the unit's runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub oom_kills: u64,
    /// Consumers and binds that a restart left broken.
    pub failed_repairs: u64,
    pub forced_stops: u64,
    pub pauses: u64,
    pub paused: Duration,
    pub kept_files: u64,
    pub broken_files: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wanted {
    #[default]
    Up,
    /// Stopped, with its record kept.
    Drained,
    Removed,
}

/// The step that is under way. Every step can be restarted from its beginning, which is how a new agent continues
/// after the previous agent died.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// Nothing runs, and nothing will until someone asks.
    #[default]
    Idle,
    /// Pinning the dead mount, guarding the directory under it, and unmounting it.
    #[serde(rename = "Uncovering")]
    ClearingTarget,
    /// Spawning the run, and waiting until it is ready.
    Starting,
    /// Swapping the new mount into consumers.
    Repairing,
    /// Making the binds, or making them again.
    Binding,
    Running,
    /// Ending the daemon for a planned restart. Its mount stays.
    Replacing,
    Unbinding,
    Flushing,
    Unmounting,
    /// Waiting for the daemon to exit by itself.
    #[serde(rename = "Leaving")]
    AwaitingExit,
    /// Waiting after SIGTERM.
    Terminating,
    /// Killing what is left of the run, and removing its cgroup.
    Killing,
    /// Making sure that a dead mount covers the target.
    #[serde(rename = "Covering")]
    BlockingTarget,
    BackingOff,
    /// Running a service's `ExecStopPost`.
    #[serde(rename = "Concluding")]
    RunningStopPost,
    /// Removing the dead mount, its binds, the pins and the guard.
    #[serde(rename = "Releasing")]
    CleaningUp,
    Gone,
}

/// A unit's state as users see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Starting,
    Ready,
    Restarting,
    Stopping,
    Stuck,
    Failed,
    Exited,
    Drained,
    Stopped,
}

impl Phase {
    /// Whether this phase lies between a crash and the restarted mount's first answer.
    pub fn is_part_of_restart(self) -> bool {
        matches!(
            self,
            Self::Killing | Self::BlockingTarget | Self::BackingOff | Self::ClearingTarget | Self::Starting
        )
    }
}

impl State {
    /// The states that an existing unit can be in.
    pub const LISTED: [Self; 8] = {
        use State::*;
        [Starting, Ready, Restarting, Stopping, Stuck, Failed, Exited, Drained]
    };
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Health {
    #[default]
    Ok,
    Degraded(String),
    Unresponsive,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    pub run: u32,
    pub cause: Cause,
    pub was_ready: bool,
}

impl UnitStatus {
    pub fn state(&self, spec: &Spec) -> State {
        use Phase::*;
        match self.phase {
            _ if self.stuck.is_some() => State::Stuck,
            Gone => State::Stopped,
            Idle if self.wanted == Wanted::Drained => State::Drained,
            Idle if self.failed(spec) => State::Failed,
            Idle => State::Exited,
            Running => State::Ready,
            _ if self.wanted != Wanted::Up => State::Stopping,
            ClearingTarget | Starting | Repairing | Binding if !self.established => State::Starting,
            ClearingTarget | Starting | Repairing | Binding | BackingOff | Replacing => State::Restarting,
            Killing | BlockingTarget if self.will_restart(spec) => State::Restarting,
            Unbinding | Flushing | Unmounting | AwaitingExit | Terminating => State::Stopping,
            Killing | BlockingTarget | RunningStopPost | CleaningUp => State::Stopping,
        }
    }

    /// Whether the unit has ended by itself, and so gave up its name and its share of the budget.
    pub fn is_over(&self) -> bool {
        self.phase == Phase::Idle && self.wanted == Wanted::Up
    }

    pub fn is_at_rest(&self) -> bool {
        matches!(self.phase, Phase::Idle | Phase::Gone)
    }

    /// Whether the unit is stopping or stopped, and will not run again unless a caller asks.
    pub fn is_ending(&self, spec: &Spec) -> bool {
        self.wanted != Wanted::Up || self.run_has_ended() && !self.will_restart(spec)
    }

    /// How the latest run ended, if it has.
    pub fn cause(&self) -> Option<&Cause> {
        self.ending.as_ref().filter(|ending| ending.run == self.run).map(|ending| &ending.cause)
    }

    pub(super) fn run_has_ended(&self) -> bool {
        self.cause().is_some()
    }

    /// Whether the phase needs a run.
    pub fn needs_run(&self) -> bool {
        use Phase::*;
        matches!(
            self.phase,
            Starting
                | Repairing
                | Binding
                | Running
                | Replacing
                | Unbinding
                | Flushing
                | Unmounting
                | AwaitingExit
                | Terminating
        )
    }

    /// Whether the last run ended in failure. A daemon that exits with 0 while still mounted has failed.
    pub fn failed(&self, spec: &Spec) -> bool {
        self.ending.as_ref().is_some_and(|ending| match (&ending.cause, &spec.service) {
            (Cause::Unmounted, _) => spec.owns_target(),
            _ if spec.mounts() => true,
            (cause, Some(service)) => !service.is_success(cause),
            (cause, None) => *cause != Cause::Exited(0),
        })
    }

    /// How long to back off before the next run.
    pub fn restart_delay(&self, spec: &Spec) -> Duration {
        if self.is_paused() && self.failures <= 1 || self.is_replacement_due() {
            return Duration::ZERO;
        }
        if let Some(delay) = spec.service.as_ref().and_then(|service| service.restart_delay) {
            return delay;
        }
        let served = spec.mounts() && self.ending.as_ref().is_some_and(|ending| ending.was_ready);
        let is_urgent = served || self.wanted != Wanted::Up;
        let delay = FIRST_DELAY.saturating_mul(2_u32.saturating_pow(self.failures.saturating_sub(1)));
        delay.min(if is_urgent { MAX_DELAY_AFTER_SERVING } else { MAX_DELAY })
    }

    pub(super) fn will_restart(&self, spec: &Spec) -> bool {
        let is_due = match (&self.ending, &spec.service) {
            (Some(Ending { cause, .. }), Some(service)) if *cause != Cause::Unmounted => {
                service.restarts_after(cause, self.failed(spec))
            }
            _ => self.failed(spec),
        };
        let is_due = is_due && self.failures <= spec.max_restarts() || self.is_replacement_due();
        self.wanted == Wanted::Up && self.established && is_due
    }

    /// Whatever its policy, a unit gets a run for a planned restart, and one more to go back if that run fails.
    fn is_replacement_due(&self) -> bool {
        self.replaced_run.is_some_and(|replaced| self.run <= replaced.saturating_add(1))
    }

    /// Whether callers are waiting for the next run's mount.
    pub fn is_paused(&self) -> bool {
        self.stand_ins.iter().any(|stand_in| stand_in.is_waiting)
    }

    /// The longest pause. `None` if the end of the present run must fail its callers at once.
    pub fn pause_limit(&self, spec: &Spec) -> Option<Duration> {
        let limit = spec.restart.keep_open_files.or(self.replaced_run.and(Some(DEFAULT_PAUSE_LIMIT)));
        limit.filter(|_| self.wanted == Wanted::Up && spec.is_fuse())
    }

    /// Whether the run that has just ended gets a stand-in.
    pub fn pauses(&self, spec: &Spec) -> bool {
        self.pause_limit(spec).is_some() && self.mount.is_some() && self.served && self.will_restart(spec)
    }

    /// Whether no later run will serve the stand-ins, so that they must end. Their open files would also keep a mount
    /// busy after its flush.
    pub fn dismisses_stand_ins(&self) -> bool {
        self.wanted != Wanted::Up
            || matches!(self.phase, Phase::Idle | Phase::RunningStopPost | Phase::CleaningUp)
    }

    /// Whether a stop must bring the daemon back, so that it can upload what its consumers wrote.
    pub(super) fn restarts_to_flush(&self, spec: &Spec) -> bool {
        let is_unflushed = self.served && spec.flushes() && !self.flushed && self.forced.is_none();
        self.wanted != Wanted::Up && spec.has_restarts_to_flush() && is_unflushed && self.failed(spec)
    }
}
