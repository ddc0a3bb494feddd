//! The program of a unit: its validation, and the placeholders in its arguments.

use super::checks::{MAX_PATH_BYTES, MAX_STRING_BYTES, check_argv, check_count, check_text, refuse_any};
use super::{FuseOptions, Name, Refusal, Target};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

pub const SECRETS_VARIABLE: &str = "MOUNTWARDEN_SECRETS";
const MAX_VARIABLES: usize = 1024;
const MAX_CACHE_ID_BYTES: usize = 512;
const MAX_FORMER_UNITS: usize = 16;
const OPENING: &str = "$(MOUNTWARDEN_";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// From a variable's name to a secret's key.
    pub secret_env: BTreeMap<String, String>,
    /// The only capabilities to keep; `None` keeps all.
    pub capabilities: Option<BTreeSet<String>>,
    pub mount_helper: bool,
    pub runtime: Option<Name>,
    pub resolv_conf: Option<String>,
    pub cache: Option<Cache>,
    pub expand: bool,
    pub user: Option<User>,
    /// If set, the agent mounts with these options, and passes the connection to the program as descriptor 3.
    pub fuse: Option<String>,
    /// The command that counts pending uploads. Empty if there is none.
    #[serde(default)]
    pub report: Vec<String>,
}

/// The user that a program runs as. Such a program has no capabilities.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cache {
    pub size: Option<u64>,
    pub disposable: bool,
    /// Identifies the data that is cached. A new unit takes over a left-over cache that has this ID.
    pub id: Option<String>,
    /// A new unit also takes over the left-over cache of a unit that had one of these names.
    #[serde(default)]
    pub former_units: Vec<Name>,
}

/// What `$(MOUNTWARDEN_...)` stands for, with paths as the program sees them.
#[derive(Default)]
pub struct Placeholders {
    pub target: Option<String>,
    pub memory_limit: u64,
    pub cache: Option<String>,
    pub cache_size: Option<u64>,
    pub secrets: String,
}

impl Placeholders {
    /// The error is the name of a placeholder that has no value.
    pub fn expand<'a>(&self, mut text: &'a str) -> Result<String, &'a str> {
        let mut expanded = String::new();
        while let Some((before, after)) = text.split_once(OPENING) {
            if let Some(before) = before.strip_suffix('$') {
                expanded.extend([before, OPENING]);
                text = after;
            } else {
                let (name, rest) = after.split_once(')').ok_or(after)?;
                expanded.extend([before, &self.value(name).ok_or(name)?]);
                text = rest;
            }
        }
        Ok(expanded + text)
    }

    fn value(&self, name: &str) -> Option<String> {
        match name {
            "TARGET" => self.target.clone(),
            "MEMORY_LIMIT" => Some(self.memory_limit.to_string()),
            "MEMORY_LIMIT_MIB" => Some((self.memory_limit >> 20).to_string()),
            "CACHE" => self.cache.clone(),
            "CACHE_SIZE" => self.cache_size.map(|size| size.to_string()),
            "CACHE_SIZE_MIB" => self.cache_size.map(|size| (size >> 20).to_string()),
            "SECRETS" => Some(self.secrets.clone()),
            _ => None,
        }
    }
}

