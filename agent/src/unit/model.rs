//! A seeded property test of the state machine. Random requests, faults and deaths of the agent are
//! played against a simulated kernel, which checks each step, and a simple model says where the unit
//! must come to rest. `MOUNTWARDEN_SEED` picks other sequences.

use super::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const MOUNT: MountId = MountId { id: 1, device: 1, unique: None };
const MAX_RESTARTS: u32 = 3;
const RETRIED_PHASES: [Phase; 7] = {
    use Phase::*;
    [Idle, BackingOff, ClearingTarget, Starting, Repairing, Binding, Running]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Process,
    /// On a target that the agent chose.
    Daemon,
    DaemonOnPath,
    KernelMount,
    Sidecar,
    Service,
    /// A service whose program exits, and which remains active.
    Oneshot,
    /// A service that is found to have mounted.
    ServiceWithMount,
}

const KINDS: [Kind; 10] = {
    use Kind::*;
    [
        Process,
        Daemon,
        Daemon,
        DaemonOnPath,
        DaemonOnPath,
        KernelMount,
        Sidecar,
        Service,
        Oneshot,
        ServiceWithMount,
    ]
};

#[derive(Clone, Debug)]
enum Operation {
    Start,
    Stop,
    Drain,
    Crash(Cause),
    /// The agent that drained the unit is back.
    Resume,
    Unmount,
    /// The daemon unmounts, and exits with an error only after the agent has given up on it.
    FailsLate,
    Bind,
    StaysUp,
    /// Whether runs fail before they are ready, from now on.
    Breaks(bool),
    /// Whether the daemon ignores the unmount and SIGTERM, from now on.
    Hangs(bool),
    Step,
    /// The daemon dies under the flush command, if that is running.
    CrashInFlush,
    /// A planned restart.
    Replace,
    /// A stand-in's last file is closed, its deadline passes, or it is killed.
    StandInEnds,
    /// The keeper's copies are lost, and taken again only once the unit runs.
    KeeperIsKilled,
    /// A clean-up fails once.
    CleanUpFails,
    /// Any other step fails once, because of the agent and not the daemon.
    StepFails,
    /// Either before the present step has done its work, or after that and before its report.
    AgentIsKilled {
        after_work: bool,
    },
}

fn operation() -> impl Strategy<Value = Operation> {
    use Operation::*;
    let causes = [Cause::Exited(0), Cause::Exited(1), Cause::Signalled(9), Cause::Oom, Cause::Unknown];
    prop_oneof![
        4 => Just(Start),
        2 => prop::sample::select(vec![Stop, Drain, Resume, Unmount, FailsLate, StepFails]),
        3 => prop::sample::select(causes.to_vec()).prop_map(Crash),
        1 => prop::sample::select(vec![Bind, Bind, StaysUp, CleanUpFails, Breaks(true), Breaks(false), Hangs(true), Hangs(false)]),
        2 => prop::sample::select(vec![Replace, Replace, StandInEnds, KeeperIsKilled]),
        6 => Just(Step),
        2 => Just(CrashInFlush),
        3 => any::<bool>().prop_map(|after_work| AgentIsKilled { after_work }),
    ]
}

/// What the kernel would show.
#[derive(Debug, Default)]
struct FakeKernel {
    daemon: bool,
    mounted: bool,
    bound: bool,
    guarded: bool,
    flushed: bool,
    /// Whether containers were given the mount, and whether they hold a dead one.
    consumers: bool,
    consumers_broken: bool,
    /// Whether a daemon that had served was stopped by force.
    cut_short: bool,
    /// Whether consumers have had the mount since the last flush.
    unflushed: bool,
    /// Whether a run has begun since the service's `ExecStopPost` last ran.
    owes_stop_post: bool,
    /// Whether the keeper has a copy of the daemon's connection.
    kept: bool,
    /// The runs whose stand-ins are alive, and whether their callers wait.
    stand_ins: std::collections::BTreeMap<u32, bool>,
    breaks: bool,
    hangs: bool,
}

