//! A unit's record: all that the next agent needs to carry on. It is written before each step.
//!
//! A later release must read every record that an earlier one wrote. Add fields with defaults, and
//! raise `FORMAT` when an older agent would mishandle the new record.

mod backlog;
mod daemon;

pub use backlog::{Backlog, Pending, Uploads};
pub use daemon::{Fallback, Replacement, Stage};

use crate::layout::{CacheLabel, RunDir, UnitId};
use crate::linux::cgroup::Cgroup;
use crate::linux::files;
use crate::unit::{
    Digest, Health, Identity, Key, Limits, MountId, Phase, Spec, State, Target, UnitStatus, paths,
    service_status,
};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

pub const FORMAT: u32 = 1;
/// How many results are kept of units that have ended, and of forced stops that no caller waited for.
pub const MAX_RESULTS: usize = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    /// Mount IDs and cgroups mean nothing in another boot.
    pub boot_id: String,
    pub id: UnitId,
    pub key: Key,
    pub spec: Arc<Spec>,
    pub limits: Limits,
    /// The spec's target, resolved.
    pub target: Option<PathBuf>,
    /// The directory or device that it mounts, or its sidecar's folder, resolved.
    pub source: Option<PathBuf>,
    /// Where a service that has no target yet may be about to mount.
    #[serde(default)]
    pub candidates: Vec<PathBuf>,
    /// The unit keeps this version of its runtime, even if a later import replaces it.
    pub runtime: Option<Digest>,
    /// The cgroup of the pod that it is charged to.
    pub pod: Option<Cgroup>,
    /// The bits of the `MountFlags` that the policy gave its mount.
    pub forced_flags: u32,
    #[serde(rename = "life")]
    pub status: UnitStatus,
    /// The run's cgroup. It is recorded before it is made, and until after it is removed.
    pub cgroup: Option<Cgroup>,
    /// Where the latest run's output begins.
    pub log_offset: u64,
    /// `None` if release 0.1.0 started the unit.
    #[serde(default)]
    pub created_at: Option<SystemTime>,
    /// When the unit entered its present state.
    pub since: SystemTime,
    /// When a run last ended.
    pub ended_at: Option<SystemTime>,
    /// When a run last became ready.
    #[serde(default)]
    pub ready_at: Option<SystemTime>,
    #[serde(default)]
    pub replacement: Option<Box<Replacement>>,
    #[serde(default)]
    pub fallback: Option<Box<Fallback>>,
    #[serde(default)]
    pub stage: Option<Box<Stage>>,
    #[serde(skip)]
    pub backlog: Backlog,
}

impl Record {
    pub fn state(&self) -> State {
        self.status.state(&self.spec)
    }

    /// The value of a log line's field `unit`: the name, and then the fields of the unit's identity.
    pub fn log_name(&self) -> String {
        let target = self.target.iter().map(|target| (target, ""));
        let binds = self.status.binds.iter().map(|bound| (&bound.bind.target, bound.bind.pod.as_str()));
        let places = target.chain(binds).map(|(path, pod)| (path.to_str().unwrap_or_default(), pod));
        format!("{}{}", self.key.name, Identity::of(&self.spec.labels, places))
    }

    /// The spec, with the program and the runtime of the latest planned restart.
    pub fn spec_in_force(&self) -> Arc<Spec> {
        self.replacement
            .as_ref()
            .map_or_else(|| Arc::clone(&self.spec), |new| Arc::new(new.applied_to(&self.spec)))
    }

    /// Where the latest run's daemon mounts.
    pub fn mount_point(&self) -> Option<PathBuf> {
        self.stage.as_ref().map(|stage| stage.path.clone()).or_else(|| self.target.clone())
    }

    /// The daemon's command line for mounting on `stage`. `None` if it is not clear how the daemon finds its target.
    pub(super) fn argv_for(&self, stage: &Path) -> Option<Vec<String>> {
        let spec = self.spec_in_force();
        let (Target::Path { path, .. }, Some(program), false) =
            (&spec.target, spec.program(), spec.is_service())
        else {
            return None;
        };
        if program.fuse.is_some() {
            return Some(program.argv.clone());
        }
        let given: PathBuf = path.components().collect();
        let spellings = [given.to_str()?, self.target.as_ref()?.to_str()?, "$(MOUNTWARDEN_TARGET)"];
        paths::replace_mention(
            &program.argv,
            &spellings[..if program.expand { 3 } else { 2 }],
            stage.to_str()?,
        )
    }

