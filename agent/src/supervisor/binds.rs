//! The bind and unbind requests. A bind is recorded before it is made, and until after it is removed.

use super::admission::{is_plainly_inside, occupied};
use super::forced_stops::Subject;
use super::supervised::Supervised;
use super::{Record, Supervisor, uncancelled};
use crate::helper::{Job, Role};
use crate::unit::{
    Bind, Code, Event, Grant, Health, Key, MAX_BINDS, MountId, Phase, Refusal, ResolvedBind, Wanted,
    check_path,
};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

const UNBIND_TIMEOUT: Duration = Duration::from_secs(10);

impl Supervisor {
    pub async fn bind(self: &Arc<Self>, grant: &Arc<Grant>, key: &Key, bind: Bind) -> Result<(), Refusal> {
        bind.check("bind")?;
        self.add_bind(grant, &self.require(key)?, "bind.target", bind).await
    }

    /// If the unit was stopped, returns why that was forced, if it was.
    pub async fn unbind(&self, grant: &Grant, target: &Path) -> Result<Option<Option<String>>, Refusal> {
        check_path("target", target)?;
        let has_it = |record: &Record| {
            grant.may_see(&record.key.owner) && record.status.binds.iter().any(|bound| bound.is_at(target))
        };
        let Some(unit) = self.first(has_it) else {
            return Ok(self.node.take_forced_stop(Subject::Bind(&grant.owner, target)).map(Some));
        };
        let (remover, path) = (Arc::clone(&unit), target.to_owned());
        if !uncancelled(async move { remover.remove_bind(&path).await }).await? {
            return Ok(None);
        }
        let forced = unit.stop(None).await?;
        let key = unit.read(|record| record.key.clone());
        self.node.take_forced_stop(Subject::Bind(&key.owner, target));
        self.node.take_forced_stop(Subject::Unit(&key));
        Ok(Some(forced))
    }

    pub(super) async fn resolve_bind(
        &self,
        grant: &Grant,
        key: &Key,
        field: &str,
        bind: Bind,
    ) -> Result<ResolvedBind, Refusal> {
        if is_plainly_inside(&grant.mount_roots, &bind.target) {
            self.check_bind_is_free(grant, field, &bind.target)?;
        }
        let (path, mount) = self
            .resolve(grant, key, field, &bind.target, Role::Target { may_be_missing: bind.create })
            .await?;
        self.check_bind_is_free(grant, field, &path)?;
        self.node.take_forced_stop(Subject::Bind(&key.owner, &bind.target));
        if mount.is_some() { Err(occupied(field, &path)) } else { Ok(ResolvedBind { bind, path, mount }) }
    }

    pub(super) async fn add_bind(
        self: &Arc<Self>,
        grant: &Arc<Grant>,
        unit: &Arc<Supervised>,
        field: &'static str,
        bind: Bind,
    ) -> Result<(), Refusal> {
        let (this, grant, unit) = (Arc::clone(self), Arc::clone(grant), Arc::clone(unit));
        uncancelled(async move {
// Its pod must get the volume even while that is down, or no sidecar would ever come.
            let is_in_place = |Record { spec, status, .. }: &Record| {
                let is_made = |bound: &ResolvedBind| bound.bind == bind && bound.mount.is_some();
                spec.sidecar().is_some() && status.phase == Phase::BackingOff && status.binds.iter().any(is_made)
            };
            if unit.read(is_in_place) {
                return Ok(());
            }
            unit.mount_to_bind()?;
            let _turn = unit.binding.lock().await;
            let record = unit.record();
            let known = record.status.binds.iter().find(|bound| bound.bind == bind).cloned();
            let is_new = known.is_none();
            let bound = match known {
                Some(bound) => bound,
                None if record.status.binds.len() >= MAX_BINDS => {
                    return Err(Code::ResourceExhausted.because(format!("a unit may have {MAX_BINDS} binds; use another")));
                }
                None => {
                    let binds = record.status.binds.iter().map(|bound| &bound.bind);
                    record.spec.check_sharing(field, binds.chain([&bind]))?;
                    this.resolve_bind(&grant, &record.key, field, bind).await?
                }
            };
            let job = Job::Bind { paths: unit.paths()?, mount: unit.mount_to_bind()?, binds: vec![bound.clone()], insist: true, has_daemon: !unit.awaits_sidecar() };
            unit.set_bind(&bound.path, Some(bound.clone()));
            let made = tokio::select! {
                made = timeout(this.node.settings.probe_timeout, unit.ask::<[Result<MountId, String>; 1]>(job)) => Some(made),
                // The step that comes next needs the turn.
                _ = unit.wait_until(|status| status.phase != Phase::Running) => None,
            };
            let refusal = match made {
                Some(Ok(Ok([Ok(mount)]))) => {
                    unit.set_bind(&bound.path.clone(), Some(ResolvedBind { mount: Some(mount), ..bound }));
                    return Ok(());
                }
                Some(Ok(Ok([Err(why)]))) => Code::FailedPrecondition.because(why),
                Some(Ok(Err(error))) => Code::Unavailable.because(format!("{error:#}; try again")),
                Some(Err(_)) | None => unit.mount_to_bind().err().unwrap_or_else(|| {
                    Code::Unavailable.because(format!("{} is unresponsive; see its logs", record.key.name))
                }),
            };
            if is_new {
                unit.unbind(bound).await?;
            }
            Err(refusal)
        })
        .await
    }

