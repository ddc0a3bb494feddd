//! Project quotas, as XFS and ext4 have them: a limit on all the files below one directory.

use super::sys::{self, Quota};
use super::tree;
use anyhow::{Context, Result};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

/// Far above the IDs that kubelet and container runtimes count up through.
const OWN_IDS: Range<u32> = 0x6000_0000..0x7000_0000;
/// The unit of the kernel's limits.
const BLOCK_BYTES: u64 = 1024;

/// A directory whose files are counted together.
pub struct Project<'a> {
    top: &'a File,
    id: u32,
}

impl<'a> Project<'a> {
    /// `None` unless the agent has made the directory a project, and the file system enforces project quotas.
    pub fn of(top: &'a File) -> Option<Self> {
        let id = sys::project_id(top).ok().filter(|id| OWN_IDS.contains(id))?;
        sys::enforces_project_quotas(top).then_some(Self { top, id })
    }

    /// Puts the directory and its contents in a project. `None` if no limit would be enforced.
    pub fn create(top: &'a File) -> Result<Option<Self>> {
        let existing = Self::of(top);
        if existing.is_some() || !sys::enforces_project_quotas(top) {
            return Ok(existing);
        }
        let random = RandomState::new();
        let range = OWN_IDS.end - OWN_IDS.start;
        let candidates =
            (0..64).filter_map(|seed| u32::try_from(random.hash_one(seed) % u64::from(range)).ok());
        let mut projects = candidates.map(|offset| Self { top, id: OWN_IDS.start + offset });
        let project = projects.find(Self::is_unused).context("no project ID is free")?;
        tree::walk(top, |entry| entry.open()?.map_or(Ok(()), |file| project.add(&file)))?;
        // The top directory comes last, so that an interrupted walk is repeated.
        project.add(top).map(|()| Some(project))
    }

    pub fn used_bytes(&self) -> u64 {
        self.quota().used_bytes
    }

    pub fn limit_bytes(&self) -> Option<u64> {
        Some(self.quota().hard_blocks.saturating_mul(BLOCK_BYTES)).filter(|bytes| *bytes > 0)
    }

    /// `None` is no limit.
    pub fn set_limits(&self, bytes: Option<u64>, files: Option<u64>) -> Result<()> {
        let blocks = bytes.map_or(0, |bytes| bytes.div_ceil(BLOCK_BYTES).max(1));
        sys::set_project_limits(self.top, self.id, blocks, files.unwrap_or(0))
            .context("cannot set the project quota")
    }

    fn add(&self, file: &File) -> Result<()> {
        sys::set_project_id(file, self.id, file.metadata()?.is_dir()).context("cannot set a project ID")
    }

    fn is_unused(&self) -> bool {
        self.quota().used_files == 0 && self.limit_bytes().is_none()
    }

    /// The kernel has no entry for a project that is empty and unlimited.
    fn quota(&self) -> Quota {
        sys::project_quota(self.top, self.id).unwrap_or_default()
    }
}
