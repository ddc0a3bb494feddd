//! A unit's secrets, as files on a ramfs.
//!
//! There are two copies of the folder, which a rotation exchanges in one step. The one that is not
//! current stays complete, because a daemon may be halfway through looking a file up in it.

use crate::linux::files;
use crate::unit::{Mask, Secrets, Spec, User};
use anyhow::{Context, Result};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

const CURRENT: &str = "current";
/// How much of the replaced secrets is remembered, to be kept out of the log.
const RETIRED_BYTES: usize = 256 << 10;
const RETIRED_VALUES: usize = 512;
/// All of a service's variables are secrets, and starring out each `1` or `true` would ruin its log.
const SHORTEST_MASKED_VARIABLE: usize = 6;

pub struct SecretStore(PathBuf);

impl SecretStore {
    pub fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// The folder that the daemon reads, given where it sees the store.
    pub fn current_in(store: &Path) -> PathBuf {
        store.join(CURRENT)
    }

    /// Replaces the secrets. `set_mask` is called first, so that the log never has a secret that the mask lacks.
    pub fn set(&self, secrets: &Secrets, spec: &Spec, set_mask: impl FnOnce(Mask)) -> Result<()> {
        let current = self.0.join(CURRENT);
        let is_new = !current.exists();
        [&self.0, &current].into_iter().try_for_each(|folder| make_folder(folder, spec.user()))?;
        if is_new && secrets.0.is_empty() {
            return Ok(());
        }
        self.remember(secrets)?;
        set_mask(self.mask(spec)?);
        self.replace(secrets, spec.user())
    }

    /// Whether the daemon has exactly these secrets.
    pub fn holds(&self, secrets: &Secrets) -> bool {
        let has_its_value = |file: &PathBuf| {
            secrets.0.get(files::name(file)).is_some_and(|value| {
                // The daemon owns the file, so it may have any size.
                file.symlink_metadata()
                    .is_ok_and(|found| found.is_file() && found.len() == value.len() as u64)
                    && std::fs::read(file).is_ok_and(|stored| stored == *value)
            })
        };
        files::try_list(&self.0.join(CURRENT))
            .is_ok_and(|stored| stored.len() == secrets.0.len() && stored.iter().all(has_its_value))
    }

    fn replace(&self, secrets: &Secrets, user: Option<User>) -> Result<()> {
        let (current, spare) = (self.0.join(CURRENT), self.0.join("spare"));
        self.fill(&spare, secrets, user)?;
        renameat_with(CWD, &spare, CWD, &current, RenameFlags::EXCHANGE)
            .context("cannot exchange the secrets")?;
        self.fill(&spare, secrets, user)
    }

    pub fn mask(&self, spec: &Spec) -> Result<Mask> {
        let mut known = self.known()?;
        known.retain(|value| !spec.is_service() || value.len() >= SHORTEST_MASKED_VARIABLE);
        Ok(Mask::of(&known))
    }

    /// A recursive delete is safe, because nothing is ever mounted in the folder.
    pub fn remove(&self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }

    /// The present and the replaced values, the newest first.
    fn known(&self) -> Result<Vec<Vec<u8>>> {
        Ok(files::read_json(&self.0.join("known"))?.unwrap_or_default())
    }

    fn remember(&self, secrets: &Secrets) -> Result<()> {
        let mut known: Vec<Vec<u8>> = secrets.0.values().cloned().collect();
        let mut bytes = 0;
        let retired = self.known()?.into_iter().filter(|old| !secrets.0.values().any(|value| value == old));
        known.extend(retired.take(RETIRED_VALUES).take_while(|old| {
            bytes += old.len();
            bytes <= RETIRED_BYTES
        }));
        files::replace(&self.0.join("known"), &serde_json::to_vec(&known)?)
    }

    fn fill(&self, folder: &Path, secrets: &Secrets, user: Option<User>) -> Result<()> {
        make_folder(folder, user)?;
        let draft = self.0.join("draft");
        for (key, value) in &secrets.0 {
            files::remove(&draft)?;
            let file = std::fs::File::options().write(true).create_new(true).mode(0o400).open(&draft);
            file.and_then(|mut file| file.write_all(value))
                .and_then(|()| {
                    user.map_or(Ok(()), |user| std::os::unix::fs::chown(&draft, Some(user.uid), None))
                })
                .and_then(|()| std::fs::rename(&draft, folder.join(key)))
                .with_context(|| format!("cannot write the secret {key}"))?;
        }
        files::try_list(folder)?
            .iter()
            .filter(|file| !secrets.0.contains_key(files::name(file)))
            .try_for_each(|file| files::remove(file))
    }
}

fn make_folder(folder: &Path, user: Option<User>) -> Result<()> {
    files::make_folder(folder, 0o700)?;
    user.map_or(Ok(()), |user| files::open_to_group(folder, user.gid, 0o750))
}
