//! The messages to a stand-in. A stand-in outlasts an upgrade of the agent, so these only ever gain optional fields.
//!
//! Each order has a connection of its own. Each reply is a `Reply<()>`.

use crate::linux::path_bytes::AnyPath;
use crate::unit::MountId;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::time::Duration;

/// The subcommand, and the name that the process gives itself.
pub const NAME: &str = "stand-in";

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// The keeper's `Handover` follows. The reply means that the stand-in holds the old mount.
    Begin(Work),
    /// The first reply means that callers are being served. The second means that the report is complete.
    Resume(Successor),
    /// Fail every caller, and exit.
    End,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Work {
    pub device: u64,
    /// The mounts that may still show the whole of the old volume. They are tried before the pins.
    pub places: Vec<(PathBuf, MountId)>,
    pub pins: PathBuf,
    /// The longest pause.
    pub limit: Duration,
    /// When the old daemon's mount became ready. Some daemons give their root folder the time of their start.
    pub ready_at: std::time::SystemTime,
    /// Where the stand-in writes its `PauseReport`.
    pub report: PathBuf,
    /// Where it writes why it gives up.
    pub problem: PathBuf,
}

/// Comes with the dead daemon's descriptors.
#[derive(Debug, Serialize, Deserialize)]
pub struct Handover {
    pub paused_for: Duration,
}

/// The mount to serve from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Successor {
    pub target: PathBuf,
    pub mount: MountId,
    /// The paths of the volume that another mount hid in some consumer.
    pub covered: Vec<AnyPath>,
}