struct Agent {
    kind: Kind,
    spec: Spec,
    status: UnitStatus,
    step: Option<Phase>,
    has_deadline: bool,
    kernel: FakeKernel,
}

impl Agent {
    fn apply(&mut self, event: Event) {
        if let Event::Discovered { target, .. } = &event {
            self.spec.target = Target::Path { path: target.clone(), create: false };
        }
        let (status, effects) = crate::unit::machine::next(&self.status, &self.spec, event);
        assert!(status.run >= self.status.run);
        self.status = status;
        for effect in effects {
            match effect {
                Effect::Begin(phase) => self.step = Some(phase),
                Effect::StopWithin(_) => self.has_deadline = true,
                Effect::Announce(Notification::Ready) => {
                    assert!(self.kernel.daemon && self.kernel.mounted == self.spec.mounts())
                }
                Effect::Announce(Notification::Starting) => {
                    self.kernel.owes_stop_post = self.spec.is_service()
                }
                Effect::Announce(_) => {}
            }
        }
        assert_eq!(self.step.unwrap_or(Phase::Idle), self.status.phase, "the step is not the phase's");
        let is_ending = self.status.wanted != Wanted::Up || !self.kernel.consumers;
        assert!(
            self.kernel.mounted || self.kernel.guarded || is_ending,
            "the bare directory is open to writes"
        );
    }

    /// The part of each step that the module `phases::pause` does.
    fn work_on_pauses(&mut self) {
        let (run, phase) = (self.status.run, self.status.phase);
        if self.status.dismisses_stand_ins() {
            self.kernel.kept &= self.status.wanted == Wanted::Up;
            while self.end_a_stand_in() {}
        }
        let may_keep = self.status.pause_limit(&self.spec).is_some();
        match phase {
            Phase::Running | Phase::Repairing => {
                self.kernel.kept = may_keep && self.spec.restart.keep_open_files.is_some()
            }
            Phase::Replacing => self.kernel.kept = may_keep,
            Phase::Killing if std::mem::take(&mut self.kernel.kept) && self.status.pauses(&self.spec) => {
                self.kernel.stand_ins.insert(run, true);
                self.apply(Event::Paused(StandIn {
                    run,
                    mount: MOUNT,
                    began: std::time::UNIX_EPOCH,
                    is_waiting: true,
                }));
            }
            Phase::Flushing | Phase::Unmounting if self.status.wanted != Wanted::Up => {
                assert!(self.kernel.stand_ins.is_empty() && !self.kernel.kept, "a stop finds the mount held");
            }
            _ => {}
        }
        if phase == Phase::Repairing && self.status.is_paused() {
            self.kernel.stand_ins.values_mut().for_each(|waits| *waits = false);
            self.apply(Event::Unpaused(PauseReport::default()));
        }
    }

    fn end_a_stand_in(&mut self) -> bool {
        let Some((run, waits)) = self.kernel.stand_ins.pop_last() else { return false };
        self.apply(Event::StandInGone { run, report: waits.then(PauseReport::default) });
        true
    }

