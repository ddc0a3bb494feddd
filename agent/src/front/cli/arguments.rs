//! The commands and their flags.

use crate::supervisor::{MountRoots, Settings};
use crate::unit::quantity::{parse_bytes, parse_millis};
use clap::{Args, Parser, Subcommand, ValueEnum, ValueHint};
use mountwarden_api::v1;
use std::path::PathBuf;

/// Runs FUSE daemons and other programs under cgroup limits, and keeps their mounts alive
#[derive(Parser)]
#[command(name = "mountwarden", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// The agent's socket [default: /run/mountwarden/api/v1.sock]
    #[arg(long, global = true, env = "MOUNTWARDEN_SOCKET", value_name = "PATH", display_order = 100)]
    pub socket: Option<PathBuf>,
    /// Text for people, or JSON for scripts
    #[arg(short, long, global = true, default_value = "text", display_order = 100)]
    pub output: Output,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Output {
    #[value(alias = "table")]
    Text,
    Json,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the agent
    Serve(Settings),
    #[command(flatten)]
    Call(Call),
    /// Check that this host has what the agent needs
    Doctor {
        #[command(flatten)]
        mount_roots: MountRoots,
    },
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    Keeper { run_dir: PathBuf, cgroup: Option<PathBuf> },
}

#[derive(Subcommand)]
pub enum Call {
    /// Start a FUSE daemon, and return when its mount answers
    Mount {
        /// The directory that the daemon mounts on
        #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
        target: String,
        /// Treat the mount as crashed once it has been unresponsive for this long [default: never]
        #[arg(long, value_name = "TIME", value_parser = duration)]
        unresponsive_after: Option<prost_types::Duration>,
        #[command(flatten)]
        unit: Box<UnitArguments>,
    },
    /// Start a plain process, and return when it is executing
    Run(Box<UnitArguments>),
    /// Stop a unit, and return when nothing is left of it
    Stop {
        name: String,
        /// Shorten the unit's grace period
        #[arg(long, value_name = "TIME", value_parser = duration)]
        grace: Option<prost_types::Duration>,
    },
    /// List the units
    List,
    /// Show one unit
    Status { name: String },
    /// Print what a unit's programs wrote
    Logs {
        name: String,
        /// Only this many last lines
        #[arg(short = 'n', long, value_name = "LINES")]
        tail: Option<u32>,
        /// Go on until the unit ends
        #[arg(short, long)]
        follow: bool,
    },
    /// Print each unit, and then each change, through restarts of the agent
    Watch { name: Option<String> },
    /// Show what each unit uses; on a terminal, until interrupted
    Top {
        /// The time over which CPU use is measured
        #[arg(long, value_name = "TIME", default_value = "1s", value_parser = humantime::parse_duration)]
        interval: std::time::Duration,
        /// Print once, even on a terminal
        #[arg(long)]
        once: bool,
    },
    /// Show the agent's version, budget and warnings
    Info,
    /// Refuse new units and stop all, keeping their records
    Drain {
        /// The time for all units together [default: 60s]
        #[arg(long, value_name = "TIME", value_parser = duration)]
        timeout: Option<prost_types::Duration>,
        /// Accept units again, and start the drained ones
        #[arg(long, conflicts_with = "timeout")]
        undo: bool,
    },
}

