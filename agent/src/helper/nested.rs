//! The volumes that a consumer has mounted inside a unit's mount, and where the host shows their files.

use crate::linux::mount::PathFd;
use crate::linux::mount_table::{Entry, Settings};
use crate::linux::path_bytes;
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::path::{Path, PathBuf};

/// The most copies of a volume that one consumer may have, and the most mounts that may be nested in each.
pub const MAX_MOUNTS: usize = 256;

/// A mount somewhere below a consumer's copy of the dead mount.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nested {
    pub namespace: u64,
    /// The mount ID and device of that copy. The kernel reuses namespace inodes and mount IDs at once, but the device
    /// is pinned.
    pub under: (u64, u64),
    /// Relative to that copy.
    #[serde(with = "path_bytes")]
    pub path: PathBuf,
    /// The part of the volume that that copy shows.
    #[serde(default, with = "path_bytes")]
    outer_root: PathBuf,
    pub id: u64,
    pub device: u64,
    #[serde(with = "path_bytes")]
    pub root: PathBuf,
    pub settings: Settings,
    pub origin: Option<Origin>,
}

/// Where the host shows the same files. Lookups inside a dead mount fail, so a nested volume is cloned from here.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    #[serde(with = "path_bytes")]
    point: PathBuf,
    id: u64,
    #[serde(with = "path_bytes")]
    root: PathBuf,
}

/// `outer` and the mounts below it, parents first.
pub fn mount_subtree(
    outer: &Entry,
    namespace: u64,
    children: &HashMap<u64, Vec<&Entry>>,
    host_table: &[Entry],
) -> Result<Vec<Nested>> {
    let mut subtree = vec![outer];
    let mut next = 0;
    while let Some(&parent) = subtree.get(next) {
        subtree.extend(children.get(&parent.id).into_iter().flatten());
        ensure!(subtree.len() <= MAX_MOUNTS + 1, "more than {MAX_MOUNTS} mounts are nested in it");
        next += 1;
    }
    let describe = |entry: &Entry| Nested {
        namespace,
        under: (outer.id, outer.device),
        path: entry.point.strip_prefix(&outer.point).unwrap_or(&entry.point).to_owned(),
        outer_root: outer.root.clone(),
        id: entry.id,
        device: entry.device,
        root: entry.root.clone(),
        settings: entry.settings.clone(),
        origin: host_table
            .iter()
            .filter(|origin| origin.device == entry.device && entry.root.starts_with(&origin.root))
            .filter(|origin| subtree.iter().all(|member| member.id != origin.id))
            .max_by_key(|origin| origin.root.as_os_str().len())
            .map(|origin| Origin { point: origin.point.clone(), id: origin.id, root: origin.root.clone() }),
    };
    Ok(subtree.iter().copied().map(describe).collect())
}

impl Nested {
    /// The path of the volume that it hides. `None` for the copy itself, and for a mount that is stacked on it.
    pub fn covers(&self) -> Option<PathBuf> {
        (!self.path.as_os_str().is_empty()).then(|| self.outer_root.join(&self.path))
    }

    /// Opens the volume's files on the host, if the mount that showed them there is still the same.
    pub fn open_origin(&self) -> Result<PathFd> {
        let origin = self.origin.as_ref().context("the host does not show it")?;
        ensure!(!self.settings.is_id_mapped(), "it has an ID map, which a new mount would lack");
        let mount = PathFd::open(&origin.point)?;
        let path_fd = mount.beneath(self.root.strip_prefix(&origin.root).unwrap_or(Path::new("")))?;
        let stat = path_fd.stat()?;
        ensure!(stat.mount_id == origin.id && stat.device == self.device, "the host no longer shows it");
        Ok(path_fd)
    }
}
