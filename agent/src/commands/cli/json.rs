//! Replies as JSON, for scripts. Keys are the API's field names, and later releases only add to them.

use super::text::{identity, time, word};
use crate::unit::volume_at;
use mountwarden_api::v1;
use serde_json::{Value, json};

pub fn unit(unit: &v1::Unit) -> Value {
    let program = match unit.spec.as_ref().and_then(|spec| spec.source.as_ref()) {
        Some(v1::spec::Source::Program(program)) => Some(program),
        _ => None,
    };
    let flushes = unit.spec.iter().flat_map(|spec| &spec.stop).any(|stop| !stop.flush_argv.is_empty());
    let bind = |bind: &v1::Bind| {
        json!({
            "target": bind.target,
            "read_only": bind.read_only,
            "subpath": non_empty(&bind.subpath),
            "pod": non_empty(&bind.pod),
            "volume": volume_at(&bind.target),
        })
    };
    let identity = identity(unit);
    json!({
        "name": unit.name,
        "namespace": identity.namespace,
        "volumes": identity.volumes,
        "pods": identity.pods,
        "created": time(unit.created),
        "state": word(unit.state().as_str_name()),
        "since": time(unit.since),
        "health": (unit.health() != v1::Health::Unspecified).then(|| word(unit.health().as_str_name())),
        "problem": non_empty(&unit.problem),
        "run": unit.run,
        "target": non_empty(&unit.target),
        "argv": program.map(|program| &program.argv),
        "owner": unit.owner,
        "labels": unit.spec.as_ref().map(|spec| &spec.labels),
        "pod_uid": unit.spec.as_ref().and_then(|spec| non_empty(&spec.pod_uid)),
        "binds": unit.binds.iter().map(bind).collect::<Value>(),
        "runtime_digest": non_empty(&unit.runtime_digest),
        "resources": unit.resources.as_ref().map(resources),
        "cgroup": non_empty(&unit.cgroup),
        "usage": unit.usage.as_ref().map(|usage| json!({
            "memory_bytes": usage.memory_bytes,
            "cpu_micros": usage.cpu_micros,
            "cpu_throttled_micros": usage.cpu_throttled_micros,
            "tasks": usage.tasks,
            "pids": usage.pids,
        })),
        "last_ending": unit.last_ending.as_ref().map(|ending| json!({
            "run": ending.run,
            "reason": word(ending.reason().as_str_name()),
            "exit_code": ending.exit_code,
            "signal": ending.signal,
            "message": ending.message,
            "time": time(ending.time),
        })),
        "last_repair": unit.last_repair.as_ref().map(|repair| json!({
            "repaired": repair.repaired,
            "failed": repair.failed,
            "message": repair.message,
        })),
        "keep_open_files_seconds": unit.spec.as_ref().and_then(|spec| seconds(spec.restart?.keep_open_files)),
        "last_pause": unit.last_pause.as_ref().map(|pause| json!({
            "length_seconds": seconds(pause.length),
            "kept_files": pause.kept_files,
            "broken_files": pause.broken_files,
            "problem": non_empty(&pause.problem),
            "message": pause.message,
            "time": time(pause.time),
            "planned": pause.planned,
        })),
        "stand_ins": unit.stand_ins,
        "stop_result": unit.stop_result.as_ref().map(stop_result),
        "uploads_later": flushes || program.is_some_and(|program| !program.report_argv.is_empty()),
        "uploads": unit.uploads.as_ref().map(|uploads| json!({
            "pending_files": uploads.pending_files,
            "pending_bytes": uploads.pending_bytes,
            "time": time(uploads.time),
            "waiting_seconds": uploads.waiting_seconds,
            "problem": non_empty(&uploads.problem),
        })),
        "cache": unit.cache.map(|cache| json!({
            "used_bytes": cache.used_bytes,
            "size_bytes": cache.size_bytes,
            "enforced": cache.enforced,
            "set_aside_files": cache.set_aside_files,
        })),
    })
}

pub fn stop_result(result: &v1::StopResult) -> Value {
    json!({ "outcome": word(result.outcome().as_str_name()), "message": non_empty(&result.message) })
}

pub fn event(event: &v1::WatchResponse) -> Value {
    json!({ "kind": word(event.kind().as_str_name()), "time": time(event.time), "unit": event.unit.as_ref().map(unit) })
}

pub fn info(info: &v1::InfoResponse) -> Value {
    let foreign = |mount: &v1::ForeignMount| json!({ "target": mount.target, "type": mount.r#type });
    json!({
        "version": info.version,
        "kernel": info.kernel,
        "cgroup": info.cgroup,
        "owner": info.owner,
        "mount_roots": info.mount_roots,
        "source_roots": info.source_roots,
        "memory_budget_bytes": info.memory_budget_bytes,
        "memory_requested_bytes": info.memory_requested_bytes,
        "memory_left_bytes": info.memory_left_bytes,
        "memory_reserved_bytes": info.memory_reserved_bytes,
        "units": info.units,
        "units_left": info.units_left,
        "max_units": info.max_units,
        "defaults": info.defaults.as_ref().map(resources),
        "draining": info.draining,
        "can_keep_open_files": info.can_keep_open_files,
        "foreign_mounts": info.foreign_mounts.iter().map(foreign).collect::<Value>(),
        "warnings": info.warnings,
    })
}

pub fn stats(stats: &v1::StatsResponse) -> Value {
    json!({
        "total_bytes": stats.total_bytes,
        "used_bytes": stats.used_bytes,
        "available_bytes": stats.available_bytes,
        "total_inodes": stats.total_inodes,
        "used_inodes": stats.used_inodes,
        "available_inodes": stats.available_inodes,
        "cache_bytes": stats.cache_bytes,
    })
}

pub fn runtime(runtime: &v1::Runtime) -> Value {
    json!({ "name": runtime.name, "digest": runtime.digest, "owner": non_empty(&runtime.owner) })
}

pub fn cache(cache: &v1::CacheFolder) -> Value {
    json!({
        "name": cache.name,
        "owner": cache.owner,
        "path": cache.path,
        "used_bytes": cache.used_bytes,
        "left_over": cache.left_over,
        "set_aside_files": cache.set_aside_files,
        "labels": cache.labels,
        "since": time(cache.since),
        "problem": non_empty(&cache.problem),
    })
}

pub fn set_aside(file: &v1::SetAsideFile) -> Value {
    json!({ "name": file.name, "owner": file.owner, "path": file.path, "size_bytes": file.size_bytes })
}

fn resources(resources: &v1::Resources) -> Value {
    json!({
        "memory_request_bytes": resources.memory_request_bytes,
        "memory_limit_bytes": resources.memory_limit_bytes,
        "swap_limit_bytes": resources.swap_limit_bytes,
        "cpu_request_millis": resources.cpu_request_millis,
        "cpu_limit_millis": resources.cpu_limit_millis,
        "pids_limit": resources.pids_limit,
        "open_files_limit": resources.open_files_limit,
    })
}

fn seconds(time: Option<prost_types::Duration>) -> Option<f64> {
    Some(std::time::Duration::try_from(time?).ok()?.as_secs_f64())
}

fn non_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}