    /// Does the present step's work, and returns its report. `None` if the unit is at rest.
    fn work(&mut self) -> Option<Event> {
        self.work_on_pauses();
        let kernel = &mut self.kernel;
        let mounts = self.spec.mounts();
        let waits = [Phase::Flushing, Phase::AwaitingExit, Phase::Terminating];
        assert!(self.has_deadline || !waits.contains(&self.status.phase), "a stop has no deadline");
        Some(match self.status.phase {
            Phase::Idle | Phase::Running | Phase::Gone => return None,
            Phase::ClearingTarget => {
                assert!(!kernel.daemon, "a live mount is pinned");
                (kernel.guarded, kernel.mounted) = (kernel.guarded || kernel.mounted, false);
                Event::Done
            }
            Phase::Starting if kernel.breaks && !kernel.daemon => Event::Ended(Cause::Exited(1)),
            Phase::Starting if self.kind == Kind::Oneshot => {
                kernel.daemon = true;
                Event::Remained(Cause::Exited(0))
            }
            Phase::Starting if self.kind == Kind::ServiceWithMount && !mounts => {
                (kernel.daemon, kernel.mounted, kernel.flushed) = (true, true, false);
                Event::Discovered { target: "/target".into(), mount: MOUNT }
            }
            Phase::Starting => {
                assert!(kernel.daemon || !kernel.mounted, "a daemon is started on a mount point");
                (kernel.daemon, kernel.mounted, kernel.flushed) = (true, mounts, false);
                Event::Ready(mounts.then_some(MOUNT))
            }
            Phase::Replacing => {
                (kernel.daemon, kernel.consumers_broken) = (false, true);
                Event::Done
            }
            Phase::Repairing => {
                (kernel.consumers_broken, kernel.guarded) = (false, false);
                Event::Repaired(RepairReport::default())
            }
            Phase::Binding => {
                kernel.bound = true;
                Event::Rebound { binds: self.status.binds.clone(), failures: Vec::new() }
            }
            Phase::Unbinding => {
                kernel.bound = false;
                Event::Done
            }
            Phase::Flushing => {
                assert!(!kernel.bound, "a pod can still write after the flush");
                assert!(kernel.daemon && kernel.mounted == mounts, "the flush comes too late");
                (kernel.flushed, kernel.unflushed) = (true, false);
                Event::Done
            }
            Phase::Unmounting => {
                let is_due = self.spec.flushes() && kernel.daemon;
                assert!(kernel.flushed || !is_due, "the unmount comes before the flush");
                kernel.mounted = false;
                Event::Done
            }
            Phase::AwaitingExit | Phase::Terminating if kernel.daemon && kernel.hangs => {
                kernel.cut_short |= self.status.established;
                Event::Failed("it hangs".to_owned())
            }
            Phase::AwaitingExit | Phase::Terminating => {
                assert!(
                    !kernel.mounted || self.status.mount.is_none(),
                    "a daemon is signalled under its mount"
                );
                kernel.daemon = false;
                Event::Ended(Cause::Exited(0))
            }
            Phase::Killing => {
                kernel.daemon = false;
                Event::Killed(self.status.mount.or(kernel.mounted.then_some(MOUNT)))
            }
            Phase::BlockingTarget => {
                (kernel.mounted, kernel.guarded) = (true, false);
                Event::TargetBlocked { mount: MOUNT, stranded: Vec::new() }
            }
            Phase::BackingOff if kernel.breaks && self.status.wanted != Wanted::Up => {
                assert!(self.has_deadline, "a stop restarts its daemon with no deadline");
                Event::OutOfTime
            }
            Phase::BackingOff => Event::Done,
            Phase::RunningStopPost => {
                assert!(!kernel.daemon, "ExecStopPost runs beside the program");
                kernel.owes_stop_post = false;
                Event::Done
            }
            Phase::CleaningUp => {
                assert!(!kernel.daemon, "the mount is removed under its daemon");
                (kernel.mounted, kernel.bound, kernel.guarded) = (false, false, false);
                kernel.consumers = false;
                kernel.consumers_broken &= self.status.wanted == Wanted::Drained;
                Event::Done
            }
        })
    }

