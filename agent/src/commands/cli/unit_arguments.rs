//! The flags of `mount` and `run`, and the request that they make.

use crate::layout::inside;
use crate::unit::quantity::{parse_bytes, parse_millis};
use anyhow::{Context, Result};
use clap::{Args, ValueEnum, ValueHint};
use mountwarden_api::v1::{self, spec::Source, target::Location};
use std::collections::BTreeMap;

/// The flags that apply only to a program.
const PROGRAM_FLAGS: [&str; 13] = [
    "argv",
    "helper",
    "env",
    "capabilities",
    "secret_env",
    "runtime",
    "resolv_conf",
    "cache",
    "expand",
    "pod",
    "user",
    "fuse_fd",
    "report",
];

#[derive(Args)]
#[command(mut_arg("argv", |argv| argv.required_unless_present("kind")))]
pub struct MountArguments {
    /// The directory to mount on [default: one that the agent chooses, for use through binds]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, required_unless_present = "binds")]
    target: Option<String>,
    /// Another directory to bind the mount to
    #[arg(long = "bind", value_name = "DIR", value_hint = ValueHint::DirPath)]
    binds: Vec<String>,
    /// Create missing target and bind directories, and remove them at the end
    #[arg(long)]
    create_target: bool,
    /// Stop the unit when its last bind is removed
    #[arg(long)]
    stop_when_unbound: bool,
    /// Mount with no program: tmpfs, nfs, a block device's file system, directory, or sidecar
    #[arg(long = "type", value_name = "TYPE", requires = "source", conflicts_with_all = PROGRAM_FLAGS)]
    kind: Option<String>,
    /// What to mount: HOST:/PATH, a device, a directory, or the folder for a sidecar's socket
    #[arg(long, requires = "kind")]
    source: Option<String>,
    /// As for mount(8)
    #[arg(long, requires = "kind")]
    options: Option<String>,
    /// Fail unless the source directory is a mount point
    #[arg(long, requires = "kind")]
    require_mount_point: bool,
    /// Give the files of a disk or a directory to this group, to read and write
    #[arg(long, value_name = "GID", requires = "kind")]
    owning_group: Option<u32>,
    /// The program is a mount helper: it exits, and its mount stays
    #[arg(long)]
    helper: bool,
    /// Mount for the program, with these options; give it /dev/fd/3 as its mount point
    #[arg(long, value_name = "OPTIONS", num_args = 0..=1, require_equals = true, default_missing_value = "")]
    fuse_fd: Option<String>,
    /// Treat the mount as crashed once it has been unresponsive for this long [default: never]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    unresponsive_after: Option<prost_types::Duration>,
    /// Make a crash a pause for readers, of at most this time: their open files keep working [default: 30s]
    #[arg(long, value_name = "TIME", num_args = 0..=1, require_equals = true, default_missing_value = "30s", value_parser = duration)]
    keep_open_files: Option<prost_types::Duration>,
    #[command(flatten)]
    unit: UnitArguments,
}

