//! Services: units that were requested through systemd's interfaces, and their status in systemd's terms.
//!
//! A service names no target. It is a plain process until its mount is discovered. From then on it is like any other
//! mount, except that its caller may unmount it at any time.

use super::checks::{check_argv, check_count, check_duration, check_text};
use super::{Cause, Refusal};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::time::Duration;

const MAX_DESCRIPTION_BYTES: usize = 8192;
const MAX_COMMANDS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    pub kind: ServiceKind,
    pub description: String,
    /// The program counts as successful however it ends.
    pub ignores_failure: bool,
    /// A failure of the stop command is ignored, unless the command times out.
    pub ignores_stop_failure: bool,
    /// The service stays active after its program has succeeded.
    pub remains: bool,
    /// The service is removed after a failure too, and not only after success.
    pub collects_failed: bool,
    pub restart_on: RestartOn,
    /// Replaces the back-off.
    pub restart_delay: Option<Duration>,
    /// Replaces SIGTERM.
    pub stop_signal: Option<i32>,
    /// `ExecStopPost`: commands that run once the service has ended and will not restart.
    #[serde(rename = "epilogue")]
    pub stop_post: Vec<Vec<String>>,
    pub memory_high: Option<u64>,
    /// Replaces the weight that follows from the CPU request.
    pub cpu_weight: Option<u64>,
    /// The working directory of a scope's caller. Set only if the agent can restart the scope's command.
    pub directory: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ServiceKind {
    #[default]
    Simple,
    Exec,
    Forking,
    Oneshot,
    /// The first run is the caller's own process.
    Scope,
}

/// Which endings cause a restart, if the service restarts at all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RestartOn {
    #[default]
    Failure,
    Always,
    Success,
    Abnormal,
    Abort,
}

impl Service {
    /// Whether the service is ready only once its first process has exited.
    pub fn starts_by_exiting(&self) -> bool {
        matches!(self.kind, ServiceKind::Forking | ServiceKind::Oneshot)
    }

    /// Whether the service ends with its first process, and not with its last.
    pub fn has_main_process(&self) -> bool {
        !matches!(self.kind, ServiceKind::Forking | ServiceKind::Scope)
    }

    pub fn is_success(&self, cause: &Cause) -> bool {
        match cause {
            Cause::Exited(0) | Cause::Unmounted => true,
            Cause::Signalled(libc::SIGHUP | libc::SIGINT | libc::SIGTERM | libc::SIGPIPE)
                if self.kind != ServiceKind::Oneshot =>
            {
                true
            }
            Cause::Exited(_) | Cause::Signalled(_) | Cause::NotStarted(_) => self.ignores_failure,
            _ => false,
        }
    }

    pub(super) fn restarts_after(&self, cause: &Cause, failed: bool) -> bool {
        match self.restart_on {
            RestartOn::Failure => failed,
            RestartOn::Always => true,
            RestartOn::Success => !failed,
            RestartOn::Abnormal => failed && !matches!(cause, Cause::Exited(_)),
            RestartOn::Abort => failed && matches!(cause, Cause::Signalled(_) | Cause::Oom),
        }
    }

    pub(super) fn check(&self) -> Result<(), Refusal> {
        check_text("Description", &self.description, MAX_DESCRIPTION_BYTES)?;
        check_duration("RestartSec", self.restart_delay)?;
        check_count("ExecStopPost", self.stop_post.len(), MAX_COMMANDS)?;
        self.stop_post.iter().try_for_each(|argv| check_argv("ExecStopPost", argv))
    }
}