    fn settle(&mut self) -> State {
        for _ in 0..100 {
            let Some(event) = self.work() else {
                let state = self.status.state(&self.spec);
                let kernel = &mut self.kernel;
                assert_eq!(kernel.daemon, state == State::Ready);
                assert!(state == State::Ready || !kernel.owes_stop_post, "ExecStopPost never ran");
                assert!(kernel.stand_ins.values().all(|waits| !waits), "callers wait for ever");
                assert!(
                    state == State::Ready || kernel.stand_ins.is_empty() && !kernel.kept,
                    "a connection is left"
                );
                assert!(
                    self.status.stand_ins.iter().map(|stand_in| &stand_in.run).eq(kernel.stand_ins.keys())
                );
                assert!(!kernel.guarded, "the guard outlasts the restart");
                assert_eq!(kernel.bound, kernel.mounted && !self.status.binds.is_empty());
                match state {
                    State::Ready => assert!(!kernel.consumers_broken, "consumers were not repaired"),
                    State::Failed => assert_eq!(kernel.mounted, kernel.consumers),
                    _ => {
                        assert!(
                            !kernel.mounted && (self.status.forced.is_some() || !kernel.cut_short),
                            "{kernel:?}"
                        )
                    }
                }
                if state == State::Stopped && kernel.unflushed {
                    let could_restart =
                        self.spec.max_restarts() > 0 && !kernel.breaks && !self.spec.is_service();
                    assert!(self.status.forced.is_some(), "a stop that did not flush says clean");
                    assert!(!could_restart, "the daemon was not started again for its flush");
                }
                kernel.unflushed = self.status.served && self.spec.flushes();
                kernel.consumers |= state == State::Ready && self.spec.mounts();
                return state;
            };
            self.apply(event);
        }
        panic!("the unit never comes to rest: {:?}", self.status);
    }
}

/// Predicts the state in which the unit settles, without modelling steps.
struct Model {
    state: State,
    failures: u32,
}

impl Model {
    fn fail(&mut self, spec: &Spec, comes_up: State) {
        self.failures += 1;
        self.state = if self.failures > spec.max_restarts() { State::Failed } else { comes_up };
    }
}

