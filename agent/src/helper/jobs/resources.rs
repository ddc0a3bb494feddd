//! Jobs on limits, caches and runtimes.

use crate::helper::caches::{self, CacheUsage};
use crate::helper::job::{Job, JobIo};
use crate::helper::lock::LockClass;
use crate::helper::runtime::{self, Unpacked};
use crate::helper::set_aside::{self, CacheSelection, Listing};
use crate::helper::trees;
use crate::layout::CacheDir;
use crate::linux::cgroup::Cgroup;
use crate::linux::limits;
use crate::unit::{Digest, Limits};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

/// Changes the limits of a running cgroup. Lowering a memory limit waits for the kernel to write pages back.
#[derive(Serialize, Deserialize)]
pub struct SetLimits {
    pub cgroup: Cgroup,
    pub limits: Limits,
}

impl Job for SetLimits {
    type Output = ();
    const LOCK: LockClass = LockClass::Limits;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        limits::set_all(&self.cgroup, &self.limits)
    }
}

/// Lowers a cache's quota to its size, once the daemon has started.
#[derive(Serialize, Deserialize)]
pub struct EnforceCacheSize {
    pub cache: CacheDir,
    pub size: u64,
}

impl Job for EnforceCacheSize {
    type Output = ();
    const LOCK: LockClass = LockClass::Limits;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        caches::enforce_size(&self.cache, self.size)
    }
}

/// Counts a cache's files and bytes.
#[derive(Serialize, Deserialize)]
pub struct MeasureCache {
    pub cache: CacheDir,
    /// The files that this run has deleted and still holds open count too.
    pub run: Option<Cgroup>,
}

impl Job for MeasureCache {
    type Output = CacheUsage;
    const LOCK: LockClass = LockClass::Files;
    const IS_KILLABLE: bool = true;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        caches::measure(&self.cache, self.run.as_ref())
    }
}

/// Deletes all of a cache but its set-aside files.
#[derive(Serialize, Deserialize)]
pub struct KeepOnlySetAside {
    pub cache: CacheDir,
}

impl Job for KeepOnlySetAside {
    type Output = ();
    const LOCK: LockClass = LockClass::Files;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        caches::keep_only_set_aside(&self.cache)
    }
}

/// Lists set-aside files.
#[derive(Serialize, Deserialize)]
pub struct ListSetAside {
    pub caches: CacheSelection,
}

impl Job for ListSetAside {
    type Output = Listing;
    const LOCK: LockClass = LockClass::Files;
    const IS_KILLABLE: bool = true;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        set_aside::list(&self.caches)
    }
}

/// Writes a tar to the descriptor. Returns a problem for each cache that could not be read.
#[derive(Serialize, Deserialize)]
pub struct ExportSetAside {
    pub caches: CacheSelection,
    pub whole_cache: bool,
}

impl Job for ExportSetAside {
    type Output = Vec<String>;
    const LOCK: LockClass = LockClass::Files;

    fn run(self, io: JobIo<'_>) -> Result<Self::Output> {
        let output = UnixStream::from(io.descriptor()?.try_clone_to_owned()?);
        set_aside::export(&self.caches, self.whole_cache, output)
    }
}

/// Deletes a cache's set-aside files.
#[derive(Serialize, Deserialize)]
pub struct RemoveSetAside {
    pub cache: CacheDir,
}

impl Job for RemoveSetAside {
    type Output = ();
    const LOCK: LockClass = LockClass::Files;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        trees::delete(&self.cache.set_aside())
    }
}

/// Unpacks the archive that is the job's input.
#[derive(Serialize, Deserialize)]
pub struct UnpackRuntime {
    pub folder: PathBuf,
    pub digest: Option<Digest>,
    pub max_bytes: u64,
}

impl Job for UnpackRuntime {
    type Output = Unpacked;
    const LOCK: LockClass = LockClass::Files;

    fn run(self, io: JobIo<'_>) -> Result<Self::Output> {
        runtime::unpack(io.into_input(), &self.folder, self.digest.as_ref(), self.max_bytes)
    }
}

/// Deletes a cache or a runtime.
#[derive(Serialize, Deserialize)]
pub struct DeleteTree {
    pub folder: PathBuf,
}

impl Job for DeleteTree {
    type Output = ();
    const LOCK: LockClass = LockClass::Files;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        // A quota that is left behind harms nothing.
        let _ = caches::lift_quota(&CacheDir(self.folder.clone()));
        trees::delete(&self.folder)
    }
}
