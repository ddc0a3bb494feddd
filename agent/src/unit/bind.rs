//! Binds: the further places where a unit's mount shows.

use super::checks::{MAX_PATH_BYTES, check_path, check_text, refuse_any};
use super::{MountId, Refusal};
use serde::{Deserialize, Serialize};
use std::path::{Component, Path, PathBuf};

pub const MAX_BINDS: usize = 4096;

/// As it was asked for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bind {
    pub target: PathBuf,
    pub read_only: bool,
    pub subpath: PathBuf,
    pub create: bool,
}

/// A bind that a unit has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResolvedBind {
    pub bind: Bind,
    /// Its target, resolved.
    pub path: PathBuf,
    /// `None` while it has yet to be made.
    pub mount: Option<MountId>,
}

impl Bind {
    /// `field` is where the request has it.
    pub fn check(&self, field: &str) -> Result<(), Refusal> {
        check_path(&format!("{field}.target"), &self.target)?;
        let subpath = format!("{field}.subpath");
        check_text(&subpath, &self.subpath.to_string_lossy(), MAX_PATH_BYTES)?;
        let leaves =
            self.subpath.components().any(|part| !matches!(part, Component::Normal(_) | Component::CurDir));
        refuse_any([(leaves, &subpath, "must be relative, and have no `..`")])
    }
}

impl ResolvedBind {
    pub fn is_at(&self, target: &Path) -> bool {
        self.bind.target == target || self.path == target
    }
}
