//! The result of repairing the consumers that held a dead mount.

use serde::{Deserialize, Serialize};
use std::fmt;

const MAX_NAMED: usize = 5;

/// A mount namespace, by its inode and its oldest process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Consumer {
    pub inode: u64,
    pub pid: u32,
    /// A name for messages.
    pub label: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RepairReport {
    pub repaired: u32,
    /// One line for each consumer that stays broken.
    pub failures: Vec<String>,
    /// The consumers whose repair hangs and is still being retried.
    #[serde(default)]
    pub waiting: Vec<Consumer>,
    /// Whether a `PauseReport` says what became of the open files.
    #[serde(default)]
    pub followed_pause: bool,
}

impl RepairReport {
    /// How many consumers are broken now.
    pub fn failed(&self) -> usize {
        self.failures.len() + self.waiting.len()
    }
}

impl fmt::Display for RepairReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let repaired = self.repaired;
        let failed = self.failed();
        write!(f, "consumers: {repaired} repaired, {failed} not")?;
        if !self.followed_pause {
            f.write_str("; files that were open at the crash stay broken")?;
        }
        if !self.failures.is_empty() {
            write!(f, ". Restart these: {}", self.failures[..self.failures.len().min(MAX_NAMED)].join("; "))?;
        }
        if !self.waiting.is_empty() {
            let labels: Vec<&str> =
                self.waiting.iter().take(MAX_NAMED).map(|waiting| &*waiting.label).collect();
            write!(
                f,
                ". These wait for a mount that hangs, and are repaired when it answers: {}",
                labels.join("; ")
            )?;
        }
        Ok(())
    }
}
