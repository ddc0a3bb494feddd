//! The state machine: `(status, event) → (status, effects)`.
//!
//! A phase's step ends by reporting one event. Beginning a step cancels the previous step, so no event is ever stale.

use super::{
    Cause, Ending, Health, MountId, PauseReport, Phase, RepairReport, ResolvedBind, Spec, StandIn,
    UnitStatus, Wanted,
};
use std::path::PathBuf;
use std::time::Duration;

/// A run that stays ready for this long resets the failure count.
pub const STEADY_AFTER: Duration = Duration::from_secs(10);
const DAEMON_WAS_DOWN: &str = "the daemon was down, so the flush command could not run";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A caller requested the unit, and its target was just found to be bare.
    Created,
    /// A caller requested an idle unit again.
    Revived,
    /// The agent is back after it drained the unit for its own shutdown. No caller is waiting, so a failure is
    /// retried.
    Resumed,
    /// A caller requested a stop or a drain. `within` may shorten the unit's grace period.
    Stop {
        wanted: Wanted,
        within: Option<Duration>,
    },
    /// A new agent has loaded this status from a record.
    Adopted,
    /// A call has added or removed a bind.
    BindsChanged(Vec<ResolvedBind>),
    /// A caller requested a planned restart, and the daemon has been flushed.
    Replace,
    /// A stand-in has taken over the connection of the run that ended.
    Paused(StandIn),
    /// The stand-ins serve from the new mount.
    Unpaused(PauseReport),
    /// The stand-in of this run has gone, or never began. It comes with a report if that broke any caller.
    StandInGone {
        run: u32,
        report: Option<PauseReport>,
    },

    Done,
    /// The step failed or timed out, for this reason.
    Failed(String),
    /// The step is taking too long, but continues.
    Overdue(String),
    /// A stop has run out of time to restart the daemon for the flush.
    OutOfTime,
    /// The daemon that a stop was going to restart has nothing to upload.
    NothingPending,
    Ready(Option<MountId>),
    /// A service has mounted on `target`. The spec that comes with this event already has that target.
    Discovered {
        target: PathBuf,
        mount: MountId,
    },
    /// The program of a service has succeeded, and the service remains active.
    Remained(Cause),
    Rebound {
        binds: Vec<ResolvedBind>,
        failures: Vec<String>,
    },
    Repaired(RepairReport),
    Steady,
    Checked(Health),
    Ended(Cause),
    /// The run is gone. It leaves this mount, if it made one.
    Killed(Option<MountId>),
    TargetBlocked {
        mount: MountId,
        stranded: Vec<String>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Cancel the step under way, and begin this phase's.
    Begin(Phase),
    /// The stop must end within this time, unless it already has an earlier deadline.
    StopWithin(Duration),
    Announce(Notification),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notification {
    Starting,
    Ready,
    Ended,
    HealthChanged,
    Stopping,
    Stuck,
    Settled,
    Removed,
    PauseEnded,
}

pub fn next(status: &UnitStatus, spec: &Spec, event: Event) -> (UnitStatus, Vec<Effect>) {
    let mut transition = Transition { status: status.clone(), spec, effects: Vec::new() };
    transition.apply(event);
    (transition.status, transition.effects)
}

struct Transition<'a> {
    status: UnitStatus,
    spec: &'a Spec,
    effects: Vec<Effect>,
}