#[derive(Args)]
pub struct UnitArguments {
    /// Letters, digits and :_.@\-
    name: String,
    #[command(flatten)]
    resources: ResourceArguments,
    /// Charge the program to this pod of the node; the unit cannot then be shared
    #[arg(long, value_name = "UID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pod: Option<String>,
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
    /// A command that prints what has yet to be uploaded, like {"pending_files": 2, "pending_bytes": 100}
    #[arg(long, value_name = "COMMAND", value_parser = words)]
    report: Option<Words>,
    /// A variable for the program; NAME alone takes this shell's value
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Keep only these capabilities, like SYS_ADMIN,DAC_OVERRIDE, or none
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    capabilities: Option<Vec<String>>,
    /// Run the program as this user, with no capabilities [default: root]
    #[arg(long, value_name = "UID[:GID]", value_parser = user)]
    user: Option<v1::User>,
    /// A secret, which the program finds as the file $MOUNTWARDEN_SECRETS/KEY
    #[arg(long = "secret", value_name = "KEY=@FILE")]
    secrets: Vec<String>,
    /// A variable whose value is the secret KEY
    #[arg(long, value_name = "NAME=KEY", value_parser = pair)]
    secret_env: Vec<(String, String)>,
    /// A label to find the unit by
    #[arg(short, long = "label", value_name = "KEY=VALUE", value_parser = pair)]
    labels: Vec<(String, String)>,
    /// Run the program with this imported runtime as its root
    #[arg(long, value_name = "NAME")]
    runtime: Option<String>,
    /// The runtime's /etc/resolv.conf [default: the host's]
    #[arg(long, value_name = "FILE", value_parser = |file: &str| std::fs::read_to_string(file))]
    resolv_conf: Option<String>,
    /// Give the program a private cache folder, which is kept unless a flush succeeds
    #[arg(long)]
    cache: bool,
    /// The cache's size; it is enforced where the file system has project quotas
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes, requires = "cache")]
    cache_size: Option<u64>,
    /// Identifies the cache's contents; the unit takes over a left-over cache that has this ID
    #[arg(long, value_name = "TEXT", requires = "cache")]
    cache_id: Option<String>,
    /// Remove the cache whenever the unit ends
    #[arg(long, requires = "cache")]
    cache_disposable: bool,
    /// Expand $(MOUNTWARDEN_TARGET) and similar references in the arguments, variables and commands
    #[arg(long)]
    expand: bool,
    /// The program and its arguments
    #[arg(last = true, value_name = "PROGRAM")]
    argv: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Restart {
    No,
    OnFailure,
}

#[derive(Clone, Default)]
struct Words(Vec<String>);

#[derive(Args)]
pub struct ResourceArguments {
    /// The memory limit, like 64Mi; alone, it is also the request
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    memory: Option<u64>,
    /// The memory that is reserved from the node's budget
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
    /// The maximum number of processes and threads
    #[arg(long, value_name = "N")]
    pids: Option<u64>,
    /// The maximum number of open files for each process
    #[arg(long, value_name = "N")]
    open_files: Option<u64>,
}

