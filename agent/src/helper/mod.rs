//! Helpers: forks of the keeper that each do one job that could block for long, or for ever.
//! The supervisor can abandon a helper, which it could not do with a thread of its own. A helper that has finished a
//! probe waits for another, and is then called a prober.
//!
//! `jobs` lists the jobs. The other modules do the work.

mod abandonment;
mod archive;
mod binds;
mod caches;
mod consumers;
mod directories;
mod discovery;
mod guard;
mod job;
pub mod jobs;
mod kernel_mount;
mod lock;
mod nested;
mod nfs_mount;
mod ownership;
mod pins;
mod probe;
mod repair;
mod resolve;
mod runtime;
mod set_aside;
mod sidecar;
mod stage;
mod stale;
mod target;
mod trees;

pub use caches::{CacheSetup, CacheUsage};
pub use directories::SourceDirectory;
pub use discovery::DiscoveredMount;
pub use guard::Lifted;
pub use job::Job;
pub use lock::HelperLock;
pub use pins::{Held, Pins};
pub use probe::{
    BatchProbeItem, BatchResult, MountOutcome, Presence, ProbeResult, SLOW_PROBE, Statistics, locate, top,
};
pub use repair::RepairOutcome;
pub use resolve::{Resolved, Role};
pub use runtime::Unpacked;
pub use set_aside::{CacheSelection, Listing};
pub use sidecar::{ServeUntil, SidecarMount, mount_fuse};
pub use stale::{Consumers, NewMount, Review};
pub use target::{BlockOutcome, ClearOutcome, CreatedDirs, TargetPaths};

use crate::linux::{descriptors, namespace};
use crate::protocol::keeper::{read_work, reply};
use anyhow::Result;
use job::JobIo;
use jobs::AnyJob;
use std::io::BufReader;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

/// A helper's `main`. The helper has closed every mount by the time that it replies.
pub fn run(channel: &UnixStream) -> i32 {
    // The keeper's standard input is its listening socket, which must close when the keeper dies.
    let detached = rustix::stdio::dup2_stdin(channel).map_err(anyhow::Error::from);
    if let Err(error) = detached.and_then(|()| namespace::work_from_proc()) {
        reply::<()>(channel, Err(error));
        return 1;
    }
    while let Ok((1, descriptors)) = descriptors::receive(channel, &mut [0]) {
        match work(channel, &descriptors) {
            Ok((output, true)) => {
                // The lock must be free before the supervisor hears that the job is done.
                drop(descriptors);
                reply(channel, Ok(output));
            }
            last => {
                reply(channel, last.map(|(output, _)| output));
                break;
            }
        }
    }
    0
}

/// Does one job. Returns its output, and whether it was a probe.
fn work(channel: &UnixStream, descriptors: &[OwnedFd]) -> Result<(serde_json::Value, bool)> {
    let mut input = BufReader::new(channel);
    let job: AnyJob = read_work(&mut input)?;
    let is_probe = job.is_probe();
    Ok((job.execute(JobIo::new(input, descriptors.get(1).map(AsFd::as_fd)))?, is_probe))
}
