//! The messages between `systemd-run` and the agent.
//!
//! A driver's copy of `systemd-run` may be older than the agent, so these messages only gain fields that have defaults.
//! With `pipe`, a second message carries the caller's descriptors.

use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub name: String,
    pub scope: bool,
    pub argv: Vec<String>,
    /// Each is like `NAME=VALUE`.
    pub properties: Vec<String>,
    pub variables: Vec<String>,
    pub directory: Option<PathBuf>,
    pub pipe: bool,
    pub wait: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Refused(String),
    Failed(String),
    Started,
    Ended { result: String, code: u8 },
}
