//! Binds: additional paths at which a unit's mount appears.

use super::checks::{MAX_PATH_BYTES, check_path, check_text, refuse_any};
use super::{MountId, Refusal};
use serde::{Deserialize, Serialize};
use std::path::{Component, Path, PathBuf};

pub const MAX_BINDS: usize = 4096;
/// As in Kubernetes.
const MAX_POD_BYTES: usize = 253;

/// A bind as the caller requested it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bind {
    pub target: PathBuf,
    pub read_only: bool,
    pub subpath: PathBuf,
    pub create: bool,
    /// The name of the pod that uses the target, or "". It is only for people.
    #[serde(default)]
    pub pod: String,
}

/// A bind that a unit has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResolvedBind {
    pub bind: Bind,
    /// The bind's target, resolved.
    pub path: PathBuf,
    /// `None` until the bind is mounted.
    pub mount: Option<MountId>,
}

impl Bind {
    /// `field` is the bind's position in the request, for error messages.
    pub fn check(&self, field: &str) -> Result<(), Refusal> {
        check_path(&format!("{field}.target"), &self.target)?;
        check_text(&format!("{field}.pod"), &self.pod, MAX_POD_BYTES)?;
        let subpath = format!("{field}.subpath");
        check_text(&subpath, &self.subpath.to_string_lossy(), MAX_PATH_BYTES)?;
        let escapes =
            self.subpath.components().any(|part| !matches!(part, Component::Normal(_) | Component::CurDir));
        refuse_any([(escapes, &subpath, "must be relative, and have no `..`")])
    }
}

impl ResolvedBind {
    /// Whether `request` asks for this bind. The pod does not count, because an older driver names none.
    pub fn is_for(&self, request: &Bind) -> bool {
        let Bind { target, read_only, subpath, create, pod: _ } = &self.bind;
        (target, read_only, subpath, create)
            == (&request.target, &request.read_only, &request.subpath, &request.create)
    }

    pub fn is_made_for(&self, request: &Bind) -> bool {
        self.mount.is_some() && self.is_for(request)
    }

    pub fn is_at(&self, target: &Path) -> bool {
        self.bind.target == target || self.path == target
    }
}
