//! What a unit has yet to upload.

use crate::helper::CacheUsage;
use serde::Deserialize;
use std::time::SystemTime;

/// The latest measurements. They are not stored: the next agent measures again.
#[derive(Clone, Debug, Default)]
pub struct Backlog {
    pub cache: Option<CacheUsage>,
    pub uploads: Option<Uploads>,
}

#[derive(Clone, Debug, Default)]
pub struct Uploads {
    pub pending: Pending,
    /// When `pending` was last known to hold.
    pub time: Option<SystemTime>,
    /// Why the latest run of the command gave no answer.
    pub problem: Option<String>,
}

/// What a report command prints.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Pending {
    #[serde(rename = "pending_files")]
    pub files: u64,
    #[serde(rename = "pending_bytes", default)]
    pub bytes: u64,
    #[serde(default)]
    pub waiting_seconds: u64,
}

impl Backlog {
    /// `None` if the latest report failed, or there is none.
    pub fn pending(&self) -> Option<Pending> {
        self.uploads.as_ref().filter(|uploads| uploads.problem.is_none()).map(|uploads| uploads.pending)
    }

    pub fn pending_files(&self) -> Option<u64> {
        self.pending().map(|pending| pending.files)
    }

    pub fn cache_fingerprint(&self) -> Option<u64> {
        self.cache.map(|usage| usage.fingerprint)
    }
}
