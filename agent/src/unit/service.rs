//! Services: units that were requested through systemd's interfaces, and their status in systemd's terms.
//!
//! A service names no target. It is a plain process until its mount is discovered. From then on it is like any other
//! mount, except that its caller may unmount it at any time.

use super::checks::{check_argv, check_count, check_duration, check_text};
use super::{Cause, Phase, Refusal, Spec, UnitStatus, Wanted};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::time::Duration;

const MAX_DESCRIPTION_BYTES: usize = 8192;
const MAX_COMMANDS: usize = 16;
/// What systemd reports for a program that could not be executed.
const EXIT_EXEC: i32 = 203;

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

/// systemd's `ActiveState`, `SubState`, `Result`, `ExecMainCode` and `ExecMainStatus`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServiceStatus {
    pub active: &'static str,
    pub sub: &'static str,
    pub result: &'static str,
    pub main: (i32, i32),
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

impl ServiceStatus {
    /// The status of a unit that does not exist.
    pub const ABSENT: Self = Self { active: "inactive", sub: "dead", result: "success", main: (0, 0) };

    /// The code with which `systemd-run --wait` passes the result on.
    pub fn exit_code(&self) -> u8 {
        match self.result {
            "success" => 0,
            "exit-code" => u8::try_from(self.main.1).unwrap_or(1).max(1),
            "signal" => u8::MAX,
            _ => 1,
        }
    }
}

/// Whether a service has ended, and left nothing that its caller expects to find.
pub fn is_collectable(status: &UnitStatus, spec: &Spec) -> bool {
    let is_unwanted = |service: &Service| service.collects_failed || !status.failed(spec);
    status.is_over() && status.mount.is_none() && spec.service.as_deref().is_some_and(is_unwanted)
}

pub fn status_of(status: &UnitStatus, spec: &Spec) -> ServiceStatus {
    use Phase::*;
    // A restart is hidden from the driver, which did not ask for it. A daemon that was only unmounted also counts as
    // running.
    let serves = !status.is_ending(spec)
        || status.wanted == Wanted::Up && matches!(status.phase, Unbinding | AwaitingExit);
    if status.served && serves {
        return ServiceStatus { active: "active", sub: "running", ..ServiceStatus::ABSENT };
    }
    let ending = status.cause();
    let failure = ending.filter(|_| status.failed(spec));
    let (active, sub) = match status.phase {
        Idle | Gone if failure.is_some() => ("failed", "failed"),
        Idle | Gone => ("inactive", "dead"),
        Running if status.remained.is_some() => ("active", "exited"),
        Running => ("active", "running"),
        ClearingTarget | Starting | Repairing | Binding => ("activating", "start"),
        _ if !status.is_ending(spec) => ("activating", "auto-restart"),
        RunningStopPost => ("deactivating", "stop-post"),
        _ => ("deactivating", "stop-sigterm"),
    };
    let result = match failure {
        None => "success",
        Some(Cause::Signalled(_)) => "signal",
        Some(Cause::Oom) => "oom-kill",
        Some(Cause::StartTimeout | Cause::Unresponsive) => "timeout",
        Some(_) => "exit-code",
    };
    let main = match status.remained.as_ref().or(ending) {
        Some(Cause::Exited(code)) => (libc::CLD_EXITED, *code),
        Some(Cause::NotStarted(_)) => (libc::CLD_EXITED, EXIT_EXEC),
        Some(Cause::Signalled(signal)) => (libc::CLD_KILLED, *signal),
        Some(Cause::Oom) => (libc::CLD_KILLED, libc::SIGKILL),
        _ => (0, 0),
    };
    ServiceStatus { active, sub, result, main }
}

/// The result of a service's start job, once there is one.
pub fn start_result(status: &UnitStatus, spec: &Spec) -> Option<&'static str> {
    // systemd calls a simple service started as soon as it has forked.
    let is_simple = spec.service.as_ref().is_some_and(|service| service.kind == ServiceKind::Simple);
    match status.phase {
        _ if status.established => Some("done"),
        _ if status.stuck.is_some() => Some("failed"),
        _ if status.wanted != Wanted::Up && !status.run_has_ended() => Some("canceled"),
        Phase::Idle | Phase::Gone if is_simple || !status.failed(spec) => Some("done"),
        Phase::Idle | Phase::Gone => Some("failed"),
        _ => None,
    }
}
