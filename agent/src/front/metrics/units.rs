//! The metrics of each unit. docs/monitoring.md lists them.

use crate::linux::cgroup::Usage;
use crate::supervisor::{Backlog, Record, Supervisor};
use crate::unit::{Counters, Health, Limits, State};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::metrics::counter::ConstCounter;
use std::fmt;

type Reading = fn(&Sample) -> Option<f64>;

#[rustfmt::skip]
const METRICS: [(&str, MetricType, &str, Reading); 30] = [
    ("ready", Gauge, "Whether it is up, and its mount answers", |unit| Some(unit.status?.is_ready?.into())),
    ("degraded", Gauge, "Whether its health is degraded", |unit| Some(unit.status?.is_degraded.into())),
    ("binds", Gauge, "The further places where its mount shows", |unit| Some(unit.status?.binds as f64)),
    ("restarts", Counter, "Its runs after the first", |unit| Some(unit.status?.restarts.into())),
    ("oom_kills", Counter, "Its runs that ran out of memory", |unit| unit.status.and(Some(unit.counters.oom_kills as f64))),
    ("failed_repairs", Counter, "Consumers and binds that its restarts left broken", |unit| unit.status.and(Some(unit.counters.failed_repairs as f64))),
    ("forced_stops", Counter, "Its stops that may have cut an upload short", |unit| Some(unit.counters.forced_stops as f64)),
    ("pauses", Counter, "Its restarts in which callers waited", |unit| Some(unit.pauses()?.pauses as f64)),
    ("pause_seconds", Counter, "The length of those pauses", |unit| Some(unit.pauses()?.paused.as_secs_f64())),
    ("kept_files", Counter, "Open files that outlasted a pause", |unit| Some(unit.pauses()?.kept_files as f64)),
    ("broken_files", Counter, "Open files that broke in a pause", |unit| Some(unit.pauses()?.broken_files as f64)),
    ("stand_ins", Gauge, "The processes that serve the files of its earlier runs", |unit| unit.pauses().and(Some(unit.status?.stand_ins as f64))),
    ("memory_request_bytes", Gauge, "Its share of the budget", |unit| Some(unit.limits?.memory_request as f64)),
    ("memory_limit_bytes", Gauge, "Its memory limit", |unit| Some(unit.limits?.memory_limit as f64)),
    ("cpu_limit_cores", Gauge, "Its CPU quota", |unit| Some(unit.limits?.cpu_limit? as f64 / 1e3)),
    ("memory_used_bytes", Gauge, "Its memory, with the page cache", |unit| Some(unit.run.as_ref()?.usage.memory_bytes as f64)),
    ("memory_working_set_bytes", Gauge, "Its memory, less inactive page cache", |unit| Some(unit.run.as_ref()?.working_set as f64)),
    ("tasks", Gauge, "Its processes and threads", |unit| Some(unit.run.as_ref()?.usage.tasks as f64)),
    ("cpu_seconds", Counter, "The CPU time of this run", |unit| seconds(unit.run.as_ref()?.usage.cpu_micros)),
    ("cpu_throttled_seconds", Counter, "The time that this run was held at its CPU quota", |unit| seconds(unit.run.as_ref()?.usage.cpu_throttled_micros)),
    ("cpu_pressure_seconds", Counter, "The time in which some of this run waited for a CPU", |unit| seconds(unit.run.as_ref()?.cpu_wait?)),
    ("memory_pressure_seconds", Counter, "The time in which some of this run waited for memory", |unit| seconds(unit.run.as_ref()?.memory_wait?)),
    ("pending_upload_files", Gauge, "The files that it has yet to upload", |unit| Some(unit.backlog.pending()?.files as f64)),
    ("pending_upload_bytes", Gauge, "The size of those files", |unit| Some(unit.backlog.pending()?.bytes as f64)),
    ("upload_waiting_seconds", Gauge, "How long the oldest of them has been ready for its upload", |unit| Some(unit.backlog.pending()?.waiting_seconds as f64)),
    ("report_failing", Gauge, "Whether its report command gave no answer", |unit| Some(unit.backlog.uploads.as_ref()?.problem.is_some().into())),
    ("set_aside_files", Gauge, "The files that it could neither upload nor delete", |unit| Some(unit.backlog.cache?.set_aside_files as f64)),
    ("cache_used_bytes", Gauge, "The disk space that its cache takes", |unit| Some(unit.backlog.cache?.used_bytes as f64)),
    ("cache_size_bytes", Gauge, "The size of its cache", |unit| Some(unit.cache_size? as f64)),
    ("cache_enforced", Gauge, "Whether a quota enforces that size", |unit| Some(unit.backlog.cache?.quota_bytes.is_some().into())),
];

