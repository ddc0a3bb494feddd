//! How units are addressed. A name never becomes part of a path: generated IDs do that.

use super::Refusal;
use serde::{Deserialize, Serialize};
use std::fmt;

const MAX_NAME_CHARS: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name(String);

/// Whose names these are.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Owner(String);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub owner: Owner,
    pub name: Name,
}

impl Name {
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        let allowed = |c: &char| c.is_ascii_alphanumeric() || ":_.@\\-".contains(*c);
        let fault = match text.chars().find(|c| !allowed(c)) {
            Some(c) => format!("{c:?} is not allowed"),
            None if text.is_empty() => "is empty".to_owned(),
            None if text.len() > MAX_NAME_CHARS => format!("has {} characters", text.len()),
            None => return Ok(Self(text.to_owned())),
        };
        Err(Refusal::invalid(
            "name",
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_of_volumes_and_systemd_units_are_accepted() {
        for name in ["a", "..", "pvc-0f1e_x", r"geesefs-a\x2db@1:2.service", &"n".repeat(255)] {
            assert_eq!(Name::parse(name).unwrap().to_string(), name);
        }
    }

    #[test]
    fn other_names_are_refused_by_field() {
        for name in ["", "a/b", "a b", "é", "a\0", "a\n", &"n".repeat(256)] {
            assert!(Name::parse(name).unwrap_err().message.starts_with("name: "), "{name:?}");
        }
    }
}
