//! Helpers: forks of the keeper that each do one thing that a FUSE daemon could block for ever.
//! The supervisor can abandon a helper, which it could not do with a thread of its own.

mod consumers;
mod guard;
mod pins;
mod probe;
mod repair;
mod target;

pub use probe::{Answer, Presence};
pub use target::{Covering, Resolved, Site, Uncovering};

use crate::keeper::protocol::{read_work, reply};
use crate::unit::MountId;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

/// Each names its result.
#[derive(Debug, Serialize, Deserialize)]
pub enum Job {
    /// `Resolved`: what a caller's path leads to.
    Resolve { path: PathBuf, roots: Vec<PathBuf> },
    /// `(MountId, Answer)`: the first FUSE mount to appear, once it answers or is dead.
    AwaitMount { target: PathBuf },
    /// `Answer`.
    Probe { target: PathBuf, mount: MountId },
    /// `Presence`.
    Locate { target: PathBuf, mount: MountId },
    /// `Option<MountId>`: the FUSE mount that a run made and never reported.
    Claim { target: PathBuf },
    /// `Presence` before the unmount.
    Unmount { target: PathBuf, mount: MountId },
    /// `Vec<String>`: the consumers that hold a device.
    Holders { device: u64 },
    /// `Covering`.
    Cover { site: Site, mount: Option<MountId> },
    /// `Uncovering`.
    Uncover { site: Site, mount: Option<MountId> },
    /// `(RepairReport, Vec<u64>)`.
    Repair { site: Site, mount: MountId },
    /// `()`. `None` keeps every pin.
    Settle { site: Site, still_held: Option<Vec<u64>> },
    /// `()`.
    Release { site: Site, mount: Option<MountId> },
    /// `()`: clears the flag that a journal entry names.
    Unguard { journal: PathBuf },
}

/// A unit has at most one helper in each lane. Those that change its mounts share one, so that a
/// helper which was abandoned has ended before the next begins.
#[derive(Clone, Copy, Debug, Hash)]
pub enum Lane {
    Resolve,
    Await,
    Probe,
    Change,
    Survey,
}

impl Job {
    pub fn lane(&self) -> Lane {
        match self {
            Self::Resolve { .. } => Lane::Resolve,
            Self::AwaitMount { .. } => Lane::Await,
            Self::Probe { .. } => Lane::Probe,
            Self::Holders { .. } => Lane::Survey,
            // It asks the new daemon, which may hang, and the way to end that hang must stay open.
            Self::Repair { .. } => Lane::Survey,
            Self::Locate { .. } | Self::Claim { .. } | Self::Unmount { .. } | Self::Cover { .. } => {
                Lane::Change
            }
            Self::Uncover { .. } | Self::Settle { .. } | Self::Release { .. } | Self::Unguard { .. } => {
                Lane::Change
            }
        }
    }

    fn run(self, channel: &UnixStream) -> Result<Value> {
        Ok(match self {
            Self::Resolve { path, roots } => to_value(target::resolve(&path, &roots)?),
            Self::AwaitMount { target } => to_value(probe::await_mount(&target, channel)?),
            Self::Probe { target, mount } => to_value(probe::probe(&target, mount)?),
            Self::Locate { target, mount } => to_value(probe::locate(&target, mount)?.0),
            Self::Claim { target } => to_value(target::claim(&target)?),
            Self::Unmount { target, mount } => to_value(target::unmount(&target, mount)?),
            Self::Holders { device } => to_value(consumers::holders(device)?),
            Self::Cover { site, mount } => to_value(site.cover(mount)?),
            Self::Uncover { site, mount } => to_value(site.uncover(mount)?),
            Self::Repair { site, mount } => to_value(repair::repair(&site, mount)?),
            Self::Settle { site, still_held } => to_value(site.settle(still_held.as_deref())?),
            Self::Release { site, mount } => to_value(site.release(mount)?),
            Self::Unguard { journal } => to_value(guard::lift(&journal)?),
        }?)
    }
}

/// The whole life of a helper. It has let go of every mount by the time that it replies.
pub fn run(channel: &UnixStream) -> i32 {
    let work = || {
        // The keeper's standard input is its listening socket, which must close when the keeper dies.
        rustix::stdio::dup2_stdin(channel)?;
        crate::linux::namespace::work_from_proc()?;
        read_work::<Job>(channel)?.run(channel)
    };
    reply(channel, work());
    0
}
