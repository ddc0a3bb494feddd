//! The node as a whole: what is left of its capacity, whether the agent is healthy, and whose mounts it has.

use super::{Record, Supervisor, lock};
use crate::linux::cgroup::Cgroup;
use crate::linux::host;
use crate::linux::mount_table::{self, Entry};
use crate::unit::Grant;
use anyhow::{Context, Result, ensure};
use std::collections::HashSet;
use std::path::PathBuf;

pub struct Info {
    pub cgroup: Cgroup,
    pub memory_budget: u64,
    pub memory_requested: u64,
    pub memory_left: u64,
    pub units: usize,
    pub units_left: usize,
    pub draining: bool,
    pub warnings: Vec<String>,
}

impl Supervisor {
    pub fn info(&self, grant: &Grant) -> Info {
        let (units, memory_requested) = self.admitted(|record| grant.may_see(&record.key.owner));
        let (all_units, all_requested) = self.admitted(|_| true);
        let memory_budget = self.node.budget().min(grant.memory_budget.unwrap_or(u64::MAX));
        let left_of_node = self.node.budget().saturating_sub(all_requested);
        Info {
            cgroup: self.node.cgroups.locate(),
            memory_budget,
            memory_requested,
            memory_left: memory_budget.saturating_sub(memory_requested).min(left_of_node),
            units,
            units_left: (self.node.settings.max_units as usize).saturating_sub(all_units),
            draining: self.is_draining(),
            warnings: lock(&self.warnings).clone(),
        }
    }

    /// The FUSE mounts under the grant's mount roots that no unit made.
    pub fn foreign_mounts(&self, grant: &Grant) -> Result<Vec<Entry>> {
        let target = |record: &Record| {
            record.target.clone().filter(|_| !record.status.is_over() || record.status.mount.is_some())
        };
        let targets: HashSet<PathBuf> = self.all().iter().filter_map(|unit| unit.read(target)).collect();
        let mut table = mount_table::read()?;
        // By device, because anyone may bind a unit's mount, as kubelet does for a subPath.
        let is_units = |mount: &&Entry| {
            targets.contains(&mount.point) || mount.point.starts_with(self.node.run_dir.path())
        };
        let devices: HashSet<u64> = table.iter().filter(is_units).map(|mount| mount.device).collect();
        let roots: Vec<&PathBuf> =
            grant.mount_roots.iter().map(|root| self.node.real_roots.get(root).unwrap_or(root)).collect();
        let is_inside = |mount: &Entry| roots.iter().any(|root| mount.point.starts_with(root));
        table.retain(|mount| mount.is_fuse() && !devices.contains(&mount.device) && is_inside(mount));
        Ok(table)
    }

    /// Whether a unit could be started now, given room.
    pub async fn check_health(&self) -> Result<()> {
        tokio::time::timeout(self.node.settings.probe_timeout, self.node.keeper.catch_up())
            .await
            .context("the keeper does not answer")?;
        ensure!(!self.is_draining(), "the node is drained");
        host::check_cgroup_v2().and_then(|()| host::check_controllers())
    }
}
