//! Collects a service's properties, and builds its start request from them.

use super::syntax;
use crate::linux::host;
use crate::supervisor::requests::StartRequest;
use crate::unit::{
    Grant, Labels, MAX_DURATION, Program, Refusal, Resources, Restart, RestartMode, RestartOn, Secrets,
    Service, ServiceKind, Source, Spec, Stop, Target, variables,
};
use nix::sys::signal::Signal;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub const KINDS: [(&str, ServiceKind); 4] = [
    ("simple", ServiceKind::Simple),
    ("exec", ServiceKind::Exec),
    ("forking", ServiceKind::Forking),
    ("oneshot", ServiceKind::Oneshot),
];
pub const RESTARTS: [(&str, RestartOn); 5] = [
    ("on-failure", RestartOn::Failure),
    ("always", RestartOn::Always),
    ("on-success", RestartOn::Success),
    ("on-abnormal", RestartOn::Abnormal),
    ("on-abort", RestartOn::Abort),
];
/// By default, systemd gives up on a service that has started this often within this interval.
const START_LIMIT_BURST: u32 = 5;
const START_LIMIT_INTERVAL: Duration = Duration::from_secs(10);
const RESTART_DELAY: Duration = Duration::from_millis(100);
const SERVICE_ONLY_PREFIXES: [&str; 9] =
    ["Type", "Exec", "Environment", "Restart", "Remain", "Standard", "TTY", "TimeoutStart", "LimitNOFILE"];
const INFINITY: &str = "infinity";

#[derive(Default)]
pub struct Draft {
    pub service: Service,
    start: Vec<Command>,
    stop: Vec<Command>,
    stop_post: Vec<Command>,
    variables: BTreeMap<String, String>,
    resources: Resources,
    restart: Option<RestartMode>,
    start_limit: Option<u32>,
    lifts_start_limit: bool,
    start_timeout: Option<Duration>,
    grace: Option<Duration>,
    /// Whether standard output goes to the terminal.
    stdout_to_terminal: bool,
    /// `None` follows standard output.
    stderr_to_terminal: Option<bool>,
    terminal: Option<PathBuf>,
}

pub struct Command {
    pub argv: Vec<String>,
    pub ignores_failure: bool,
}

