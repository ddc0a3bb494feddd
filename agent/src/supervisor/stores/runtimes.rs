//! Runtimes: file trees that are stored by digest, and the names that point to their current versions.

use super::trash;
use crate::helper::{Unpacked, jobs};
use crate::layout::UnitId;
use crate::linux::files;
use crate::supervisor::env::Env;
use crate::unit::quantity::show_bytes;
use crate::unit::{Code, Digest, Key, Refusal};
use anyhow::{Context, Result};
use futures_util::{Stream, StreamExt};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

const FORMAT: u32 = 1;

/// Stored on disk. A later release must read every one that an earlier release wrote.
#[derive(Serialize, Deserialize)]
pub struct RuntimeName {
    format: u32,
    pub key: Key,
    pub digest: Digest,
}

pub struct RuntimeStore<'a>(&'a Env);

impl<'a> RuntimeStore<'a> {
    pub fn new(env: &'a Env) -> Self {
        Self(env)
    }

    pub fn has(&self, digest: &Digest) -> bool {
        self.0.data_dir().runtime(digest).exists()
    }

    /// Leaves out the names that cannot be read.
    pub fn list(&self) -> Result<impl Iterator<Item = RuntimeName>> {
        Ok(self.read_names()?.flatten())
    }

    pub fn current(&self, key: &Key) -> Result<Digest, Refusal> {
        let name = files::read_json::<RuntimeName>(&self.0.data_dir().runtime_name(key))?;
        name.map(|name| name.digest).filter(|digest| self.has(digest)).ok_or_else(|| {
            Code::FailedPrecondition.because(format!("there is no runtime {}; import it first", key.name))
        })
    }

    pub fn set_current(&self, key: &Key, digest: &Digest) -> Result<()> {
        if self.current(key).as_ref() == Ok(digest) {
            return Ok(());
        }
        let name = RuntimeName { format: FORMAT, key: key.clone(), digest: digest.clone() };
        files::replace_durably(&self.0.data_dir().runtime_name(key), &serde_json::to_vec(&name)?)
    }

    pub fn remove_name(&self, key: &Key) -> Result<()> {
        files::remove(&self.0.data_dir().runtime_name(key))
    }

    /// Unpacks an archive, and makes it the current version of `key`. Returns its digest.
    pub async fn import(
        &self,
        key: &Key,
        digest: Option<Digest>,
        archive: impl Stream<Item = Result<Vec<u8>, Refusal>> + Unpin,
    ) -> Result<Digest, Refusal> {
        let max_bytes = self.0.settings().max_runtime_size;
        let mut received = 0;
        let archive = archive.map(move |data| {
            received += data.as_ref().map_or(0, Vec::len) as u64;
            if received > max_bytes { Err(too_large(max_bytes)) } else { data }
        });
        let draft = self.0.data_dir().runtimes().join(format!("{}.draft", UnitId::generate()));
        let job = jobs::UnpackRuntime { folder: draft.clone(), digest, max_bytes };
        let unpacked = self.0.keeper().ask_with_input(("import", key), job, archive).await;
        let stored = unpacked.and_then(|unpacked| match unpacked {
            Unpacked::Whole(digest) => Ok(self.commit(&draft, key, &digest).map(|()| digest)?),
            Unpacked::TooLarge => Err(too_large(max_bytes)),
            Unpacked::Refused(why) => Err(Refusal::invalid("data", format!("the archive is refused: {why}"))),
        });
        let _ = trash::discard(self.0, &draft).await;
        stored
    }

    /// Deletes each version that no name points to and that is not `in_use`.
    pub fn collect_garbage(&self, in_use: impl Iterator<Item = Digest>) {
        // A name that cannot be read may point to any version.
        let Ok(Some(names)) = self.read_names().map(Iterator::collect::<Option<Vec<_>>>) else { return };
        let kept: Vec<Digest> = names.into_iter().map(|name| name.digest).chain(in_use).collect();
        for tree in files::list(&self.0.data_dir().runtimes()) {
            if tree.extension().is_none() && kept.iter().all(|digest| digest.hex() != files::name(&tree)) {
                trash::discard(self.0, &tree);
            }
        }
    }

    /// There is no `await` between storing the tree and naming it, so it cannot be collected in between.
    fn commit(&self, draft: &Path, key: &Key, digest: &Digest) -> Result<()> {
        let tree = self.0.data_dir().runtime(digest);
        if !tree.exists() {
            std::fs::rename(draft, &tree)
                .and_then(|()| std::fs::File::open(self.0.data_dir().runtimes())?.sync_all())
                .with_context(|| format!("cannot make {tree:?}"))?;
        }
        self.set_current(key, digest)
    }

    /// An item is `None` if its file cannot be read, or is of a later release.
    fn read_names(&self) -> Result<impl Iterator<Item = Option<RuntimeName>> + use<>> {
        let files = files::try_list(&self.0.data_dir().runtime_names())?;
        let read =
            |file: PathBuf| files::read_json::<RuntimeName>(&file).ok()?.filter(|name| name.format <= FORMAT);
        Ok(files.into_iter().filter(|file| file.extension().is_none()).map(read))
    }
}

fn too_large(max_bytes: u64) -> Refusal {
    let most = show_bytes(max_bytes);
    Code::ResourceExhausted
        .because(format!("the archive is larger than {most}; send less, or raise --max-runtime-size"))
}