fn play(kind: Kind, spec: Spec, operations: Vec<Operation>) {
    let mut agent = Agent {
        kind,
        spec: spec.clone(),
        status: UnitStatus::default(),
        step: None,
        has_deadline: false,
        kernel: FakeKernel::default(),
    };
    agent.apply(Event::Created);
    let mut model = Model { state: State::Ready, failures: 0 };
    for operation in operations {
        let in_mid_step = matches!(
            operation,
            Operation::Stop
                | Operation::Step
                | Operation::StandInEnds
                | Operation::KeeperIsKilled
                | Operation::CrashInFlush
                | Operation::CleanUpFails
                | Operation::StepFails
                | Operation::AgentIsKilled { .. }
        );
        // A start that is bound to fail is drained if it has not failed yet, which the model cannot know.
        if !in_mid_step && (agent.kernel.breaks || !matches!(operation, Operation::Drain)) {
            assert_eq!(agent.settle(), model.state);
        }
        let mounts = agent.spec.mounts();
        let comes_up = if agent.kernel.breaks { State::Failed } else { State::Ready };
        match operation {
            Operation::Start if model.state == State::Ready => agent.apply(Event::Revived),
            Operation::Start => {
                agent.kernel.cut_short = false;
                if model.state == State::Stopped {
                    (agent.spec, agent.status, agent.step) = (spec.clone(), UnitStatus::default(), None);
                    agent.kernel.consumers_broken = false;
                    agent.apply(Event::Created);
                } else {
                    agent.apply(Event::Revived);
                }
                model = Model { state: comes_up, failures: 0 };
            }
            Operation::Stop => {
                agent.apply(Event::Stop { wanted: Wanted::Removed, within: None });
                model.state = State::Stopped;
            }
            Operation::Drain => {
                agent.kernel.consumers_broken |=
                    agent.kernel.consumers && agent.spec.is_fuse() && model.state == State::Ready;
                (agent.kernel.consumers, agent.kernel.unflushed) = (false, false);
                agent.apply(Event::Stop { wanted: Wanted::Drained, within: None });
                model.state = if model.state == State::Ready { State::Drained } else { model.state };
            }
            Operation::Resume if model.state == State::Drained => {
                agent.kernel.cut_short = false;
                agent.apply(Event::Resumed);
                model = Model { state: comes_up, failures: 0 };
            }
            Operation::Crash(cause)
                if model.state == State::Ready && !matches!(kind, Kind::KernelMount | Kind::Oneshot) =>
            {
                model.fail(&agent.spec, comes_up);
                if cause == Cause::Exited(0) && !mounts {
                    model.state = State::Exited;
                }
                (agent.kernel.daemon, agent.kernel.consumers_broken) = (false, mounts);
                agent.apply(Event::Ended(if kind == Kind::Sidecar { Cause::DeadMount } else { cause }));
            }
            // The agent chose the target, so no caller can have meant to unmount it.
            Operation::Unmount if model.state == State::Ready && kind == Kind::Daemon => {
                model.fail(&agent.spec, comes_up);
                (agent.kernel.mounted, agent.kernel.guarded, agent.kernel.consumers_broken) =
                    (false, true, true);
                agent.apply(Event::Ended(Cause::Unmounted));
            }
            Operation::Unmount if model.state == State::Ready && mounts => {
                (agent.kernel.mounted, agent.kernel.consumers, agent.kernel.unflushed) =
                    (false, false, false);
                agent.apply(Event::Ended(Cause::Unmounted));
                model.state = State::Exited;
            }
            Operation::FailsLate
                if model.state == State::Ready
                    && kind == Kind::DaemonOnPath
                    && agent.status.binds.is_empty() =>
            {
                model.fail(&agent.spec, comes_up);
                (agent.kernel.mounted, agent.kernel.consumers) = (false, false);
                agent.apply(Event::Ended(Cause::Unmounted));
                (agent.kernel.daemon, agent.kernel.consumers_broken) = (false, true);
                agent.apply(Event::Ended(Cause::Exited(1)));
                assert_eq!(agent.status.cause(), Some(&Cause::Exited(1)));
                // `Killing` and `BlockingTarget`, after which the target is safe again.
                (0..2).for_each(|_| agent.work().into_iter().for_each(|event| agent.apply(event)));
                agent.kernel.consumers = true;
            }
            Operation::Bind if model.state == State::Ready && mounts && !agent.spec.is_service() => {
                let bind = Bind { target: "/bind".into(), ..Bind::default() };
                agent.kernel.bound = true;
                agent.apply(Event::BindsChanged(vec![ResolvedBind {
                    path: bind.target.clone(),
                    bind,
                    mount: Some(MOUNT),
                }]));
            }
            Operation::StaysUp if model.state == State::Ready => {
                agent.apply(Event::Steady);
                model.failures = 0;
            }
            Operation::Replace
                if model.state == State::Ready && matches!(kind, Kind::Daemon | Kind::DaemonOnPath) =>
            {
                agent.apply(Event::Replace);
                model.state = comes_up;
            }
            Operation::StandInEnds => _ = agent.end_a_stand_in(),
            Operation::KeeperIsKilled => agent.kernel.kept = false,
            Operation::CrashInFlush if agent.status.phase == Phase::Flushing => {
                agent.kernel.daemon = false;
                agent.apply(Event::Ended(Cause::Signalled(9)));
            }
            // A sidecar's mount is started again for ever.
            Operation::Breaks(breaks) => agent.kernel.breaks = breaks && kind != Kind::Sidecar,
            Operation::Hangs(hangs) => agent.kernel.hangs = hangs && agent.spec.program().is_some(),
            Operation::Step => agent.work().into_iter().for_each(|event| agent.apply(event)),
            Operation::CleanUpFails
                if matches!(
                    agent.status.phase,
                    Phase::Killing | Phase::BlockingTarget | Phase::CleaningUp
                ) =>
            {
                agent.apply(Event::Failed("jammed".to_owned()));
                assert_eq!(agent.status.state(&agent.spec), State::Stuck);
            }
            Operation::StepFails if RETRIED_PHASES.contains(&agent.status.phase) => {
                let (phase, run) = (agent.status.phase, agent.status.run);
                agent.step = Some(Phase::Gone);
                agent.apply(Event::Failed("too many open files".to_owned()));
                assert_eq!(
                    (agent.status.phase, agent.status.run),
                    (phase, run),
                    "a failure of the agent changed the phase or the run"
                );
            }
            Operation::AgentIsKilled { after_work } => {
                if after_work {
                    agent.work();
                }
                agent.status = serde_json::from_str(&serde_json::to_string(&agent.status).unwrap()).unwrap();
                (agent.step, agent.has_deadline) = (Some(Phase::Gone), false);
                agent.apply(Event::Adopted);
            }
            Operation::Crash(_)
            | Operation::CrashInFlush
            | Operation::Replace
            | Operation::Resume
            | Operation::Unmount
            | Operation::FailsLate
            | Operation::StepFails
            | Operation::Bind
            | Operation::StaysUp
            | Operation::CleanUpFails => {}
        }
    }
    assert_eq!(agent.settle(), model.state);
}

