//! A unit's secrets, and how copies of them are kept out of its log. Neither type can be printed.

use super::checks::check_count;
use super::{Program, Refusal, Spec};
use std::collections::BTreeMap;

pub const MAX_SECRETS: usize = 64;
const MAX_KEY_BYTES: usize = 253;
pub const MAX_SECRET_BYTES: usize = 64 << 10;
/// Shorter lines of a secret, such as a lone brace, say nothing of it.
const MIN_LINE_BYTES: usize = 8;

#[derive(Default)]
pub struct Secrets(pub BTreeMap<String, Vec<u8>>);

impl Secrets {
    /// All of a program's variables, for a service's `$` rules.
    pub fn variables(&self, program: &Program) -> BTreeMap<String, String> {
        let value = |key: &String| Some(String::from_utf8_lossy(self.0.get(key)?).into_owned());
        let secret = program.secret_env.iter().filter_map(|(name, key)| Some((name.clone(), value(key)?)));
        program.env.clone().into_iter().chain(secret).collect()
    }

    pub fn check(&self, spec: &Spec) -> Result<(), Refusal> {
        let refuse = |why: String| Err(Refusal::invalid("secrets", why));
        check_count("secrets", self.0.len(), MAX_SECRETS)?;
        for (key, value) in &self.0 {
            let is_plain = key.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
            // The key is not shown: it may be a value in the wrong place.
            if !is_plain || key.is_empty() || key.starts_with('.') || key.len() > MAX_KEY_BYTES {
                return refuse(format!(
                    "a key is not 1 to {MAX_KEY_BYTES} letters, digits and _.- with no dot first"
                ));
            }
            if value.len() > MAX_SECRET_BYTES {
                return refuse(format!("{key} has {} bytes; the most is {MAX_SECRET_BYTES}", value.len()));
            }
        }
        let Some(program) = spec.program() else {
            return if self.0.is_empty() {
                Ok(())
            } else {
                refuse("only a program can read them; leave them out".to_owned())
            };
        };
        match program
            .secret_env
            .iter()
            .find(|(_, key)| self.0.get(*key).is_none_or(|value| value.contains(&0)))
        {
            Some((name, key)) => {
                refuse(format!("{key:?}, for the variable {name:?}, is missing or has a NUL byte"))
            }
            None => Ok(()),
        }
    }
}

/// Stars out exact copies of secrets, and of their lines. Offsets stay as they are.
#[derive(Default)]
pub struct Mask(Vec<Vec<u8>>);

impl Mask {
    pub fn of(values: &[Vec<u8>]) -> Self {
        let lines =
            values.iter().flat_map(|value| value.split(|byte| *byte == b'\n')).map(<[u8]>::trim_ascii);
        let wholes = values.iter().map(|value| value.trim_ascii()).filter(|value| !value.is_empty());
        let mut needles: Vec<Vec<u8>> =
            wholes.chain(lines.filter(|line| line.len() >= MIN_LINE_BYTES)).map(Vec::from).collect();
        needles.sort();
        needles.dedup();
        Self(needles)
    }

    /// How far a copy can reach into the text around a piece.
    pub fn reach(&self) -> usize {
        self.0.iter().map(Vec::len).max().unwrap_or(0)
    }

    pub fn apply(&self, text: &[u8]) -> Vec<u8> {
        let mut masked = text.to_vec();
        for needle in &self.0 {
            memchr::memmem::find_iter(text, needle)
                .for_each(|start| masked[start..start + needle.len()].fill(b'*'));
        }
        masked
    }

    /// How many bytes at the end may be the start of a copy that is still being written.
    pub fn undecided(&self, text: &[u8]) -> usize {
        let overlap =
            |needle: &Vec<u8>| (1..needle.len()).rev().find(|length| text.ends_with(&needle[..*length]));
        self.0.iter().filter_map(overlap).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_and_their_lines_are_starred_out_even_where_they_overlap() {
        let mask = Mask::of(&[
            b"abcd\n".to_vec(),
            b"cdef".to_vec(),
            b"{\n  \"key\": 123456\n}".to_vec(),
            Vec::new(),
        ]);
        assert_eq!(mask.apply(b"<abcdef> {} \"key\": 123456."), b"<******> {} *************.");
        assert_eq!([&b"x abc"[..], b"x", b"x cdef"].map(|text| mask.undecided(text)), [3, 0, 0]);
    }
}
