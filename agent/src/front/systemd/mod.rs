//! The fronts for callers that speak to systemd: its `systemd-run`, and its private D-Bus socket.
//! Both fill a `draft` with properties, which becomes the same request as any other.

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
        // Its driver can write to the socket's folder, and must not be able to keep the agent from the others.
        Err(error) if !grant.is_operator() => supervisor.env().warn(format!("{error:#}")),
        opened => opened?,
    }
    Ok(())
}

/// `call` and `name` are for the log, which also gets a request that could not be translated.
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
