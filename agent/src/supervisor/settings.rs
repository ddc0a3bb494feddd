//! The operator's settings. Each is a flag of `serve` and a `MOUNTWARDEN_*` variable.

use crate::layout::DEFAULT_RUN_DIR;
use crate::unit::MountFlag;
use crate::unit::quantity::{parse_bytes, parse_millis};
use std::net::SocketAddr;
use std::path::{Component, PathBuf};
use std::time::Duration;

#[derive(Clone, Debug, clap::Args)]
pub struct Settings {
    #[command(flatten)]
    pub host: HostSettings,

    /// A folder or device from which local directories and block devices may be mounted [default: none]
    #[arg(long = "source-root", env = "MOUNTWARDEN_SOURCE_ROOT", value_name = "PATH", value_delimiter = ':', value_parser = absolute)]
    pub source_roots: Vec<PathBuf>,

    /// Let mounts honour set-user-ID bits, or device files [default: neither]
    #[arg(
        long = "allow-mount-flag",
        env = "MOUNTWARDEN_ALLOW_MOUNT_FLAG",
        value_name = "FLAG",
        value_delimiter = ','
    )]
    pub mount_flags: Vec<MountFlag>,

    /// A YAML file that gives drivers sockets of their own, and limits to the units of those that send none
    #[arg(long, env = "MOUNTWARDEN_POLICY", value_name = "FILE")]
    pub policy: Option<PathBuf>,

    /// Where to answer as systemd does on its private D-Bus socket, like /run/mountwarden/systemd/private [default: nowhere]
    #[arg(long, env = "MOUNTWARDEN_SYSTEMD_SOCKET", value_name = "PATH", value_parser = absolute)]
    pub systemd_socket: Option<PathBuf>,

    /// The largest archive of a runtime
    #[arg(long, env = "MOUNTWARDEN_MAX_RUNTIME_SIZE", value_name = "BYTES", default_value = "1Gi", value_parser = parse_bytes)]
    pub max_runtime_size: u64,

    /// The memory that all units share [default: a quarter of the node's]
    #[arg(long, env = "MOUNTWARDEN_MEMORY_BUDGET", value_name = "BYTES", value_parser = parse_bytes)]
    pub memory_budget: Option<u64>,

    /// The part of the budget that is set aside at the start; a sizer grows and shrinks it [default: all, for good]
    #[arg(long, env = "MOUNTWARDEN_MEMORY_RESERVATION", value_name = "BYTES", value_parser = parse_bytes)]
    pub memory_reservation: Option<u64>,

    /// The most units at a time
    #[arg(long, env = "MOUNTWARDEN_MAX_UNITS", value_name = "N", default_value = "4096")]
    pub max_units: u32,

    /// The memory request of a unit that names neither request nor limit
    #[arg(long, env = "MOUNTWARDEN_DEFAULT_MEMORY_REQUEST", value_name = "BYTES")]
    #[arg(default_value = "8Mi", value_parser = parse_bytes)]
    pub default_memory_request: u64,

    /// The memory limit of a unit that names none
    #[arg(long, env = "MOUNTWARDEN_DEFAULT_MEMORY_LIMIT", value_name = "BYTES")]
    #[arg(default_value = "2Gi", value_parser = parse_bytes)]
    pub default_memory_limit: u64,

    /// The CPU request of a unit that names neither request nor limit
    #[arg(long, env = "MOUNTWARDEN_DEFAULT_CPU_REQUEST", value_name = "CORES")]
    #[arg(default_value = "100m", value_parser = parse_millis)]
    pub default_cpu_request: u64,

    /// The CPU limit of a unit that names none [default: no quota]
    #[arg(long, env = "MOUNTWARDEN_DEFAULT_CPU_LIMIT", value_name = "CORES", value_parser = parse_millis)]
    pub default_cpu_limit: Option<u64>,

    /// The most processes and threads of a unit that names no limit
    #[arg(long, env = "MOUNTWARDEN_DEFAULT_PIDS_LIMIT", value_name = "N", default_value = "4096")]
    pub default_pids_limit: u64,

    /// The most open files of a daemon that names no limit [default: 65536, or the most that the agent may grant]
    #[arg(long, env = "MOUNTWARDEN_DEFAULT_OPEN_FILES_LIMIT", value_name = "N")]
    pub default_open_files_limit: Option<u64>,

    /// How often mounts are probed; of healthy ones, at most 256 each time
    #[arg(long, env = "MOUNTWARDEN_PROBE_INTERVAL", value_name = "TIME", default_value = "5s", value_parser = period)]
    pub probe_interval: Duration,

    /// How long a probe may take before the mount counts as unresponsive
    #[arg(long, env = "MOUNTWARDEN_PROBE_TIMEOUT", value_name = "TIME", default_value = "5s", value_parser = period)]
    pub probe_timeout: Duration,

    /// The memory that all logs share
    #[arg(long, env = "MOUNTWARDEN_LOG_SPACE", value_name = "BYTES", default_value = "16Mi", value_parser = parse_bytes)]
    pub log_space: u64,

    /// How many lines a second of each unit's output are copied to the agent's own log
    #[arg(long, env = "MOUNTWARDEN_ECHO_LINES", value_name = "N", default_value = "0")]
    pub echo_lines: u32,

    /// Where to serve Prometheus metrics, like 127.0.0.1:9746 [default: nowhere]
    #[arg(long, env = "MOUNTWARDEN_METRICS_ADDRESS", value_name = "IP:PORT", value_parser = address)]
    pub metrics_address: Option<SocketAddr>,

    /// A label of units that their metrics carry; repeat it, or separate keys with commas
    #[arg(long = "metrics-label", env = "MOUNTWARDEN_METRICS_LABEL", value_name = "KEY")]
    #[arg(default_value = "volume,namespace,pod", value_delimiter = ',')]
    pub metrics_labels: Vec<String>,

    /// A feature file to keep for Node Feature Discovery [default: none]
    #[arg(long, env = "MOUNTWARDEN_FEATURE_FILE", value_name = "FILE", value_parser = absolute)]
    pub feature_file: Option<PathBuf>,

    /// How long the feature file holds unless it is renewed
    #[arg(long, env = "MOUNTWARDEN_FEATURE_LIFETIME", value_name = "TIME", default_value = "5m", value_parser = period)]
    pub feature_lifetime: Duration,

    /// The cgroup under which the agent makes its own [default: kubepods if there is one, or else the root]
    #[arg(long, env = "MOUNTWARDEN_CGROUP_PARENT", value_name = "CGROUP", value_parser = absolute)]
    pub cgroup_parent: Option<PathBuf>,

    /// The folder for sockets, records and logs, which should be in memory
    #[arg(long, env = "MOUNTWARDEN_RUN_DIR", value_name = "DIR", default_value = DEFAULT_RUN_DIR, value_parser = absolute)]
    pub run_dir: PathBuf,

    /// The folder for what must outlast a boot
    #[arg(long, env = "MOUNTWARDEN_DATA_DIR", value_name = "DIR")]
    #[arg(default_value = "/var/lib/mountwarden", value_parser = absolute)]
    pub data_dir: PathBuf,
}