impl MountArguments {
    pub fn into_request(mut self) -> Result<v1::StartRequest> {
        // A program in a runtime mounts in the agent's folder, so the target becomes a bind of that mount.
        if let Some(target) = self.target.take_if(|_| self.unit.runtime.is_some()) {
            let is_target =
                |argument: &&mut String| std::path::Path::new(argument) == std::path::Path::new(&target);
            self.unit
                .argv
                .iter_mut()
                .filter(is_target)
                .for_each(|argument| inside::TARGET.clone_into(argument));
            self.binds.insert(0, target);
        }
        let mut request = self.unit.into_request()?;
        let create = self.create_target;
        let spec = request.spec.get_or_insert_default();
        let location = Some(self.target.map_or(Location::ChosenByAgent(true), Location::Path));
        spec.target = Some(v1::Target { location, create });
        spec.owning_group = self.owning_group;
        spec.stop.get_or_insert_default().when_unbound = self.stop_when_unbound;
        let restart = spec.restart.get_or_insert_default();
        (restart.unresponsive_after, restart.keep_open_files) =
            (self.unresponsive_after, self.keep_open_files);
        let source = self.source.unwrap_or_default();
        let require_mount_point = self.require_mount_point;
        match (self.kind, &mut spec.source) {
            (Some(kind), given) if kind == "directory" => {
                anyhow::ensure!(
                    self.options.is_none(),
                    "a directory takes no --options; use `bind --read-only`"
                );
                *given =
                    Some(Source::LocalDirectory(v1::LocalDirectory { path: source, require_mount_point }));
            }
            (Some(kind), given) => {
                anyhow::ensure!(!require_mount_point, "--require-mount-point needs --type directory");
                let options = self.options.unwrap_or_default();
                *given = Some(match kind.as_str() {
                    "sidecar" => Source::Sidecar(v1::Sidecar { folder: source, options }),
                    _ => Source::KernelMount(v1::KernelMount { r#type: kind, source, options }),
                });
            }
            (None, Some(Source::Program(program))) => {
                (program.mount_helper, program.fuse) =
                    (self.helper, self.fuse_fd.map(|options| v1::Fuse { options }));
            }
            (None, _) => {}
        }
        request.binds =
            self.binds.into_iter().map(|target| v1::Bind { target, create, ..Default::default() }).collect();
        Ok(request)
    }
}

impl UnitArguments {
    pub fn into_request(self) -> Result<v1::StartRequest> {
        let capabilities = self.capabilities.map(|names| {
            let names = names.into_iter().filter(|name| name != "none");
            v1::Capabilities { keep: names.map(|name| caps::to_canonical(&name)).collect() }
        });
        let mode = match self.restart {
            None => v1::RestartMode::Unspecified,
            Some(Restart::No) => v1::RestartMode::No,
            Some(Restart::OnFailure) => v1::RestartMode::OnFailure,
        };
        let program = v1::Program {
            argv: self.argv,
            env: self.env.into_iter().collect(),
            secret_env: self.secret_env.into_iter().collect(),
            capabilities,
            mount_helper: false,
            runtime: self.runtime.unwrap_or_default(),
            resolv_conf: self.resolv_conf.unwrap_or_default(),
            cache: self.cache.then_some(v1::Cache {
                size_bytes: self.cache_size,
                disposable: self.cache_disposable,
                id: self.cache_id.unwrap_or_default(),
                former_units: Vec::new(),
            }),
            report_argv: self.report.unwrap_or_default().0,
            expand: self.expand,
            user: self.user,
            fuse: None,
        };
        let spec = v1::Spec {
            source: Some(Source::Program(program)),
            target: None,
            resources: Some(self.resources.into()),
            restart: Some(v1::RestartPolicy {
                mode: mode.into(),
                max_restarts: self.max_restarts,
                ..Default::default()
            }),
            stop: Some(v1::StopPolicy {
                grace: self.grace,
                flush_argv: self.flush.unwrap_or_default().0,
                when_unbound: false,
            }),
            start_timeout: self.start_timeout,
            labels: self.labels.into_iter().collect(),
            pod_uid: self.pod.unwrap_or_default(),
            owning_group: None,
        };
        Ok(v1::StartRequest {
            secrets: read_secrets(&self.secrets)?,
            ..v1::StartRequest::new(self.name, spec)
        })
    }
}

impl From<ResourceArguments> for v1::Resources {
    fn from(given: ResourceArguments) -> Self {
        Self {
            memory_request_bytes: given.memory_request,
            memory_limit_bytes: given.memory,
            swap_limit_bytes: given.swap,
            cpu_request_millis: given.cpu_request,
            cpu_limit_millis: given.cpu,
            pids_limit: given.pids,
            open_files_limit: given.open_files,
        }
    }
}

/// Not a clap value parser, because clap's errors would print a secret that was passed by mistake.
pub fn read_secrets(flags: &[String]) -> Result<BTreeMap<String, Vec<u8>>> {
    let read = |flag: &String| {
        let (key, file) = flag
            .split_once("=@")
            .context("write --secret as KEY=@FILE: an argument shows in the process list")?;
        let value = std::fs::read(if file == "-" { "/dev/stdin" } else { file });
        Ok((key.to_owned(), value.with_context(|| format!("cannot read the secret's file {file:?}"))?))
    };
    flags.iter().map(read).collect()
}

pub fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(left, right)| (left.to_owned(), right.to_owned()))
        .ok_or("the = is missing; write it like KEY=VALUE")
}

pub fn duration(text: &str) -> Result<prost_types::Duration, String> {
    let duration =
        humantime::parse_duration(text).map_err(|error| format!("{error}; write it like 20s or 2m"))?;
    duration.try_into().map_err(|_| "it is too long".to_owned())
}

fn user(text: &str) -> Result<v1::User, &'static str> {
    let (uid, gid) = text.split_once(':').unwrap_or((text, text));
    let (uid, gid) = uid.parse().ok().zip(gid.parse().ok()).ok_or("give numbers, like 1000 or 1000:2000")?;
    Ok(v1::User { uid, gid })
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
