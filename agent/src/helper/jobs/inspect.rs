//! Jobs that look at paths and mounts.

use crate::helper::discovery::{self, DiscoveredMount};
use crate::helper::job::{Job, JobIo};
use crate::helper::lock::LockClass;
use crate::helper::probe::{self, BatchProbeItem, BatchResult, MountOutcome, Presence, ProbeResult};
use crate::helper::resolve::{self, Resolved, Role};
use crate::helper::target;
use crate::linux::cgroup::Cgroup;
use crate::unit::MountId;
use anyhow::Result;
use rustix::mount::MountFlags;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::time::Duration;

/// Does nothing. Its reply shows that helpers can run.
#[derive(Serialize, Deserialize)]
pub struct Ping;

impl Job for Ping {
    type Output = ();
    const LOCK: LockClass = LockClass::Resolve;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        Ok(())
    }
}

/// Finds what a caller's path leads to.
#[derive(Serialize, Deserialize)]
pub struct Resolve {
    pub path: PathBuf,
    pub role: Role,
    pub roots: Vec<PathBuf>,
}

impl Job for Resolve {
    type Output = Resolved;
    const LOCK: LockClass = LockClass::Resolve;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        resolve::resolve(&self.path, self.role, &self.roots)
    }
}

/// Waits until a run's mount answers, or is dead.
#[derive(Serialize, Deserialize)]
pub struct AwaitMount {
    pub target: PathBuf,
    /// Whether the program that mounts has finished, so that there is nothing to wait for.
    pub finished: bool,
    /// The bits of the `MountFlags` that the policy forces.
    pub flags: u32,
}

impl Job for AwaitMount {
    type Output = MountOutcome;
    const LOCK: LockClass = LockClass::Await;
    const IS_PROBE: bool = true;

    fn run(self, io: JobIo<'_>) -> Result<Self::Output> {
        probe::await_mount(
            &self.target,
            self.finished,
            MountFlags::from_bits_retain(self.flags),
            io.supervisor(),
        )
    }
}

/// Finds where a service has mounted.
#[derive(Serialize, Deserialize)]
pub struct DiscoverMount {
    pub candidates: Vec<PathBuf>,
    pub run: Cgroup,
    /// The bits of the `MountFlags` that the policy forces.
    pub flags: u32,
    /// If false, the helper looks only once.
    pub waits: bool,
}

impl Job for DiscoverMount {
    type Output = Option<DiscoveredMount>;
    const LOCK: LockClass = LockClass::Await;
    const IS_PROBE: bool = true;

    fn run(self, io: JobIo<'_>) -> Result<Self::Output> {
        discovery::discover(
            &self.candidates,
            &self.run,
            MountFlags::from_bits_retain(self.flags),
            self.waits,
            io.supervisor(),
        )
    }
}

/// Asks a mount's daemon for `statfs`.
#[derive(Serialize, Deserialize)]
pub struct Probe {
    pub target: PathBuf,
    pub mount: MountId,
    pub caller_may_unmount: bool,
}

impl Job for Probe {
    type Output = ProbeResult;
    const LOCK: LockClass = LockClass::Probe;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        probe::probe(&self.target, self.mount, self.caller_may_unmount)
    }
}

/// Probes many mounts, one after another. The descriptor is the helpers' lock file.
#[derive(Serialize, Deserialize)]
pub struct BatchProbe {
    pub items: Vec<BatchProbeItem>,
    /// The helper begins no probe after this time.
    pub time: Duration,
}

impl Job for BatchProbe {
    type Output = BatchResult;
    const LOCK: LockClass = LockClass::Probe;

    fn run(self, io: JobIo<'_>) -> Result<Self::Output> {
        probe::probe_batch(&self.items, self.time, io.descriptor()?)
    }
}

/// Finds whether a mount is still on its target. It asks no daemon.
#[derive(Serialize, Deserialize)]
pub struct Locate {
    pub target: PathBuf,
    pub mount: MountId,
}

impl Job for Locate {
    type Output = Presence;
    const LOCK: LockClass = LockClass::Change;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        Ok(probe::locate(&self.target, self.mount)?.presence)
    }
}

/// Finds the mount on a target, such as one that a run made and never reported.
#[derive(Serialize, Deserialize)]
pub struct FindMount {
    pub target: PathBuf,
    pub only_fuse: bool,
}

impl Job for FindMount {
    type Output = Option<MountId>;
    const LOCK: LockClass = LockClass::Change;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        target::find_mount(&self.target, self.only_fuse)
    }
}
