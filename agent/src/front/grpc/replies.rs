//! Converts the agent's own types to the API's messages.

use crate::linux::cgroup::Usage;
use crate::supervisor::Record;
use crate::supervisor::requests::{Stats, StopOutcome};
use crate::unit::{
    Cause, Code, Ending, Health, Notification, Refusal, ResolvedBind, Resources, RestartMode, Source, Spec,
    State, Target,
};
use mountwarden_api::v1;
use std::path::Path;
use std::time::{Duration, SystemTime};

/// A status message is sent in a header. Escaping may triple its size, and clients refuse more than 8 KiB.
const MAX_MESSAGE_BYTES: usize = 2400;

/// How much of a unit a reply shows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Event,
    Summary,
    Whole,
}

impl From<Refusal> for tonic::Status {
    fn from(Refusal { code, mut message }: Refusal) -> Self {
        if message.len() > MAX_MESSAGE_BYTES {
            // Cuts the middle: the start names the field, and the end has the remedy or the daemon's last output.
            let boundary = |from| (from..).find(|index| message.is_char_boundary(*index)).unwrap_or(from);
            let cut = boundary(MAX_MESSAGE_BYTES / 4)..boundary(message.len() - MAX_MESSAGE_BYTES * 3 / 4);
            message.replace_range(cut, "…");
        }
        let code = match code {
            Code::InvalidArgument => tonic::Code::InvalidArgument,
            Code::PermissionDenied => tonic::Code::PermissionDenied,
            Code::NotFound => tonic::Code::NotFound,
            Code::AlreadyExists => tonic::Code::AlreadyExists,
            Code::Aborted => tonic::Code::Aborted,
            Code::ResourceExhausted => tonic::Code::ResourceExhausted,
            Code::FailedPrecondition => tonic::Code::FailedPrecondition,
            Code::DeadlineExceeded => tonic::Code::DeadlineExceeded,
            Code::Unavailable => tonic::Code::Unavailable,
            Code::Internal => tonic::Code::Internal,
        };
        Self::new(code, message)
    }
}

pub fn unit(record: &Record, detail: Detail) -> v1::Unit {
    let status = &record.status;
    let state = record.state();
    let (health, health_problem) = match &status.health {
        _ if state != State::Ready => (v1::Health::Unspecified, None),
        Health::Ok => (v1::Health::Ok, None),
        Health::Degraded(why) => (v1::Health::Degraded, Some(why.as_str())),
        Health::Unresponsive => (v1::Health::Unresponsive, Some("the mount did not answer its latest probe")),
    };
    let cgroup = if record.spec.program().is_some() { record.cgroup.as_ref() } else { None };
    let has_stopped =
        matches!(state, State::Stopped | State::Drained) || status.is_over() && status.forced.is_some();
    v1::Unit {
        name: record.key.name.to_string(),
        spec: Some(spec(&record.spec_in_force(), detail)),
        state: self::state(state).into(),
        since: Some(record.since.into()),
        created: record.created_at.map(Into::into),
        health: health.into(),
        problem: status.stuck.as_deref().or(health_problem).unwrap_or_default().to_owned(),
        run: status.run,
        target: record.target.as_deref().map(text).unwrap_or_default(),
        resources: record.spec.program().map(|_| resources(record.limits.into())),
        cgroup: cgroup.map(|cgroup| text(cgroup.path())).unwrap_or_default(),
        usage: if detail == Detail::Event {
            None
        } else {
            cgroup.and_then(|cgroup| cgroup.usage()).map(usage)
        },
        last_ending: status.ending.as_ref().map(|last| ending(last, record.ended_at)),
        last_repair: status.repair.as_ref().map(|report| v1::Repair {
            repaired: report.repaired,
            failed: count(report.failed()),
            message: report.to_string(),
        }),
        last_pause: status.last_pause.as_ref().map(|report| v1::Pause {
            length: report.length.try_into().ok(),
            kept_files: report.kept,
            broken_files: report.broken,
            problem: report.problem.clone().unwrap_or_default(),
            message: report.to_string(),
            time: report.ended_at.map(Into::into),
            planned: report.is_planned,
        }),
        stand_ins: count(status.stand_ins.len()),
        stop_result: has_stopped.then(|| stop_result(status.forced.clone().into())),
        owner: record.key.owner.to_string(),
        binds: status
            .binds
            .iter()
            .map(|ResolvedBind { bind, .. }| v1::Bind {
                target: text(&bind.target),
                read_only: bind.read_only,
                subpath: text(&bind.subpath),
                create: bind.create,
                pod: bind.pod.clone(),
            })
            .collect(),
        runtime_digest: record.runtime.as_ref().map(ToString::to_string).unwrap_or_default(),
        uploads: record.backlog.uploads.as_ref().map(|uploads| v1::Uploads {
            pending_files: uploads.pending.files,
            pending_bytes: uploads.pending.bytes,
            time: uploads.time.map(Into::into),
            waiting_seconds: uploads.pending.waiting_seconds,
            problem: uploads.problem.clone().unwrap_or_default(),
        }),
        cache: record.backlog.cache.map(|usage| v1::CacheUsage {
            used_bytes: usage.used_bytes,
            size_bytes: record.cache_size(),
            enforced: usage.quota_bytes.is_some(),
            set_aside_files: usage.set_aside_files,
        }),
    }
}

