//! The start request: admitting a new unit, or finding the one that it repeats.

use super::admission::{is_plainly_inside, occupied, overlaps};
use super::forced_stops::Subject;
use super::supervised::Supervised;
use super::{Backlog, Record, Supervisor, lock, record, uncancelled};
use crate::helper::Role;
use crate::layout::UnitId;
use crate::unit::{
    Bind, Event, Grant, Key, Limits, MAX_BINDS, MountId, Refusal, ResolvedBind, Secrets, Source, Spec,
    Target, UnitStatus, Wanted, variables,
};
use anyhow::Context;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

const TARGET: &str = "spec.target.path";
const MAX_GROWTH: usize = 1 << 20;

/// What every front turns its own kind of request into.
pub struct Start {
    pub key: Key,
    pub spec: Arc<Spec>,
    pub secrets: Secrets,
    pub binds: Vec<Bind>,
}

/// What the request's paths lead to.
#[derive(Default)]
struct Places {
    target: Option<PathBuf>,
    mount_on_target: Option<MountId>,
    source: Option<PathBuf>,
    binds: Vec<ResolvedBind>,
    candidates: Vec<PathBuf>,
}

impl Start {
    /// The command lines as they would run, the program's first.
    fn commands(&self) -> Result<Vec<Vec<String>>, Refusal> {
        let Some(program) = self.spec.program().filter(|_| self.spec.is_service()) else {
            return Ok(self.spec.commands().cloned().collect());
        };
        let values = self.secrets.variables(program);
        let expand = |argv: &Vec<String>| match variables::growth(argv, &values) {
            ..=MAX_GROWTH => Ok(variables::expand(argv, &values)),
            _ => Err(Refusal::invalid("Environment", "makes a command line longer than 1 MiB")),
        };
        self.spec.commands().map(expand).collect()
    }

    pub(super) fn check(&self, grant: &Grant) -> Result<(), Refusal> {
        self.spec.check()?;
        self.secrets.check(&self.spec)?;
        // Not a rule of the spec, which stored records must pass too.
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
        grant.check(&self.spec, &self.commands()?)
    }
}

impl Supervisor {
    pub async fn start(self: &Arc<Self>, grant: &Arc<Grant>, request: Start) -> Result<Record, Refusal> {
        request.check(grant)?;
        let request = Arc::new(request);
        // Whatever takes time is followed by a fresh look, since other calls have run meanwhile.
        loop {
            self.check_not_draining()?;
            let (unit, is_new) = match self.find_live(&request.key) {
                Some(unit) => (unit, false),
                None => {
                    let (this, grant, request) = (Arc::clone(self), Arc::clone(grant), Arc::clone(&request));
                    let Some(unit) = uncancelled(async move { this.admit(&grant, &request).await }).await?
                    else {
                        continue;
                    };
                    (unit, true)
                }
            };
            let Some(record) = unit.join(&request.spec).await? else { continue };
            let is_made = |bind: &Bind| {
                is_new
                    && record.status.run == 1
                    && record.status.binds.iter().any(|bound| bound.bind == *bind)
            };
            if request.binds.iter().all(is_made) {
                return Ok(record);
            }
            for bind in &request.binds {
                self.add_bind(grant, &unit, "binds.target", bind.clone()).await?;
            }
            return Ok(unit.record());
        }
    }

    fn find_live(&self, key: &Key) -> Option<Arc<Supervised>> {
        self.find(key).filter(|unit| !unit.read(|record| record.status.is_over()))
    }