impl Draft {
    /// Takes one property as a unit file or `-p` spells it.
    pub fn assign(&mut self, name: &str, value: &str) -> Result<(), Refusal> {
        if self.service.kind == ServiceKind::Scope
            && SERVICE_ONLY_PREFIXES.iter().any(|start| name.starts_with(start))
        {
            return Err(Refusal::invalid(name, "is not for a scope; leave it out"));
        }
        let bad = || Refusal::invalid(name, format!("{value:?} is not a value that the agent supports"));
        let require = |supported: bool| if supported { Ok(()) } else { Err(bad()) };
        let boolean = || syntax::boolean(value).ok_or_else(bad);
        // The agent runs nothing without limits, so an empty or infinite limit means the operator's default.
        let limit = |parse: &dyn Fn() -> Option<u64>| match value {
            "" | INFINITY => Ok(None),
            _ => parse().map(Some).ok_or_else(bad),
        };
        let share = |whole| syntax::percentage(value, whole).filter(|share| *share <= whole);
        let memory = || limit(&|| share(host::memory_bytes()).or_else(|| syntax::size(value)));
        let number = || limit(&|| value.parse().ok());
        let time = || syntax::time(value).ok_or_else(bad);
        let timeout = || match value {
            INFINITY => Ok(Some(MAX_DURATION)),
            _ => time().map(|time| Some(if time.is_zero() { MAX_DURATION } else { time.min(MAX_DURATION) })),
        };
        let is_terminal = || one_of(value, &[("tty", true), ("journal", false)]).ok_or_else(bad);
        let service = &mut self.service;
        let resources = &mut self.resources;
        match name {
            "Description" => value.clone_into(&mut service.description),
            "Type" => service.kind = one_of(value, &KINDS).ok_or_else(bad)?,
            "RemainAfterExit" => service.remains = boolean()?,
            "CollectMode" => {
                service.collects_failed =
                    one_of(value, &[("inactive", false), ("inactive-or-failed", true)]).ok_or_else(bad)?;
            }
            "ExecStart" | "ExecStop" | "ExecStopPost" => {
                self.set_commands(name, commands(value).map_err(|why| Refusal::invalid(name, why))?);
            }
            "Environment" => {
                let words = syntax::words(value).map_err(|why| Refusal::invalid(name, why))?;
                self.set_variables(words.into_iter().map(Option::unwrap_or_default).collect())?;
            }
            "StandardInput" => require(value == "null")?,
            "StandardOutput" => self.stdout_to_terminal = is_terminal()?,
            "StandardError" if value == "inherit" => self.stderr_to_terminal = None,
            "StandardError" => self.stderr_to_terminal = Some(is_terminal()?),
            "TTYPath" => {
                require(value.strip_prefix("/dev/pts/").is_some_and(|number| number.parse::<u32>().is_ok()))?;
                self.terminal = Some(value.into());
            }

            "MemoryMax" | "MemoryLimit" => resources.memory_limit = memory()?,
            "MemoryMin" | "MemoryLow" => resources.memory_request = memory()?,
            "MemoryHigh" => service.memory_high = memory()?,
            "MemorySwapMax" => resources.swap_limit = memory()?,
            "CPUQuota" => resources.cpu_limit = limit(&|| syntax::percentage(value, 1000))?,
            "CPUQuotaPeriodSec" => require(time()? == Duration::from_millis(100))?,
            "CPUWeight" => {
                service.cpu_weight =
                    limit(&|| value.parse().ok().filter(|weight| (1..=10_000).contains(weight)))?;
            }
            "CPUShares" => {
                service.cpu_weight =
                    number()?.map(|shares| (shares.saturating_mul(100) / 1024).clamp(1, 10_000))
            }
            "TasksMax" => {
                resources.pids_limit = limit(&|| share(host::max_tasks()).or_else(|| value.parse().ok()))?
            }
            "LimitNOFILE" => resources.open_files_limit = number()?,
            "MemoryAccounting" | "CPUAccounting" | "TasksAccounting" => boolean().map(drop)?,

            "Restart" if value == "no" => self.restart = Some(RestartMode::No),
            "Restart" => {
                (service.restart_on, self.restart) =
                    (one_of(value, &RESTARTS).ok_or_else(bad)?, Some(RestartMode::OnFailure));
            }
            "RestartSec" => service.restart_delay = Some(time()?),
            "StartLimitBurst" => self.start_limit = Some(value.parse().map_err(|_| bad())?),
            "StartLimitIntervalSec" => {
                self.lifts_start_limit = time()?.is_zero();
                require(self.lifts_start_limit || time()? == START_LIMIT_INTERVAL)?;
            }
            "TimeoutSec" => (self.start_timeout, self.grace) = (timeout()?, timeout()?),
            "TimeoutStartSec" => self.start_timeout = timeout()?,
            "TimeoutStopSec" => self.grace = timeout()?,
            "KillMode" => require(value == "control-group")?,
            "SendSIGKILL" => require(boolean()?)?,
            "KillSignal" => service.stop_signal = Some(signal(value).ok_or_else(bad)? as i32),
            _ => return Err(unsupported(name)),
        }
        Ok(())
    }

    /// As in systemd, commands are appended, and an empty list clears the earlier ones.
    pub fn set_commands(&mut self, name: &str, commands: Vec<Command>) {
        let list = match name {
            "ExecStart" => &mut self.start,
            "ExecStop" => &mut self.stop,
            _ => &mut self.stop_post,
        };
        if commands.is_empty() {
            list.clear();
        }
        list.extend(commands);
    }

    pub fn set_variables(&mut self, assignments: Vec<String>) -> Result<(), Refusal> {
        if assignments.is_empty() {
            self.variables.clear();
        }
        for assignment in assignments {
            // The text is not shown, since it may be a secret.
            let valid = assignment.split_once('=').filter(|(name, _)| variables::is_name(name));
            let (name, value) =
                valid.ok_or_else(|| Refusal::invalid("Environment", "an entry is not like NAME=VALUE"))?;
            self.variables.insert(name.to_owned(), value.to_owned());
        }
        Ok(())
    }

    /// The terminal's path, and the numbers of the standard descriptors that write to it.
    pub fn terminal(&self) -> Result<Option<(&Path, Vec<u8>)>, Refusal> {
        let output = self.stdout_to_terminal;
        let error = self.stderr_to_terminal.unwrap_or(output);
        let numbers: Vec<u8> = [output.then_some(1), error.then_some(2)].into_iter().flatten().collect();
        match &self.terminal {
            _ if numbers.is_empty() => Ok(None),
            Some(path) => Ok(Some((path, numbers))),
            None => Err(Refusal::invalid("TTYPath", "is missing; name a terminal under /dev/pts")),
        }
    }

