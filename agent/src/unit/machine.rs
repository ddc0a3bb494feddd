//! The state machine: `(life, event) → (life, effects)`.
//!
//! A phase's step ends by reporting one event. Beginning a step cancels the one before it, so no
//! report is ever stale.

use super::{Bound, Cause, Ending, Health, Life, MountId, Phase, RepairReport, Spec, Wanted};
use std::path::PathBuf;
use std::time::Duration;

/// A run that stays ready for this long wipes out the failures before it.
pub const STEADY_AFTER: Duration = Duration::from_secs(10);
const FIRST_DELAY: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(30);
/// A mount that did answer is likely to answer again, and its consumers are waiting.
const MAX_DELAY_AFTER_SERVING: Duration = Duration::from_secs(2);
const DAEMON_WAS_DOWN: &str = "the daemon was down, so the flush command could not run";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// Someone asked for the unit, whose target was just found to be bare.
    Created,
    /// Someone asked again for a unit at rest.
    Revived,
    /// The agent that drained the unit for its own sake is back. No caller waits, so a failure is retried.
    Resumed,
    /// Someone asked for a stop or a drain, perhaps with less than the unit's own grace.
    Stop {
        wanted: Wanted,
        within: Option<Duration>,
    },
    /// A new agent read this life from a record.
    Adopted,
    /// A call has added or removed a bind.
    BindsChanged(Vec<Bound>),

    Done,
    /// The step could not be done, or not in time, for this reason.
    Failed(String),
    /// The step is taking too long, and goes on.
    Overdue(String),
    /// A stop has run out of time to bring its daemon back.
    OutOfTime,
    /// The daemon that a stop was to bring back has nothing to upload.
    NothingPending,
    Ready(Option<MountId>),
    /// A service has mounted there. The spec that comes with this event has that target.
    Discovered {
        target: PathBuf,
        mount: MountId,
    },
    /// The program of a service has succeeded, and the service remains active.
    Remained(Cause),
    Rebound {
        binds: Vec<Bound>,
        failures: Vec<String>,
    },
    Repaired(RepairReport),
    Steady,
    Checked(Health),
    Ended(Cause),
    /// The run is gone. It leaves this mount, if it made one.
    Killed(Option<MountId>),
    Covered {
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
    Announce(News),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    Starting,
    Ready,
    Ended,
    HealthChanged,
    Stopping,
    Stuck,
    Settled,
    Removed,
}

impl Life {
    pub fn next(&self, spec: &Spec, event: Event) -> (Life, Vec<Effect>) {
        let mut change = Change { life: self.clone(), spec, effects: Vec::new() };
        change.apply(event);
        (change.life, change.effects)
    }

    /// How long to back off before the next run.
    pub fn restart_delay(&self, spec: &Spec) -> Duration {
        if let Some(delay) = spec.service.as_ref().and_then(|service| service.restart_delay) {
            return delay;
        }
        let served = spec.mounts() && self.ending.as_ref().is_some_and(|ending| ending.was_ready);
        let is_urgent = served || self.wanted != Wanted::Up;
        let delay = FIRST_DELAY.saturating_mul(2_u32.saturating_pow(self.failures.saturating_sub(1)));
        delay.min(if is_urgent { MAX_DELAY_AFTER_SERVING } else { MAX_DELAY })
    }
}

struct Change<'a> {
    life: Life,
    spec: &'a Spec,
    effects: Vec<Effect>,
}