    /// `None` if something had to be cleared first, or changed meanwhile.
    pub(super) async fn admit(
        self: &Arc<Self>,
        grant: &Grant,
        request: &Start,
    ) -> Result<Option<Arc<Supervised>>, Refusal> {
        let Start { key, spec, .. } = request;
        self.check_room_for(key, spec)?;
        let old = self.find(key);
        // A failed unit keeps its dead mount, and a new run of it can repair those who hold that.
        let revives = |old: &Record| {
            old.status.mount.is_some()
                && old.spec.target == spec.target
                && old.spec.program().is_some()
                && spec.program().is_some()
        };
        if let Some(old) = old
            .as_ref()
            .filter(|old| old.read(|old| old.status.is_over() && old.status.mount.is_some() && !revives(old)))
        {
            return old.stop(None).await.map(|_| None);
        }
        let places = self.resolve_places(grant, request, old.is_some_and(|old| old.read(revives))).await;
        if self.find_live(key).is_some() || self.is_draining() {
            return Ok(None);
        }
        let places = places?;
        places.target.iter().try_for_each(|target| self.check_target_is_free(grant, TARGET, target))?;
        places
            .binds
            .iter()
            .try_for_each(|bound| self.check_target_is_free(grant, "binds.target", &bound.path))?;
        self.check_room_for(key, spec)?;

        let has_folder = |other: &Record| {
            other.spec.sidecar().is_some() && other.source == places.source && !other.status.is_over()
        };
        if spec.sidecar().is_some() && self.first(has_folder).is_some() {
            return Err(Refusal::invalid(
                "spec.sidecar.folder",
                "another unit has its socket there; give each its own",
            ));
        }

        let holds_target = |old: &Record| match &spec.target {
            Target::Chosen => old.key == *key && old.status.mount.is_some(),
            _ => {
                old.status.mount.is_some()
                    && old.status.mount == places.mount_on_target
                    && old.key.owner == key.owner
            }
        };
        match (self.first(holds_target), self.find(key), &places.target) {
            (Some(old), ..) if old.read(|old| old.key == *key && revives(old)) => {
                self.revive(old, grant, request).map(Some)
            }
            (None, _, Some(target)) if places.mount_on_target.is_some() => Err(occupied(TARGET, target)),
            (Some(old), ..) => old.stop(None).await.map(|_| None),
            (None, Some(old), _) if old.read(|old| old.status.mount.is_some()) => {
                old.stop(None).await.map(|_| None)
            }
            (None, old, _) => {
                let record = self.new_record(grant, request, places)?;
                old.inspect(|old| old.apply(Event::Stop { wanted: Wanted::Removed, within: None }));
                self.create(record, &request.secrets).map(Some)
            }
        }
    }

    /// A unit that is revived has binds already, so the request's are made as by a repeated start.
    async fn resolve_places(&self, grant: &Grant, request: &Start, revives: bool) -> Result<Places, Refusal> {
        let (mut places, key) = (Places::default(), &request.key);
        if let Target::Path { path, create } = &request.spec.target {
            let (target, mount) = match self.cached_bare_directory(&grant.mount_roots, path) {
                Some(target) => (target, None),
                None => {
                    // This spares a lookup through another unit's mount, which may hang.
                    if is_plainly_inside(&grant.mount_roots, path) {
                        self.check_target_is_free(grant, TARGET, path)?;
                    }
                    self.resolve(grant, key, TARGET, path, Role::Target { may_be_missing: *create }).await?
                }
            };
            grant.check_expansion(&request.spec, &target)?;
            (places.target, places.mount_on_target) = (Some(target), mount);
        }
        let source = match &request.spec.source {
            Source::Directory { path, .. } => {
                Some(("spec.local_directory.path", path.clone(), Role::Directory))
            }
            Source::Kernel(mount) if mount.is_on_device() => {
                Some(("spec.kernel_mount.source", mount.source.clone().into(), Role::Device))
            }
            Source::Sidecar(sidecar) => {
                Some(("spec.sidecar.folder", sidecar.folder.clone(), Role::Target { may_be_missing: false }))
            }
            Source::Kernel(_) | Source::Program(_) => None,
        };
        if let Some(argv) = request.commands()?.first().filter(|_| request.spec.is_service()) {
            places.candidates = self.find_candidates(grant, key, argv).await;
        }
        if let Some((field, path, role)) = source {
            places.source = Some(self.resolve(grant, key, field, &path, role).await?.0);
        }
        for bind in request.binds.iter().filter(|_| !revives) {
            let bound = self.resolve_bind(grant, key, "binds.target", bind.clone()).await?;
            if places
                .target
                .iter()
                .chain(places.binds.iter().map(|other| &other.path))
                .any(|other| overlaps(other, &bound.path))
            {
                return Err(Refusal::invalid(
                    "binds.target",
                    format!("{:?} overlaps another target of this request", bound.path),
                ));
            }
            places.binds.push(bound);
        }
        Ok(places)
    }

