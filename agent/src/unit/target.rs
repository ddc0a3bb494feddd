//! Where a unit mounts.

use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    /// The unit is a plain process.
    None,
    Path {
        path: PathBuf,
        create: bool,
    },
    /// The agent makes a directory that no one else knows.
    Chosen,
}
