//! Jobs that make and remove a unit's mount and binds.

use crate::helper::binds::{self, BindResult};
use crate::helper::caches::{self, CacheSetup};
use crate::helper::job::{Job, JobIo};
use crate::helper::kernel_mount;
use crate::helper::lock::LockClass;
use crate::helper::probe::Presence;
use crate::helper::sidecar::{self, ServeUntil, SidecarMount};
use crate::helper::target::{self, TargetPaths};
use crate::unit::{MountId, ResolvedBind, Sidecar, Source, User};
use anyhow::Result;
use rustix::mount::MountFlags;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::time::Duration;

/// Makes the directories that a run needs.
#[derive(Serialize, Deserialize)]
pub struct PrepareRun {
    pub paths: Option<TargetPaths>,
    pub cache: Option<CacheSetup>,
}

impl Job for PrepareRun {
    type Output = ();
    const LOCK: LockClass = LockClass::Change;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        self.paths.iter().try_for_each(TargetPaths::make)?;
        self.cache.iter().try_for_each(caches::prepare)
    }
}

/// Mounts a kernel file system or a local directory.
#[derive(Serialize, Deserialize)]
pub struct MountWithoutDaemon {
    pub target: PathBuf,
    /// Its path must be resolved.
    pub source: Source,
    /// The bits of the `MountFlags` that the policy forces.
    pub flags: u32,
    pub owning_group: Option<u32>,
    pub timeout: Duration,
}

impl Job for MountWithoutDaemon {
    type Output = MountId;
    const LOCK: LockClass = LockClass::Await;

    fn run(self, io: JobIo<'_>) -> Result<Self::Output> {
        let flags = MountFlags::from_bits_retain(self.flags);
        kernel_mount::mount(
            &self.target,
            &self.source,
            flags,
            self.owning_group,
            self.timeout,
            io.supervisor(),
        )
    }
}

/// Mounts for a daemon that is not root. The descriptor is the FUSE connection.
#[derive(Serialize, Deserialize)]
pub struct MountFuse {
    pub target: PathBuf,
    pub options: String,
    pub user: User,
}

impl Job for MountFuse {
    type Output = MountId;
    const LOCK: LockClass = LockClass::Change;

    fn run(self, io: JobIo<'_>) -> Result<Self::Output> {
        sidecar::mount_fuse(&self.target, io.descriptor()?, &self.options, Some(self.user))
    }
}

/// Mounts for a sidecar's daemon. The descriptor is the FUSE connection.
#[derive(Serialize, Deserialize)]
pub struct MountForSidecar {
    pub target: PathBuf,
    /// Its folder must be resolved.
    pub sidecar: Sidecar,
    pub is_first: bool,
}

impl Job for MountForSidecar {
    type Output = SidecarMount;
    const LOCK: LockClass = LockClass::Change;

    fn run(self, io: JobIo<'_>) -> Result<Self::Output> {
        sidecar::mount_for_sidecar(&self.target, io.descriptor()?, &self.sidecar, self.is_first)
    }
}

/// Answers a sidecar's requests. The descriptor, if there is one, is the FUSE connection to hand over.
#[derive(Serialize, Deserialize)]
pub struct ServeSidecarSocket {
    pub sidecar: Sidecar,
    pub until: ServeUntil,
}

impl Job for ServeSidecarSocket {
    type Output = ();
    const LOCK: LockClass = LockClass::SidecarSocket;

    fn run(self, io: JobIo<'_>) -> Result<Self::Output> {
        sidecar::serve_socket(&self.sidecar, io.optional_descriptor(), self.until, io.supervisor())
    }
}

/// Unmounts one mount and no other. Returns where the mount was before.
#[derive(Serialize, Deserialize)]
pub struct Unmount {
    pub target: PathBuf,
    pub mount: MountId,
}

impl Job for Unmount {
    type Output = Presence;
    const LOCK: LockClass = LockClass::Change;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        target::unmount(&self.target, self.mount)
    }
}

/// Makes binds, or replaces those that show a dead mount. Returns one result for each.
#[derive(Serialize, Deserialize)]
pub struct MakeBinds {
    pub paths: TargetPaths,
    pub mount: MountId,
    pub binds: Vec<ResolvedBind>,
    /// If false, binds that were unmounted from outside are not made again.
    pub remake_unmounted: bool,
    /// False while the mount waits for a sidecar's daemon.
    pub has_daemon: bool,
}

impl Job for MakeBinds {
    type Output = Vec<BindResult>;
    const LOCK: LockClass = LockClass::Bind;

    fn run(self, io: JobIo<'_>) -> Result<Self::Output> {
        binds::make(
            &self.paths,
            self.mount,
            &self.binds,
            self.remake_unmounted,
            self.has_daemon,
            io.supervisor(),
        )
    }
}

/// Tries to remove every bind, and fails if one remains.
#[derive(Serialize, Deserialize)]
pub struct RemoveBinds {
    pub paths: TargetPaths,
    pub mount: Option<MountId>,
    pub binds: Vec<ResolvedBind>,
}

impl Job for RemoveBinds {
    type Output = ();
    const LOCK: LockClass = LockClass::Change;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        binds::remove(&self.paths, self.mount, &self.binds)
    }
}

/// Removes a unit's binds, mount, pins and guard.
#[derive(Serialize, Deserialize)]
pub struct CleanUp {
    pub paths: TargetPaths,
    pub mount: Option<MountId>,
    pub binds: Vec<ResolvedBind>,
    /// Keeps the pins that a later restart needs to repair consumers.
    pub may_restart: bool,
}

impl Job for CleanUp {
    type Output = ();
    const LOCK: LockClass = LockClass::Change;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        binds::remove(&self.paths, self.mount, &self.binds)?;
        self.paths.clean_up(self.mount, self.may_restart)
    }
}