impl Change<'_> {
    fn apply(&mut self, event: Event) {
        use {Event::*, Phase::*};
        let phase = self.life.phase;
        match (phase, event) {
            (Gone, _) => {}
            (_, Stop { wanted, within }) => self.stop(wanted, within),
            (_, BindsChanged(binds)) => self.life.binds = binds,
            (Idle, Adopted) => self.effects.push(Effect::Begin(Idle)),
            (_, Adopted) => {
                // The clock starts over: time that no agent used must not be taken from an upload.
                let is_asked = self.life.wanted != Wanted::Up;
                if is_asked || matches!(phase, Unbinding | Flushing | Unmounting | Leaving | Terminating) {
                    let grace = if is_asked { self.spec.grace() } else { self.spec.grace_when_unmounted() };
                    self.effects.push(Effect::StopWithin(grace));
                }
                self.enter(phase);
            }

            (Idle, Created) => self.begin_run(Starting),
            (Idle, event @ (Revived | Resumed)) => {
                self.life = Life {
                    wanted: Wanted::Up,
                    established: self.life.established && event == Resumed,
                    repair: self.life.repair.take().filter(|_| self.life.served),
                    failures: 0,
                    flushed: false,
                    forced: None,
                    ..self.life.clone()
                };
                self.begin_run_again();
            }
            (BackingOff, Done) => self.begin_run_again(),
            (Uncovering, Done) => {
                self.life.mount = None;
                self.enter(Starting);
            }
            (Starting, Ready(mount)) => {
                self.life.mount = mount;
                if self.life.wanted != Wanted::Up {
                    // Consumers keep the dead mount, so that nothing is written after the flush.
                    self.unbind_or_flush();
                } else if self.life.served || self.life.run > 1 && self.spec.is_fuse() {
                    // After a drain, containers may still hold the mount that it ended.
                    self.enter(Repairing);
                } else {
                    self.bind();
                }
            }
            (BackingOff, NothingPending) => {
                self.life.flushed = true;
                self.enter(Releasing);
            }
            (BackingOff | Uncovering | Starting, OutOfTime) => {
                self.force(format!("{DAEMON_WAS_DOWN}; it did not come back in the grace period"));
                self.enter(if phase == Starting { Terminating } else { Releasing });
            }
            (Starting | Running, Discovered { mount, .. }) => {
                (self.life.mount, self.life.remained) = (Some(mount), None);
                self.become_ready();
            }
            (Starting | Running, Remained(cause)) => {
                self.life.remained = Some(cause);
                self.become_ready();
            }
            (Repairing, Repaired(mut report)) => {
                report.failures.append(&mut self.life.stranded);
                self.life.tally.failed_repairs += report.failed() as u64;
                self.life.repair = (self.life.served || report != RepairReport::default()).then_some(report);
                self.bind();
            }
            (Running, Repaired(report)) => self.life.repair = Some(report),
            (Binding, Rebound { binds, failures }) => {
                self.life.binds = binds;
                if failures.is_empty() {
                    self.become_ready();
                } else if self.life.run > 1 {
                    // One pod's bind must not keep the mount from the others.
                    self.life.tally.failed_repairs += failures.len() as u64;
                    self.life.repair.get_or_insert_default().failures.extend(failures);
                    self.become_ready();
                } else {
                    self.note_ending(Cause::NotStarted(failures.join("; ")));
                    self.enter(Killing);
                }
            }

            (Running, Steady) => self.life.failures = 0,
            (Running, Checked(health)) => self.set_health(health),
            (Running, Ended(Cause::Unmounted)) if !self.spec.owns_target() => {
                self.note_ending(Cause::Unmounted);
                if self.spec.flushes() {
                    self.force(
                        "it was unmounted from outside, so the flush command could not run".to_owned(),
                    );
                }
                self.effects.push(Effect::StopWithin(self.spec.grace_when_unmounted()));
                self.enter(if self.life.binds.is_empty() { Leaving } else { Unbinding });
            }
            (Uncovering | Starting | Running, Ended(cause)) => {
                self.note_ending(cause);
                self.enter(Killing);
            }
            (Covering | BackingOff, Ended(cause)) => {
                self.note_ending(cause);
                self.enter(Releasing);
            }

            // The dead mount of a failed unit was removed, which changes nothing about why it failed.
            (Idle, Ended(_)) => self.enter(Releasing),

            // If a bind is still there, the daemon will not leave, and Releasing tries again.
            (Unbinding, Done | Failed(_)) if self.life.run_has_ended() => self.enter(Leaving),
            (Unbinding, Done | Failed(_)) => self.flush(),
            (Flushing, Done) => {
                self.life.flushed = true;
                self.unmount_or_terminate();
            }
            (Flushing, Failed(why)) => {
                self.force(format!("the flush command {why}"));
                self.unmount_or_terminate();
            }
            (Flushing, Ended(cause)) => {
                let why = format!("the flush command was cut short, because the daemon {cause}");
                self.note_ending(cause);
                if self.life.restarts_to_flush(self.spec) {
                    self.enter(Killing);
                } else {
                    self.force(why);
                    self.unmount_or_terminate();
                }
            }
            (Unmounting, Done) => self.enter(Leaving),
            (Unmounting, Failed(why)) => {
                if self.life.flushed {
                    self.force(why);
                }
                self.enter(Leaving);
            }
            // A daemon that unmounts first and reports its failure late.
            (Leaving, Ended(cause)) if cause.is_error_exit() && self.may_have_unmounted_itself() => {
                (self.life.forced, self.life.failures) = (None, self.life.failures.saturating_sub(1));
                self.life.binds.iter_mut().for_each(|bound| bound.mount = None);
                self.note_ending(cause);
                self.enter(Killing);
            }
            (Leaving, Ended(cause)) => {
                if cause.is_crash() {
                    self.force(format!("the daemon {cause}"));
                }
                self.enter(Killing);
            }
            (Leaving, Failed(why)) => {
                self.force(why);
                self.enter(Terminating);
            }
            (Terminating, Ended(_)) => self.enter(Killing),
            (Terminating, Failed(why)) => {
                if self.life.established {
                    self.force(why);
                }
                self.enter(Killing);
            }

            (Killing, Killed(mount)) => {
                self.life.mount = mount;
                let otherwise = if self.life.will_restart(self.spec) { BackingOff } else { Releasing };
                self.advance(if self.needs_cover() { Covering } else { otherwise });
            }
            (Covering, Covered { mount, stranded }) => {
                self.life.mount = Some(mount);
                self.life.stranded.retain(|known| !stranded.contains(known));
                self.life.stranded.extend(stranded);
                let restarts = self.life.will_restart(self.spec) || self.life.restarts_to_flush(self.spec);
                self.advance(if restarts { BackingOff } else { Idle });
            }
            (Concluding, Done | Failed(_)) => {
                self.life.concluded = true;
                self.advance(if self.needs_cover() { Idle } else { Releasing });
            }
            (Releasing, Done) => {
                (self.life.mount, self.life.served, self.life.stranded) = (None, false, Vec::new());
                // Undoing a drain makes them again, and the last event of a unit shows what it had.
                self.life.binds.retain(|_| self.life.wanted != Wanted::Up);
                self.life.binds.iter_mut().for_each(|bound| bound.mount = None);
                self.advance(if self.life.wanted == Wanted::Removed { Gone } else { Idle });
            }
            (Killing | Covering | Concluding | Releasing, Overdue(why)) => self.stick(why),
            (Killing | Covering | Releasing, Failed(why)) => {
                self.stick(why);
                self.enter(phase);
            }

            // The agent's own trouble is no verdict on the daemon, so the step is begun again.
            (Idle | BackingOff | Uncovering | Starting | Repairing | Binding | Running, Failed(why)) => {
                if phase == Running {
                    self.set_health(Health::Degraded(format!("it cannot be watched: {why}")));
                }
                self.effects.push(Effect::Begin(phase));
            }

            // Spelled out, so that a new event cannot be ignored by accident.
            (_, Created | Revived | Done | Overdue(_) | Ready(_) | Repaired(_) | Rebound { .. }) => {}
            (_, Resumed | Steady | Checked(_) | Ended(_) | Killed(_) | Covered { .. }) => {}
            (_, Discovered { .. } | Remained(_) | OutOfTime | NothingPending) => {}
        }
    }

    fn stop(&mut self, wanted: Wanted, within: Option<Duration>) {
        use Phase::*;
        let (phase, was_wanted) = (self.life.phase, self.life.wanted);
        // Undoing a drain must not start a unit that had already ended.
        if wanted == Wanted::Drained && was_wanted == Wanted::Up && self.life.is_ending(self.spec) {
            self.life.served = false;
        } else if was_wanted != Wanted::Removed {
            self.life.wanted = wanted;
        }
        if was_wanted == Wanted::Up && self.life.wanted != Wanted::Up {
            self.announce(News::Stopping);
            let daemon_is_down =
                (phase.is_of_restart() || matches!(phase, Concluding | Idle)) && self.life.failed(self.spec);
            let is_flush_lost = self.spec.flushes() && !self.life.restarts_to_flush(self.spec);
            if daemon_is_down && self.life.served && is_flush_lost {
                self.force(DAEMON_WAS_DOWN.to_owned());
            }
        }
        let grace = self.spec.grace();
        self.effects.push(Effect::StopWithin(within.map_or(grace, |within| within.min(grace))));
        match phase {
            Repairing | Binding | Running => self.unbind_or_flush(),
            // The back-off begins anew and short, since the stop has little time.
            Idle | BackingOff if was_wanted == Wanted::Up && self.life.restarts_to_flush(self.spec) => {
                self.life.failures = 0;
                self.enter(BackingOff);
            }
            _ if self.life.restarts_to_flush(self.spec) => {}
            Starting => {
                if self.life.served {
                    self.force("the daemon was signalled while it was restarting".to_owned());
                }
                self.enter(Terminating);
            }
            Uncovering | Covering | BackingOff => self.advance(Releasing),
            Idle if self.life.mount.is_some() => self.enter(Releasing),
            // A drain keeps the pins that its undoing needs.
            Idle if self.life.wanted == Wanted::Removed && was_wanted == Wanted::Drained => {
                self.enter(Releasing)
            }
            Idle if self.life.wanted == Wanted::Removed => self.enter(Gone),
            Idle | Unbinding | Flushing | Unmounting | Leaving | Terminating => {}
            Killing | Concluding | Releasing | Gone => {}
        }
    }

    /// A service's caller is known to unmount, and its daemon may then serve on for days.
    fn may_have_unmounted_itself(&self) -> bool {
        let is_wanted = self.life.wanted == Wanted::Up && self.life.served;
        is_wanted && self.life.cause() == Some(&Cause::Unmounted) && !self.spec.is_service()
    }

    fn set_health(&mut self, health: Health) {
        if std::mem::replace(&mut self.life.health, health) != self.life.health {
            self.announce(News::HealthChanged);
        }
    }

    fn needs_cover(&self) -> bool {
        self.life.wanted == Wanted::Up && self.life.served && self.life.failed(self.spec)
            || self.life.restarts_to_flush(self.spec)
    }

    fn begin_run(&mut self, phase: Phase) {
        self.life.run = self.life.run.saturating_add(1);
        (self.life.remained, self.life.concluded) = (None, false);
        self.announce(News::Starting);
        self.enter(phase);
    }

    fn begin_run_again(&mut self) {
        self.begin_run(if self.spec.mounts() { Phase::Uncovering } else { Phase::Starting });
    }

    fn bind(&mut self) {
        if self.life.binds.is_empty() { self.become_ready() } else { self.enter(Phase::Binding) }
    }

    fn become_ready(&mut self) {
        (self.life.established, self.life.served, self.life.health) = (true, self.spec.mounts(), Health::Ok);
        self.announce(News::Ready);
        self.enter(Phase::Running);
    }

    fn note_ending(&mut self, cause: Cause) {
        let was_to_flush = self.life.restarts_to_flush(self.spec);
        self.life.tally.oom_kills += u64::from(cause == Cause::Oom);
        self.life.ending =
            Some(Ending { run: self.life.run, cause, was_ready: self.life.phase == Phase::Running });
        self.life.failures = self.life.failures.saturating_add(1);
        self.life.stuck = None;
        if was_to_flush && !self.life.restarts_to_flush(self.spec) {
            self.force(DAEMON_WAS_DOWN.to_owned());
        }
        self.announce(News::Ended);
    }

    fn unbind_or_flush(&mut self) {
        if self.life.binds.is_empty() { self.flush() } else { self.enter(Phase::Unbinding) }
    }

    fn flush(&mut self) {
        if self.spec.flushes() { self.enter(Phase::Flushing) } else { self.unmount_or_terminate() }
    }

    fn stick(&mut self, why: String) {
        if self.life.stuck.replace(why).is_none() {
            self.announce(News::Stuck);
        }
    }

    fn unmount_or_terminate(&mut self) {
        self.enter(if self.spec.mounts() { Phase::Unmounting } else { Phase::Terminating });
    }

    /// The first reason is the one that matters.
    fn force(&mut self, why: String) {
        self.life.tally.forced_stops += u64::from(self.life.forced.is_none());
        self.life.forced.get_or_insert(why);
    }

    /// Leaves a phase that may have been stuck.
    fn advance(&mut self, phase: Phase) {
        self.life.stuck = None;
        self.enter(phase);
    }

    fn enter(&mut self, phase: Phase) {
        let has_epilogue_left = !self.life.concluded && !self.spec.epilogue().is_empty();
        let ends = matches!(phase, Phase::Releasing | Phase::Idle);
        let phase = if ends && has_epilogue_left { Phase::Concluding } else { phase };
        self.life.phase = phase;
        self.effects.push(Effect::Begin(phase));
        match phase {
            Phase::Idle => self.announce(News::Settled),
            Phase::Gone => self.announce(News::Removed),
            _ => {}
        }
    }

    fn announce(&mut self, news: News) {
        self.effects.push(Effect::Announce(news));
    }
}
