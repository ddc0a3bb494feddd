//! Runtimes: file trees that are stored by digest, and the names that stand for their current versions.

use super::{Supervisor, uncancelled};
use crate::helper::{Job, Unpacked};
use crate::layout::UnitId;
use crate::linux::files;
use crate::unit::quantity::show_bytes;
use crate::unit::{Code, Digest, Grant, Key, Refusal};
use anyhow::Context;
use futures_util::{Stream, StreamExt};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::sync::Arc;

const FORMAT: u32 = 1;

/// Stored on disk. A later release must read every one that an earlier one wrote.
#[derive(Serialize, Deserialize)]
pub struct RuntimeName {
    format: u32,
    pub key: Key,
    pub digest: Digest,
}

impl Supervisor {
    /// `archive` is read only if the digest is new, or not given. Returns the digest.
    pub async fn import_runtime(
        self: &Arc<Self>,
        key: Key,
        digest: Option<Digest>,
        mut archive: impl Stream<Item = Result<Vec<u8>, Refusal>> + Send + Unpin + 'static,
    ) -> Result<Digest, Refusal> {
        if let Some(stored) = digest.clone().filter(|digest| self.node.data_dir.runtime(digest).exists()) {
            return self.name_runtime(key, stored);
        }
        let first = archive.next().await.ok_or_else(|| match &digest {
            Some(digest) => Code::NotFound.because(format!("{digest} is not stored; send the archive")),
            None => Refusal::invalid("data", "the archive is refused: it is empty"),
        })?;
        let (max_bytes, mut received) = (self.node.settings.max_runtime_size, 0);
        let too_large = move || {
            let most = show_bytes(max_bytes);
            Code::ResourceExhausted
                .because(format!("the archive is larger than {most}; send less, or raise --max-runtime-size"))
        };
        let archive = futures_util::stream::iter([first]).chain(archive).map(move |data| {
            received += data.as_ref().map_or(0, Vec::len) as u64;
            if received > max_bytes { Err(too_large()) } else { data }
        });

        let this = Arc::clone(self);
        uncancelled(async move {
            let (node, draft) =
                (&this.node, this.node.data_dir.runtimes().join(format!("{}.draft", UnitId::generate())));
            let job = Job::Unpack { folder: draft.clone(), digest, max_bytes };
            let stored = node.keeper.feed(("import", &key), &job, archive).await.and_then(|unpacked| {
                let digest = match unpacked {
                    Unpacked::Whole(digest) => digest,
                    Unpacked::TooLarge => return Err(too_large()),
                    Unpacked::Refused(why) => {
                        return Err(Refusal::invalid("data", format!("the archive is refused: {why}")));
                    }
                };
                let tree = node.data_dir.runtime(&digest);
                if !tree.exists() {
                    std::fs::rename(&draft, &tree)
                        .and_then(|()| std::fs::File::open(node.data_dir.runtimes())?.sync_all())
                        .with_context(|| format!("cannot make {tree:?}"))?;
                }
                this.name_runtime(key, digest)
            });
            let _ = node.discard(&draft).await;
            stored
        })
        .await
    }

    pub fn list_runtimes(&self, grant: &Grant) -> Result<Vec<RuntimeName>, Refusal> {
        let mut names: Vec<RuntimeName> =
            self.runtime_names()?.flatten().filter(|name| grant.may_see(&name.key.owner)).collect();
        names.sort_by(|a, b| a.key.cmp(&b.key));
        Ok(names)
    }

    pub fn remove_runtime(&self, key: &Key) -> Result<(), Refusal> {
        files::remove(&self.node.data_dir.runtime_name(key))?;
        self.collect_runtimes();
        Ok(())
    }

    pub(super) fn current_runtime(&self, key: &Key) -> Result<Digest, Refusal> {
        let name = files::read_json::<RuntimeName>(&self.node.data_dir.runtime_name(key))?;
        let digest =
            name.map(|name| name.digest).filter(|digest| self.node.data_dir.runtime(digest).exists());
        digest.ok_or_else(|| {
            Code::FailedPrecondition.because(format!("there is no runtime {}; import it first", key.name))
        })
    }

    /// Removes each version that neither a name nor a unit has.
    pub(super) fn collect_runtimes(&self) {
        let Ok(Some(names)) = self.runtime_names().map(Iterator::collect::<Option<Vec<_>>>) else { return };
        if self.has_unread_records.get() != Some(&false) {
            return;
        }
        let of_units = self.all().into_iter().filter_map(|unit| {
            unit.read(|record| record.runtime.clone().filter(|_| !record.status.is_over()))
        });
        let used: Vec<Digest> = names.into_iter().map(|name| name.digest).chain(of_units).collect();
        for tree in files::list(&self.node.data_dir.runtimes()) {
            if tree.extension().is_none() && used.iter().all(|digest| digest.hex() != files::name(&tree)) {
                self.node.discard(&tree);
            }
        }
    }

    fn name_runtime(&self, key: Key, digest: Digest) -> Result<Digest, Refusal> {
        if self.current_runtime(&key).as_ref() != Ok(&digest) {
            let path = self.node.data_dir.runtime_name(&key);
            files::replace_durably(
                &path,
                &serde_json::to_vec(&RuntimeName { format: FORMAT, key, digest: digest.clone() })
                    .map_err(anyhow::Error::from)?,
            )?;
            self.collect_runtimes();
        }
        Ok(digest)
    }

    /// `None` for one that cannot be read, as that of a later version.
    fn runtime_names(&self) -> anyhow::Result<impl Iterator<Item = Option<RuntimeName>>> {
        let files = files::try_list(&self.node.data_dir.runtime_names())?;
        let read =
            |file: PathBuf| files::read_json::<RuntimeName>(&file).ok()?.filter(|name| name.format <= FORMAT);
        Ok(files.into_iter().filter(|file| file.extension().is_none()).map(read))
    }
}
