//! A request for a unit: the checks that need no lookup, and then what its paths lead to.

use super::admission::{check_can_keep_open_files, check_target_is_free};
use super::binds::resolve_bind;
use super::paths::{ResolvedPath, resolve, resolve_cached};
use crate::helper::Role;
use crate::supervisor::env::Env;
use crate::supervisor::handle::Supervisor;
use crate::supervisor::sources::{self, SourcePath, service};
use crate::unit::paths::{is_plainly_inside, overlaps};
use crate::unit::{Bind, Grant, Key, MAX_BINDS, MountId, Refusal, ResolvedBind, Secrets, Spec, Target};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub const TARGET_FIELD: &str = "spec.target.path";
pub const BIND_FIELD: &str = "binds.target";
const MAX_CANDIDATES: usize = 8;

/// Every server turns its own kind of start into this.
pub struct StartRequest {
    pub key: Key,
    pub spec: Arc<Spec>,
    pub secrets: Secrets,
    pub binds: Vec<Bind>,
}

#[derive(Default)]
pub struct ResolvedPaths {
    pub target: Option<PathBuf>,
    pub mount_on_target: Option<MountId>,
    pub source: Option<PathBuf>,
    pub binds: Vec<ResolvedBind>,
    /// Where a service may mount.
    pub candidates: Vec<PathBuf>,
}

impl StartRequest {
    pub(super) fn check(&self, grant: &Grant) -> Result<(), Refusal> {
        self.spec.check()?;
        self.secrets.check(&self.spec)?;
        if self.spec.restart.keep_open_files.is_some() {
            check_can_keep_open_files("spec.restart.keep_open_files")?;
        }
        // This is no rule of `Spec::check`, which older records must pass too.
        if self.spec.program().is_none() && self.spec.restart.max_restarts.is_some() {
            return Err(Refusal::invalid("spec.restart.max_restarts", "needs a program; leave it out"));
        }
        if self.binds.len() > MAX_BINDS || !self.binds.is_empty() && !self.spec.mounts() {
            return Err(Refusal::invalid(
                "binds",
                format!("need a unit with a mount, and may be at most {MAX_BINDS}"),
            ));
        }
        self.binds.iter().try_for_each(|bind| bind.check("binds"))?;
        self.spec.check_sharing("binds", self.binds.iter())?;
        grant.check(&self.spec, &service::expand_commands(&self.spec, &self.secrets)?)
    }

    /// Resolves the target, the source and the given `binds`.
    pub(super) async fn resolve(
        &self,
        supervisor: &Supervisor,
        grant: &Grant,
        binds: &[Bind],
    ) -> Result<ResolvedPaths, Refusal> {
        let env = supervisor.env();
        let mut paths = ResolvedPaths::default();
        if let Target::Path { path, create } = &self.spec.target {
            let target = self.resolve_target(supervisor, grant, path, *create).await?;
            grant.check_expansion(&self.spec, &target.path)?;
            paths.target = Some(target.path);
            paths.mount_on_target = target.mount;
        }
        paths.candidates = self.find_candidates(env, grant).await?;
        if let Some(SourcePath { field, path, role }) = sources::source_path(&self.spec) {
            paths.source = Some(resolve(env, grant, &self.key, field, &path, role).await?.path);
        }
        for bind in binds {
            let bound = resolve_bind(supervisor, grant, &self.key, BIND_FIELD, bind.clone()).await?;
            let mut earlier = paths.target.iter().chain(paths.binds.iter().map(|other| &other.path));
            if earlier.any(|other| overlaps(other, &bound.path)) {
                let why = format!("{:?} overlaps another target of this request", bound.path);
                return Err(Refusal::invalid(BIND_FIELD, why));
            }
            paths.binds.push(bound);
        }
        Ok(paths)
    }

    async fn resolve_target(
        &self,
        supervisor: &Supervisor,
        grant: &Grant,
        path: &Path,
        may_be_missing: bool,
    ) -> Result<ResolvedPath, Refusal> {
        if let Some(target) = resolve_cached(supervisor.env(), &grant.mount_roots, path) {
            return Ok(target);
        }
        // Checking first spares a lookup through another unit's mount, which may hang.
        if is_plainly_inside(&grant.mount_roots, path) {
            check_target_is_free(supervisor, grant, TARGET_FIELD, path)?;
        }
        resolve(supervisor.env(), grant, &self.key, TARGET_FIELD, path, Role::Target { may_be_missing }).await
    }

    /// The bare directories under a mount root that a service's command line names.
    async fn find_candidates(&self, env: &Env, grant: &Grant) -> Result<Vec<PathBuf>, Refusal> {
        let real_roots = grant.mount_roots.iter().filter_map(|root| env.real_root(root));
        let roots: Vec<PathBuf> = real_roots.chain(&grant.mount_roots).cloned().collect();
        let mut named = service::path_arguments(&self.spec, &self.secrets)?;
        named.retain(|path| is_plainly_inside(&roots, path));
        named.truncate(MAX_CANDIDATES);
        let mut candidates = Vec::new();
        for path in named {
            let resolved =
                resolve(env, grant, &self.key, "", &path, Role::Target { may_be_missing: true }).await;
            if let Ok(ResolvedPath { path, mount: None }) = resolved {
                candidates.push(path);
            }
        }
        Ok(candidates)
    }
}
