//! A kernel file system or a local directory. The agent mounts it itself, and it has no process.

use crate::helper::jobs;
use crate::supervisor::record::Record;
use crate::supervisor::unit::Unit;
use crate::unit::{Event, KernelMount, Source, Spec};
use anyhow::Result;

pub async fn start(unit: &Unit, record: &Record) -> Result<Event> {
    let source = match (record.spec.source.clone(), record.source.clone()) {
        (Source::Directory { require_mount_point, .. }, Some(path)) => {
            Source::Directory { path, require_mount_point }
        }
        (Source::Kernel(mount), Some(path)) => {
            Source::Kernel(KernelMount { source: path.to_string_lossy().into_owned(), ..mount })
        }
        (source, _) => source,
    };
    let job = jobs::MountWithoutDaemon {
        target: unit.target_paths()?.target,
        source,
        flags: record.forced_flags,
        owning_group: record.spec.owning_group,
        timeout: record.spec.start_timeout(),
    };
    Ok(Event::Ready(Some(unit.ask(job).await?)))
}

pub fn is_on_device(spec: &Spec) -> bool {
    matches!(&spec.source, Source::Kernel(mount) if mount.is_on_device())
}

/// There is no process to watch, so only probes can show that the mount works.
pub async fn watch(unit: &Unit) -> Event {
    unit.probes().request_check();
    std::future::pending().await
}