fn spec(kind: Kind, restarts: bool, flushes: bool) -> Spec {
    let on_path = Target::Path { path: "/target".into(), create: false };
    let (source, target) = match kind {
        Kind::Process | Kind::Service | Kind::Oneshot | Kind::ServiceWithMount => (None, Target::None),
        Kind::Daemon => (None, Target::Chosen),
        Kind::DaemonOnPath => (None, on_path),
        Kind::KernelMount => {
            (Some(Source::Directory { path: "/disk".into(), require_mount_point: false }), Target::Chosen)
        }
        Kind::Sidecar => {
            (Some(Source::Sidecar(Sidecar { folder: "/pod".into(), options: String::new() })), on_path)
        }
    };
    let (restarts, flushes) = (restarts && source.is_none(), flushes && source.is_none());
    let mode = Some(if restarts { RestartMode::OnFailure } else { RestartMode::No });
    let service = Service {
        remains: kind == Kind::Oneshot,
        stop_post: vec![vec!["after".to_owned()]],
        ..Service::default()
    };
    Spec {
        source: source.unwrap_or_else(|| Source::Program(Program::default())),
        target,
        resources: Resources::default(),
        restart: Restart { mode, max_restarts: Some(MAX_RESTARTS), ..Restart::default() },
        stop: Stop { flush: Vec::from_iter(flushes.then(|| "flush".to_owned())), ..Stop::default() },
        start_timeout: None,
        labels: Labels::new(),
        pod: None,
        service: matches!(kind, Kind::Service | Kind::Oneshot | Kind::ServiceWithMount)
            .then(|| service.into()),
        owning_group: None,
    }
}

fn seeded() -> Config {
    let seed = std::env::var("MOUNTWARDEN_SEED").map_or(1, |seed| seed.parse().unwrap());
    Config { cases: 10_000, rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..Config::default() }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_machine_agrees_with_the_model(
        (kind, restarts, flushes) in (prop::sample::select(&KINDS), prop::bool::weighted(0.8), any::<bool>()),
        keeps_open_files in any::<bool>(),
        operations in prop::collection::vec(operation(), 1..80),
    ) {
        let mut spec = spec(kind, restarts, flushes);
        spec.restart.keep_open_files = (keeps_open_files && spec.max_restarts() > 0 && spec.has_daemon()).then_some(DEFAULT_PAUSE_LIMIT);
        play(kind, spec, operations);
    }
}

#[test]
fn the_delay_doubles_up_to_a_ceiling_that_is_low_for_a_mount_that_served() {
    let delay = |failures, was_ready| {
        let status = UnitStatus {
            failures,
            ending: Some(Ending { run: 1, cause: Cause::Oom, was_ready }),
            ..UnitStatus::default()
        };
        status.restart_delay(&spec(Kind::Daemon, true, false)).as_millis()
    };
    assert_eq!(
        [1, 2, 3, 9, u32::MAX].map(|failures| delay(failures, false)),
        [100, 200, 400, 25_600, 30_000]
    );
    assert_eq!([1, 9].map(|failures| delay(failures, true)), [100, 2000]);
}

#[test]
fn the_first_restart_of_a_pause_has_no_delay() {
    let stand_ins = vec![StandIn { run: 1, mount: MOUNT, began: std::time::UNIX_EPOCH, is_waiting: true }];
    let delay = |failures| {
        let status = UnitStatus { failures, stand_ins: stand_ins.clone(), ..UnitStatus::default() };
        status.restart_delay(&spec(Kind::Daemon, true, false)).as_millis()
    };
    assert_eq!([1, 2].map(delay), [0, 200]);
}
