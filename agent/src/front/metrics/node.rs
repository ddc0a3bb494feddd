//! The metrics of the node as a whole. docs/monitoring.md lists them.

use crate::supervisor::requests;
use crate::supervisor::{Record, Supervisor};
use crate::unit::State;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

pub fn registry(supervisor: &Supervisor, records: &[Record]) -> Registry {
    let info = requests::info(supervisor, supervisor.env().operator());
    let mut registry = Registry::with_prefix("mountwarden");
    let gauges = [
        ("memory_budget_bytes", "The memory that all units share", info.memory_budget),
        ("memory_requested_bytes", "The memory requests of all admitted units", info.memory_requested),
        (
            "memory_reserved_bytes",
            "The memory that is set aside for the units",
            info.memory_reserved.unwrap_or(info.memory_budget),
        ),
        ("units_limit", "The most units at a time", supervisor.env().settings().max_units.into()),
        ("draining", "Whether the node is drained", info.draining.into()),
        ("warnings", "How many warnings the agent has for the operator", info.warnings.len() as u64),
    ];
    // A value that cannot be read is left out, since 0 would be misleading.
    let readings = [
        (
            "memory_used_bytes",
            "The memory that is charged to the budget's cgroup",
            info.cgroup.number("memory.current"),
        ),
        (
            "left_over_caches",
            "Caches that no unit is using, with files that were set aside or may not have been uploaded",
            requests::count_left_over_caches(supervisor).ok().map(|count| count as u64),
        ),
    ];
    let readings = readings.into_iter().filter_map(|(name, help, value)| Some((name, help, value?)));
    for (name, help, value) in gauges.into_iter().chain(readings) {
        registry.register(name, help, ConstGauge::new(value));
    }

    let (build, states) = (Family::<_, Gauge>::default(), Family::<_, Gauge>::default());
    build.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))]).set(1);
    for state in State::LISTED {
        let count = records.iter().filter(|record| record.state() == state).count();
        states.get_or_create(&[("state", format!("{state:?}").to_lowercase())]).set(count as i64);
    }
    registry.register("build_info", "The agent's version", build);
    registry.register("units", "Units, by state", states);
    supervisor.units().counters().register(&mut registry);
    registry
}
