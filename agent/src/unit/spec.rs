//! A unit's spec as the owner sent it: its independent parts, their defaults, and how they may be combined.

use super::checks::{
    MAX_PATH_BYTES, check_argv, check_count, check_duration, check_path, check_text, refuse_any,
};
use super::program::check_fuse_options;
use super::{Bind, Cache, PodUid, Program, Refusal, Resources, Service, ServiceKind, Target, mount_options};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

const MAX_LABELS: usize = 64;
const MAX_LABEL_BYTES: usize = 512;

const DEFAULT_GRACE: Duration = Duration::from_secs(60);
/// Less than kubelet's two minutes, so that kubelet gets the daemon's last log lines and not a bare timeout.
const DEFAULT_START_TIMEOUT: Duration = Duration::from_secs(90);
const NEVER: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);
const DEFAULT_MAX_RESTARTS: u32 = 100;
/// Covers the copy of the agent's binary in a sidecar's folder, and the helper that listens there.
const SIDECAR_MEMORY: u64 = 8 << 20;

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    pub source: Source,
    pub target: Target,
    pub resources: Resources,
    pub restart: Restart,
    pub stop: Stop,
    pub start_timeout: Option<Duration>,
    pub labels: Labels,
    pub pod: Option<PodUid>,
    pub service: Option<Box<Service>>,
    /// The group that a disk's or a directory's files are given to.
    pub owning_group: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "most units have a program, and a spec is shared")]
pub enum Source {
    Program(Program),
    Kernel(KernelMount),
    Directory { path: PathBuf, require_mount_point: bool },
    Sidecar(Sidecar),
}

