//! What the callers of each socket may do. Every refusal names its rule.

use super::mount_options::{self, SAFE_FLAGS};
use super::rule::bytes;
use super::{Code, Key, Name, Owner, Program, Refusal, Rule, Source, Spec};
use rustix::mount::MountFlags;
use serde::{Deserialize, Deserializer, de::Error};
use std::fmt::Display;
use std::path::{Path, PathBuf};

const VERSION: u32 = 1;

/// The policy file. A later release must read every file that an earlier one did.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    version: u32,
    #[serde(default)]
    pub owners: Vec<Grant>,
    /// The first rule that matches a service applies.
    #[serde(default)]
    pub rules: Vec<Rule>,
}

/// What one owner may do. Anything not listed is forbidden, except to the operator.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Grant {
    #[serde(rename = "name", deserialize_with = "owner")]
    pub owner: Owner,
    #[serde(default = "only_root")]
    pub uids: Vec<u32>,
    #[serde(default)]
    programs: Vec<ProgramRule>,
    #[serde(default)]
    runtimes: Vec<String>,
    #[serde(default)]
    kernel_mounts: Vec<String>,
    /// Empty if the file leaves it out.
    #[serde(default, deserialize_with = "non_empty_roots")]
    pub mount_roots: Vec<PathBuf>,
    #[serde(default, deserialize_with = "roots")]
    pub source_roots: Vec<PathBuf>,
    #[serde(default, deserialize_with = "bytes")]
    pub memory_budget: Option<u64>,
    #[serde(default)]
    mount_flags: Vec<MountFlag>,
    #[serde(default, deserialize_with = "some_absolute")]
    pub systemd_socket: Option<PathBuf>,
    #[serde(default)]
    scopes: bool,
    #[serde(default)]
    sidecars: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct ProgramRule {
    #[serde(deserialize_with = "absolute")]
    path: PathBuf,
    #[serde(default)]
    env: Vec<String>,
    #[serde(default)]
    forbidden_flags: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum MountFlag {
    Suid,
    Dev,
}

impl Policy {
    /// Takes UTF-8 or UTF-16, with or without a byte order mark, and any line ending.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
            String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
        };
        let text = match bytes {
            [0xff, 0xfe, rest @ ..] | rest @ [1..=255, 0, ..] => utf16(rest, u16::from_le_bytes),
            [0xfe, 0xff, rest @ ..] | rest @ [0, 1..=255, ..] => utf16(rest, u16::from_be_bytes),
            [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
        };
        let text = text.ok_or("it is neither UTF-8 nor UTF-16; save it as UTF-8")?;
        let policy: Self = serde_yaml_ng::from_str(&text).map_err(|error| error.to_string())?;
        if policy.version != VERSION {
            return Err(format!("it has version {}, and this agent reads version {VERSION}", policy.version));
        }
        for (index, rule) in policy.rules.iter().enumerate() {
            rule.check().map_err(|why| format!("rules[{index}]: {why}"))?;
        }
        let is_repeated =
            |grant: &&Grant| policy.owners.iter().filter(|other| other.owner == grant.owner).count() > 1;
        match policy.owners.iter().find(is_repeated) {
            Some(grant) => Err(format!("the owner {} is listed twice; merge the two", grant.owner)),
            None => Ok(policy),
        }
    }
}

impl Grant {
    /// The grant of root on the agent's own socket. The operator may run anything.
    pub fn operator(
        mount_roots: Vec<PathBuf>,
        source_roots: Vec<PathBuf>,
        mount_flags: Vec<MountFlag>,
        systemd_socket: Option<PathBuf>,
    ) -> Self {
        Self { uids: only_root(), mount_roots, source_roots, mount_flags, systemd_socket, ..Self::default() }
    }

    pub fn is_operator(&self) -> bool {
        self.owner == Owner::default()
    }

    pub fn may_see(&self, owner: &Owner) -> bool {
        self.is_operator() || self.owner == *owner
    }

    pub fn key(&self, name: &str) -> Result<Key, Refusal> {
        Ok(Key { owner: self.owner.clone(), name: Name::parse("name", name)? })
    }

    /// The operator can name another owner's unit as `OWNER/NAME`.
    pub fn qualified_key(&self, name: &str) -> Result<Key, Refusal> {
        match name.split_once('/') {
            Some((owner, name)) if self.is_operator() => Ok(Key {
                owner: Owner::parse(owner).map_err(|why| Refusal::invalid("name", why))?,
                ..self.key(name)?
            }),
            _ => self.key(name),
        }
    }

    /// The flags that every mount of this owner's gets.
    pub fn forced_flags(&self) -> MountFlags {
        let allowed = self.mount_flags.iter().map(|flag| match flag {
            MountFlag::Suid => MountFlags::NOSUID,
            MountFlag::Dev => MountFlags::NODEV,
        });
        SAFE_FLAGS - allowed.collect()
    }

