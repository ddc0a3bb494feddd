//! What differs between the kinds of unit. The steps that all kinds share ask `MountSource`.

mod kernel;
mod lost_mount;
mod program;
pub mod service;
pub mod sidecar;

pub use service::CallerHandoff;

use super::record::Record;
use super::runs::Run;
use super::table::UnitTable;
use super::unit::Unit;
use crate::helper::Role;
use crate::unit::{Cause, Event, Source, Spec};
use anyhow::Result;
use futures_util::future::{BoxFuture, FutureExt};
use rustix::process::Signal;
use service::ServiceSource;
use sidecar::SidecarSource;
use std::path::PathBuf;
use std::sync::Arc;

/// A kind of unit, with the state that only this kind has. That state is lost when the agent exits.
pub enum MountSource {
    /// A daemon or a mount helper that the agent runs.
    Program,
    /// A kernel file system or a local directory, which the agent mounts itself.
    Kernel,
    Sidecar(SidecarSource),
    Service(ServiceSource),
}

/// A path of a request that names what is mounted.
pub struct SourcePath {
    /// Where the request has the path.
    pub field: &'static str,
    pub path: PathBuf,
    pub role: Role,
}

pub fn source_path(spec: &Spec) -> Option<SourcePath> {
    let (field, path, role) = match &spec.source {
        Source::Directory { path, .. } => ("spec.local_directory.path", path.clone(), Role::Directory),
        Source::Kernel(mount) if mount.is_on_device() => {
            ("spec.kernel_mount.source", mount.source.clone().into(), Role::Device)
        }
        Source::Sidecar(sidecar) => {
            (sidecar::FOLDER_FIELD, sidecar.folder.clone(), Role::Target { may_be_missing: false })
        }
        Source::Kernel(_) | Source::Program(_) => return None,
    };
    Some(SourcePath { field, path, role })
}

/// Whether the unit has a program or holds a disk. In container mode such a unit must end with the agent.
pub fn ends_with_container(record: &Record) -> bool {
    match record.spec.source {
        Source::Program(_) => true,
        Source::Kernel(_) | Source::Directory { .. } => record.source.is_some(),
        Source::Sidecar(_) => false,
    }
}

impl MountSource {
    pub fn new(spec: &Spec, units: &Arc<UnitTable>, handoff: Option<CallerHandoff>) -> Self {
        match spec.source {
            Source::Program(_) if spec.is_service() => Self::Service(ServiceSource::new(units, handoff)),
            Source::Program(_) => Self::Program,
            Source::Kernel(_) | Source::Directory { .. } => Self::Kernel,
            Source::Sidecar(_) => Self::Sidecar(SidecarSource::default()),
        }
    }

    /// A gRPC start can take over a failed service, which is then a plain program. No other kind changes.
    pub fn follow(&mut self, spec: &Spec) {
        if matches!(self, Self::Service(_)) && !spec.is_service() {
            *self = Self::Program;
        }
    }

    /// Starts a run, and waits until it is ready or has failed.
    pub fn start<'a>(&'a self, unit: &'a Unit, record: &'a Record) -> BoxFuture<'a, Result<Event>> {
        match self {
            Self::Program => program::start(unit, record).boxed(),
            Self::Kernel => kernel::start(unit, record).boxed(),
            Self::Sidecar(sidecar) => sidecar.start(unit, record).boxed(),
            Self::Service(service) => service.start(unit, record).boxed(),
        }
    }

    /// Waits for what only the source can see of a running unit, such as the end of its daemon.
    pub fn watch<'a>(
        &'a self,
        unit: &'a Unit,
        record: &'a Record,
        run: &'a Run<'_>,
    ) -> BoxFuture<'a, Result<Event>> {
        match self {
            Self::Service(service) if !record.spec.mounts() => {
                service.watch(unit, record, run).map(Ok).boxed()
            }
            Self::Program | Self::Service(_) => program::watch(unit, record, run).map(Ok).boxed(),
            Self::Kernel => kernel::watch(unit).map(Ok).boxed(),
            Self::Sidecar(sidecar) => sidecar.watch(unit, record).boxed(),
        }
    }

    /// Decides why the mount has gone from its target: someone unmounted it, or its daemon is failing.
    pub async fn explain_lost_mount(&self, unit: &Unit, record: &Record, run: &Run<'_>) -> Cause {
        if let Some(crash) = run.recent_cause().await.filter(Cause::is_crash) {
            return crash;
        }
        match self {
            Self::Program if record.spec.has_daemon() => lost_mount::explain(unit, record, run).await,
            Self::Service(_) => lost_mount::explain_for_service(unit, run).await,
            Self::Program | Self::Kernel | Self::Sidecar(_) => Cause::Unmounted,
        }
    }

    /// Waits until a new run could succeed.
    pub async fn before_restart(&self, unit: &Unit, record: &Record) {
        if let Self::Sidecar(_) = self {
            sidecar::await_return(unit, record).await;
        }
    }

    /// Whether a daemon serves the mount as soon as `start` has returned.
    pub fn serves_at_start(&self) -> bool {
        !matches!(self, Self::Sidecar(_))
    }

    pub fn ignores_flush_failure(&self, spec: &Spec) -> bool {
        matches!(self, Self::Service(_)) && service::ignores_stop_failure(spec)
    }

    pub fn stop_signal(&self, spec: &Spec) -> Signal {
        match self {
            Self::Service(_) => service::stop_signal(spec).unwrap_or(Signal::TERM),
            Self::Program | Self::Kernel | Self::Sidecar(_) => Signal::TERM,
        }
    }

    /// Whether the unit mounts a disk, which its caller may detach right after the stop.
    pub fn holds_device(&self, spec: &Spec) -> bool {
        matches!(self, Self::Kernel) && kernel::is_on_device(spec)
    }

    /// Whether the FUSE connection is the unit's own even when it has no process. A mount helper or a local
    /// directory may only show someone else's FUSE mount.
    pub fn owns_connection(&self, record: &Record) -> bool {
        match self {
            Self::Program | Self::Service(_) => record.spec.has_daemon() && record.status.mount.is_some(),
            Self::Sidecar(_) => true,
            Self::Kernel => false,
        }
    }

    /// Closes the descriptors that the source holds for a run that is being killed.
    pub fn teardown(&self, unit: &Unit) {
        match self {
            Self::Sidecar(sidecar) => sidecar.set_unclaimed(unit, None),
            Self::Service(service) => service.drop_handoff(),
            Self::Program | Self::Kernel => {}
        }
    }
}