/// `doctor` takes these too.
#[derive(Clone, Debug, clap::Args)]
pub struct HostSettings {
    /// Leave the container for PID 1's namespaces, so that every path but the policy's is the host's
    #[arg(long, env = "MOUNTWARDEN_ENTER_HOST")]
    pub enter_host: bool,

    /// A folder under which targets may lie; repeat it, or separate folders with colons
    #[arg(long = "mount-root", env = "MOUNTWARDEN_MOUNT_ROOT", value_name = "DIR")]
    #[arg(default_value = "/var/lib/kubelet", value_delimiter = ':', value_parser = absolute)]
    pub mount_roots: Vec<PathBuf>,
}

fn absolute(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text);
    if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        return Err("give an absolute path without `..`");
    }
    Ok(path.components().collect())
}

/// Any address may be in brackets, so that a manifest can write `[$(HOST_IP)]:PORT` for both kinds.
fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let parsed = text.parse().or_else(|_| text.replace(['[', ']'], "").parse());
    parsed.map_err(|_| "give an IP address and a port, like 127.0.0.1:9746 or [::]:9746")
}

fn period(text: &str) -> Result<Duration, String> {
    let period = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let allowed = Duration::from_millis(10)..=crate::unit::MAX_DURATION;
    if allowed.contains(&period) { Ok(period) } else { Err("give a time from 10ms to 24h".to_owned()) }
}
