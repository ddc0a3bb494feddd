//! The messages between the agent and `fusermount` or `sidecar`. Those programs may be from an earlier release, so
//! these messages never change.

use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FuseRequest {
    Mount { mountpoint: PathBuf, options: String },
    Unmount { mountpoint: PathBuf },
}

/// `Done` comes with the connection, if one was asked for.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FuseReply {
    Done,
    AskAgain,
    Refused(String),
}