pub fn event(kind: v1::EventKind, record: Option<&Record>) -> v1::WatchResponse {
    let unit = record.map(|record| unit(record, Detail::Event));
    v1::WatchResponse { kind: kind.into(), time: Some(SystemTime::now().into()), unit }
}

pub fn event_kind(notification: Notification) -> v1::EventKind {
    match notification {
        Notification::Starting => v1::EventKind::Starting,
        Notification::Ready => v1::EventKind::Ready,
        Notification::Ended => v1::EventKind::Ended,
        Notification::HealthChanged => v1::EventKind::HealthChanged,
        Notification::Stopping => v1::EventKind::Stopping,
        Notification::Stuck => v1::EventKind::Stuck,
        Notification::Settled => v1::EventKind::Settled,
        Notification::Removed => v1::EventKind::Removed,
        Notification::PauseEnded => v1::EventKind::PauseEnded,
    }
}

pub fn stop_result(outcome: StopOutcome) -> v1::StopResult {
    let (outcome, message) = match outcome {
        StopOutcome::Clean => (v1::StopOutcome::Clean, String::new()),
        StopOutcome::Forced(why) => (v1::StopOutcome::Forced, why),
    };
    v1::StopResult { outcome: outcome.into(), message }
}

pub fn stats(Stats { file_system, cache_bytes }: Stats) -> v1::StatsResponse {
    v1::StatsResponse {
        total_bytes: file_system.total_bytes,
        used_bytes: file_system.total_bytes.saturating_sub(file_system.free_bytes),
        available_bytes: file_system.available_bytes,
        total_inodes: file_system.total_inodes,
        used_inodes: file_system.total_inodes.saturating_sub(file_system.free_inodes),
        available_inodes: file_system.free_inodes,
        cache_bytes,
    }
}

pub fn resources(resources: Resources) -> v1::Resources {
    v1::Resources {
        memory_request_bytes: resources.memory_request,
        memory_limit_bytes: resources.memory_limit,
        swap_limit_bytes: resources.swap_limit,
        cpu_request_millis: resources.cpu_request,
        cpu_limit_millis: resources.cpu_limit,
        pids_limit: resources.pids_limit,
        open_files_limit: resources.open_files_limit,
    }
}

pub fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

pub fn count(count: usize) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

