//! How a unit's daemon differs from its spec, which stays as it was sent.

use crate::unit::{Digest, MountId, Name, Source, Spec};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// What planned restarts have changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Replacement {
    pub argv: Option<Vec<String>>,
    pub runtime: Option<Name>,
}

/// What the unit goes back to if the run of a planned restart fails to start.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fallback {
    pub replacement: Option<Box<Replacement>>,
    pub runtime: Option<Digest>,
}

/// A directory on which a run mounts while its target still has the old mount, whose callers wait.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stage {
    pub path: PathBuf,
    pub old: MountId,
}

impl Replacement {
    /// Fills in what `self` leaves as it is.
    pub fn after(self, earlier: Option<&Self>) -> Self {
        let earlier = earlier.cloned().unwrap_or_default();
        Self { argv: self.argv.or(earlier.argv), runtime: self.runtime.or(earlier.runtime) }
    }

    pub fn applied_to(&self, spec: &Spec) -> Spec {
        let mut spec = spec.clone();
        if let Source::Program(program) = &mut spec.source {
            self.argv.iter().for_each(|argv| program.argv.clone_from(argv));
            program.runtime = self.runtime.clone().or(program.runtime.take());
        }
        spec
    }
}
