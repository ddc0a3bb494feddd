//! Keeps the reason for a forced stop until a caller has been told.
//!
//! A caller whose stop or unbind timed out gets the reason when it repeats the call, even to the next agent.

use crate::layout::RunDir;
use crate::linux::files;
use crate::supervisor::record::{MAX_RESULTS, Record};
use crate::unit::{Digest, Key, Owner};
use sha2::{Digest as _, Sha256};
use std::path::{Path, PathBuf};

pub struct ForcedStops(PathBuf);

/// What the repeated call names.
pub enum StopSubject<'a> {
    Unit(&'a Key),
    Bind(&'a Owner, &'a Path),
}

impl ForcedStops {
    pub fn new(run_dir: &RunDir) -> Self {
        Self(run_dir.forced_stops())
    }

    /// Does nothing if the unit's stop was clean.
    pub fn save(&self, record: &Record) {
        let Some(why) = &record.status.forced else { return };
        let binds =
            record.status.binds.iter().map(|bound| StopSubject::Bind(&record.key.owner, &bound.bind.target));
        for subject in binds.chain([StopSubject::Unit(&record.key)]) {
            // The log and the event stream have the reason too.
            let _ = std::fs::write(self.path(subject), why);
        }
        let mut saved = files::list(&self.0);
        saved.sort_by_cached_key(|file| {
            std::cmp::Reverse(file.metadata().and_then(|found| found.modified()).ok())
        });
        saved.iter().skip(MAX_RESULTS).for_each(|file| _ = files::remove(file));
    }

    pub fn take(&self, subject: StopSubject<'_>) -> Option<String> {
        let file = self.path(subject);
        std::fs::read_to_string(&file).ok().inspect(|_| _ = files::remove(&file))
    }

    fn path(&self, subject: StopSubject<'_>) -> PathBuf {
        self.0.join(match subject {
            StopSubject::Unit(key) => key.file_name(),
            StopSubject::Bind(owner, target) => {
                let text = format!("{owner} {:?}", target.components().collect::<PathBuf>());
                Digest::of(Sha256::new_with_prefix(text)).hex().to_owned()
            }
        })
    }
}
