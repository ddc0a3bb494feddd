//! A unit's secrets and their validation. `Secrets` has no `Debug`, so it cannot be printed by accident.

use super::checks::check_count;
use super::{Program, Refusal, Spec};
use std::collections::BTreeMap;

pub const MAX_SECRETS: usize = 64;
const MAX_KEY_BYTES: usize = 253;
pub const MAX_SECRET_BYTES: usize = 64 << 10;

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
            // The error omits the key, which may be a secret value in the wrong field.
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
