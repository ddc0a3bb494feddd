//! Replies as tables and lines, for people. Scripts use `json`, so this may change freely.

use crate::unit::quantity::{show_age, show_bytes, show_millis};
use crate::unit::{Identity, Labels};
use mountwarden_api::v1::{self, spec::Source, target::Location};
use std::io::Write;
use std::time::{Duration, SystemTime};

const NONE: &str = "-";
/// These columns are left out if no row has a value, as on a node with no pods.
const OPTIONAL_COLUMNS: [&str; 4] = ["NAMESPACE", "VOLUME", "PODS", "TARGET"];
/// The longest log line that `status` shows whole.
const MAX_LINE_CHARS: usize = 500;

/// The unit that a table's row is about.
pub struct Subject<'a> {
    name: String,
    identity: Identity<'a>,
    since: Option<prost_types::Timestamp>,
}

impl<'a> Subject<'a> {
    pub fn of(unit: &'a v1::Unit) -> Self {
        Self {
            name: name(&unit.owner, &unit.name),
            identity: identity(unit),
            since: unit.created.or(unit.since),
        }
    }
}

pub fn identity(unit: &v1::Unit) -> Identity<'_> {
    static NO_LABELS: Labels = Labels::new();
    let binds = unit.binds.iter().map(|bind| (bind.target.as_str(), bind.pod.as_str()));
    let labels = unit.spec.as_ref().map_or(&NO_LABELS, |spec| &spec.labels);
    Identity::of(labels, binds.chain([(unit.target.as_str(), "")]))
}

/// An enum's value without its prefix: `STATE_READY` is `ready`.
pub fn word(name: &str) -> String {
    let prefixes = ["EVENT_KIND_", "HEALTH_", "REASON_", "STATE_", "STOP_OUTCOME_"];
    prefixes
        .iter()
        .find_map(|prefix| name.strip_prefix(prefix))
        .unwrap_or(name)
        .to_lowercase()
        .replace('_', "-")
}

pub fn time(time: Option<prost_types::Timestamp>) -> Option<String> {
    Some(humantime::format_rfc3339_millis(time?.try_into().ok()?).to_string())
}

/// Aligns rows in columns.
pub fn table(rows: impl IntoIterator<Item = impl AsRef<[String]>>) -> String {
    let mut table = tabwriter::TabWriter::new(Vec::new()).padding(2);
    for row in rows {
        let cells: Vec<String> = row.as_ref().iter().map(|cell| printable(cell)).collect();
        let _ = writeln!(table, "{}", cells.join("\t").trim_end());
    }
    String::from_utf8_lossy(&table.into_inner().unwrap_or_default()).into_owned()
}

fn with_header<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    table([header.map(str::to_owned)].into_iter().chain(rows))
}

/// A table in which each row begins with its unit's names and age.
pub fn with_subjects<'a, const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = (Subject<'a>, [Option<String>; N])>,
) -> String {
    let header = [&["NAME", "NAMESPACE", "VOLUME", "PODS", "AGE"][..], &header].concat();
    let row = |(Subject { name, identity, since }, cells): (Subject<'_>, [Option<String>; N])| {
        [&[Some(name)][..], &identity.texts(), &[elapsed(since).map(show_age)], &cells].concat()
    };
    let rows: Vec<Vec<Option<String>>> = rows.map(row).collect();
    let is_shown = |column: &usize| {
        !OPTIONAL_COLUMNS.contains(&header[*column]) || rows.iter().any(|row| row[*column].is_some())
    };
    let columns: Vec<usize> = (0..header.len()).filter(is_shown).collect();
    let titles: Vec<String> = columns.iter().map(|column| header[*column].to_owned()).collect();
    let cells = |row: &Vec<Option<String>>| {
        columns.iter().map(|column| row[*column].as_deref().unwrap_or(NONE).to_owned()).collect()
    };
    table([titles].into_iter().chain(rows.iter().map(cells)))
}

pub fn list<'a>(units: &'a [v1::Unit]) -> String {
    let row = |unit: &'a v1::Unit| {
        let cpu_limit = unit.resources.and_then(|limits| limits.cpu_limit_millis).map(show_millis);
        let reason = unit.last_ending.as_ref().map(|ending| match (ending.exit_code, ending.signal) {
            (Some(code), _) => format!("exit {code}"),
            (_, Some(signal)) => format!("signal {signal}"),
            _ if ending.reason() == v1::Reason::Oom => "OOM".to_owned(),
            _ => word(ending.reason().as_str_name()),
        });
        // A target that the agent chose is in its own folder, and tells an operator nothing.
        let location = unit.spec.as_ref().and_then(|spec| spec.target.as_ref()?.location.as_ref());
        let target = matches!(location, Some(Location::Path(_))).then(|| unit.target.clone());
        let cells = [
            Some(state(unit)),
            Some(unit.run.to_string()),
            memory(unit),
            cpu_limit,
            unit.uploads.as_ref().map(|uploads| match uploads.problem.as_str() {
                "" => uploads.pending_files.to_string(),
                _ => "?".to_owned(),
            }),
            reason,
            target,
        ];
        (Subject::of(unit), cells)
    };
    with_subjects(["STATE", "RUN", "MEMORY", "CPU", "PENDING", "LAST END", "TARGET"], units.iter().map(row))
}

