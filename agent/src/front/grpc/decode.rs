//! Converts the API's messages to the agent's own types.

use crate::supervisor::requests::{DirectoryRequest, RestartRequest};
use crate::supervisor::{Answer, Replacement};
use crate::unit::{
    Bind, Cache, KernelMount, Name, PodUid, Program, Refusal, Resources, Restart, RestartMode, Sidecar,
    Source, Spec, Stop, Target, User,
};
use mountwarden_api::v1;
use std::time::Duration;

const MAX_PROBLEM_CHARS: usize = 1024;

pub fn spec(spec: Option<v1::Spec>) -> Result<Spec, Refusal> {
    let spec = spec.ok_or_else(|| Refusal::invalid("spec", "is missing"))?;
    let stop = spec.stop.unwrap_or_default();
    Ok(Spec {
        source: match spec.source {
            Some(v1::spec::Source::Program(message)) => Source::Program(program(message)?),
            Some(v1::spec::Source::KernelMount(v1::KernelMount { r#type, source, options })) => {
                Source::Kernel(KernelMount { kind: r#type, source, options })
            }
            Some(v1::spec::Source::LocalDirectory(v1::LocalDirectory { path, require_mount_point })) => {
                Source::Directory { path: path.into(), require_mount_point }
            }
            Some(v1::spec::Source::Sidecar(v1::Sidecar { folder, options })) => {
                Source::Sidecar(Sidecar { folder: folder.into(), options })
            }
            None => {
                return Err(Refusal::invalid(
                    "spec.source",
                    "is missing; give a program, a kernel mount, a directory or a sidecar",
                ));
            }
        },
        target: match spec.target.map(|target| (target.location, target.create)) {
            None => Target::None,
            Some((Some(v1::target::Location::Path(path)), create)) => {
                Target::Path { path: path.into(), create }
            }
            Some((Some(v1::target::Location::ChosenByAgent(true)), _)) => Target::Chosen,
            Some(_) => {
                return Err(Refusal::invalid(
                    "spec.target",
                    "names no location; give a path, or set chosen_by_agent",
                ));
            }
        },
        resources: resources(spec.resources.unwrap_or_default()),
        restart: restart(spec.restart.unwrap_or_default())?,
        stop: Stop {
            grace: duration("spec.stop.grace", stop.grace)?,
            flush: stop.flush_argv,
            when_unbound: stop.when_unbound,
        },
        start_timeout: duration("spec.start_timeout", spec.start_timeout)?,
        labels: spec.labels,
        pod: non_empty(spec.pod_uid).map(|uid| PodUid::parse("spec.pod_uid", &uid)).transpose()?,
        service: None,
        owning_group: spec.owning_group,
    })
}

pub fn restart_request(request: v1::RestartRequest) -> Result<RestartRequest, Refusal> {
    let replacement = Replacement {
        argv: Some(request.argv).filter(|argv| !argv.is_empty()),
        runtime: non_empty(request.runtime).map(|name| Name::parse("runtime", &name)).transpose()?,
    };
    Ok(RestartRequest { replacement, wait: duration("wait", request.wait)?, force: request.force })
}

pub fn bind(bind: v1::Bind) -> Bind {
    Bind {
        target: bind.target.into(),
        read_only: bind.read_only,
        subpath: bind.subpath.into(),
        create: bind.create,
        pod: bind.pod,
    }
}

fn program(program: v1::Program) -> Result<Program, Refusal> {
    Ok(Program {
        argv: program.argv,
        env: program.env,
        secret_env: program.secret_env,
        capabilities: program.capabilities.map(|capabilities| capabilities.keep.into_iter().collect()),
        mount_helper: program.mount_helper,
        runtime: non_empty(program.runtime)
            .map(|name| Name::parse("spec.program.runtime", &name))
            .transpose()?,
        resolv_conf: non_empty(program.resolv_conf),
        cache: program.cache.map(cache).transpose()?,
        expand: program.expand,
        user: program.user.map(|v1::User { uid, gid }| User { uid, gid }),
        fuse: program.fuse.map(|fuse| fuse.options),
        report: program.report_argv,
    })
}

fn cache(cache: v1::Cache) -> Result<Cache, Refusal> {
    let former_units =
        cache.former_units.iter().map(|name| Name::parse("spec.program.cache.former_units", name));
    Ok(Cache {
        size: cache.size_bytes,
        disposable: cache.disposable,
        former_units: former_units.collect::<Result<_, _>>()?,
        id: non_empty(cache.id),
    })
}

fn non_empty(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

pub fn duration(field: &str, duration: Option<prost_types::Duration>) -> Result<Option<Duration>, Refusal> {
    let convert = |duration: prost_types::Duration| {
        let nanos = u32::try_from(duration.nanos).ok().filter(|nanos| *nanos < 1_000_000_000)?;
        Some(Duration::new(duration.seconds.try_into().ok()?, nanos))
    };
    duration
        .map(|duration| convert(duration).ok_or_else(|| Refusal::invalid(field, "is negative or malformed")))
        .transpose()
}

pub fn resources(resources: v1::Resources) -> Resources {
    Resources {
        memory_request: resources.memory_request_bytes,
        memory_limit: resources.memory_limit_bytes,
        swap_limit: resources.swap_limit_bytes,
        cpu_request: resources.cpu_request_millis,
        cpu_limit: resources.cpu_limit_millis,
        pids_limit: resources.pids_limit,
        open_files_limit: resources.open_files_limit,
    }
}

fn restart(policy: v1::RestartPolicy) -> Result<Restart, Refusal> {
    Ok(Restart {
        mode: match v1::RestartMode::try_from(policy.mode) {
            Ok(v1::RestartMode::Unspecified) => None,
            Ok(v1::RestartMode::No) => Some(RestartMode::No),
            Ok(v1::RestartMode::OnFailure) => Some(RestartMode::OnFailure),
            Err(_) => {
                return Err(Refusal::invalid(
                    "spec.restart.mode",
                    format!("{} is unknown to this agent", policy.mode),
                ));
            }
        },
        max_restarts: policy.max_restarts,
        unresponsive_after: duration("spec.restart.unresponsive_after", policy.unresponsive_after)?,
        keep_open_files: duration("spec.restart.keep_open_files", policy.keep_open_files)?,
    })
}

/// Also returns the directory's whole path, for the log.
pub fn directory(from: v1::SourceDirectory) -> (String, DirectoryRequest) {
    let v1::SourceDirectory { root, path, require_mount_point } = from;
    (format!("{root}/{path}"), DirectoryRequest { root: root.into(), path: path.into(), require_mount_point })
}

pub fn answer(v1::ReserveRequest { serial, reserved_bytes, problem }: v1::ReserveRequest) -> Answer {
    let problem: String = problem.chars().take(MAX_PROBLEM_CHARS).collect();
    Answer { serial, reserved: reserved_bytes, problem: (!problem.is_empty()).then_some(problem) }
}
