//! The operator's rules for services, whose drivers send no limits and no restart policy.

use super::quantity::{parse_bytes, parse_millis};
use super::{DEFAULT_PAUSE_LIMIT, Name, Resources, RestartMode, Spec, check_duration};
use serde::{Deserialize, Deserializer, de::Error};
use std::time::Duration;
use wildmatch::WildMatch;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Rule {
    name: Option<String>,
    program: Option<String>,
    #[serde(deserialize_with = "bytes")]
    memory: Option<u64>,
    #[serde(deserialize_with = "bytes")]
    memory_request: Option<u64>,
    #[serde(deserialize_with = "millis")]
    cpu: Option<u64>,
    #[serde(deserialize_with = "millis")]
    cpu_request: Option<u64>,
    pids: Option<u64>,
    open_files: Option<u64>,
    #[serde(deserialize_with = "restart")]
    restart: Option<RestartMode>,
    max_restarts: Option<u32>,
    #[serde(deserialize_with = "time")]
    unresponsive_after: Option<Duration>,
    #[serde(deserialize_with = "time")]
    grace: Option<Duration>,
    #[serde(deserialize_with = "pause_limit")]
    keep_open_files: Option<Duration>,
}

impl Rule {
    /// The pattern `program` may match the program's whole path or its file name.
    pub fn matches(&self, name: &Name, spec: &Spec) -> bool {
        let path = spec.program().and_then(|program| program.argv.first()).map_or("", String::as_str);
        let fits = |pattern: &Option<String>, texts: &[&str]| {
            pattern
                .as_ref()
                .is_none_or(|pattern| texts.iter().any(|text| WildMatch::new(pattern).matches(text)))
        };
        fits(&self.name, &[&name.to_string()])
            && fits(&self.program, &[path, path.rsplit('/').next().unwrap_or(path)])
    }

    /// The rule's values override the caller's. A request and its limit are replaced together.
    pub fn apply(&self, spec: &mut Spec) {
        let Spec { resources, restart, stop, .. } = spec;
        if self.memory.or(self.memory_request).is_some() {
            (resources.memory_limit, resources.memory_request) = (self.memory, self.memory_request);
        }
        if self.cpu.or(self.cpu_request).is_some() {
            (resources.cpu_limit, resources.cpu_request) = (self.cpu, self.cpu_request);
            spec.service.iter_mut().for_each(|service| service.cpu_weight = None);
        }
        resources.pids_limit = self.pids.or(resources.pids_limit);
        resources.open_files_limit = self.open_files.or(resources.open_files_limit);
        if self.restart.is_some() {
            (restart.mode, restart.max_restarts) = (self.restart, None);
            spec.service.iter_mut().for_each(|service| service.restart_on = Default::default());
        }
        restart.max_restarts = self.max_restarts.or(restart.max_restarts);
        restart.unresponsive_after = self.unresponsive_after;
        restart.keep_open_files = self.keep_open_files;
        stop.grace = self.grace.or(stop.grace);
    }

    /// Runs when the policy loads, so that a mistake stops the agent's rollout and not the first matching mount.
    pub(super) fn check(&self) -> Result<(), String> {
        if self.name.is_none() && self.program.is_none() {
            return Err("it has neither name nor program; for every service, write name: \"*\"".to_owned());
        }
        if self.unresponsive_after == Some(Duration::ZERO) {
            return Err("unresponsiveAfter is zero; give it some time, or leave it out".to_owned());
        }
        if self.keep_open_files == Some(Duration::ZERO) {
            return Err("keepOpenFiles is zero; give it some time, or leave it out".to_owned());
        }
        if self.keep_open_files.is_some()
            && (self.restart == Some(RestartMode::No) || self.max_restarts == Some(0))
        {
            return Err("keepOpenFiles needs restarts; allow them, or leave it out".to_owned());
        }
        let resources = Resources {
            memory_request: self.memory_request,
            memory_limit: self.memory,
            swap_limit: None,
            cpu_request: self.cpu_request,
            cpu_limit: self.cpu,
            pids_limit: self.pids,
            open_files_limit: self.open_files,
        };
        let times = check_duration("grace", self.grace)
            .and(check_duration("unresponsiveAfter", self.unresponsive_after))
            .and(check_duration("keepOpenFiles", self.keep_open_files));
        resources.check("").and(times).map_err(|refusal| refusal.message)
    }
}

fn parsed<'de, D: Deserializer<'de>, T>(
    input: D,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Option<T>, D::Error> {
    parse(&String::deserialize(input)?).map(Some).map_err(D::Error::custom)
}

pub(super) fn bytes<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    parsed(input, parse_bytes)
}

fn millis<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    parsed(input, parse_millis)
}

fn time<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    parsed(input, |text| {
        humantime::parse_duration(text).map_err(|_| format!("{text:?} is not a duration; write it like 20s"))
    })
}

fn pause_limit<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    let limit = parsed(input, |text| match text.trim().to_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(Some(DEFAULT_PAUSE_LIMIT)),
        "false" | "no" | "off" => Ok(None),
        time => humantime::parse_duration(time).map(Some).map_err(|_| {
            format!("{text:?} is neither a switch nor a duration; write true, or a time like 30s")
        }),
    });
    limit.map(Option::flatten)
}

fn restart<'de, D: Deserializer<'de>>(input: D) -> Result<Option<RestartMode>, D::Error> {
    parsed(input, |text| match text {
        // Helm and kubectl read a bare `no` as a boolean, and write it back as `false`.
        "no" | "false" => Ok(RestartMode::No),
        "on-failure" => Ok(RestartMode::OnFailure),
        _ => Err(format!("{text:?} is not a restart mode; write no or on-failure")),
    })
}