pub fn status(unit: &v1::Unit) -> String {
    let non_empty = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
    let usage = unit.usage.as_ref();
    let spec = unit.spec.clone().unwrap_or_default();
    let source = spec.source.map(|source| match source {
        Source::Program(program) => {
            shlex::try_join(program.argv.iter().map(String::as_str)).unwrap_or_default()
        }
        Source::KernelMount(mount) => format!("{} {} {}", mount.r#type, mount.source, mount.options),
        Source::LocalDirectory(directory) => directory.path,
        Source::Sidecar(sidecar) => format!("a sidecar, through {}", sidecar.folder),
    });
    let set_aside = unit.cache.map(|cache| cache.set_aside_files).filter(|files| *files > 0);
    let binds = unit.binds.iter().map(|bind| {
        let subpath =
            non_empty(&bind.subpath).map(|subpath| format!(", showing {subpath}")).unwrap_or_default();
        let access = if bind.read_only { ", read-only" } else { "" };
        let pod = non_empty(&bind.pod).map(|pod| format!(", for {pod}")).unwrap_or_default();
        ("Bind", Some(format!("{}{subpath}{access}{pod}", bind.target)))
    });
    let [namespace, volume, pods] = identity(unit).texts();
    let rows = [
        ("Name", Some(name(&unit.owner, &unit.name))),
        ("Namespace", namespace),
        ("Volume", volume),
        ("Pods", pods),
        ("Age", unit.created.map(|created| age(Some(created)))),
        ("Labels", non_empty(&labels(&spec.labels))),
        ("State", Some(format!("{}, for {}", state(unit), age(unit.since)))),
        ("Problem", non_empty(&unit.problem)),
        ("Target", non_empty(&unit.target)),
        ("Source", source),
        ("Runtime", non_empty(&unit.runtime_digest)),
        ("Pod", non_empty(&spec.pod_uid)),
        ("Run", Some(unit.run.to_string())),
        ("Cgroup", non_empty(&unit.cgroup)),
        ("Pids", usage.map(|usage| usage.pids.iter().map(u32::to_string).collect::<Vec<_>>().join(" "))),
        (
            "Using",
            usage.map(|usage| format!("{} of memory, {} tasks", show_bytes(usage.memory_bytes), usage.tasks)),
        ),
        ("Limits", unit.resources.as_ref().map(resources)),
        ("Uploads", unit.uploads.as_ref().map(uploads)),
        ("Cache", unit.cache.as_ref().map(cache_usage)),
        ("Set aside", set_aside.map(|count| format!("{}; see `mountwarden set-aside list`", files(count)))),
        (
            "Last end",
            unit.last_ending
                .as_ref()
                .map(|end| format!("run {} {}, {} ago", end.run, end.message, age(end.time))),
        ),
        ("Last repair", unit.last_repair.as_ref().map(|repair| repair.message.clone())),
        (
            "Open files",
            spec.restart
                .and_then(|policy| policy.keep_open_files)
                .map(|limit| format!("kept through a pause of up to {limit}")),
        ),
        (
            "Last pause",
            unit.last_pause.as_ref().map(|pause| format!("{}, {} ago", pause.message, age(pause.time))),
        ),
        ("Stand-ins", (unit.stand_ins > 0).then(|| format!("{}, for files of earlier runs", unit.stand_ins))),
        ("Stop", unit.stop_result.as_ref().map(stop_result)),
    ];
    fields(rows.into_iter().chain(binds))
}

/// The end of `status`. The lines are indented, so that none can pass for a field.
pub fn log(log: &[u8]) -> String {
    let line = |line: &str| match line.char_indices().nth(MAX_LINE_CHARS) {
        Some((end, _)) => format!("\n  {}…", printable(&line[..end])),
        None => format!("\n  {}", printable(line)),
    };
    String::from_utf8_lossy(log).lines().map(line).collect()
}

fn labels(labels: &Labels) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
}

fn files(count: u64) -> String {
    format!("{count} file{}", if count == 1 { "" } else { "s" })
}

fn uploads(uploads: &v1::Uploads) -> String {
    let pending = match uploads.pending_files {
        0 => "none pending".to_owned(),
        count => format!("{} pending, {}", files(count), show_bytes(uploads.pending_bytes)),
    };
    match uploads.problem.as_str() {
        "" => format!("{pending}, as of {} ago", age(uploads.time)),
        problem => format!("unknown: {problem}"),
    }
}

