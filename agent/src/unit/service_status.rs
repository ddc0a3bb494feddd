//! How a unit's status looks in systemd's terms.

use super::{Cause, Phase, Service, ServiceKind, Spec, UnitStatus, Wanted};

/// What systemd reports for a program that could not be executed.
const EXIT_EXEC: i32 = 203;

/// systemd's `ActiveState`, `SubState`, `Result`, `ExecMainCode` and `ExecMainStatus`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServiceStatus {
    pub active: &'static str,
    pub sub: &'static str,
    pub result: &'static str,
    pub main: (i32, i32),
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