#[derive(Args)]
pub struct UnitArguments {
    /// Letters, digits and :_.@\-
    name: String,
    /// The memory limit, like 64Mi; alone, it is also the request
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    memory: Option<u64>,
    /// The memory that is set aside from the node's budget
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    memory_request: Option<u64>,
    /// Swap on top of the memory limit [default: none]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    swap: Option<u64>,
    /// The CPU quota, like 500m or 0.5; alone, it is also the request
    #[arg(long, value_name = "CORES", value_parser = parse_millis)]
    cpu: Option<u64>,
    /// The unit's share of CPU when it is scarce
    #[arg(long, value_name = "CORES", value_parser = parse_millis)]
    cpu_request: Option<u64>,
    /// The most processes and threads
    #[arg(long, value_name = "N")]
    pids: Option<u64>,
    /// The most open files of each process
    #[arg(long, value_name = "N")]
    open_files: Option<u64>,
    /// Whether to restart after a crash [default: on-failure for mount, no for run]
    #[arg(long, value_name = "WHEN")]
    restart: Option<Restart>,
    /// Give up after this many restarts in a row [default: 100]
    #[arg(long, value_name = "N")]
    max_restarts: Option<u32>,
    /// How long each run may take to become ready [default: 90s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    start_timeout: Option<prost_types::Duration>,
    /// The time from the start of a stop to SIGKILL [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    grace: Option<prost_types::Duration>,
    /// A command that a stop runs first, to finish uploads; quotes group words, and no shell runs
    #[arg(long, value_name = "COMMAND", value_parser = words)]
    flush: Option<Words>,
    /// A variable for the program; NAME alone takes this shell's value
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Keep only these capabilities, like SYS_ADMIN,DAC_OVERRIDE, or none
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    capabilities: Option<Vec<String>>,
    /// The program and its arguments
    #[arg(last = true, required = true, value_name = "PROGRAM")]
    argv: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Restart {
    No,
    OnFailure,
}

#[derive(Clone, Default)]
struct Words(Vec<String>);

impl UnitArguments {
    pub fn into_request(
        self,
        target: Option<String>,
        unresponsive_after: Option<prost_types::Duration>,
    ) -> v1::StartRequest {
        let capabilities = self.capabilities.map(|names| {
            let names = names.into_iter().filter(|name| name != "none");
            v1::Capabilities { keep: names.map(|name| caps::to_canonical(&name)).collect() }
        });
        let mode = match self.restart {
            None => v1::RestartMode::Unspecified,
            Some(Restart::No) => v1::RestartMode::No,
            Some(Restart::OnFailure) => v1::RestartMode::OnFailure,
        };
        let spec = v1::Spec {
            source: Some(v1::spec::Source::Program(v1::Program {
                argv: self.argv,
                env: self.env.into_iter().collect(),
                capabilities,
            })),
            target: target.map(|path| v1::Target { location: Some(v1::target::Location::Path(path)) }),
            resources: Some(v1::Resources {
                memory_request_bytes: self.memory_request,
                memory_limit_bytes: self.memory,
                swap_limit_bytes: self.swap,
                cpu_request_millis: self.cpu_request,
                cpu_limit_millis: self.cpu,
                pids_limit: self.pids,
                open_files_limit: self.open_files,
            }),
            restart: Some(v1::RestartPolicy {
                mode: mode.into(),
                max_restarts: self.max_restarts,
                unresponsive_after,
            }),
            stop: Some(v1::StopPolicy { grace: self.grace, flush_argv: self.flush.unwrap_or_default().0 }),
            start_timeout: self.start_timeout,
        };
        v1::StartRequest::new(self.name, spec)
    }
}

fn duration(text: &str) -> Result<prost_types::Duration, String> {
    let duration =
        humantime::parse_duration(text).map_err(|error| format!("{error}; write it like 20s or 2m"))?;
    duration.try_into().map_err(|_| "it is too long".to_owned())
}

fn words(text: &str) -> Result<Words, &'static str> {
    shlex::split(text)
        .filter(|words| !words.is_empty())
        .map(Words)
        .ok_or("it is empty, or a quote is not closed")
}

fn variable(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => match std::env::var(text) {
            Ok(value) => Ok((text.to_owned(), value)),
            Err(error) => Err(format!("{error}; export it, or write NAME=VALUE")),
        },
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_commands_are_consistent() {
        super::Arguments::command().debug_assert();
    }

    #[test]
    fn every_setting_has_its_variable_and_is_documented() {
        let (command, manual) = (super::Arguments::command(), include_str!("../../../../docs/settings.md"));
        for flag in command.find_subcommand("serve").unwrap().get_arguments() {
            let name = flag.get_long().unwrap();
            let variable = format!("MOUNTWARDEN_{}", name.to_uppercase().replace('-', "_"));
            assert_eq!(flag.get_env().unwrap().to_str(), Some(variable.as_str()));
            assert!(manual.contains(&format!("`--{name}`")), "docs/settings.md lacks --{name}");
        }
    }
}