#[derive(Debug)]
pub struct Units(Vec<Sample>);

#[derive(Debug)]
struct Sample {
    labels: Vec<(String, String)>,
    counters: Counters,
    /// `None` for a unit that is gone, and is listed only for its forced stop.
    status: Option<Status>,
    limits: Option<Limits>,
    run: Option<Run>,
    backlog: Backlog,
    cache_size: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
struct Status {
    /// `None` for a unit that is not expected to be ready.
    is_ready: Option<bool>,
    is_degraded: bool,
    binds: usize,
    keeps_open_files: bool,
    stand_ins: usize,
    restarts: u32,
    last_ending: Option<&'static str>,
}

#[derive(Debug)]
struct Run {
    usage: Usage,
    working_set: u64,
    cpu_wait: Option<u64>,
    memory_wait: Option<u64>,
}

fn seconds(micros: u64) -> Option<f64> {
    Some(micros as f64 / 1e6)
}

impl Units {
    pub fn sample(supervisor: &Supervisor, records: &[Record]) -> Self {
        let mut gone = supervisor.units().counters().force_stopped();
        gone.retain(|gone| supervisor.units().get(&gone.key).is_err());
        let keys = &supervisor.env().settings().metrics_labels;
        Self(records.iter().chain(&gone).map(|record| Sample::of(record, keys)).collect())
    }
}

impl Sample {
    /// `None` for a unit that has had no pause, and expects none.
    fn pauses(&self) -> Option<&Counters> {
        (self.status?.keeps_open_files || self.counters.pauses > 0).then_some(&self.counters)
    }

    fn of(record: &Record, keys: &[String]) -> Self {
        let status = &record.status;
        let state = record.state();
        let mut labels = vec![
            ("unit".to_owned(), record.key.name.to_string()),
            ("owner".to_owned(), record.key.owner.to_string()),
        ];
        for key in keys {
            let name = format!("label_{}", key.replace(|c: char| !c.is_ascii_alphanumeric(), "_"));
            // Two keys may map to the same label name. The first one wins.
            if let Some(value) = record.spec.labels.get(key)
                && labels.iter().all(|(known, _)| *known != name)
            {
                labels.push((name, value.clone()));
            }
        }
        let status = (state != State::Stopped).then(|| Status {
            is_ready: (!matches!(state, State::Stopping | State::Exited | State::Drained))
                .then_some(state == State::Ready && status.health != Health::Unresponsive),
            is_degraded: state == State::Ready && matches!(status.health, Health::Degraded(_)),
            binds: status.binds.len(),
            keeps_open_files: record.spec.restart.keep_open_files.is_some(),
            stand_ins: status.stand_ins.len(),
            restarts: status.run.saturating_sub(1),
            last_ending: status.ending.as_ref().map(|ending| ending.cause.word()),
        });
        let run = record.cgroup.as_ref().and_then(|cgroup| {
            let usage = cgroup.usage()?;
            let [inactive] = cgroup.counters("memory.stat", ["inactive_file"]).ok()?;
            Some(Run {
                working_set: usage.memory_bytes.saturating_sub(inactive),
                cpu_wait: cgroup.pressure("cpu.pressure", "total"),
                memory_wait: cgroup.pressure("memory.pressure", "total"),
                usage,
            })
        });
        Self {
            labels,
            counters: record.status.counters,
            status,
            limits: status.and(record.spec.program()).map(|_| record.limits),
            run,
            backlog: status.map(|_| record.backlog.clone()).unwrap_or_default(),
            cache_size: status.and(record.cache_size()),
        }
    }
}

impl Collector for Units {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, kind, help, reading) in METRICS {
            let name = format!("unit_{name}");
            let help = format!("{help}.");
            let mut family = encoder.encode_descriptor(&name, &help, None, kind)?;
            for (unit, value) in self.0.iter().filter_map(|unit| Some((unit, reading(unit)?))) {
                let mut series = family.encode_family(&unit.labels)?;
                if kind == Counter {
                    ConstCounter::new(value).encode(series)?
                } else {
                    series.encode_gauge(&value)?
                }
            }
        }
        let mut family =
            encoder.encode_descriptor("unit_last_ending", "Why its last run ended.", None, Gauge)?;
        for (unit, reason) in self.0.iter().filter_map(|unit| Some((unit, unit.status?.last_ending?))) {
            family.encode_family(&(&unit.labels[..], [("reason", reason)]))?.encode_gauge(&1)?;
        }
        Ok(())
    }
}