/// A FUSE mount whose daemon runs in a pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sidecar {
    /// A folder that only this pod uses. The agent puts the socket and its client programs there.
    pub folder: PathBuf,
    pub options: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelMount {
    pub kind: String,
    pub source: String,
    pub options: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restart {
    pub mode: Option<RestartMode>,
    pub max_restarts: Option<u32>,
    pub unresponsive_after: Option<Duration>,
    /// The longest pause. `None` if a crash breaks the open files.
    #[serde(default)]
    pub keep_open_files: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RestartMode {
    No,
    OnFailure,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stop {
    pub grace: Option<Duration>,
    /// Empty if there is no flush command.
    pub flush: Vec<String>,
    pub when_unbound: bool,
}

impl Spec {
    pub fn program(&self) -> Option<&Program> {
        match &self.source {
            Source::Program(program) => Some(program),
            Source::Kernel(_) | Source::Directory { .. } | Source::Sidecar(_) => None,
        }
    }

    pub fn sidecar(&self) -> Option<&Sidecar> {
        if let Source::Sidecar(sidecar) = &self.source { Some(sidecar) } else { None }
    }

    pub fn user(&self) -> Option<super::User> {
        self.program()?.user
    }

    /// Every command line that the unit may run.
    pub fn commands(&self) -> impl Iterator<Item = &Vec<String>> {
        let flush = self.flushes().then_some(&self.stop.flush);
        let daemon = self.program().map(|program| &program.argv);
        daemon.into_iter().chain(flush).chain(self.report()).chain(self.stop_post())
    }

    /// The command that counts pending uploads.
    pub fn report(&self) -> Option<&Vec<String>> {
        self.program().map(|program| &program.report).filter(|report| !report.is_empty())
    }

    pub fn cache(&self) -> Option<&Cache> {
        self.program()?.cache.as_ref()
    }

    pub fn stop_post(&self) -> &[Vec<String>] {
        self.service.as_ref().map_or(&[], |service| &service.stop_post)
    }

    pub fn is_service(&self) -> bool {
        self.service.is_some()
    }

    /// Whether the unit's caller may unmount the target by itself, as drivers that use systemd do.
    pub fn caller_may_unmount(&self) -> bool {
        self.is_service()
    }

    /// A CPU weight that replaces the one that follows from the CPU request.
    pub fn cpu_weight(&self) -> Option<u64> {
        self.service.as_ref()?.cpu_weight
    }

    pub fn set_cpu_weight(&mut self, weight: Option<u64>) {
        self.service.iter_mut().for_each(|service| service.cpu_weight = weight);
    }

    pub fn memory_high(&self) -> Option<u64> {
        self.service.as_ref()?.memory_high
    }

    pub fn scope(&self) -> Option<&Service> {
        self.service.as_deref().filter(|service| service.kind == ServiceKind::Scope)
    }

    pub fn mounts(&self) -> bool {
        self.target != Target::None
    }

    /// Whether the unit lasts only as long as its processes do.
    pub fn has_daemon(&self) -> bool {
        self.program().is_some_and(|program| !program.mount_helper)
    }

    /// Whether its mount dies with a daemon: the unit's own, or a sidecar's.
    pub fn is_fuse(&self) -> bool {
        self.mounts() && (self.has_daemon() || self.sidecar().is_some())
    }

    /// Whether only the unit's own program knows the target. If so, no caller can have meant to unmount it.
    pub fn owns_target(&self) -> bool {
        self.target == Target::Chosen && self.program().is_some()
    }

    /// What the agent itself takes from the budget for this unit.
    pub fn memory_overhead(&self) -> u64 {
        self.sidecar().map_or(0, |_| SIDECAR_MEMORY)
    }

    pub fn flushes(&self) -> bool {
        !self.stop.flush.is_empty()
    }

    /// Whether a planned restart runs the flush command. A service's is its `ExecStop`, which would end the mount.
    pub fn flushes_for_restart(&self) -> bool {
        self.flushes() && !self.is_service()
    }

    pub fn grace(&self) -> Duration {
        self.stop.grace.unwrap_or(DEFAULT_GRACE)
    }

    /// A service has no deadline, because its daemon may keep serving the binds that its driver made.
    pub fn grace_when_unmounted(&self) -> Duration {
        if self.caller_may_unmount() { NEVER } else { self.grace() }
    }

    pub fn start_timeout(&self) -> Duration {
        self.start_timeout.unwrap_or(DEFAULT_START_TIMEOUT)
    }

    /// How many restarts in a row the unit gets.
    pub fn max_restarts(&self) -> u32 {
        // kubelet decides how often a sidecar comes back.
        if self.sidecar().is_some() {
            return u32::MAX;
        }
        if self.scope().is_some_and(|scope| scope.directory.is_none()) {
            return 0;
        }
        let by_default = self.mounts() && self.program().is_some();
        let restarts = self.restart.mode.map_or(by_default, |mode| mode == RestartMode::OnFailure);
        if restarts { self.restart.max_restarts.unwrap_or(DEFAULT_MAX_RESTARTS) } else { 0 }
    }

    /// Whether a stop may start the daemon again, to run its flush command.
    pub(super) fn has_restarts_to_flush(&self) -> bool {
        self.has_daemon() && !self.is_service() && self.max_restarts() > 0
    }

    /// Checks everything that does not depend on the host.
    pub fn check(&self) -> Result<(), Refusal> {
        match &self.source {
            Source::Program(program) => program.check(&self.target, &self.stop.flush)?,
            Source::Kernel(mount) => mount.check()?,
            Source::Directory { path, .. } => check_path("spec.local_directory.path", path)?,
            Source::Sidecar(Sidecar { folder, options }) => {
                check_path("spec.sidecar.folder", folder)?;
                check_fuse_options("spec.sidecar.options", options)?;
            }
        }
        self.service.iter().try_for_each(|service| service.check())?;
        if let Target::Path { path, .. } = &self.target {
            check_path("spec.target.path", path)?;
        }
        self.resources.check("spec.resources.")?;
        if self.flushes() {
            check_argv("spec.stop.flush_argv", &self.stop.flush)?;
        }
        let unresponsive_after = self.restart.unresponsive_after;
        check_duration("spec.stop.grace", self.stop.grace)?;
        check_duration("spec.start_timeout", self.start_timeout)?;
        check_duration("spec.restart.unresponsive_after", unresponsive_after)?;
        self.check_keep_open_files()?;
        check_count("spec.labels", self.labels.len(), MAX_LABELS)?;
        let mut texts = self.labels.iter().flat_map(|(key, value)| [key, value]);
        texts.try_for_each(|text| check_text("spec.labels", text, MAX_LABEL_BYTES))?;

        let no_program = self.program().is_none();
        let no_mount = !self.mounts();
        let is_local = match &self.source {
            Source::Kernel(mount) => mount.is_on_device(),
            Source::Directory { .. } => true,
            Source::Program(_) | Source::Sidecar(_) => false,
        };
        let zero = "is zero; give it some time, or leave it out";
        let needs_program = "needs a program; leave it out";
        refuse_any([
            (self.labels.contains_key(""), "spec.labels", "has an empty key"),
            (self.start_timeout == Some(Duration::ZERO), "spec.start_timeout", zero),
            (unresponsive_after == Some(Duration::ZERO), "spec.restart.unresponsive_after", zero),
            (no_mount && !self.has_daemon(), "spec.target", "is missing; say where to mount"),
            (no_mount && self.stop.when_unbound, "spec.stop.when_unbound", "needs a mount; leave it out"),
            (
                unresponsive_after.is_some() && (no_mount && !self.is_service() || !self.has_daemon()),
                "spec.restart.unresponsive_after",
                "needs a FUSE daemon to restart; leave it out",
            ),
            (no_program && self.resources != Resources::default(), "spec.resources", needs_program),
            (
                no_program && self.restart.mode == Some(RestartMode::OnFailure),
                "spec.restart.mode",
                needs_program,
            ),
            (self.sidecar().is_some() && self.restart != Restart::default(), "spec.restart", needs_program),
            (no_program && self.flushes(), "spec.stop.flush_argv", needs_program),
            (no_program && self.pod.is_some(), "spec.pod_uid", needs_program),
            (
                self.owning_group.is_some() && !is_local,
                "spec.owning_group",
                "needs a block device or a local directory; leave it out",
            ),
            (
                self.owning_group == Some(u32::MAX),
                "spec.owning_group",
                "is not a valid group ID; choose another",
            ),
        ])
    }

    fn check_keep_open_files(&self) -> Result<(), Refusal> {
        const FIELD: &str = "spec.restart.keep_open_files";
        let Some(limit) = self.restart.keep_open_files else { return Ok(()) };
        check_duration(FIELD, Some(limit))?;
        // A service has no mount until one is found, and a rule may cover services that never mount.
        let may_lack_mount = self.is_service();
        refuse_any([
            (limit.is_zero(), FIELD, "is zero; give it some time, or leave it out"),
            (
                self.sidecar().is_some(),
                FIELD,
                "does not work for a sidecar's daemon, which kubelet restarts; leave it out",
            ),
            (
                !may_lack_mount && !self.is_fuse(),
                FIELD,
                "needs a FUSE daemon that the agent runs; leave it out",
            ),
            (
                !may_lack_mount && self.max_restarts() == 0,
                FIELD,
                "needs a unit that restarts; allow restarts, or leave it out",
            ),
        ])
    }

    /// Whether the unit may have these binds.
    pub fn check_sharing<'a>(
        &'a self,
        field: &str,
        binds: impl Iterator<Item = &'a Bind>,
    ) -> Result<(), Refusal> {
        let own: Option<&Path> = match &self.target {
            Target::Path { path, .. } => Some(path),
            Target::None | Target::Chosen => None,
        };
        let paths = own.into_iter().chain(binds.map(|bind| bind.target.as_path()));
        self.pod.as_ref().map_or(Ok(()), |pod| pod.check_not_shared(field, paths))
    }
}

impl KernelMount {
    pub fn is_nfs(&self) -> bool {
        matches!(self.kind.as_str(), "nfs" | "nfs4")
    }

    pub fn is_on_device(&self) -> bool {
        !self.is_nfs() && self.kind != "tmpfs"
    }

    /// The server's name or address, without the brackets of an IPv6 one.
    pub fn nfs_host(&self) -> Option<&str> {
        self.source
            .split_once(":/")
            .map(|(host, _)| host.trim_matches(['[', ']']))
            .filter(|host| !host.is_empty())
    }

    fn check(&self) -> Result<(), Refusal> {
        let [kind, source, options] =
            ["type", "source", "options"].map(|name| format!("spec.kernel_mount.{name}"));
        check_text(&kind, &self.kind, 64)?;
        check_text(&source, &self.source, mount_options::MAX_VALUE_BYTES)?;
        check_text(&options, &self.options, MAX_PATH_BYTES)?;
        mount_options::for_kernel(&self.options).map_err(|why| Refusal::invalid(&options, why))?;
        let is_word = !self.kind.is_empty() && self.kind.chars().all(|c| c.is_ascii_alphanumeric());
        refuse_any([
            (
                !is_word || self.kind.starts_with("fuse"),
                &kind,
                "is not tmpfs, nfs, nfs4 or the file system of a block device",
            ),
            (self.is_nfs() && self.nfs_host().is_none(), &source, "is not like HOST:/PATH"),
            (
                self.is_on_device() && !self.source.starts_with('/'),
                &source,
                "is not the absolute path of a block device",
            ),
        ])
    }
}
