//! How units, owners and runtimes are addressed. A caller's name never becomes part of a path.

use super::Refusal;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use std::fmt;

const MAX_NAME_CHARS: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name(String);

/// A namespace for the names of units and runtimes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Owner(String);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub owner: Owner,
    pub name: Name,
}

/// The SHA-256 of a runtime's archive, in hex.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest(String);

impl Digest {
    pub fn parse(field: &str, text: &str) -> Result<Self, Refusal> {
        let is_hex = |hex: &&str| hex.len() == 64 && hex.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f'));
        let hex = text.strip_prefix("sha256:").filter(is_hex);
        hex.map(|hex| Self(hex.to_owned()))
            .ok_or_else(|| Refusal::invalid(field, "is not sha256: and 64 lower-case hex digits"))
    }

    pub fn of(hashed: Sha256) -> Self {
        Self(hashed.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
    }

    pub fn hex(&self) -> &str {
        &self.0
    }
}

impl Key {
    /// A file name for the key. It is the same in every release.
    pub fn file_name(&self) -> String {
        Digest::of(Sha256::new_with_prefix(format!("{}/{}", self.owner, self.name))).0
    }
}

impl Owner {
    /// The operator chooses an owner's name, which also names the folder of the owner's socket.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let is_plain = text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '.' | '-'));
        if is_plain && (1..=63).contains(&text.len()) && !text.starts_with('.') {
            return Ok(Self(text.to_owned()));
        }
        Err("an owner's name is 1 to 63 lower-case letters, digits, dots and dashes, with no dot first")
    }
}

impl Name {
    pub fn may_hold(c: char) -> bool {
        c.is_ascii_alphanumeric() || ":_.@\\-".contains(c)
    }

    pub fn parse(field: &str, text: &str) -> Result<Self, Refusal> {
        let fault = match text.chars().find(|c| !Self::may_hold(*c)) {
            Some(c) => format!("{c:?} is not allowed"),
            None if text.is_empty() => "is empty".to_owned(),
            None if text.len() > MAX_NAME_CHARS => format!("has {} characters", text.len()),
            None => return Ok(Self(text.to_owned())),
        };
        Err(Refusal::invalid(
            field,
            format!("{fault}; use 1 to {MAX_NAME_CHARS} ASCII letters, digits and :_.@\\-"),
        ))
    }
}

impl Default for Owner {
    fn default() -> Self {
        Self("root".to_owned())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_of_volumes_and_systemd_units_are_accepted() {
        for name in ["a", "..", "pvc-0f1e_x", r"geesefs-a\x2db@1:2.service", &"n".repeat(255)] {
            assert_eq!(Name::parse("name", name).unwrap().to_string(), name);
        }
    }

    #[test]
    fn the_file_name_of_a_key_never_changes() {
        let key = Key { owner: Owner::default(), name: Name("a".into()) };
        assert_eq!(key.file_name(), "13ac64e10d0722519e7913641503824a41517cf308b050a4336af3fa29bd3508");
    }

    #[test]
    fn other_names_are_refused_by_field() {
        for name in ["", "a/b", "a b", "é", "a\0", "a\n", &"n".repeat(256)] {
            assert!(Name::parse("name", name).unwrap_err().message.starts_with("name: "), "{name:?}");
        }
    }
}
