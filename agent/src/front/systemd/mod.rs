//! The servers for callers that expect systemd: the `systemd-run` socket, and systemd's private D-Bus socket. Both
//! fill a `Draft` with properties, which becomes an ordinary start request.

pub mod dbus;
pub mod draft;
pub mod drop_ins;
pub mod run_socket;
mod syntax;

use super::caller::Caller;
use crate::supervisor::requests::{self, StartRequest, TransientUnit};
use crate::supervisor::{CallerHandoff, Supervisor};
use crate::unit::{Grant, Labels, Refusal};
use std::sync::Arc;
use tonic::Status;

pub fn open(supervisor: &Arc<Supervisor>, grant: &Arc<Grant>) -> anyhow::Result<()> {
    run_socket::open(supervisor, grant)?;
    match grant.systemd_socket.iter().try_for_each(|path| dbus::open(supervisor, grant, path)) {
        // An owner's driver can write to the socket's folder, and must not be able to keep the agent from serving
        // other owners.
        Err(error) if !grant.is_operator() => supervisor.env().warn(format!("{error:#}")),
        opened => opened?,
    }
    Ok(())
}

/// `call` and `name` are for the log. A request that could not be translated is logged too.
async fn start(
    supervisor: &Arc<Supervisor>,
    caller: &Caller,
    (call, name): (&str, &str),
    request: Result<(StartRequest, Option<CallerHandoff>), Refusal>,
) -> Result<TransientUnit, Status> {
    let start = async {
        let (request, handoff) = request?;
        Ok(requests::start_service(supervisor, &caller.grant, request, handoff).await?)
    };
    let started = caller.change(call, name, &Labels::new(), start).await;
    started.inspect_err(|status| supervisor.units().counters().count_refusal(call, status.code()))
}
