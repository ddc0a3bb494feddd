//! The requests that import, list and remove runtimes.

use crate::supervisor::handle::Supervisor;
use crate::supervisor::stores::{RuntimeName, RuntimeStore};
use crate::supervisor::sync::uncancelled;
use crate::unit::{Code, Digest, Grant, Key, Refusal};
use futures_util::{Stream, StreamExt, stream};
use std::sync::Arc;

/// Reads `archive` only if the digest is new, or is not given. Returns the digest.
pub async fn import_runtime(
    supervisor: &Arc<Supervisor>,
    key: Key,
    digest: Option<Digest>,
    mut archive: impl Stream<Item = Result<Vec<u8>, Refusal>> + Send + Unpin + 'static,
) -> Result<Digest, Refusal> {
    let store = RuntimeStore::new(supervisor.env());
    if let Some(stored) = digest.clone().filter(|digest| store.has(digest)) {
        if store.current(&key).as_ref() != Ok(&stored) {
            store.set_current(&key, &stored)?;
            supervisor.units().delete_unused_runtimes();
        }
        return Ok(stored);
    }
    let first = archive.next().await.ok_or_else(|| match &digest {
        Some(digest) => Code::NotFound.because(format!("{digest} is not stored; send the archive")),
        None => Refusal::invalid("data", "the archive is refused: it is empty"),
    })?;
    let archive = stream::iter([first]).chain(archive);
    let supervisor = Arc::clone(supervisor);
    uncancelled(async move {
        let digest = RuntimeStore::new(supervisor.env()).import(&key, digest, archive).await?;
        supervisor.units().delete_unused_runtimes();
        Ok(digest)
    })
    .await
}

pub fn list_runtimes(supervisor: &Supervisor, grant: &Grant) -> Result<Vec<RuntimeName>, Refusal> {
    let store = RuntimeStore::new(supervisor.env());
    let mut names: Vec<RuntimeName> = store.list()?.filter(|name| grant.may_see(&name.key.owner)).collect();
    names.sort_by(|a, b| a.key.cmp(&b.key));
    Ok(names)
}

pub fn remove_runtime(supervisor: &Supervisor, key: &Key) -> Result<(), Refusal> {
    RuntimeStore::new(supervisor.env()).remove_name(key)?;
    supervisor.units().delete_unused_runtimes();
    Ok(())
}