impl Transition<'_> {
    fn apply(&mut self, event: Event) {
        use {Event::*, Phase::*};
        let phase = self.status.phase;
        match (phase, event) {
            (Gone, _) => {}
            (_, Stop { wanted, within }) => self.stop(wanted, within),
            (_, BindsChanged(binds)) => self.status.binds = binds,
            (_, Paused(stand_in)) => {
                self.status.stand_ins.retain(|known| known.run != stand_in.run);
                self.status.stand_ins.push(stand_in);
            }
            (_, Unpaused(report)) => {
                self.status.stand_ins.iter_mut().for_each(|stand_in| stand_in.is_waiting = false);
                self.record_pause(report);
            }
            (_, StandInGone { run, report }) => {
                self.status.stand_ins.retain(|stand_in| stand_in.run != run);
                report.into_iter().for_each(|report| self.record_pause(report));
            }
            (Idle, Adopted) => self.effects.push(Effect::Begin(Idle)),
            (_, Adopted) => {
                // The grace period starts over, so that time without an agent is not taken from an upload.
                let is_stop_requested = self.status.wanted != Wanted::Up;
                if is_stop_requested
                    || matches!(phase, Unbinding | Flushing | Unmounting | AwaitingExit | Terminating)
                {
                    let grace =
                        if is_stop_requested { self.spec.grace() } else { self.spec.grace_when_unmounted() };
                    self.effects.push(Effect::StopWithin(grace));
                }
                self.enter(phase);
            }

            (Idle, Created) => self.begin_run(Starting),
            (Idle, event @ (Revived | Resumed)) => {
                self.status = UnitStatus {
                    wanted: Wanted::Up,
                    established: self.status.established && event == Resumed,
                    repair: if self.status.served { self.status.repair.take() } else { None },
                    failures: 0,
                    flushed: false,
                    forced: None,
                    replaced_run: None,
                    ..self.status.clone()
                };
                self.begin_run_again();
            }
            (BackingOff, Done) => self.begin_run_again(),
            (ClearingTarget, Done) => {
                self.status.mount = None;
                self.enter(Starting);
            }
            (Starting, Ready(mount)) => {
                self.status.mount = mount;
                if self.status.wanted != Wanted::Up {
                    // Consumers keep the dead mount, so that nothing is written after the flush.
                    self.unbind_or_flush();
                } else if self.status.served || self.status.run > 1 && self.spec.is_fuse() {
                    // After a drain, containers may still hold the old mount.
                    self.enter(Repairing);
                } else {
                    self.bind();
                }
            }
            (BackingOff, NothingPending) => {
                self.status.flushed = true;
                self.enter(CleaningUp);
            }
            (BackingOff | ClearingTarget | Starting, OutOfTime) => {
                self.mark_forced(format!("{DAEMON_WAS_DOWN}; it did not come back in the grace period"));
                self.enter(if phase == Starting { Terminating } else { CleaningUp });
            }
            (Starting | Running, Discovered { mount, .. }) => {
                self.status.mount = Some(mount);
                self.status.remained = None;
                self.become_ready();
            }
            (Starting | Running, Remained(cause)) => {
                self.status.remained = Some(cause);
                self.become_ready();
            }
            (Repairing, Repaired(mut report)) => {
                report.failures.append(&mut self.status.stranded);
                self.status.counters.failed_repairs += report.failed() as u64;
                self.status.repair =
                    (self.status.served || report != RepairReport::default()).then_some(report);
                self.bind();
            }
            (Running, Repaired(report)) => self.status.repair = Some(report),
            (Binding, Rebound { binds, failures }) => {
                self.status.binds = binds;
                if failures.is_empty() {
                    self.become_ready();
                } else if self.status.run > 1 {
                    // One pod's bind must not keep the mount from the others.
                    self.status.counters.failed_repairs += failures.len() as u64;
                    self.status.repair.get_or_insert_default().failures.extend(failures);
                    self.become_ready();
                } else {
                    self.record_ending(Cause::NotStarted(failures.join("; ")));
                    self.enter(Killing);
                }
            }

            (Running, Steady) => self.status.failures = 0,
            (Running, Checked(health)) => self.set_health(health),
            (Running, Ended(Cause::Unmounted)) if !self.spec.owns_target() => {
                self.record_ending(Cause::Unmounted);
                if self.spec.flushes() {
                    self.mark_forced(
                        "it was unmounted from outside, so the flush command could not run".to_owned(),
                    );
                }
                self.effects.push(Effect::StopWithin(self.spec.grace_when_unmounted()));
                self.enter(if self.status.binds.is_empty() { AwaitingExit } else { Unbinding });
            }
            (Running, Replace) => {
                self.status.replaced_run = Some(self.status.run);
                self.enter(Replacing);
            }
            (Replacing, Failed(_)) => {
                self.status.replaced_run = None;
                if self.status.wanted == Wanted::Up { self.enter(Running) } else { self.unbind_or_flush() }
            }
            // No failure is counted or announced.
            (Replacing, event @ (Done | Ended(_))) => {
                self.status.counters.forced_stops += u64::from(event != Done);
                self.status.ending =
                    Some(Ending { run: self.status.run, cause: Cause::Replaced, was_ready: true });
                self.enter(Killing);
            }
            (ClearingTarget | Starting | Repairing | Binding | Running, Ended(cause)) => {
                self.record_ending(cause);
                self.enter(Killing);
            }
            (BlockingTarget | BackingOff, Ended(cause)) => {
                self.record_ending(cause);
                self.enter(CleaningUp);
            }

            // The dead mount of a failed unit was removed, which changes nothing about why it failed.
            (Idle, Ended(_)) => self.enter(CleaningUp),

            // If a bind is still there, the daemon will not exit, and `CleaningUp` tries again.
            (Unbinding, Done | Failed(_)) if self.status.run_has_ended() => self.enter(AwaitingExit),
            (Unbinding, Done | Failed(_)) => self.flush(),
            (Flushing, Done) => {
                self.status.flushed = true;
                self.unmount_or_terminate();
            }
            (Flushing, Failed(why)) => {
                self.mark_forced(format!("the flush command {why}"));
                self.unmount_or_terminate();
            }
            (Flushing, Ended(cause)) => {
                let why = format!("the flush command was cut short, because the daemon {cause}");
                self.record_ending(cause);
                if self.status.restarts_to_flush(self.spec) {
                    self.enter(Killing);
                } else {
                    self.mark_forced(why);
                    self.unmount_or_terminate();
                }
            }
            (Unmounting, Done) => self.enter(AwaitingExit),
            (Unmounting, Failed(why)) => {
                if self.status.flushed {
                    self.mark_forced(why);
                }
                self.enter(AwaitingExit);
            }
            // A daemon that unmounts first and reports its failure late.
            (AwaitingExit, Ended(cause)) if cause.is_error_exit() && self.may_have_unmounted_itself() => {
                self.status.forced = None;
                self.status.failures = self.status.failures.saturating_sub(1);
                self.status.binds.iter_mut().for_each(|bind| bind.mount = None);
                self.record_ending(cause);
                self.enter(Killing);
            }
            (AwaitingExit, Ended(cause)) => {
                if cause.is_crash() {
                    self.mark_forced(format!("the daemon {cause}"));
                }
                self.enter(Killing);
            }
            (AwaitingExit, Failed(why)) => {
                self.mark_forced(why);
                self.enter(Terminating);
            }
            (Terminating, Ended(_)) => self.enter(Killing),
            (Terminating, Failed(why)) => {
                if self.status.established {
                    self.mark_forced(why);
                }
                self.enter(Killing);
            }

            (Killing, Killed(mount)) => {
                self.status.mount = mount;
                let otherwise = if self.status.will_restart(self.spec) { BackingOff } else { CleaningUp };
                self.advance(if self.must_block_target() { BlockingTarget } else { otherwise });
            }
            (BlockingTarget, TargetBlocked { mount, stranded }) => {
                self.status.mount = Some(mount);
                self.status.stranded.retain(|known| !stranded.contains(known));
                self.status.stranded.extend(stranded);
                let restarts =
                    self.status.will_restart(self.spec) || self.status.restarts_to_flush(self.spec);
                self.advance(if restarts { BackingOff } else { Idle });
            }
            (RunningStopPost, Done | Failed(_)) => {
                self.status.stop_post_done = true;
                self.advance(if self.must_block_target() { Idle } else { CleaningUp });
            }
            (CleaningUp, Done) => {
                self.status.mount = None;
                self.status.served = false;
                self.status.stranded = Vec::new();
                // Keep the binds of a stopped unit: undoing a drain recreates them, and the unit's last event lists
                // them.
                self.status.binds.retain(|_| self.status.wanted != Wanted::Up);
                self.status.binds.iter_mut().for_each(|bind| bind.mount = None);
                self.advance(if self.status.wanted == Wanted::Removed { Gone } else { Idle });
            }
            (Killing | BlockingTarget | RunningStopPost | CleaningUp, Overdue(why)) => self.mark_stuck(why),
            (Killing | BlockingTarget | CleaningUp, Failed(why)) => {
                self.mark_stuck(why);
                self.enter(phase);
            }

            // A failure of the agent says nothing about the daemon, so the step begins again.
            (Idle | BackingOff | ClearingTarget | Starting | Repairing | Binding | Running, Failed(why)) => {
                if phase == Running {
                    self.set_health(Health::Degraded(format!("it cannot be watched: {why}")));
                }
                self.effects.push(Effect::Begin(phase));
            }

            // Spelled out, so that a new event cannot be ignored by accident.
            (_, Created | Revived | Done | Overdue(_) | Ready(_) | Repaired(_) | Rebound { .. }) => {}
            (_, Resumed | Steady | Checked(_) | Ended(_) | Killed(_) | TargetBlocked { .. }) => {}
            (_, Discovered { .. } | Remained(_) | OutOfTime | NothingPending | Replace) => {}
        }
    }

    fn stop(&mut self, wanted: Wanted, within: Option<Duration>) {
        use Phase::*;
        let phase = self.status.phase;
        let was_wanted = self.status.wanted;
        // Undoing a drain must not start a unit that had already ended.
        if wanted == Wanted::Drained && was_wanted == Wanted::Up && self.status.is_ending(self.spec) {
            self.status.served = false;
        } else if was_wanted != Wanted::Removed {
            self.status.wanted = wanted;
        }
        if was_wanted == Wanted::Up && self.status.wanted != Wanted::Up {
            self.announce(Notification::Stopping);
            let daemon_is_down = (phase.is_part_of_restart() || matches!(phase, RunningStopPost | Idle))
                && self.status.failed(self.spec);
            let is_flush_lost = self.spec.flushes() && !self.status.restarts_to_flush(self.spec);
            if daemon_is_down && self.status.served && is_flush_lost {
                self.mark_forced(DAEMON_WAS_DOWN.to_owned());
            }
        }
        let grace = self.spec.grace();
        self.effects.push(Effect::StopWithin(within.map_or(grace, |within| within.min(grace))));
        match phase {
            Repairing | Binding | Running => self.unbind_or_flush(),
            // Reset the back-off, because the stop has little time.
            Idle | BackingOff if was_wanted == Wanted::Up && self.status.restarts_to_flush(self.spec) => {
                self.status.failures = 0;
                self.enter(BackingOff);
            }
            _ if self.status.restarts_to_flush(self.spec) => {}
            // The daemon has been flushed and signalled, and the step has a deadline of its own.
            Replacing => {
                if self.spec.flushes() && !self.spec.has_restarts_to_flush() {
                    self.mark_forced(
                        "the daemon was being replaced, so the flush command could not run again".to_owned(),
                    );
                }
            }
            Starting => {
                if self.status.served {
                    self.mark_forced("the daemon was signalled while it was restarting".to_owned());
                }
                self.enter(Terminating);
            }
            ClearingTarget | BlockingTarget | BackingOff => self.advance(CleaningUp),
            Idle if self.status.mount.is_some() => self.enter(CleaningUp),
            // A drained unit still has the pins that undoing the drain would need.
            Idle if self.status.wanted == Wanted::Removed && was_wanted == Wanted::Drained => {
                self.enter(CleaningUp)
            }
            Idle if self.status.wanted == Wanted::Removed => self.enter(Gone),
            Idle | Unbinding | Flushing | Unmounting | AwaitingExit | Terminating => {}
            Killing | RunningStopPost | CleaningUp | Gone => {}
        }
    }

    /// Never true for a service: its caller is expected to unmount, and its daemon may keep serving for days.
    fn may_have_unmounted_itself(&self) -> bool {
        let is_wanted = self.status.wanted == Wanted::Up && self.status.served;
        is_wanted && self.status.cause() == Some(&Cause::Unmounted) && !self.spec.caller_may_unmount()
    }

    fn set_health(&mut self, health: Health) {
        if std::mem::replace(&mut self.status.health, health) != self.status.health {
            self.announce(Notification::HealthChanged);
        }
    }

    fn must_block_target(&self) -> bool {
        self.status.wanted == Wanted::Up && self.status.served && self.status.failed(self.spec)
            || self.status.restarts_to_flush(self.spec)
    }

    fn begin_run(&mut self, phase: Phase) {
        self.status.run = self.status.run.saturating_add(1);
        self.status.remained = None;
        self.status.stop_post_done = false;
        self.announce(Notification::Starting);
        self.enter(phase);
    }

    fn begin_run_again(&mut self) {
        self.begin_run(if self.spec.mounts() { Phase::ClearingTarget } else { Phase::Starting });
    }

    fn bind(&mut self) {
        if self.status.binds.is_empty() { self.become_ready() } else { self.enter(Phase::Binding) }
    }

    fn become_ready(&mut self) {
        self.status.established = true;
        self.status.served = self.spec.mounts();
        self.status.health = Health::Ok;
        self.status.replaced_run = None;
        self.announce(Notification::Ready);
        self.enter(Phase::Running);
    }

    fn record_ending(&mut self, cause: Cause) {
        let needed_flush = self.status.restarts_to_flush(self.spec);
        self.status.counters.oom_kills += u64::from(cause == Cause::Oom);
        self.status.ending =
            Some(Ending { run: self.status.run, cause, was_ready: self.status.phase == Phase::Running });
        self.status.failures = self.status.failures.saturating_add(1);
        self.status.stuck = None;
        if needed_flush && !self.status.restarts_to_flush(self.spec) {
            self.mark_forced(DAEMON_WAS_DOWN.to_owned());
        }
        self.announce(Notification::Ended);
    }

    fn record_pause(&mut self, report: PauseReport) {
        let counters = &mut self.status.counters;
        counters.pauses += 1;
        counters.paused = counters.paused.saturating_add(report.length);
        counters.kept_files += u64::from(report.kept);
        counters.broken_files += u64::from(report.broken);
        self.status.last_pause =
            Some(PauseReport { is_planned: self.status.replaced_run.is_some(), ..report });
        self.announce(Notification::PauseEnded);
    }

    fn unbind_or_flush(&mut self) {
        if self.status.binds.is_empty() { self.flush() } else { self.enter(Phase::Unbinding) }
    }

    fn flush(&mut self) {
        if self.spec.flushes() { self.enter(Phase::Flushing) } else { self.unmount_or_terminate() }
    }

    fn mark_stuck(&mut self, why: String) {
        if self.status.stuck.replace(why).is_none() {
            self.announce(Notification::Stuck);
        }
    }

    fn unmount_or_terminate(&mut self) {
        self.enter(if self.spec.mounts() { Phase::Unmounting } else { Phase::Terminating });
    }

    /// Marks the stop as forced. Only the first reason is kept.
    fn mark_forced(&mut self, why: String) {
        self.status.counters.forced_stops += u64::from(self.status.forced.is_none());
        self.status.forced.get_or_insert(why);
    }

    /// Leaves a phase that may have been stuck.
    fn advance(&mut self, phase: Phase) {
        self.status.stuck = None;
        self.enter(phase);
    }

    fn enter(&mut self, phase: Phase) {
        let has_stop_post_left = !self.status.stop_post_done && !self.spec.stop_post().is_empty();
        let ends = matches!(phase, Phase::CleaningUp | Phase::Idle);
        let phase = if ends && has_stop_post_left { Phase::RunningStopPost } else { phase };
        self.status.phase = phase;
        if phase == Phase::Running || phase == Phase::Idle && self.status.wanted != Wanted::Up {
            // Release 0.1.0 cannot read this cause, and may have to take the unit back.
            self.status.ending.take_if(|ending| ending.cause == Cause::Replaced);
        }
        self.effects.push(Effect::Begin(phase));
        match phase {
            Phase::Idle => self.announce(Notification::Settled),
            Phase::Gone => self.announce(Notification::Removed),
            _ => {}
        }
    }

    fn announce(&mut self, notification: Notification) {
        self.effects.push(Effect::Announce(notification));
    }
}
