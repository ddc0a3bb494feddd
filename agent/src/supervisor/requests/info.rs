//! The requests about the whole node: its free capacity, the agent's health, and the mounts that no unit made.

use crate::linux::cgroup::Cgroup;
use crate::linux::host;
use crate::linux::mount_table::{self, Entry};
use crate::supervisor::handle::Supervisor;
use crate::supervisor::record::Record;
use crate::supervisor::table::Reservation;
use crate::unit::Grant;
use anyhow::{Context, Result, ensure};
use std::collections::HashSet;
use std::path::PathBuf;

pub struct Info {
    pub cgroup: Cgroup,
    pub memory_budget: u64,
    pub memory_requested: u64,
    pub memory_left: u64,
    pub memory_reserved: Option<u64>,
    pub units: usize,
    pub units_left: usize,
    pub draining: bool,
    pub warnings: Vec<String>,
}

pub fn info(supervisor: &Supervisor, grant: &Grant) -> Info {
    let visible = supervisor.units().admitted(|record| grant.may_see(&record.key.owner));
    let all = supervisor.units().admitted(|_| true);
    let memory_budget = supervisor.env().budget().min(grant.memory_budget.unwrap_or(u64::MAX));
    let left_of_node = supervisor.env().budget().saturating_sub(all.memory);
    let reservation = supervisor.units().reservation();
    Info {
        cgroup: supervisor.env().cgroups().locate(),
        memory_budget,
        memory_requested: visible.memory,
        memory_left: memory_budget.saturating_sub(visible.memory).min(left_of_node),
        memory_reserved: reservation.map(Reservation::reserved),
        units: visible.units,
        units_left: (supervisor.env().settings().max_units as usize).saturating_sub(all.units),
        draining: supervisor.env().is_draining(),
        warnings: supervisor
            .env()
            .warnings()
            .into_iter()
            .chain(reservation.and_then(Reservation::warning))
            .collect(),
    }
}

/// The FUSE mounts under the grant's mount roots that no unit made.
pub fn foreign_mounts(supervisor: &Supervisor, grant: &Grant) -> Result<Vec<Entry>> {
    let target = |record: &Record| {
        record.target.clone().filter(|_| !record.status.is_over() || record.status.mount.is_some())
    };
    let targets: HashSet<PathBuf> =
        supervisor.units().all().iter().filter_map(|unit| unit.read(target)).collect();
    let mut table = mount_table::read()?;
    // Mounts are matched by device, because anyone may bind a unit's mount, as kubelet does for a subPath.
    let is_of_unit = |mount: &&Entry| {
        targets.contains(&mount.point) || mount.point.starts_with(supervisor.env().run_dir().path())
    };
    let devices: HashSet<u64> = table.iter().filter(is_of_unit).map(|mount| mount.device).collect();
    let roots: Vec<&PathBuf> =
        grant.mount_roots.iter().map(|root| supervisor.env().real_root(root).unwrap_or(root)).collect();
    let is_inside = |mount: &Entry| roots.iter().any(|root| mount.point.starts_with(root));
    table.retain(|mount| mount.is_fuse() && !devices.contains(&mount.device) && is_inside(mount));
    Ok(table)
}

/// Whether a unit could be started now, if the budget has room.
pub async fn check_health(supervisor: &Supervisor) -> Result<()> {
    tokio::time::timeout(supervisor.env().settings().probe_timeout, supervisor.env().keeper().catch_up())
        .await
        .context("the keeper does not answer")?;
    ensure!(!supervisor.env().is_draining(), "the node is drained");
    host::check_cgroup_v2().and_then(|()| host::check_controllers())
}
