//! Jobs on the directories below source roots.

use crate::helper::directories::SourceDirectory;
use crate::helper::job::{Job, JobIo};
use crate::helper::lock::LockClass;
use anyhow::Result;
use serde::{Deserialize, Serialize};

/// Makes a directory and sets its quota. Returns whether the size is enforced.
#[derive(Serialize, Deserialize)]
pub struct MakeDirectory {
    pub directory: SourceDirectory,
    pub size: Option<u64>,
    pub must_exist: bool,
}

impl Job for MakeDirectory {
    type Output = bool;
    const LOCK: LockClass = LockClass::Files;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        self.directory.make(self.size, self.must_exist)
    }
}

/// Deletes a directory with all that is in it.
#[derive(Serialize, Deserialize)]
pub struct DeleteDirectory {
    pub directory: SourceDirectory,
}

impl Job for DeleteDirectory {
    type Output = ();
    const LOCK: LockClass = LockClass::Files;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        self.directory.delete()
    }
}
