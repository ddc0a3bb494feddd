//! The command line. Apart from `serve`, `doctor`, `sidecar` and `uninstall`, every command is a client of the gRPC API.

mod arguments;
mod client;
mod doctor;
mod import;
mod json;
mod lookup;
mod progress;
mod self_test;
mod text;
mod top;
mod unit_arguments;

use super::{console, default_socket, host_entry, init, print_error, self_test_daemon, serve, sidecar};
use crate::layout::RunDir;
use crate::linux::cgroup::Cgroup;
use crate::supervisor::requests::uninstall;
use arguments::{Arguments, Command};
use clap::{CommandFactory, Parser};
use std::io::{ErrorKind, Write};
use std::process::ExitCode;

pub fn main() -> ExitCode {
    let error = match run(Arguments::parse()) {
        Ok(code) => return code,
        Err(error) => error,
    };
    if let Some(status) = error.downcast_ref::<tonic::Status>() {
        print_error(&format!("mountwarden: {}: {}", code_name(status.code()), status.message()));
        return ExitCode::from(status.code() as u8);
    }
    // The reader of the output, such as `head`, has exited.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    print_error(&format!("mountwarden: {error:#}"));
    ExitCode::FAILURE
}

fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    let done = match arguments.command {
        Command::Serve(settings) if rustix::process::getpid().is_init() && !settings.host.enter_host => {
            return init::run();
        }
        Command::Serve(settings) => {
            console::open();
            return host_entry::run(settings, |settings| runtime()?.block_on(serve::serve(settings)));
        }
        Command::Uninstall { force, driver_dir, settings } => {
            console::open();
            return host_entry::run(settings, |settings| uninstall(settings, force, driver_dir.as_deref()));
        }
        Command::Sidecar { argv } => sidecar::run(&argv),
        Command::Pause => host_entry::pause(),
        Command::SelfTestDaemon(role) => self_test_daemon::run(role),
        Command::StandIn { .. } => crate::stand_in::run(),
        Command::Keeper { run_dir, cgroup } => {
            crate::keeper::run(&RunDir::new(run_dir), cgroup.map(Cgroup::at).as_ref())
        }
        Command::Doctor(host) => {
            let check = || doctor::run(&host, arguments.output);
            if host.enter_host { host_entry::visit(check) } else { check() }
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "mountwarden", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
        Command::Call(call) => {
            let socket = arguments.socket.unwrap_or_else(default_socket);
            runtime()?.block_on(client::run(call, &socket, arguments.output))
        }
    };
    done.map(|()| ExitCode::SUCCESS)
}

/// `InvalidArgument` as gRPC spells it: `INVALID_ARGUMENT`.
fn code_name(code: tonic::Code) -> String {
    let words = format!("{code:?}")
        .chars()
        .flat_map(|c| [c.is_uppercase().then_some('_'), Some(c)])
        .flatten()
        .collect::<String>();
    words.trim_start_matches('_').to_uppercase()
}
