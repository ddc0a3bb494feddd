//! What an owner asks for, as sent: independent parts, their defaults, and the rules for each.

use super::{Refusal, Resources};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

const MAX_ARGUMENTS: usize = 4096;
const MAX_VARIABLES: usize = 1024;
/// The kernel's `MAX_ARG_STRLEN`, less the NUL.
const MAX_STRING_BYTES: usize = (128 << 10) - 1;
const MAX_PATH_BYTES: usize = 4095;
const MAX_DURATION: Duration = Duration::from_secs(24 * 60 * 60);

const DEFAULT_GRACE: Duration = Duration::from_secs(60);
/// Less than kubelet's two minutes, so that the daemon's last lines reach it and not a bare timeout.
const DEFAULT_START_TIMEOUT: Duration = Duration::from_secs(90);
const DEFAULT_MAX_RESTARTS: u32 = 100;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    pub source: Source,
    pub target: Target,
    pub resources: Resources,
    pub restart: Restart,
    pub stop: Stop,
    pub start_timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    Program(Program),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The only capabilities to keep; `None` keeps all.
    pub capabilities: Option<BTreeSet<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    None,
    Path(PathBuf),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restart {
    pub mode: Option<RestartMode>,
    pub max_restarts: Option<u32>,
    pub unresponsive_after: Option<Duration>,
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
}

impl Spec {
    pub fn mounts(&self) -> bool {
        self.target != Target::None
    }

    pub fn flushes(&self) -> bool {
        !self.stop.flush.is_empty()
    }

    pub fn grace(&self) -> Duration {
        self.stop.grace.unwrap_or(DEFAULT_GRACE)
    }

    pub fn start_timeout(&self) -> Duration {
        self.start_timeout.unwrap_or(DEFAULT_START_TIMEOUT)
    }

    /// How many restarts in a row the unit gets.
    pub fn max_restarts(&self) -> u32 {
        let restarts = self.restart.mode.map_or(self.mounts(), |mode| mode == RestartMode::OnFailure);
        if restarts { self.restart.max_restarts.unwrap_or(DEFAULT_MAX_RESTARTS) } else { 0 }
    }

    /// Checks all that can be known without looking at the host.
    pub fn check(&self) -> Result<(), Refusal> {
        match &self.source {
            Source::Program(program) => program.check()?,
        }
        if let Target::Path(path) = &self.target {
            check_path("spec.target.path", path)?;
        }
        self.resources.check("spec.resources.")?;
        if self.flushes() {
            check_argv("spec.stop.flush_argv", &self.stop.flush)?;
        }
        check_duration("spec.stop.grace", self.stop.grace)?;
        let waits = [
            ("spec.start_timeout", self.start_timeout),
            ("spec.restart.unresponsive_after", self.restart.unresponsive_after),
        ];
        for (field, wait) in waits {
            check_duration(field, wait)?;
            if wait == Some(Duration::ZERO) {
                return Err(Refusal::invalid(field, "is zero; give it some time, or leave it out"));
            }
        }
        if self.restart.unresponsive_after.is_some() && !self.mounts() {
            return Err(Refusal::invalid(
                "spec.restart.unresponsive_after",
                "only a mount is probed; leave it out",
            ));
        }
        Ok(())
    }
}

impl Program {
    fn check(&self) -> Result<(), Refusal> {
        check_argv("spec.program.argv", &self.argv)?;
        let field = "spec.program.env";
        check_count(field, self.env.len(), MAX_VARIABLES)?;
        for (name, value) in &self.env {
            if name.is_empty() || name.contains(['=', '\0']) {
                return Err(Refusal::invalid(field, format!("{name:?} is no name for a variable")));
            }
            check_text(&format!("{field}[{name:?}]"), &format!("{name}={value}"), MAX_STRING_BYTES)?;
        }
        match self.capabilities.iter().flatten().find(|name| name.parse::<caps::Capability>().is_err()) {
            Some(name) => Err(Refusal::invalid(
                "spec.program.capabilities.keep",
                format!("{name:?} is no capability; write it like CAP_SYS_ADMIN"),
            )),
            None => Ok(()),
        }
    }
}

pub fn check_duration(field: &str, duration: Option<Duration>) -> Result<(), Refusal> {
    match duration {
        Some(duration) if duration > MAX_DURATION => {
            Err(Refusal::invalid(field, "is too long; give at most 24h"))
        }
        _ => Ok(()),
    }
}

fn check_argv(field: &str, argv: &[String]) -> Result<(), Refusal> {
    check_count(field, argv.len(), MAX_ARGUMENTS)?;
    for (index, argument) in argv.iter().enumerate() {
        check_text(&format!("{field}[{index}]"), argument, MAX_STRING_BYTES)?;
    }
    match argv.first().filter(|program| !program.is_empty()) {
        None => Err(Refusal::invalid(field, "names no program")),
        Some(program) if program.contains('/') && !program.starts_with('/') => Err(Refusal::invalid(
            field,
            format!("{program:?} is relative; give an absolute path, or a bare name to look up in PATH"),
        )),
        Some(_) => Ok(()),
    }
}

fn check_path(field: &str, path: &Path) -> Result<(), Refusal> {
    check_text(field, &path.to_string_lossy(), MAX_PATH_BYTES)?;
    if !path.is_absolute() {
        return Err(Refusal::invalid(field, format!("{path:?} is not absolute; start it with /")));
    }
    Ok(())
}

fn check_text(field: &str, text: &str, max_bytes: usize) -> Result<(), Refusal> {
    if text.contains('\0') {
        return Err(Refusal::invalid(field, "contains a NUL byte; remove it"));
    }
    if text.len() > max_bytes {
        return Err(Refusal::invalid(field, format!("has {} bytes; the most is {max_bytes}", text.len())));
    }
    Ok(())
}

fn check_count(field: &str, count: usize, max: usize) -> Result<(), Refusal> {
    if count > max {
        return Err(Refusal::invalid(field, format!("has {count} entries; the most is {max}")));
    }
    Ok(())
}
