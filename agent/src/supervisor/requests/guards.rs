//! Lifts the guards that an earlier agent left.

use crate::helper::{Lifted, jobs};
use crate::supervisor::handle::Supervisor;
use std::path::PathBuf;
use std::sync::Arc;

/// At boot the guarded directory's file system may not be mounted yet, so this waits for it.
pub async fn lift_guard(supervisor: Arc<Supervisor>, journal: PathBuf) {
    let env = supervisor.env();
    let mut scans = env.mount_watcher().scans();
    loop {
        match env.keeper().ask(&journal, jobs::LiftGuard { journal: journal.clone() }).await {
            Ok(Lifted::Done) => return,
            Ok(Lifted::NotYet) => _ = scans.changed().await,
            Err(error) => {
                return env.warn(format!("{error:#}; clear it with `chattr -i`, and delete {journal:?}"));
            }
        }
    }
}