fn cache_usage(cache: &v1::CacheUsage) -> String {
    let used = show_bytes(cache.used_bytes);
    match cache.size_bytes.map(show_bytes) {
        Some(size) if cache.enforced => format!("{used} of {size}"),
        Some(size) => format!("{used} of {size}, not enforced: it has no project quota"),
        None => used,
    }
}

pub fn info(info: &v1::InfoResponse) -> String {
    let [requested, budget, left] =
        [info.memory_requested_bytes, info.memory_budget_bytes, info.memory_left_bytes].map(show_bytes);
    let rows = [
        ("Version", Some(info.version.clone())),
        ("Kernel", Some(info.kernel.clone())),
        ("Cgroup", Some(info.cgroup.clone())),
        ("Mount roots", Some(info.mount_roots.join(" "))),
        ("Source roots", (!info.source_roots.is_empty()).then(|| info.source_roots.join(" "))),
        ("Owner", Some(info.owner.clone())),
        ("Memory budget", Some(format!("{requested} requested of {budget}, {left} left"))),
        (
            "Set aside",
            info.memory_reserved_bytes
                .map(|bytes| format!("{}, which follows the requests", show_bytes(bytes))),
        ),
        ("Units", Some(format!("{} of at most {}, {} left", info.units, info.max_units, info.units_left))),
        ("Defaults", info.defaults.as_ref().map(resources)),
        ("Drained", info.draining.then(|| "yes; `mountwarden drain --undo` accepts units again".to_owned())),
    ];
    let foreign = info
        .foreign_mounts
        .iter()
        .map(|mount| ("Foreign mount", Some(format!("{} ({})", mount.target, mount.r#type))));
    let warnings = info.warnings.iter().map(|warning| ("Warning", Some(warning.clone())));
    fields(rows.into_iter().chain(foreign).chain(warnings))
}

pub fn stats(stats: &v1::StatsResponse) -> String {
    let [used, total, available] =
        [stats.used_bytes, stats.total_bytes, stats.available_bytes].map(show_bytes);
    fields([
        ("Space", Some(format!("{used} used of {total}, {available} available"))),
        ("Inodes", Some(format!("{} used of {}", stats.used_inodes, stats.total_inodes))),
        ("Cache", stats.cache_bytes.map(show_bytes)),
    ])
}

pub fn runtimes(runtimes: &[v1::Runtime]) -> String {
    with_header(
        ["NAME", "DIGEST"],
        runtimes.iter().map(|runtime| [name(&runtime.owner, &runtime.name), runtime.digest.clone()]),
    )
}

pub fn caches<'a>(caches: &'a [v1::CacheFolder], units: &'a [v1::Unit]) -> String {
    let row = |cache: &'a v1::CacheFolder| {
        let user = units.iter().find(|unit| (&unit.owner, &unit.name) == (&cache.owner, &cache.name));
        let subject = Subject {
            name: name(&cache.owner, &cache.name),
            identity: user.map_or_else(|| Identity::of(&cache.labels, []), identity),
            since: cache.since,
        };
        let state = if cache.left_over { "left-over" } else { "in-use" };
        let cells = [
            state.to_owned(),
            show_bytes(cache.used_bytes),
            cache.set_aside_files.to_string(),
            cache.path.clone(),
        ];
        (subject, cells.map(Some))
    };
    with_subjects(["STATE", "SIZE", "SET ASIDE", "PATH"], caches.iter().map(row))
}

pub fn set_aside(files: &[v1::SetAsideFile]) -> String {
    let row = |file: &v1::SetAsideFile| {
        [name(&file.owner, &file.name), show_bytes(file.size_bytes), file.path.clone()]
    };
    with_header(["NAME", "SIZE", "FILE"], files.iter().map(row))
}

/// A name as the operator types it: `owner/name`, or only `name` for the default owner.
pub fn name(owner: &str, name: &str) -> String {
    if owner == crate::unit::Owner::default().to_string() {
        name.to_owned()
    } else {
        format!("{owner}/{name}")
    }
}

pub fn started(unit: &v1::Unit) -> String {
    match unit.target.as_str() {
        "" => format!("{} is started", unit.name),
        target => format!("{} is mounted on {}", unit.name, printable(target)),
    }
}

pub fn restarted(unit: &v1::Unit) -> String {
    let pause = unit.last_pause.as_ref().map(|pause| format!(": {}", printable(&pause.message)));
    let forced = unit.stop_result.as_ref().filter(|result| result.outcome() == v1::StopOutcome::Forced);
    let forced = forced.map(|result| format!("\nthe old daemon's end was {}", stop_result(result)));
    format!("{} is restarted{}{}", unit.name, pause.unwrap_or_default(), forced.unwrap_or_default())
}

pub fn stop_result(result: &v1::StopResult) -> String {
    match result.outcome() {
        v1::StopOutcome::Forced => {
            format!("forced, so an upload may have been cut short: {}", printable(&result.message))
        }
        outcome => word(outcome.as_str_name()),
    }
}

/// The outcome of a drain or an undrain for each unit.
pub fn outcomes(units: &[v1::Unit]) -> String {
    with_header(
        ["NAME", "STATE", "DETAIL"],
        units.iter().map(|unit| [name(&unit.owner, &unit.name), state(unit), detail(unit)]),
    )
}

pub fn event(event: &v1::WatchResponse) -> String {
    let time = time(event.time).unwrap_or_default();
    let kind = word(event.kind().as_str_name());
    let Some(unit) = &event.unit else { return format!("{time}  {kind}") };
    let pause = unit.last_pause.as_ref().filter(|_| event.kind() == v1::EventKind::PauseEnded);
    printable(&format!(
        "{time}  {kind:<14}  {}  run {}  {}  {}",
        name(&unit.owner, &unit.name),
        unit.run,
        state(unit),
        pause.map_or_else(|| detail(unit), |pause| pause.message.clone())
    ))
}

pub fn memory(unit: &v1::Unit) -> Option<String> {
    let used = unit.usage.as_ref().map_or(NONE.to_owned(), |usage| show_bytes(usage.memory_bytes));
    Some(format!("{used}/{}", show_bytes(unit.resources?.memory_limit_bytes?)))
}

/// A unit's state, or its health if it is ready but unhealthy.
fn state(unit: &v1::Unit) -> String {
    match unit.health() {
        v1::Health::Degraded | v1::Health::Unresponsive => word(unit.health().as_str_name()),
        _ => word(unit.state().as_str_name()),
    }
}

/// The most relevant message for a unit's current state.
fn detail(unit: &v1::Unit) -> String {
    let ending = unit
        .last_ending
        .as_ref()
        .filter(|ending| ending.run == unit.run)
        .map(|ending| ending.message.clone());
    let repair = unit
        .last_repair
        .as_ref()
        .and_then(|repair| (unit.state() == v1::State::Ready).then(|| repair.message.clone()));
    let problem = Some(unit.problem.clone()).filter(|problem| !problem.is_empty());
    problem.or_else(|| unit.stop_result.as_ref().map(stop_result)).or(ending).or(repair).unwrap_or_default()
}

pub fn resources(limits: &v1::Resources) -> String {
    format!(
        "memory {} (requests {}), swap {}, CPU {} (requests {}), {} pids, {} open files",
        show_bytes(limits.memory_limit_bytes()),
        show_bytes(limits.memory_request_bytes()),
        show_bytes(limits.swap_limit_bytes()),
        limits.cpu_limit_millis.map_or("unlimited".to_owned(), show_millis),
        show_millis(limits.cpu_request_millis()),
        limits.pids_limit(),
        limits.open_files_limit(),
    )
}

fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, Option<String>)>) -> String {
    table(fields.into_iter().filter_map(|(name, value)| Some([format!("{name}:"), value?])))
}