    pub fn check_caller(&self, uid: u32) -> Result<(), Refusal> {
        match self.uids.contains(&uid) {
            true => Ok(()),
            false if self.is_operator() => {
                Err(Code::PermissionDenied.because("only root may call this socket"))
            }
            false => Err(self.forbid("uids", format!("the user {uid} may not call this socket"))),
        }
    }

    pub fn check_operator(&self) -> Result<(), Refusal> {
        match self.is_operator() {
            true => Ok(()),
            false => Err(Code::PermissionDenied.because("only the operator's socket takes this call")),
        }
    }

    pub fn check_runtime(&self, name: &Name) -> Result<(), Refusal> {
        self.require(
            self.runtimes.contains(&name.to_string()),
            "runtimes",
            format!("the runtime {name} is not listed"),
        )
    }

    /// `commands` are the spec's command lines as they would run. Paths are checked against the roots later, when
    /// they are resolved.
    pub fn check(&self, spec: &Spec, commands: &[Vec<String>]) -> Result<(), Refusal> {
        match &spec.source {
            Source::Program(Program { runtime: Some(runtime), .. }) => self.check_runtime(runtime),
            Source::Program(_) if self.is_operator() => Ok(()),
            Source::Program(program) => {
                // A scope moves the caller out of its container's cgroup, and the agent cannot know what it executes
                // next.
                if spec.scope().is_some() {
                    return self.require(self.scopes, "scopes", "scopes are not allowed".to_owned());
                }
                let rules =
                    commands.iter().map(|argv| self.check_command(argv)).collect::<Result<Vec<_>, _>>()?;
                let is_listed = |name: &&String| rules.first().is_some_and(|rule| rule.env.contains(name));
                // A variable such as LD_PRELOAD can turn a listed program into any other.
                let unlisted =
                    program.env.keys().chain(program.secret_env.keys()).find(|name| !is_listed(name));
                unlisted.map_or(Ok(()), |name| {
                    Err(self.forbid("programs.env", format!("the variable {name:?} is not listed")))
                })
            }
            Source::Kernel(mount) => {
                let is_listed = self.kernel_mounts.contains(&mount.kind);
                self.require(is_listed, "kernelMounts", format!("the type {} is not listed", mount.kind))?;
                match mount_options::for_kernel(&mount.options) {
                    Ok(options) if !options.flags.contains(self.forced_flags()) => {
                        Err(self.forbid("mountFlags", "the options suid and dev must be allowed"))
                    }
                    _ => Ok(()),
                }
            }
            Source::Directory { .. } => Ok(()),
            Source::Sidecar(_) => {
                self.require(self.sidecars, "sidecars", "sidecars are not allowed".to_owned())
            }
        }
    }

    /// A target that is expanded into a list of options must have no comma, which would add options.
    pub fn check_expansion(&self, spec: &Spec, target: &Path) -> Result<(), Refusal> {
        let is_expanded = spec.program().is_some_and(|program| program.expand);
        let is_plain = !is_expanded || !target.to_string_lossy().contains(',');
        self.require(
            is_plain,
            "programs.forbiddenFlags",
            format!("the target {target:?} has a comma, and cannot be expanded"),
        )
    }

    /// A refusal that names `rule`. For the operator, it names the matching flag of `serve`.
    pub fn forbid(&self, rule: &str, why: impl Display) -> Refusal {
        let rule = match rule {
            "mountRoots" if self.is_operator() => "--mount-root".to_owned(),
            "sourceRoots" if self.is_operator() => "--source-root".to_owned(),
            "mountFlags" if self.is_operator() => "--allow-mount-flag".to_owned(),
            _ => format!("{rule} of the owner {} in the policy", self.owner),
        };
        Code::PermissionDenied
            .because(format!("{why} (rule: {rule}); ask for something else, or have the rule changed"))
    }

    fn require(&self, is_listed: bool, rule: &str, why: String) -> Result<(), Refusal> {
        if is_listed || self.is_operator() { Ok(()) } else { Err(self.forbid(rule, why)) }
    }

    fn check_command(&self, argv: &[String]) -> Result<&ProgramRule, Refusal> {
        let program = argv.first().map_or("", String::as_str);
        let rule = self.programs.iter().find(|rule| rule.path.as_os_str() == program);
        let rule = rule.ok_or_else(|| {
            self.forbid("programs", format!("the program {program:?} is not listed by that path"))
        })?;
        match rule
            .forbidden_flags
            .iter()
            .find(|flag| argv.iter().skip(1).any(|argument| matches_flag(argument, flag)))
        {
            Some(flag) => {
                Err(self.forbid("programs.forbiddenFlags", format!("the flag {flag} is forbidden")))
            }
            None => Ok(rule),
        }
    }
}

