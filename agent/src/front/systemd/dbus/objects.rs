//! A service as a D-Bus object: its path, its properties, and its row in a list.

use crate::front::systemd::draft::{KINDS, RESTARTS};
use crate::supervisor::Record;
use crate::unit::ServiceStatus;
use crate::unit::service_status;
use std::collections::BTreeMap;
use std::time::Duration;
use zbus::{ObjectPath, Variant};

pub const ROOT: &str = "/org/freedesktop/systemd1";
pub const UNIT: &str = "org.freedesktop.systemd1.Unit";
pub const SERVICE: &str = "org.freedesktop.systemd1.Service";

pub type Properties = BTreeMap<&'static str, Variant<'static>>;
/// Name, description, load state, active state, sub state, followed unit and object path. The last three fields
/// describe a job, and are always empty.
pub type Row = (
    String,
    String,
    &'static str,
    &'static str,
    &'static str,
    &'static str,
    ObjectPath<'static>,
    u32,
    &'static str,
    ObjectPath<'static>,
);

pub fn path_of(name: &str) -> ObjectPath<'static> {
    let escape =
        |(index, byte): (usize, u8)| match byte.is_ascii_alphabetic() || byte.is_ascii_digit() && index > 0 {
            true => char::from(byte).to_string(),
            false => format!("_{byte:02x}"),
        };
    path(format!("{ROOT}/unit/{}", name.bytes().enumerate().map(escape).collect::<String>()))
}

pub fn path(text: String) -> ObjectPath<'static> {
    text.try_into().unwrap_or_default()
}

pub fn name_at(path: &str) -> Option<String> {
    let mut parts = path.strip_prefix(ROOT)?.strip_prefix("/unit/")?.split('_');
    let first = parts.next()?.to_owned();
    parts.try_fold(first, |name, part| {
        let (code, rest) = part.split_at_checked(2)?;
        Some(format!("{name}{}{rest}", char::from(u8::from_str_radix(code, 16).ok()?)))
    })
}

pub fn status(record: Option<&Record>) -> ServiceStatus {
    record.map_or(ServiceStatus::ABSENT, |record| service_status::status_of(&record.status, &record.spec))
}

pub fn row(name: &str, record: Option<&Record>) -> Row {
    let ServiceStatus { active, sub, .. } = status(record);
    let description =
        record.and_then(|record| record.spec.service.as_ref()).map(|service| service.description.as_str());
    let description = description.filter(|text| !text.is_empty()).unwrap_or(name).to_owned();
    let load = if record.is_some() { "loaded" } else { "not-found" };
    (name.to_owned(), description, load, active, sub, "", path_of(name), 0, "", ObjectPath::default())
}

/// The properties of `UNIT` and `SERVICE` whose changes are signalled.
pub fn signalled_properties(status: ServiceStatus) -> [(&'static str, Properties); 2] {
    let ServiceStatus { active, sub, result, main: (code, number) } = status;
    [
        (
            SERVICE,
            [("Result", result.into()), ("ExecMainCode", code.into()), ("ExecMainStatus", number.into())]
                .into(),
        ),
        (UNIT, [("ActiveState", active.into()), ("SubState", sub.into())].into()),
    ]
}

/// An empty `interface` stands for both.
pub fn properties(name: &str, record: Option<&Record>, interface: &str) -> Properties {
    let (_, description, load, ..) = row(name, record);
    let [(_, mut service), (_, mut unit)] = signalled_properties(status(record));
    unit.extend([
        ("Id", name.to_owned().into()),
        ("Names", vec![name.to_owned()].into()),
        ("Description", description.into()),
        ("LoadState", load.into()),
        ("Transient", record.is_some().into()),
    ]);
    service.extend(record.into_iter().flat_map(service_properties));
    let wanted = [(SERVICE, service), (UNIT, unit)]
        .into_iter()
        .filter(|(own, _)| interface.is_empty() || interface == *own);
    wanted.flat_map(|(_, properties)| properties).collect()
}

fn service_properties(record: &Record) -> Properties {
    let Record { spec, limits, status, .. } = record;
    let (Some(service), Some(program)) = (&spec.service, spec.program()) else { return Properties::new() };
    let commands = |lines: &[Vec<String>], ignores_failure: bool| {
        // The zeros stand for the times and the result of the latest run, which are not kept.
        let describe = |argv: &Vec<String>| {
            (
                argv.first().cloned().unwrap_or_default(),
                argv.clone(),
                ignores_failure,
                0_u64,
                0_u64,
                0_u64,
                0_u64,
                0_u32,
                0_i32,
                0_i32,
            )
        };
        Variant::from(lines.iter().map(describe).collect::<Vec<_>>())
    };
    let micros = |time: Duration| Variant::from(u64::try_from(time.as_micros()).unwrap_or(u64::MAX));
    let usage = record.cgroup.as_ref().and_then(|cgroup| cgroup.usage());
    let pid =
        usage.as_ref().and_then(|usage| usage.pids.first()).map_or(0, |pid| pid.as_raw_pid().unsigned_abs());
    let kind = KINDS.iter().find(|(_, kind)| *kind == service.kind).map_or("", |(name, _)| name);
    let restart = RESTARTS.iter().find(|(_, on)| *on == service.restart_on && spec.max_restarts() > 0);
    let cgroup = record.cgroup.as_ref().map(|cgroup| cgroup.path().to_string_lossy().into_owned());
    Properties::from([
        ("Type", kind.into()),
        ("RemainAfterExit", service.remains.into()),
        ("ExecStart", commands(std::slice::from_ref(&program.argv), service.ignores_failure)),
        ("ExecStopPost", commands(&service.stop_post, true)),
        // Always empty, because the variables may be secret.
        ("Environment", Vec::<String>::new().into()),
        ("MainPID", pid.into()),
        ("Restart", restart.map_or("no", |(name, _)| name).into()),
        ("NRestarts", status.run.saturating_sub(1).into()),
        ("TimeoutStartUSec", micros(spec.start_timeout())),
        ("TimeoutStopUSec", micros(spec.grace())),
        ("ControlGroup", cgroup.unwrap_or_default().into()),
        ("MemoryCurrent", usage.map_or(u64::MAX, |usage| usage.memory_bytes).into()),
        ("MemoryMax", limits.memory_limit.into()),
        ("TasksMax", limits.pids_limit.into()),
        ("CPUQuotaPerSecUSec", limits.cpu_limit.map_or(u64::MAX, |millis| millis * 1000).into()),
    ])
}