    /// The quota in force, or else the size that was asked for.
    pub fn cache_size(&self) -> Option<u64> {
        let asked = self.spec.cache()?.size?;
        // The quota is larger while the daemon starts.
        Some(self.backlog.cache.and_then(|usage| usage.quota_bytes).map_or(asked, |quota| quota.min(asked)))
    }

    pub(super) fn cache_label(&self) -> Option<CacheLabel> {
        let id = self.spec.cache()?.id.clone();
        Some(CacheLabel { key: self.key.clone(), id, labels: self.spec.labels.clone() })
    }

    /// Whether `path` is the unit's target or one of its binds.
    pub fn is_at(&self, path: &Path) -> bool {
        self.target.as_deref() == Some(path)
            || matches!(&self.spec.target, Target::Path { path: given, .. } if given == path)
            || self.status.binds.iter().any(|bound| bound.is_at(path))
    }

    /// The resolved paths of the unit's binds.
    pub fn bind_paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.status.binds.iter().map(|bound| &bound.path)
    }

    /// Whether the run is the caller of `systemd-run --scope` itself, and so is not the keeper's child.
    pub fn runs_callers_process(&self) -> bool {
        self.spec.scope().is_some() && self.status.run == 1
    }

    /// The unit's mount, if it is up and not known to hang.
    pub fn responsive_mount(&self) -> Option<MountId> {
        let is_responsive = self.status.phase == Phase::Running && self.status.health != Health::Unresponsive;
        if is_responsive { self.status.mount } else { None }
    }

    pub fn is_loaded_service(&self) -> bool {
        self.spec.is_service() && !service_status::is_collectable(&self.status, &self.spec)
    }

    /// A service names no target. Once its mount is found, it has one as any other unit does.
    pub(super) fn set_discovered_target(&mut self, target: &Path) {
        Arc::make_mut(&mut self.spec).target = Target::Path { path: target.to_owned(), create: false };
        self.target = Some(target.to_owned());
        self.candidates.clear();
    }

    /// There is no `fsync`: a power cut ends all that a record describes.
    pub(super) fn save(&self, dir: &RunDir) -> Result<()> {
        files::replace(&dir.record(self.id), &serde_json::to_vec(self)?)
    }

    pub(super) fn load(path: &Path) -> Result<Self> {
        let record = Self::parse(&std::fs::read(path)?)?;
        ensure!(
            UnitId::of(files::name(path)) == Some(record.id),
            "it is damaged: it has another record's ID"
        );
        Ok(record)
    }

    fn parse(text: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let Versioned { format } = serde_json::from_slice(text).context("it is damaged")?;
        ensure!(
            format <= FORMAT,
            "it has format {format}, from a newer version; this one reads up to {FORMAT}"
        );
        let record: Self = serde_json::from_slice(text).context("it is damaged")?;
        record.spec.check().context("it is damaged")?;
        crate::unit::Resources::from(record.limits).check("").context("it is damaged")?;
        let is_own = |cgroup: &Cgroup| UnitId::of(cgroup.name()) == Some(record.id);
        ensure!(record.cgroup.iter().all(is_own), "it is damaged: it names another's cgroup");
        let is_whole = record.cgroup.is_some() || !record.status.needs_run();
        let is_mounted = !matches!(record.status.phase, Phase::Repairing | Phase::Binding | Phase::Replacing)
            || record.status.mount.is_some();
        ensure!(
            is_whole && is_mounted && record.target.is_some() == record.spec.mounts(),
            "it is damaged: a part is missing"
        );
        Ok(record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::Value;

    fn holds(whole: &Value, part: &Value) -> bool {
        match (whole, part) {
            (_, Value::Object(fields)) => fields.iter().all(|(name, value)| holds(&whole[name], value)),
            (Value::Array(all), Value::Array(items)) => {
                all.len() == items.len() && all.iter().zip(items).all(|(a, b)| holds(a, b))
            }
            _ => whole == part,
        }
    }

    /// The files are records as each format's agent wrote them. They are never edited.
    #[test]
    fn every_stored_format_opens_whole() {
        for format in 1..=FORMAT {
            let samples =
                files::list(&Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("stored/{format}")));
            assert!(!samples.is_empty(), "format {format} has no sample");
            for sample in samples {
                let read =
                    serde_json::to_value(Record::parse(&std::fs::read(&sample).unwrap()).unwrap()).unwrap();
                assert!(holds(&read, &files::read_json(&sample).unwrap().unwrap()), "{sample:?}");
            }
        }
    }
}
