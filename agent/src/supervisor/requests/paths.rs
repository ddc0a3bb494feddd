//! Resolves a caller's paths, and checks that they are under the caller's roots.

use crate::helper::{Resolved, Role, jobs};
use crate::linux::mount::PathFd;
use crate::supervisor::env::Env;
use crate::unit::paths::is_plainly_inside;
use crate::unit::{Code, Grant, Key, MountId, Refusal};
use std::path::{Path, PathBuf};
use std::time::Duration;

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct ResolvedPath {
    /// It has no symbolic link and no `..`.
    pub path: PathBuf,
    /// The mount on it, if it is a mount point.
    pub mount: Option<MountId>,
}

/// `field` is where the request has the path.
pub async fn resolve(
    env: &Env,
    grant: &Grant,
    key: &Key,
    field: &str,
    path: &Path,
    role: Role,
) -> Result<ResolvedPath, Refusal> {
    let is_target = matches!(role, Role::Target { .. });
    let (rule, roots) =
        if is_target { ("mountRoots", &grant.mount_roots) } else { ("sourceRoots", &grant.source_roots) };
    if is_target && let Some(resolved) = resolve_cached(env, roots, path) {
        return Ok(resolved);
    }
    let job = jobs::Resolve { path: path.to_owned(), role, roots: roots.clone() };
    let Ok(resolved) = tokio::time::timeout(RESOLVE_TIMEOUT, env.keeper().ask(key, job)).await else {
        let why = format!("{field}: looking up {path:?} hangs; a mount on the way does not answer");
        return Err(Code::Unavailable.because(why));
    };
    let outside = || grant.forbid(rule, format!("{field}: {path:?} is not under {roots:?}"));
    match resolved? {
        Resolved::Found { path, mount } => Ok(ResolvedPath { path, mount }),
        Resolved::OutsideRoots => Err(outside()),
        // An owner learns nothing about the files outside its roots.
        _ if !is_plainly_inside(roots, path) && !grant.is_operator() => Err(outside()),
        Resolved::Missing if is_target => {
            Err(Refusal::invalid(field, format!("{path:?} does not exist; make it first")))
        }
        Resolved::Missing => Err(Code::FailedPrecondition
            .because(format!("{field}: {path:?} does not exist; check that its disk is there"))),
        Resolved::Unusable(why) => Err(Refusal::invalid(field, format!("{path:?} {why}"))),
    }
}

/// Resolves a bare directory without a helper. That works in the usual case: a driver has just made the directory,
/// so the kernel has its whole path cached. Such a lookup asks no daemon, and follows no link.
pub fn resolve_cached(env: &Env, roots: &[PathBuf], path: &Path) -> Option<ResolvedPath> {
    let path: PathBuf = path.components().collect();
    let mut real_roots = roots.iter().filter_map(|root| env.real_root(root));
    if !real_roots.any(|root| *root != path && is_plainly_inside(std::slice::from_ref(root), &path)) {
        return None;
    }
    PathFd::open_cached(&path).ok()?.is_bare_directory().then_some(ResolvedPath { path, mount: None })
}