impl Program {
    pub(super) fn check(&self, target: &Target, flush: &[String]) -> Result<(), Refusal> {
        check_argv("spec.program.argv", &self.argv)?;
        for (field, variables) in
            [("spec.program.env", &self.env), ("spec.program.secret_env", &self.secret_env)]
        {
            check_count(field, variables.len(), MAX_VARIABLES)?;
            for (name, value) in variables {
                if name.is_empty() || name.contains(['=', '\0']) || name == SECRETS_VARIABLE {
                    return Err(Refusal::invalid(
                        field,
                        format!("{name:?} is not a valid variable name, or is reserved; choose another"),
                    ));
                }
                check_text(&format!("{field}[{name:?}]"), &format!("{name}={value}"), MAX_STRING_BYTES)?;
            }
        }
        if let Some(name) =
            self.capabilities.iter().flatten().find(|name| name.parse::<caps::Capability>().is_err())
        {
            let why = format!("{name:?} is not a capability; write it like CAP_SYS_ADMIN");
            return Err(Refusal::invalid("spec.program.capabilities.keep", why));
        }
        check_text(
            "spec.program.resolv_conf",
            self.resolv_conf.as_deref().unwrap_or_default(),
            MAX_PATH_BYTES,
        )?;
        if !self.report.is_empty() {
            check_argv("spec.program.report_argv", &self.report)?;
        }
        if let Some(Cache { id, former_units, .. }) = &self.cache {
            check_text("spec.program.cache.id", id.as_deref().unwrap_or_default(), MAX_CACHE_ID_BYTES)?;
            check_count("spec.program.cache.former_units", former_units.len(), MAX_FORMER_UNITS)?;
        }
        let mounts = *target != Target::None;
        self.check_placeholders(mounts, flush)?;
        self.fuse.iter().try_for_each(|options| check_fuse_options("spec.program.fuse.options", options))?;
        let is_set_twice = |name: &String| name == "PATH" || self.env.contains_key(name);
        refuse_any([
            (
                self.user.is_some_and(|user| user.uid == 0 || user.uid == u32::MAX || user.gid == u32::MAX),
                "spec.program.user",
                "is root, or has the number 4294967295, which is not a valid ID; choose another",
            ),
            (
                self.user.is_some() && self.capabilities.as_ref().is_some_and(|keep| !keep.is_empty()),
                "spec.program.capabilities",
                "a program that runs as a user has no capabilities; leave out user or capabilities",
            ),
            (
                self.mount_helper && (self.user.is_some() || self.fuse.is_some()),
                "spec.program.mount_helper",
                "mounts by itself, as root; leave out user and fuse",
            ),
            (
                self.cache.as_ref().is_some_and(|cache| {
                    cache.disposable && (cache.id.is_some() || !cache.former_units.is_empty())
                }),
                "spec.program.cache.disposable",
                "would delete a cache that was taken over; leave out id and former_units",
            ),
            (self.fuse.is_some() && !mounts, "spec.program.fuse", "needs a target; leave it out"),
            (
                self.secret_env.keys().any(is_set_twice),
                "spec.program.secret_env",
                "sets PATH, or a variable that env sets too",
            ),
            (
                self.resolv_conf.is_some() && self.runtime.is_none(),
                "spec.program.resolv_conf",
                "needs a runtime; leave it out",
            ),
            (
                self.runtime.is_some() && matches!(target, Target::Path { .. }),
                "spec.target",
                "a program in a runtime cannot see that path; set chosen_by_agent, and bind the mount there",
            ),
        ])
    }

    fn check_placeholders(&self, mounts: bool, flush: &[String]) -> Result<(), Refusal> {
        let available = Placeholders {
            target: mounts.then(String::new),
            cache: self.cache.as_ref().map(|_| String::new()),
            cache_size: self.cache.as_ref().and_then(|cache| cache.size),
            ..Placeholders::default()
        };
        if !self.expand {
            return Ok(());
        }
        let commands = self.argv.iter().chain(flush).chain(&self.report);
        let mut texts = commands.chain(self.env.values());
        texts.try_for_each(|text| available.expand(text).map(drop)).map_err(|name| {
            let why = format!("{OPENING}{name}) has no value in this unit; correct it, or write ${OPENING} for the text itself");
            Refusal::invalid("spec.program.expand", why)
        })
    }
}

pub(super) fn check_fuse_options(field: &str, options: &str) -> Result<(), Refusal> {
    check_text(field, options, MAX_PATH_BYTES)?;
    FuseOptions::parse_safe(options).map(drop).map_err(|why| Refusal::invalid(field, why))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_placeholders_are_replaced_and_only_once() {
        let values = Placeholders {
            target: Some("/$(MOUNTWARDEN_SECRETS)".into()),
            memory_limit: 64 << 20,
            ..Default::default()
        };
        assert_eq!(
            values.expand("$(MOUNTWARDEN_TARGET) -m=$(MOUNTWARDEN_MEMORY_LIMIT_MIB)M $(id) $$ $$(MOUNTWARDEN_TARGET)").unwrap(),
            "/$(MOUNTWARDEN_SECRETS) -m=64M $(id) $$ $(MOUNTWARDEN_TARGET)"
        );
        assert_eq!(
            ["$(MOUNTWARDEN_CACHE)", "$(MOUNTWARDEN_X"].map(|text| values.expand(text)),
            [Err("CACHE"), Err("X")]
        );
    }
}