/// Whether a program could read `argument` as `flag`: with one dash or two, with `_` for `-`, with a value after `=`,
/// abbreviated as getopt allows, or as an item of a list after `-o`.
fn matches_flag(argument: &str, flag: &str) -> bool {
    let plain = |text: &str| text.trim_start_matches('-').replace('_', "-");
    let name = plain(flag);
    let is_long = argument.starts_with("--");
    let is_short = name.len() == 1 && argument.starts_with('-') && !is_long;
    let lists =
        [Some(argument), argument.strip_prefix("-o"), argument.split_once('=').map(|(_, value)| value)];
    let unescaped = lists.map(|list| list.unwrap_or_default().replace('\\', ""));
    let mut items = unescaped
        .iter()
        .flat_map(|list| list.split(','))
        .map(|item| plain(item.split('=').next().unwrap_or(item).trim()));
    let given = plain(argument.split('=').next().unwrap_or(argument));
    is_short && given.contains(&name)
        || is_long && !given.is_empty() && name.starts_with(&given)
        || items.any(|item| item == name)
}

fn only_root() -> Vec<u32> {
    vec![0]
}

fn owner<'de, D: Deserializer<'de>>(input: D) -> Result<Owner, D::Error> {
    let owner = Owner::parse(&String::deserialize(input)?).map_err(D::Error::custom)?;
    if owner == Owner::default() {
        Err(D::Error::custom("the name root is the operator's"))
    } else {
        Ok(owner)
    }
}

fn absolute<'de, D: Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
    let path = PathBuf::deserialize(input)?;
    if path.is_absolute() {
        Ok(path)
    } else {
        Err(D::Error::custom(format!("{path:?} is not an absolute path")))
    }
}

fn roots<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<PathBuf>, D::Error> {
    #[derive(Deserialize)]
    struct Root(#[serde(deserialize_with = "absolute")] PathBuf);
    Ok(Vec::<Root>::deserialize(input)?.into_iter().map(|root| root.0).collect())
}

/// Omitting the key grants the agent's roots. An empty list is refused, so that it cannot have the same effect.
fn non_empty_roots<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<PathBuf>, D::Error> {
    Some(roots(input)?)
        .filter(|roots| !roots.is_empty())
        .ok_or_else(|| D::Error::custom("mountRoots is empty; list a folder"))
}

fn some_absolute<'de, D: Deserializer<'de>>(input: D) -> Result<Option<PathBuf>, D::Error> {
    absolute(input).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The example in the docs. Later releases must still read this format.
    fn example() -> &'static str {
        include_str!("../../../docs/security.md")
            .split("```yaml\n")
            .nth(1)
            .unwrap()
            .split("```")
            .next()
            .unwrap()
    }

    #[test]
    fn a_file_saved_on_windows_loads_the_same() {
        let policy = Policy::parse(example().as_bytes()).unwrap();
        assert_eq!(
            (policy.owners[0].memory_budget, policy.owners[0].uids.as_slice()),
            (Some(2 << 30), &[0][..])
        );
        let windows = format!("\u{feff}{}", example().replace('\n', "\r\n"));
        let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect::<Vec<u8>>();
        for bytes in [windows.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            assert_eq!(Policy::parse(&bytes).unwrap(), policy);
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let cases = [
            ("    mountRoot: [/a]", "unknown field `mountRoot`", "line 4"),
            ("    programs:\n      - path: /a\n        flags: []", "unknown field `flags`", "line 6"),
            ("    memoryBudget: 64m", "did you mean 64Mi", "line"),
            ("    sourceRoots: [mnt]", "not an absolute path", "line 4"),
            ("    mountFlags: [exec]", "unknown variant `exec`", "line 4"),
            ("    mountRoots: []", "is empty", "line"),
            ("  - name: a", "listed twice", ""),
            ("  - name: ../b", "lower-case letters", "line 4"),
            ("  - name: root", "the operator's", "line 4"),
            ("rules: [{name: a, memory: 1Ki}]", "too small", "rules[0]"),
            ("rules: [{name: a, restart: always}]", "write no or on-failure", "line 4"),
            ("rules: [{memory: 1Gi}]", "neither name nor program", "rules[0]"),
        ];
        for (lines, cause, location) in cases {
            let error =
                Policy::parse(format!("version: 1\nowners:\n  - name: a\n{lines}\n").as_bytes()).unwrap_err();
            assert!(error.contains(cause) && error.contains(location), "{error}");
        }
        assert!(Policy::parse(b"version: 2\nowners: []").unwrap_err().contains("version 2"));
    }

    #[test]
    fn a_forbidden_flag_is_known_in_each_spelling() {
        for argument in [
            "--cache-dir",
            "--cache-dir=/",
            "-cache-dir",
            "--cache_dir=/",
            "--cache-d",
            "ro,cache_dir=/",
            "-ocache-dir=/",
            "--o=ro,cache\\-dir",
        ] {
            assert!(matches_flag(argument, "--cache-dir"), "{argument}");
        }
        for argument in ["--cache-dirs", "--", "/cache-dir", "--dir", "--vfs-cache-dir=x"] {
            assert!(!matches_flag(argument, "--cache-dir"), "{argument}");
        }
        assert!(matches_flag("-fF/x", "-F") && !matches_flag("--Foo", "-F"));
    }
}