fn spec(spec: &Spec, detail: Detail) -> v1::Spec {
    let duration = |duration: Option<Duration>| duration?.try_into().ok();
    let whole = detail == Detail::Whole;
    let argv = |argv: &[String]| argv.iter().take(if whole { usize::MAX } else { 1 }).cloned().collect();
    let mode = match spec.restart.mode {
        None => v1::RestartMode::Unspecified,
        Some(RestartMode::No) => v1::RestartMode::No,
        Some(RestartMode::OnFailure) => v1::RestartMode::OnFailure,
    };
    v1::Spec {
        source: Some(match &spec.source {
            Source::Program(program) => v1::spec::Source::Program(v1::Program {
                argv: argv(&program.argv),
                // Values are left out, because callers put credentials in them.
                env: program.env.keys().filter(|_| whole).map(|name| (name.clone(), String::new())).collect(),
                capabilities: program
                    .capabilities
                    .as_ref()
                    .map(|keep| v1::Capabilities { keep: keep.iter().cloned().collect() }),
                mount_helper: program.mount_helper,
                runtime: program.runtime.as_ref().map(ToString::to_string).unwrap_or_default(),
                resolv_conf: program.resolv_conf.clone().unwrap_or_default(),
                secret_env: program.secret_env.clone(),
                cache: program.cache.as_ref().map(|cache| v1::Cache {
                    size_bytes: cache.size,
                    disposable: cache.disposable,
                    id: cache.id.clone().unwrap_or_default(),
                    former_units: cache.former_units.iter().map(ToString::to_string).collect(),
                }),
                report_argv: argv(&program.report),
                expand: program.expand,
                user: program.user.map(|user| v1::User { uid: user.uid, gid: user.gid }),
                fuse: program.fuse.clone().map(|options| v1::Fuse { options }),
            }),
            Source::Sidecar(sidecar) => v1::spec::Source::Sidecar(v1::Sidecar {
                folder: text(&sidecar.folder),
                options: sidecar.options.clone(),
            }),
            Source::Kernel(mount) => v1::spec::Source::KernelMount(v1::KernelMount {
                r#type: mount.kind.clone(),
                source: mount.source.clone(),
                options: mount.options.clone(),
            }),
            Source::Directory { path, require_mount_point } => {
                v1::spec::Source::LocalDirectory(v1::LocalDirectory {
                    path: text(path),
                    require_mount_point: *require_mount_point,
                })
            }
        }),
        target: match &spec.target {
            Target::None => None,
            Target::Path { path, create } => {
                Some(v1::Target { location: Some(v1::target::Location::Path(text(path))), create: *create })
            }
            Target::Chosen => {
                Some(v1::Target { location: Some(v1::target::Location::ChosenByAgent(true)), create: false })
            }
        },
        resources: Some(resources(spec.resources)),
        restart: Some(v1::RestartPolicy {
            mode: mode.into(),
            max_restarts: spec.restart.max_restarts,
            unresponsive_after: duration(spec.restart.unresponsive_after),
            keep_open_files: duration(spec.restart.keep_open_files),
        }),
        stop: Some(v1::StopPolicy {
            grace: duration(spec.stop.grace),
            flush_argv: argv(&spec.stop.flush),
            when_unbound: spec.stop.when_unbound,
        }),
        labels: spec.labels.clone(),
        pod_uid: spec.pod.as_ref().map(ToString::to_string).unwrap_or_default(),
        start_timeout: duration(spec.start_timeout),
        owning_group: spec.owning_group,
    }
}

fn state(state: State) -> v1::State {
    match state {
        State::Starting => v1::State::Starting,
        State::Ready => v1::State::Ready,
        State::Restarting => v1::State::Restarting,
        State::Stopping => v1::State::Stopping,
        State::Stuck => v1::State::Stuck,
        State::Failed => v1::State::Failed,
        State::Exited => v1::State::Exited,
        State::Drained => v1::State::Drained,
        State::Stopped => v1::State::Stopped,
    }
}

fn usage(usage: Usage) -> v1::Usage {
    v1::Usage {
        memory_bytes: usage.memory_bytes,
        cpu_micros: usage.cpu_micros,
        cpu_throttled_micros: usage.cpu_throttled_micros,
        tasks: usage.tasks,
        pids: usage.pids.iter().map(|pid| pid.as_raw_pid().unsigned_abs()).collect(),
    }
}

fn ending(ending: &Ending, time: Option<SystemTime>) -> v1::Ending {
    let (reason, exit_code, signal) = match ending.cause {
        Cause::Exited(code) => (v1::Reason::Exited, Some(code), None),
        Cause::Signalled(signal) => (v1::Reason::Signalled, None, Some(signal)),
        Cause::Oom => (v1::Reason::Oom, None, None),
        Cause::DeadMount => (v1::Reason::DeadMount, None, None),
        Cause::Unmounted => (v1::Reason::Unmounted, None, None),
        Cause::Unresponsive => (v1::Reason::Unresponsive, None, None),
        Cause::StartTimeout => (v1::Reason::StartTimeout, None, None),
        Cause::NotStarted(_) => (v1::Reason::NotStarted, None, None),
        Cause::Unknown => (v1::Reason::Unknown, None, None),
        Cause::Replaced => (v1::Reason::Replaced, None, None),
    };
    let message = ending.cause.to_string();
    v1::Ending {
        run: ending.run,
        reason: reason.into(),
        exit_code,
        signal,
        message,
        time: time.map(Into::into),
    }
}
