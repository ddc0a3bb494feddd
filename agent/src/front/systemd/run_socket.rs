//! The socket that `systemd-run` calls. gRPC could hand over neither descriptors nor the calling process.
//!
//! The supervisor does not read the message with the caller's descriptors, because closing a file on a FUSE mount
//! could block. The service's own process reads it.

use super::draft::{Command, Draft};
use crate::front::caller::{self, Caller};
use crate::layout::SYSTEMD_RUN_SOCKET;
use crate::linux::namespace::{Host, Namespace};
use crate::linux::packets::{self, Socket};
use crate::protocol::systemd_run::{Reply, Request};
use crate::supervisor::requests::StartRequest;
use crate::supervisor::{CallerHandoff, Supervisor};
use crate::unit::service_status;
use crate::unit::{
    Code, Grant, MAX_SECRET_BYTES, MAX_SECRETS, Refusal, SECRETS_VARIABLE, ServiceKind, variables,
};
use anyhow::{Context, Result};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::sync::Arc;

pub fn open(supervisor: &Arc<Supervisor>, grant: &Arc<Grant>) -> Result<()> {
    let path = supervisor.env().run_dir().socket_of(&grant.owner).with_file_name(SYSTEMD_RUN_SOCKET);
    let listener = packets::register(caller::listen(&path, grant, packets::listen)?)?;
    let supervisor = Arc::clone(supervisor);
    let grant = Arc::clone(grant);
    tokio::spawn(async move {
        loop {
            let socket = packets::accept(&listener).await;
            let supervisor = Arc::clone(&supervisor);
            let grant = Arc::clone(&grant);
            tokio::spawn(async move {
                let last = serve_connection(&supervisor, &grant, &socket).await;
                let last =
                    last.unwrap_or_else(|error| Reply::Refused(packets::shortened(format!("{error:#}"))));
                let _ = packets::send(&socket, &last, &[]);
            });
        }
    });
    Ok(())
}

/// Returns the last reply.
async fn serve_connection(
    supervisor: &Arc<Supervisor>,
    grant: &Arc<Grant>,
    socket: &Socket,
) -> Result<Reply> {
    let caller = Caller::on(socket, grant)?;
    caller.check()?;
    // Opens the pidfd at once, before the pid can be reused.
    let process =
        Pid::from_raw(caller.pid).and_then(|pid| Some((pid, pidfd_open(pid, PidfdFlags::empty()).ok()?)));
    let request: Request = packets::await_request(socket).await?;
    let name = request.name.clone();
    let wait = request.wait;
    let handoff = match process {
        Some((pid, pidfd)) if request.scope => Some(CallerHandoff::Process { pid, pidfd }),
        _ if request.pipe && !request.scope => Some(CallerHandoff::Stdio(socket.get_ref().try_clone()?)),
        _ => None,
    };
    let translated = match handoff {
        None if request.scope => Err(Code::FailedPrecondition.because(
            "the agent cannot see this process, which is outside its PID namespace; leave --scope out",
        )),
        handoff => translate(request, grant, shares_agent_context(&caller)).map(|start| (start, handoff)),
    };
    let unit = match super::start(supervisor, &caller, ("systemd-run", &name), translated).await {
        Ok(unit) => unit,
        Err(status) => return Ok(Reply::Refused(status.message().to_owned())),
    };
    if unit.started().await != "done" {
        return Ok(Reply::Failed(packets::shortened(unit.failure().message)));
    }
    if !wait {
        return Ok(Reply::Started);
    }
    packets::send(socket, &Reply::Started, &[])?;
    let record = tokio::select! {
        record = unit.ended() => record,
        () = packets::until_hung_up(socket) => None.context("the caller has gone")?,
    };
    let status = service_status::status_of(&record.status, &record.spec);
    Ok(Reply::Ended { result: status.result.to_owned(), code: status.exit_code() })
}

/// Whether a command sees the same paths and has the same rights when the agent runs it instead of the caller.
fn shares_agent_context(caller: &Caller) -> bool {
    let namespaces = Host::here().ok().zip(Namespace::of(caller.pid.unsigned_abs()));
    caller.grant.is_operator() && namespaces.is_some_and(|(host, callers)| host.is(&callers))
}

pub fn translate(
    mut request: Request,
    grant: &Grant,
    shares_agent_context: bool,
) -> Result<StartRequest, Refusal> {
    let mut draft = Draft::default();
    if request.scope {
        request.variables.retain(|variable| variable.split('=').next() != Some(SECRETS_VARIABLE));
        let fits = request.variables.len() <= MAX_SECRETS
            && request.variables.iter().all(|text| text.len() < MAX_SECRET_BYTES);
        draft.service.kind = ServiceKind::Scope;
        draft.service.directory = if shares_agent_context && fits { request.directory } else { None };
        request.variables.retain(|_| draft.service.directory.is_some());
        request.argv = variables::escape(request.argv);
    }
    draft.set_commands("ExecStart", vec![Command { argv: request.argv, ignores_failure: false }]);
    for property in &request.properties {
        let (name, value) = property
            .split_once('=')
            .ok_or_else(|| Refusal::invalid("--property", "is not like NAME=VALUE"))?;
        draft.assign(name, value)?;
    }
    if !request.variables.is_empty() {
        draft.set_variables(request.variables)?;
    }
    if draft.terminal()?.is_some() {
        return Err(Refusal::invalid("TTYPath", "is only for D-Bus; use --pipe"));
    }
    draft.finish(grant, &request.name)
}