    fn check_room_for(&self, key: &Key, spec: &Spec) -> Result<(), Refusal> {
        self.check_room(&key.owner, self.limits(spec).memory_request.saturating_add(spec.memory_overhead()))
    }

    fn limits(&self, spec: &Spec) -> Limits {
        let limits = spec.resources.limits(&self.node.defaults);
        Limits { memory_request: spec.program().map_or(0, |_| limits.memory_request), ..limits }
    }

    fn new_record(
        &self,
        grant: &Grant,
        Start { key, spec, .. }: &Start,
        places: Places,
    ) -> Result<Record, Refusal> {
        let id = UnitId::generate();
        let runtime = spec.program().and_then(|program| program.runtime.clone());
        Ok(Record {
            format: record::FORMAT,
            boot_id: self.node.boot_id.clone(),
            id,
            key: key.clone(),
            spec: Arc::clone(spec),
            limits: self.limits(spec),
            target: places
                .target
                .or_else(|| (spec.target == Target::Chosen).then(|| self.node.run_dir.chosen_target(id))),
            source: places.source,
            candidates: places.candidates,
            runtime: runtime.map(|name| self.current_runtime(&Key { name, ..key.clone() })).transpose()?,
            pod: spec.pod.as_ref().map(|uid| self.node.cgroups.find_pod(uid)).transpose()?,
            forced_flags: grant.forced_flags().bits(),
            status: UnitStatus { binds: places.binds, ..UnitStatus::default() },
            cgroup: None,
            log_offset: 0,
            since: SystemTime::now(),
            ended_at: None,
            backlog: Backlog::default(),
        })
    }

    fn create(self: &Arc<Self>, record: Record, secrets: &Secrets) -> Result<Arc<Supervised>, Refusal> {
        self.node.take_forced_stop(Subject::Unit(&record.key));
        self.drop_old_results();
        let (log, unit) = (self.node.run_dir.log(record.id), Supervised::new(self, record.clone())?);
        let create = || {
            std::fs::write(&log, "").with_context(|| format!("cannot make {log:?}"))?;
            unit.set_secrets(secrets)?;
            self.take_over_cache(&record)?;
            unit.create()
        };
        create().inspect_err(|_| self.node.remove_files_of(&record))?;
        unit.begin_echo();
        lock(&self.units).insert(record.key, Arc::clone(&unit));
        Ok(unit)
    }

    /// The new spec replaces the old, so that a unit which ran out of memory can come back with more.
    fn revive(
        &self,
        unit: Arc<Supervised>,
        grant: &Grant,
        request: &Start,
    ) -> Result<Arc<Supervised>, Refusal> {
        let new = self.new_record(grant, request, Places::default())?;
        unit.read(|old| {
            new.spec.check_sharing("spec.pod_uid", old.status.binds.iter().map(|bound| &bound.bind))
        })?;
        unit.edit(|old| {
            (old.spec, old.limits, old.runtime, old.pod, old.forced_flags) =
                (new.spec, new.limits, new.runtime, new.pod, new.forced_flags)
        })?;
        unit.set_secrets(&request.secrets)?;
        unit.apply(Event::Revived);
        Ok(unit)
    }
}
