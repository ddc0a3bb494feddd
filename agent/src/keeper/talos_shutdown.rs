//! Frees a mount whose daemon hangs while Talos shuts down.
//!
//! Talos opens each pod's mount before it arms its forced unmount, and the open has no timeout. By then the agent's
//! pod has stopped, so only the keeper can abort the connection.

use super::connections::Connections;
use crate::layout::RunDir;
use crate::linux::cgroup::Cgroup;
use crate::linux::fuse::Connection;
use crate::linux::mount::PathFd;
use crate::linux::mount_table::{self, Entry};
use crate::linux::process::Status;
use crate::linux::{files, sys};
use crate::unit::UnitStatus;
use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags, openat};
use serde::Deserialize;
use std::collections::HashMap;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// Talos' cgroup for kubelet and the container runtime.
const POD_RUNTIME: &str = "podruntime";

#[derive(Default)]
pub struct Watch {
    checked_at: Option<Instant>,
    /// By device.
    probes: HashMap<u64, Probe>,
}

/// A child process that accesses a mount in the same way as Talos.
struct Probe {
    connection: Connection,
    /// The child holds the other end until it exits.
    child: UnixStream,
    began: Instant,
}

impl Watch {
    /// Returns how long to wait before the next call. `None` if the host is not Talos.
    pub fn free_hung_mounts(&mut self, dir: &RunDir, connections: &mut Connections) -> Option<Duration> {
        if !Cgroup::at(POD_RUNTIME).exists() {
            return None;
        }
        if self.checked_at.is_none_or(|last| last.elapsed() >= CHECK_INTERVAL) {
            self.checked_at = Some(Instant::now());
            // A check that fails is repeated at the next interval.
            let _ = self.check(dir, connections);
        }
        Some(CHECK_INTERVAL)
    }

    fn check(&mut self, dir: &RunDir, connections: &mut Connections) -> Result<()> {
        self.probes.retain(|_, probe| !probe.has_ended());
        if !is_shutting_down()? {
            return Ok(());
        }
        // No daemon will be restarted now, so no caller should wait for one.
        connections.release_all();
        for mount in mounts_of_units(dir)? {
            match self.probes.get(&mount.device) {
                Some(probe) if probe.began.elapsed() >= PROBE_TIMEOUT => _ = probe.connection.abort(),
                Some(_) => {}
                None => {
                    self.probes.extend(Probe::begin(&mount).ok().flatten().map(|probe| (mount.device, probe)))
                }
            }
        }
        Ok(())
    }
}

impl Probe {
    /// `None` if no request is waiting on the mount.
    fn begin(mount: &Entry) -> Result<Option<Self>> {
        let connection = Connection::open(mount.device)?;
        if connection.waiting()?.unwrap_or(0) == 0 {
            return Ok(None);
        }
        let (child, child_end) = UnixStream::pair()?;
        sys::fork(None, &[child_end.as_fd()], || access_mount(&mount.point).is_err().into())?;
        Ok(Some(Self { connection, child, began: Instant::now() }))
    }

    fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(&self.child, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }
}

/// Accesses a clone of the mount, so that Talos does not find the mount busy.
fn access_mount(point: &Path) -> Result<()> {
    // The keeper's standard input is its listening socket, which must close when the keeper dies.
    rustix::stdio::dup2_stdin(rustix::stdio::stderr())?;
    let mount = PathFd::open(point)?.clone_mount()?;
    rustix::fs::fstatfs(&mount)?;
    Ok(openat(&mount, ".", OFlags::DIRECTORY, Mode::empty()).map(drop)?)
}

/// A restart of kubelet or of the runtime leaves the pods running. Only a shutdown ends kubelet, runtime and pods.
fn is_shutting_down() -> Result<bool> {
    let is_running = |service| Cgroup::at(POD_RUNTIME).child(service).is_populated();
    Ok(!is_running("runtime")? && !is_running("kubelet")? && !has_live_pod(&Cgroup::at("kubepods"))?)
}

fn has_live_pod(cgroup: &Cgroup) -> Result<bool> {
    if cgroup.name() == crate::layout::CGROUP || !cgroup.is_populated()? {
        return Ok(false);
    }
    let has_live_process =
        cgroup.pids()?.into_iter().any(|pid| !Status::of(pid.as_raw_pid().unsigned_abs()).is_killed());
    cgroup.children()?.iter().try_fold(has_live_process, |found, child| Ok(found || has_live_pod(child)?))
}

/// The FUSE mounts that records name, as targets or as binds.
fn mounts_of_units(dir: &RunDir) -> Result<Vec<Entry>> {
    #[derive(Deserialize)]
    struct Record {
        #[serde(rename = "life")]
        status: UnitStatus,
    }
    let records = files::list(&dir.records()).into_iter().filter_map(|path| files::read_json(&path).ok()?);
    let known = records
        .flat_map(|Record { status }| status.binds.into_iter().map(|bind| bind.mount).chain([status.mount]));
    let known = known.flatten().filter(|mount| mount.unique.and_then(sys::is_mounted) != Some(false));
    let devices: HashMap<u64, u64> = known.map(|mount| (mount.id, mount.device)).collect();
    let mut table = mount_table::read()?;
    table.retain(|entry| entry.is_fuse() && devices.get(&entry.id) == Some(&entry.device));
    Ok(table)
}