    pub fn finish(mut self, grant: &Grant, name: &str) -> Result<StartRequest, Refusal> {
        let suffix = if self.service.kind == ServiceKind::Scope { ".scope" } else { ".service" };
        if name.strip_suffix(suffix).is_none_or(str::is_empty) {
            return Err(Refusal::invalid(
                "name",
                format!("{name:?} is not like NAME{suffix}; no other kind is supported"),
            ));
        }
        let not_one_command = |name| Refusal::invalid(name, "the agent takes exactly one command");
        let [start] = <[Command; 1]>::try_from(self.start).map_err(|_| not_one_command("ExecStart"))?;
        if self.stop.len() > 1 {
            return Err(not_one_command("ExecStop"));
        }
        let mut service = self.service;
        service.ignores_failure = start.ignores_failure;
        service.ignores_stop_failure = self.stop.iter().any(|command| command.ignores_failure);
        service.stop_post = self.stop_post.into_iter().map(|command| command.argv).collect();
        let restarts = self.restart == Some(RestartMode::OnFailure);
        if restarts {
            service.restart_delay.get_or_insert(RESTART_DELAY);
        }
        let start_limit = if self.lifts_start_limit { Some(0) } else { self.start_limit };
        let burst = start_limit.unwrap_or(START_LIMIT_BURST);
        let can_reach_limit =
            service.restart_delay.unwrap_or(RESTART_DELAY).saturating_mul(burst) < START_LIMIT_INTERVAL;
        let max_restarts = (restarts || start_limit.is_some())
            .then(|| if can_reach_limit && burst > 0 { burst - 1 } else { u32::MAX });
        let env = self.variables.remove_entry("PATH").into_iter().collect();
        let secret_env = self.variables.keys().map(|name| (name.clone(), name.clone())).collect();
        let spec = Spec {
            source: Source::Program(Program { argv: start.argv, env, secret_env, ..Program::default() }),
            target: Target::None,
            resources: self.resources,
            restart: Restart { mode: self.restart, max_restarts, ..Restart::default() },
            stop: Stop {
                grace: self.grace,
                flush: self.stop.pop().map(|command| command.argv).unwrap_or_default(),
                when_unbound: false,
            },
            start_timeout: self
                .start_timeout
                .or((service.kind == ServiceKind::Oneshot).then_some(MAX_DURATION)),
            labels: Labels::new(),
            pod: None,
            owning_group: None,
            service: Some(Box::new(service)),
        };
        let secrets =
            Secrets(self.variables.into_iter().map(|(name, value)| (name, value.into_bytes())).collect());
        Ok(StartRequest { key: grant.key(name)?, spec: Arc::new(spec), secrets, binds: Vec::new() })
    }
}

pub fn unsupported(name: &str) -> Refusal {
    Refusal::invalid(
        &name.escape_debug().to_string(),
        "is not a property that the agent supports; leave it out",
    )
}

fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Option<T> {
    choices.iter().find(|(name, _)| *name == text).map(|(_, choice)| *choice)
}

fn signal(text: &str) -> Option<Signal> {
    let by_name = || format!("SIG{}", text.strip_prefix("SIG").unwrap_or(text)).parse().ok();
    text.parse::<i32>().map_or_else(|_| by_name(), |number| Signal::try_from(number).ok())
}

fn commands(text: &str) -> Result<Vec<Command>, &'static str> {
    let words = syntax::words(text)?;
    let command = |words: &[Option<String>]| {
        let mut argv: Vec<String> = words.iter().flatten().cloned().collect();
        let program = argv[0].trim_start_matches(['-', ':', '+', '!', '@']).to_owned();
        let first = std::mem::replace(&mut argv[0], program);
        let prefixes = &first[..first.len() - argv[0].len()];
        if prefixes.contains('@') {
            return Err("the prefix @ is not supported; leave it out");
        }
        // `+` and `!` lift restrictions that no service has here.
        let argv = if prefixes.contains(':') { variables::escape(argv) } else { argv };
        Ok(Command { argv, ignores_failure: prefixes.contains('-') })
    };
    words.split(Option::is_none).filter(|words| !words.is_empty()).map(command).collect()
}
