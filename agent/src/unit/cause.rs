//! Why a run ended.

use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Exited(i32),
    Signalled(i32),
    Oom,
    DeadMount,
    Unmounted,
    Unresponsive,
    StartTimeout,
    NotStarted(String),
    Unknown,
    /// A planned restart.
    Replaced,
}

impl Cause {
    /// The cause's name in metrics and in the command line's JSON.
    pub fn word(&self) -> &'static str {
        match self {
            Self::Exited(_) => "exited",
            Self::Signalled(_) => "signalled",
            Self::Oom => "oom",
            Self::DeadMount => "dead-mount",
            Self::Unmounted => "unmounted",
            Self::Unresponsive => "unresponsive",
            Self::StartTimeout => "start-timeout",
            Self::NotStarted(_) => "not-started",
            Self::Unknown => "unknown",
            Self::Replaced => "replaced",
        }
    }

    /// Whether the daemon itself reported a failure. A signal does not count, because whoever stops the daemon may
    /// have sent it.
    pub fn is_error_exit(&self) -> bool {
        matches!(self, Self::Exited(1..))
    }

    /// Whether the daemon is known to have ended badly.
    pub fn is_crash(&self) -> bool {
        matches!(self, Self::Exited(1..) | Self::Signalled(_) | Self::Oom)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(code) => write!(f, "exited with code {code}"),
            Self::Signalled(number) => match nix::sys::signal::Signal::try_from(*number) {
                Ok(name) => write!(f, "was killed by signal {number} ({name})"),
                Err(_) => write!(f, "was killed by signal {number}"),
            },
            Self::Oom => f.write_str("ran out of memory and was killed (OOM)"),
            Self::DeadMount => f.write_str("left a dead mount while other processes of the unit lived on"),
            Self::Unmounted => f.write_str("was unmounted from outside"),
            Self::Unresponsive => f.write_str("was unresponsive for too long and was killed"),
            Self::StartTimeout => f.write_str("was not ready within its start timeout and was killed"),
            Self::NotStarted(why) => write!(f, "could not be started: {why}"),
            Self::Replaced => f.write_str("was ended for a planned restart"),
            Self::Unknown => {
                f.write_str("ended for an unknown reason: its exit status was lost with the keeper")
            }
        }
    }
}
