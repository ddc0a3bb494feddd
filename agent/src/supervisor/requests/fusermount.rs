//! Mounts and unmounts for a unit's daemon that runs as an ordinary user, which lacks the privilege to do that.

use crate::helper::jobs;
use crate::layout::{UnitId, inside};
use crate::linux::cgroup::Cgroup;
use crate::linux::fuse;
use crate::protocol::fuse::FuseRequest;
use crate::supervisor::env::shortage::retry_in_shortage;
use crate::supervisor::handle::Supervisor;
use crate::supervisor::record::Record;
use crate::unit::{Key, Phase, Target, UnitStatus};
use anyhow::{Context, Result, bail, ensure};
use rustix::process::Pid;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;

/// A caller is identified by its cgroup, which a process that is not root cannot leave.
pub fn unit_of_daemon(supervisor: &Supervisor, pid: Pid) -> Result<Key> {
    let is_in = |cgroup: &Cgroup, record: &Record| {
        record.spec.user().is_some()
            && UnitId::of(cgroup.name()) == Some(record.id)
            && record.cgroup.is_some()
            && record.cgroup.iter().any(|run| run.path().parent() == cgroup.path().parent())
    };
    let unit = Cgroup::of(pid)?.and_then(|cgroup| supervisor.units().first(|record| is_in(&cgroup, record)));
    let why = "it cannot mount without CAP_SYS_ADMIN; let the daemon keep that, or give its unit a user";
    Ok(unit.context(why)?.read(|record| record.key.clone()))
}

/// Returns the FUSE connection for a mount request, and `None` for an unmount request.
pub async fn serve_daemon(supervisor: &Supervisor, key: &Key, request: FuseRequest) -> Result<Option<File>> {
    let unit = supervisor.units().require(key)?;
    let record = unit.record();
    let (target, user) = record.mount_point().zip(record.spec.user()).context("its unit has no target")?;
    let (FuseRequest::Mount { mountpoint, .. } | FuseRequest::Unmount { mountpoint }) = &request;
    let is_target = match &record.spec.target {
        _ if record.runtime.is_some() => mountpoint == Path::new(inside::TARGET),
        Target::Path { path, .. } if path == mountpoint && record.stage.is_none() => true,
        _ => *mountpoint == target,
    };
    ensure!(is_target, "{mountpoint:?} is not the target of its unit");
    match request {
        FuseRequest::Mount { options, .. } => {
            ensure!(record.status.phase == Phase::Starting, "its unit is not starting");
            let device = retry_in_shortage(fuse::open_device).await?;
            let is_over =
                |status: &UnitStatus| status.phase != Phase::Starting || status.run != record.status.run;
            // A mount that came after the run would belong to no one.
            tokio::select! {
                biased;
                made = unit.ask_with(jobs::MountFuse { target, options, user }, Some(device.as_fd())) => made?,
                _ = unit.wait_until(is_over) => bail!("its unit is no longer starting"),
            };
            Ok(Some(device))
        }
        FuseRequest::Unmount { .. } => {
            let mount = record.status.mount.context("it is not a FUSE mount (Invalid argument)")?;
            unit.ask(jobs::Unmount { target, mount }).await.map(|_| None)
        }
    }
}
