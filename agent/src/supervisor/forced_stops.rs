//! Keeps why a stop was forced until a caller has been told. One whose stop or unbind timed out learns
//! it when it asks again, even of the next agent.

use super::{MAX_RESULTS, Node, Record};
use crate::linux::files;
use crate::unit::{Digest, Key, Owner};
use sha2::{Digest as _, Sha256};
use std::path::{Path, PathBuf};

/// What a caller asks again about.
pub enum Subject<'a> {
    Unit(&'a Key),
    Bind(&'a Owner, &'a Path),
}

impl Node {
    pub(super) fn note_forced_stop(&self, record: &Record) {
        let Some(why) = &record.status.forced else { return };
        let binds =
            record.status.binds.iter().map(|bound| Subject::Bind(&record.key.owner, &bound.bind.target));
        for subject in binds.chain([Subject::Unit(&record.key)]) {
            // The log and the event stream have it too.
            let _ = std::fs::write(self.forced_stop(subject), why);
        }
        let mut notes = files::list(&self.run_dir.forced_stops());
        notes.sort_by_cached_key(|note| {
            std::cmp::Reverse(note.metadata().and_then(|found| found.modified()).ok())
        });
        notes.iter().skip(MAX_RESULTS).for_each(|note| _ = files::remove(note));
    }

    pub(super) fn take_forced_stop(&self, subject: Subject<'_>) -> Option<String> {
        let note = self.forced_stop(subject);
        std::fs::read_to_string(&note).ok().inspect(|_| _ = files::remove(&note))
    }

    fn forced_stop(&self, subject: Subject<'_>) -> PathBuf {
        self.run_dir.forced_stops().join(match subject {
            Subject::Unit(key) => key.file_name(),
            Subject::Bind(owner, target) => {
                let text = format!("{owner} {:?}", target.components().collect::<PathBuf>());
                Digest::of(Sha256::new_with_prefix(text)).hex().to_owned()
            }
        })
    }
}
