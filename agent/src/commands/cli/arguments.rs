//! The commands and their flags.

use super::unit_arguments::{MountArguments, ResourceArguments, UnitArguments, duration, pair};
use crate::commands::self_test_daemon::Role;
use crate::supervisor::{HostSettings, Settings};
use clap::{Parser, Subcommand, ValueEnum, ValueHint};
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
    Doctor(HostSettings),
    /// Remove everything that the agent has put on this node; pass the same settings as to `serve`
    Uninstall {
        /// Stop the units that are left, and delete caches with whatever was not uploaded
        #[arg(long)]
        force: bool,
        /// Also remove the folder in which a CSI driver had its socket, once that driver has ended
        #[arg(long, value_name = "DIR")]
        driver_dir: Option<PathBuf>,
        #[command(flatten)]
        settings: Settings,
    },
    /// In a pod's sidecar: get the volume's FUSE connection, and execute a daemon with it as /dev/fd/3
    Sidecar {
        #[arg(last = true, required = true, value_name = "PROGRAM")]
        argv: Vec<std::ffi::OsString>,
    },
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    Pause,
    #[command(hide = true, subcommand)]
    #[command(name = "trial")]
    SelfTestDaemon(Role),
    /// The unit's name is only there for `ps`.
    #[command(hide = true)]
    StandIn { unit: String },
    #[command(hide = true)]
    Keeper { run_dir: PathBuf, cgroup: Option<PathBuf> },
}

#[derive(Subcommand)]
pub enum Call {
    /// Start a FUSE daemon or a kernel mount, and return when the mount answers
    Mount(Box<MountArguments>),
    /// Start a plain process, and return when it is executing
    #[command(mut_arg("argv", |argv| argv.required(true)))]
    Run(Box<UnitArguments>),
    /// Stop a unit, and return when it is fully cleaned up
    Stop {
        name: String,
        /// Shorten the unit's grace period
        #[arg(long, value_name = "TIME", value_parser = duration)]
        grace: Option<prost_types::Duration>,
    },
    /// Flush a daemon and replace it under its readers, and return when the new run is ready
    Restart {
        name: String,
        /// Move to this runtime [default: the current version of the unit's runtime]
        #[arg(long, value_name = "NAME")]
        runtime: Option<String>,
        /// How long to wait while a file is open for writing or locked [default: 30s, or 0s with --force]
        #[arg(long, value_name = "TIME", value_parser = duration)]
        wait: Option<prost_types::Duration>,
        /// Restart even then, and even if the flush fails; those files break
        #[arg(long)]
        force: bool,
        /// A new program and its arguments
        #[arg(last = true, value_name = "PROGRAM")]
        argv: Vec<String>,
    },
    /// Bind a unit's mount to another target
    Bind {
        name: String,
        #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
        target: String,
        #[arg(long)]
        read_only: bool,
        /// Show only this directory of the mount
        #[arg(long, value_name = "DIR")]
        subpath: Option<String>,
        /// Make the target if it is missing, and remove it at the unbind
        #[arg(long)]
        create_target: bool,
        /// The pod that uses the target, for `list` and the log
        #[arg(long, value_name = "NAME")]
        pod_name: Option<String>,
    },
    /// Remove a bind; if that stops its unit (--stop-when-unbound), wait for the stop
    Unbind {
        #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
        target: String,
    },
    /// Change a unit's limits without a restart
    SetLimits {
        name: String,
        #[command(flatten)]
        resources: ResourceArguments,
    },
    /// Replace all of a unit's secrets
    SetSecrets {
        name: String,
        #[arg(long = "secret", value_name = "KEY=@FILE", required = true)]
        secrets: Vec<String>,
    },
    /// Show a mount's file system statistics, and the size of its cache
    Stats { name: String },
    /// Manage the file trees that daemons run from
    #[command(subcommand)]
    Runtime(RuntimeCall),
    /// Manage cache folders
    #[command(subcommand)]
    Cache(CacheCall),
    /// Get the files that daemons could neither upload nor delete
    #[command(subcommand)]
    SetAside(SetAsideCall),
    /// List the units
    List {
        /// Only units with this label
        #[arg(short, long = "label", value_name = "KEY=VALUE", value_parser = pair)]
        labels: Vec<(String, String)>,
    },
    /// Show one unit, and the end of its log
    Status {
        /// A unit's name, a PersistentVolume's, or a unique prefix of either
        name: String,
        /// How many lines of the log to show
        #[arg(short = 'n', long, value_name = "LINES", default_value_t = 10)]
        tail: u32,
    },
    /// Print what a unit's programs wrote
    Logs {
        /// A unit's name, a PersistentVolume's, or a unique prefix of either
        name: String,
        /// Print only this many lines from the end
        #[arg(short = 'n', long, value_name = "LINES")]
        tail: Option<u32>,
        /// Keep printing until the unit ends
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
    /// Show the agent's version, what is left of its budget, and its warnings
    Info,
    /// Succeed if the agent answers, for use as a probe
    Health,
    /// Have the agent mount, crash, repair and stop a built-in file system
    SelfTest,
    /// Refuse new units and stop all units, keeping their records
    Drain {
        /// The time for all units together [default: 60s]
        #[arg(long, value_name = "TIME", value_parser = duration)]
        timeout: Option<prost_types::Duration>,
        /// Accept units again, and start the drained ones
        #[arg(long, conflicts_with = "timeout")]
        undo: bool,
        /// Exit with 0 in any case, and soon after the timeout: for a hook that must not stop a shutdown
        #[arg(long, requires = "timeout")]
        best_effort: bool,
    },
}

#[derive(Subcommand)]
pub enum RuntimeCall {
    /// Store a tar as the current version of a named runtime
    Import {
        name: String,
        /// A tar file, which may be gzipped; `-` is standard input
        archive: PathBuf,
    },
    /// List the current versions
    List,
    /// Remove a runtime's name; its files are deleted once no unit uses them
    Remove { name: String },
}

#[derive(Subcommand)]
pub enum CacheCall {
    /// List the cache folders, in use and left over
    List,
    /// Delete the cache that a unit left, with whatever was not uploaded
    Prune { name: String },
}

#[derive(Subcommand)]
pub enum SetAsideCall {
    /// List the set-aside files of one unit, or of all units
    List { name: Option<String> },
    /// Write the set-aside files of one unit, or of all units, to standard output as a tar
    Export {
        name: Option<String>,
        /// Export every file, for a cache that no daemon will upload
        #[arg(long)]
        whole_cache: bool,
    },
    /// Delete the set-aside files of one unit
    Remove { name: String },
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
        let command = super::Arguments::command();
        let manual = include_str!("../../../../docs/settings.md");
        for flag in command.find_subcommand("serve").unwrap().get_arguments() {
            let name = flag.get_long().unwrap();
            let variable = format!("MOUNTWARDEN_{}", name.to_uppercase().replace('-', "_"));
            assert_eq!(flag.get_env().unwrap().to_str(), Some(variable.as_str()));
            assert!(manual.contains(&format!("`--{name}`")), "docs/settings.md lacks --{name}");
        }
    }
}