fn age(since: Option<prost_types::Timestamp>) -> String {
    humantime::format_duration(Duration::from_secs(elapsed(since).unwrap_or_default().as_secs())).to_string()
}

/// Zero if the clock has been set back.
fn elapsed(since: Option<prost_types::Timestamp>) -> Option<Duration> {
    Some(SystemTime::try_from(since?).ok()?.elapsed().unwrap_or_default())
}

/// Escapes control characters, so that a caller's text cannot move the cursor or begin a row.
fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_has_the_columns_of_kubernetes_only_if_a_unit_fills_them() {
        let created = Some((SystemTime::now() - Duration::from_secs(3 * 60 * 60)).into());
        let mut unit = v1::Unit { owner: "root".into(), name: "a".into(), created, ..Default::default() };
        let shown = |unit: &v1::Unit| with_subjects(["RUN"], [(Subject::of(unit), [None])].into_iter());
        assert_eq!(shown(&unit), "NAME  AGE  RUN\na     3h   -\n");
        unit.binds.push(v1::Bind { pod: "b\n\tc".into(), ..Default::default() });
        assert_eq!(shown(&unit), "NAME  PODS    AGE  RUN\na     b\\n\\tc  3h   -\n");
    }

    #[test]
    fn a_daemons_lines_stay_text_and_short() {
        assert_eq!(log(b"State: ready\n\x1b[2J\xff"), "\n  State: ready\n  \\u{1b}[2J\u{fffd}");
        assert_eq!(log("é".repeat(501).as_bytes()), format!("\n  {}…", "é".repeat(500)));
    }
}