    fn check_bind_is_free(&self, grant: &Grant, field: &str, target: &Path) -> Result<(), Refusal> {
        match self.first(|record| {
            record.status.wanted == Wanted::Up && record.status.binds.iter().any(|bound| bound.is_at(target))
        }) {
            Some(_) => Err(Code::AlreadyExists
                .because(format!("{field}: {target:?} is bound otherwise; unbind it first"))),
            None => self.check_target_is_free(grant, field, target),
        }
    }
}

impl Supervised {
    fn mount_to_bind(&self) -> Result<MountId, Refusal> {
        let Record { key: Key { name, .. }, spec, status, .. } = self.record();
        match status.mount {
            _ if !spec.mounts() => Err(Refusal::invalid("name", format!("{name} has no mount"))),
            _ if status.is_over() => {
                Err(Code::FailedPrecondition.because(format!("{name} has ended; start it again")))
            }
            _ if status.is_ending(&spec) => Err(self.aborted()),
            Some(mount) if status.phase == Phase::Running && status.health != Health::Unresponsive => {
                Ok(mount)
            }
            _ => Err(Code::Unavailable.because(format!("{name} is starting or unresponsive; try again"))),
        }
    }

    /// Returns true if the bind goes with a stop, which the caller must then wait for.
    async fn remove_bind(self: &Arc<Self>, target: &Path) -> Result<bool, Refusal> {
        let _turn = self.binding.lock().await;
        let Record { spec, status, .. } = self.record();
        let Some(bound) = status.binds.iter().find(|bound| bound.is_at(target)) else { return Ok(false) };
        if status.wanted == Wanted::Removed || spec.stop.when_unbound && status.binds.len() == 1 {
            self.apply(Event::Stop { wanted: Wanted::Removed, within: None });
            return Ok(true);
        }
        self.unbind(bound.clone()).await.map(|()| false)
    }

    async fn unbind(self: &Arc<Self>, bound: ResolvedBind) -> Result<(), Refusal> {
        let job = Job::Unbind {
            paths: self.paths()?,
            mount: self.read(|record| record.status.mount),
            binds: vec![bound.clone()],
        };
        let removed = timeout(UNBIND_TIMEOUT, self.ask::<()>(job))
            .await
            .unwrap_or_else(|_| Err(anyhow::anyhow!("the unbind hangs")));
        removed.map_err(|error| Code::FailedPrecondition.because(format!("{error:#}")))?;
        self.set_bind(&bound.path, None);
        Ok(())
    }

    fn set_bind(self: &Arc<Self>, path: &Path, bound: Option<ResolvedBind>) {
        let mut binds = self.read(|record| record.status.binds.clone());
        binds.retain(|other| other.path != path);
        binds.extend(bound);
        binds.sort_by(|a, b| a.path.cmp(&b.path));
        self.apply(Event::BindsChanged(binds));
    }
}
