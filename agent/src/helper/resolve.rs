//! Finds what a caller's path leads to, and whether that is under a root.
//!
//! The check is made on the opened descriptor. The resolved path has no symbolic link or `..`, and is always opened
//! without following links. So a later rename, or a link that is swapped in, cannot lead outside the roots.

use crate::linux::mount::PathFd;
use crate::unit::MountId;
use anyhow::Result;
use rustix::fs::FileType;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Must be below a root.
    Target {
        may_be_missing: bool,
    },
    /// May be a root itself. So may a `Device`.
    Directory,
    Device,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Resolved {
    Found { path: PathBuf, mount: Option<MountId> },
    OutsideRoots,
    Missing,
    Unusable(String),
}

pub fn resolve(path: &Path, role: Role, roots: &[PathBuf]) -> Result<Resolved> {
    let roots: Vec<PathBuf> = roots.iter().filter_map(|root| root.canonicalize().ok()).collect();
    let is_target = matches!(role, Role::Target { .. });
    let is_inside =
        |path: &Path| roots.iter().any(|root| path.starts_with(root) && !(is_target && path == root));
    let opened = if role == Role::Device { PathFd::follow_to_any(path) } else { PathFd::follow(path) };
    let (path, path_fd) = match opened {
        Ok(path_fd) => (path_fd.path()?, Some(path_fd)),
        Err(Errno::NOENT)
            if role == (Role::Target { may_be_missing: true }) && path.symlink_metadata().is_err() =>
        {
            match path.parent().and_then(|parent| PathFd::follow(parent).ok()).zip(path.file_name()) {
                Some((parent, name)) => (parent.path()?.join(name), None),
                None => return Ok(Resolved::Missing),
            }
        }
        Err(Errno::NOENT) => return Ok(Resolved::Missing),
        Err(error) => return Ok(Resolved::Unusable(format!("cannot be used: {error}"))),
    };
    Ok(match path_fd {
        _ if !is_inside(&path) => Resolved::OutsideRoots,
        _ if path.to_str().is_none() => {
            Resolved::Unusable(format!("leads to {path:?}, which is not UTF-8; rename it"))
        }
        Some(path_fd) if role == Role::Device && path_fd.kind()? != FileType::BlockDevice => {
            Resolved::Unusable("is not a block device".to_owned())
        }
        path_fd => {
            let stat = path_fd.map(|path_fd| path_fd.stat()).transpose()?;
            Resolved::Found { path, mount: stat.filter(|stat| stat.is_mount_root).map(MountId::from) }
        }
    })
}
