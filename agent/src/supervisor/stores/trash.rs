//! Deletes caches and runtimes. A tree is first renamed, which frees its name at once.

use crate::helper::jobs;
use crate::layout::UnitId;
use crate::linux::files;
use crate::supervisor::env::Env;
use anyhow::{Context, Result};
use std::path::Path;
use std::sync::Arc;
use tokio::task::JoinHandle;

const EXTENSION: &str = "trash";

/// The deletion goes on if the handle is dropped.
pub fn discard(env: &Env, tree: &Path) -> JoinHandle<Result<()>> {
    let folder = tree.with_file_name(format!("{}.{EXTENSION}", UnitId::generate()));
    let renamed = std::fs::rename(tree, &folder);
    let keeper = Arc::clone(env.keeper());
    tokio::spawn(async move {
        let deleted = match renamed {
            Ok(()) => keeper.ask(&folder, jobs::DeleteTree { folder: folder.clone() }).await,
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error).with_context(|| format!("cannot move a tree to {folder:?}")),
        };
        deleted.inspect_err(|error| tracing::error!("{error:#}"))
    })
}

pub fn is_discarded(tree: &Path) -> bool {
    tree.extension() == Some(EXTENSION.as_ref()) && UnitId::of(files::name(tree)).is_some()
}
