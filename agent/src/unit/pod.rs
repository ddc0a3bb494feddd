//! The pod that a unit is charged to.

use super::Refusal;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::path::Path;

const MAX_UID_CHARS: usize = 64;

/// A pod's UID, restricted to characters that are safe in a cgroup's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodUid(String);

impl PodUid {
    /// A static pod's UID is a hash, with no dashes.
    pub fn parse(field: &str, text: &str) -> Result<Self, Refusal> {
        let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        if is_plain && (1..=MAX_UID_CHARS).contains(&text.len()) {
            return Ok(Self(text.to_owned()));
        }
        Err(Refusal::invalid(field, "is not a pod's UID; give its metadata.uid"))
    }

    /// The daemon dies with its pod, so no other pod may depend on the mount. `paths` are the unit's target and
    /// binds.
    pub fn check_not_shared<'a>(
        &self,
        field: &str,
        paths: impl Iterator<Item = &'a Path>,
    ) -> Result<(), Refusal> {
        let paths: Vec<&Path> = paths.collect();
        let folder = Path::new("pods").join(&self.0);
        let is_own = |path: &&Path| {
            path.iter().all(|part| part != "..")
                && path.ancestors().any(|ancestor| ancestor.ends_with(&folder))
        };
        // kubelet keeps each pod's folder under `pods`, and stages a shared volume in `globalmount`.
        let is_for_pods = |path: &&Path| path.iter().any(|part| part == "pods" || part == "globalmount");
        if paths.iter().all(is_own) || paths.len() == 1 && !paths.iter().any(is_for_pods) {
            return Ok(());
        }
        Err(Refusal::invalid(
            field,
            format!(
                "the unit is charged to the pod {self} and dies with it, so it cannot be shared; keep all of its \
                 targets in kubelet's folder for that pod, or start it without a pod"
            ),
        ))
    }
}

impl fmt::Display for PodUid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uid_cannot_name_another_cgroup() {
        for uid in ["", "../system", "a/b", "a_b", "a.slice", &"a".repeat(65)] {
            assert!(PodUid::parse("uid", uid).is_err(), "{uid:?}");
        }
        assert!(PodUid::parse("uid", "0b3c9a1e-5d1f-4c57-9a53-0f0e6a7f2c11").is_ok());
    }

    #[test]
    fn binds_must_be_in_the_pods_own_folder() {
        let allows = |paths: &[&str]| {
            PodUid("a".into()).check_not_shared("binds", paths.iter().map(Path::new)).is_ok()
        };
        assert!(allows(&["/k/anywhere"]) && allows(&["/k/pods/a/x", "/k/pods/a/y"]));
        assert!(!allows(&["/k/pods/b/x"]) && !allows(&["/k/plugins/kubernetes.io/csi/d/1/globalmount"]));
        for other in ["/k/pods/b/x", "/k/pods/ab/x", "/k/staging", "/k/pods/a/../b/x"] {
            assert!(!allows(&["/k/pods/a/x", other]), "{other}");
        }
    }
}
