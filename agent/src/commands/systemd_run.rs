//! `systemd-run`: its command line, and its side of the call that `run_socket` answers.

use super::{default_socket, print_error};
use crate::keeper::launch::{USUAL_PATH, find_program};
use crate::layout::{SYSTEMD_RUN_SOCKET, UnitId};
use crate::linux::packets;
use crate::protocol::systemd_run::{Reply, Request};
use crate::unit::Name;
use crate::unit::variables;
use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use rustix::net::SocketFlags;
use rustix::stdio::{stderr, stdin, stdout};
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

const MAX_INHERITED_BYTES: usize = 16 << 10;

/// Runs a command as a unit of mountwarden. Options of systemd's that are not listed here are refused
#[derive(Debug, Parser)]
#[command(name = "systemd-run", version, args_override_self = true, infer_long_args = true)]
pub struct Arguments {
    /// Move this process into the unit, and execute the command in it
    #[arg(long, conflicts_with_all = ["service_type", "pipe", "wait", "remain_after_exit"])]
    scope: bool,
    /// The unit's name
    #[arg(short, long, value_name = "NAME")]
    unit: Option<String>,
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    description: Option<String>,
    /// simple, exec, forking or oneshot
    #[arg(long, value_name = "TYPE")]
    service_type: Option<String>,
    /// A property of the unit
    #[arg(short, long, value_name = "NAME=VALUE")]
    property: Vec<String>,
    /// A variable for the command; NAME alone takes this shell's value
    #[arg(short = 'E', long, value_name = "NAME[=VALUE]")]
    setenv: Vec<String>,
    /// Forget the unit when it has ended, even in failure
    #[arg(short = 'G', long)]
    collect: bool,
    /// Give the service this standard input, output and error, and wait for its end
    #[arg(short = 'P', long)]
    pipe: bool,
    /// Wait for the service's end, and pass its result on
    #[arg(long)]
    wait: bool,
    /// Keep the service active until it is stopped
    #[arg(short, long)]
    remain_after_exit: bool,
    /// Print only errors
    #[arg(short, long)]
    quiet: bool,
    /// No password is ever asked for
    #[arg(long)]
    no_ask_password: bool,
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(u8::from(error.use_stderr()));
        }
    };
    run(&arguments).unwrap_or_else(|error| {
        print_error(&format!("{error:#}"));
        ExitCode::FAILURE
    })
}

fn run(arguments: &Arguments) -> Result<ExitCode> {
    let program = locate(&arguments.command[0])?;
    let request = arguments.request(&program)?;
    let name = &request.name;
    let kind = if request.scope { "scope" } else { "service" };
    let socket = default_socket().with_file_name(SYSTEMD_RUN_SOCKET);
    let agent = packets::connect(&socket, SocketFlags::empty()).with_context(|| {
        format!("Failed to reach the agent at {socket:?}; check that `mountwarden serve` is running, and that you are root")
    })?;
    packets::send(&agent, &request, &[])?;
    if request.pipe {
        // A refusal may have closed the connection.
        let _ = packets::send(&agent, &[0, 1, 2], &[stdin(), stdout(), stderr()]);
    }
    let print_unless_quiet = |message: String| {
        if !arguments.quiet {
            print_error(&message);
        }
    };
    loop {
        let reply = packets::receive(&agent)?
            .with_context(|| format!("Lost the agent. {name} may still be running"))?;
        match reply.0 {
            Reply::Refused(why) => bail!("Failed to start transient {kind} unit: {why}"),
            Reply::Failed(why) => bail!("Job for {name} failed: {why}"),
            Reply::Started if request.scope => {
                print_unless_quiet(format!("Running scope as unit: {name}"));
                let mut command = Command::new(&program);
                let error = command.args(&arguments.command[1..]).envs(arguments.variables()?).exec();
                bail!("Failed to execute {program:?}: {error}");
            }
            Reply::Started => {
                print_unless_quiet(format!("Running as unit: {name}"));
                if !request.wait {
                    return Ok(ExitCode::SUCCESS);
                }
            }
            Reply::Ended { result, code } => {
                if arguments.wait {
                    print_unless_quiet(format!("Finished with result: {result}"));
                }
                return Ok(ExitCode::from(code));
            }
        }
    }
}

fn locate(program: &OsString) -> Result<PathBuf> {
    let name = program.to_str().context("The program's name is not UTF-8")?;
    let path = std::env::var("PATH").unwrap_or_else(|_| USUAL_PATH.to_owned());
    let found = find_program(name, &path).unwrap_or_default();
    let usable = rustix::fs::access(&found, rustix::fs::Access::EXEC_OK).map_err(std::io::Error::from);
    usable.with_context(|| format!("Failed to find executable {name}"))?;
    ensure!(!found.is_dir(), "Failed to find executable {name}: Is a directory");
    Ok(std::path::absolute(found)?)
}

impl Arguments {
    pub fn request(&self, program: &Path) -> Result<Request> {
        let words =
            || [program.as_os_str()].into_iter().chain(self.command.iter().skip(1).map(OsString::as_os_str));
        let is_utf8 = words().all(|word| word.to_str().is_some());
        ensure!(is_utf8 || self.scope, "An argument is not UTF-8, which only --scope supports");
        ensure!(
            !(self.remain_after_exit && self.wait),
            "--wait may not be combined with --remain-after-exit"
        );
        let argv: Vec<String> = words().map(|word| word.to_string_lossy().into_owned()).collect();
        let flags = [
            Some(format!("Description={}", self.description.as_ref().unwrap_or(&argv[0]))),
            self.service_type.as_ref().map(|kind| format!("Type={kind}")),
            self.collect.then(|| "CollectMode=inactive-or-failed".to_owned()),
            self.remain_after_exit.then(|| "RemainAfterExit=yes".to_owned()),
        ];
        // The agent needs the caller's variables and directory to restart a scope's daemon.
        let inherited = std::env::vars_os().filter(|_| self.scope).filter_map(|(name, value)| {
            Some((
                name.into_string().ok().filter(|name| variables::is_name(name))?,
                value.into_string().ok()?,
            ))
        });
        let inherited: Vec<_> = inherited.collect();
        let bytes: usize = inherited.iter().map(|(name, value)| name.len() + value.len()).sum();
        let is_restartable = self.scope && is_utf8 && bytes <= MAX_INHERITED_BYTES;
        let inherited = inherited.into_iter().filter(|_| is_restartable);
        Ok(Request {
            name: self.name(),
            scope: self.scope,
            argv,
            properties: flags.into_iter().flatten().chain(self.property.iter().cloned()).collect(),
            variables: inherited
                .chain(self.variables()?)
                .map(|(name, value)| format!("{name}={value}"))
                .collect(),
            directory: std::env::current_dir()
                .ok()
                .filter(|directory| is_restartable && directory.to_str().is_some()),
            pipe: self.pipe,
            wait: self.wait || self.pipe,
        })
    }

    fn variables(&self) -> Result<Vec<(String, String)>> {
        let variable = |given: &String| {
            let (name, value) = match given.split_once('=') {
                Some((name, value)) => (name, value.to_owned()),
                None if variables::is_name(given) => {
                    (given.as_str(), std::env::var(given).unwrap_or_default())
                }
                None => ("", String::new()),
            };
            ensure!(variables::is_name(name), "Cannot assign environment variable: its name is not valid");
            Ok((name.to_owned(), value))
        };
        self.setenv.iter().map(variable).collect()
    }

    /// The unit's name. As in systemd, the suffix is added and invalid characters are escaped.
    fn name(&self) -> String {
        let suffix = if self.scope { ".scope" } else { ".service" };
        let given = self.unit.clone().unwrap_or_else(|| format!("run-r{}", UnitId::generate()));
        let escape = |byte: u8| match byte {
            b'/' => "-".to_owned(),
            _ if Name::may_hold(byte.into()) => char::from(byte).to_string(),
            _ => format!("\\x{byte:02x}"),
        };
        given.strip_suffix(suffix).unwrap_or(&given).bytes().map(escape).chain([suffix.to_owned()]).collect()
    }
}
