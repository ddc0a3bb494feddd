//! Whether a unit or a bind may be made: its paths must be allowed and its own, and the node must have room.

use super::supervised::Supervised;
use super::{MAX_RESULTS, Record, Supervisor};
use crate::helper::{Job, Resolved, Role};
use crate::linux::mount::PathFd;
use crate::unit::quantity::show_bytes;
use crate::unit::{Code, Event, Grant, Key, MountId, Owner, Refusal, Wanted};
use rustix::fs::FileType;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(30);

impl Supervisor {
    /// Returns what a path leads to, and the mount on it. `field` is where the request has the path.
    pub(super) async fn resolve(
        &self,
        grant: &Grant,
        key: &Key,
        field: &str,
        path: &Path,
        role: Role,
    ) -> Result<(PathBuf, Option<MountId>), Refusal> {
        let is_target = matches!(role, Role::Target { .. });
        let (rule, roots) =
            if is_target { ("mountRoots", &grant.mount_roots) } else { ("sourceRoots", &grant.source_roots) };
        if is_target && let Some(path) = self.cached_bare_directory(roots, path) {
            return Ok((path, None));
        }
        let job = Job::Resolve { path: path.to_owned(), role, roots: roots.clone() };
        let resolved =
            tokio::time::timeout(RESOLVE_TIMEOUT, self.node.keeper.ask(key, &job)).await.map_err(|_| {
                Code::Unavailable.because(format!(
                    "{field}: looking up {path:?} hangs; a mount on the way does not answer"
                ))
            })?;
        let outside = || grant.forbid(rule, format!("{field}: {path:?} is not under {roots:?}"));
        match resolved? {
            Resolved::Found { path, mount } => Ok((path, mount)),
            Resolved::OutsideRoots => Err(outside()),
            // An owner learns nothing of the files outside its roots.
            _ if !is_plainly_inside(roots, path) && !grant.is_operator() => Err(outside()),
            Resolved::Missing if is_target => {
                Err(Refusal::invalid(field, format!("{path:?} does not exist; make it first")))
            }
            Resolved::Missing => Err(Code::FailedPrecondition
                .because(format!("{field}: {path:?} does not exist; check that its disk is there"))),
            Resolved::Unusable(why) => Err(Refusal::invalid(field, format!("{path:?} {why}"))),
        }
    }

    /// The usual case needs no helper: a driver has just made the directory, so the kernel has its whole path
    /// cached. That lookup asks no daemon, and follows no link.
    pub(super) fn cached_bare_directory(&self, roots: &[PathBuf], path: &Path) -> Option<PathBuf> {
        let path: PathBuf = path.components().collect();
        let mut real_roots = roots.iter().filter_map(|root| self.node.real_roots.get(root));
        let is_below =
            real_roots.any(|root| *root != path && is_plainly_inside(std::slice::from_ref(root), &path));
        let place = is_below.then(|| PathFd::open_cached(&path).ok())??;
        (place.kind().ok()? == FileType::Directory && !place.stat().ok()?.is_mount_root).then_some(path)
    }

    /// One target inside another would be dropped whenever the outer one is remounted.
    pub(super) fn check_target_is_free(
        &self,
        grant: &Grant,
        field: &str,
        target: &Path,
    ) -> Result<(), Refusal> {
        let target = &target.components().collect::<PathBuf>();
        let overlap = |record: &Record| {
            let own = record.target.iter().filter(|_| !record.status.is_over());
            let mut places = own.chain(record.status.binds.iter().map(|bound| &bound.path));
            places.find(|theirs| overlaps(theirs, target)).cloned()
        };
        let Some(other) = self.first(|record| overlap(record).is_some()).map(|unit| unit.record()) else {
            return Ok(());
        };
        let place = match overlap(&other).filter(|_| grant.may_see(&other.key.owner)) {
            Some(theirs) => format!("the mount of {} on {theirs:?}", other.key.name),
            None => "a mount of another owner's".to_owned(),
        };
        Err(
            if other.status.is_ending(&other.spec)
                && !other.status.is_over()
                && other.status.wanted != Wanted::Drained
            {
                Code::Aborted.because(format!("{place} is being stopped; try again when it is gone"))
            } else {
                Refusal::invalid(
                    field,
                    format!("{target:?} overlaps {place}; remove that, or choose another target"),
                )
            },
        )
    }

    pub(super) fn check_room(&self, owner: &Owner, request: u64) -> Result<(), Refusal> {
        let max_units = self.node.settings.max_units;
        let (units, requested) = self.admitted(|_| true);
        if units >= max_units as usize {
            let why = format!("the node has its limit of {max_units} units; stop one, or raise --max-units");
            return Err(Code::ResourceExhausted.because(why));
        }
        self.check_fits(owner, request, requested)
    }

    /// Whether `request` more bytes fit in the owner's share, and in the node's budget.
    pub(super) fn check_budget(&self, owner: &Owner, request: u64) -> Result<(), Refusal> {
        self.check_fits(owner, request, self.admitted(|_| true).1)
    }

    fn check_fits(&self, owner: &Owner, request: u64, requested: u64) -> Result<(), Refusal> {
        let check = |budget: u64, requested: u64, rule: String| {
            let left = budget.saturating_sub(requested);
            if request <= left {
                return Ok(());
            }
            let [asked, left, budget] = [request, left, budget].map(show_bytes);
            Err(Code::ResourceExhausted.because(format!(
                "the unit requests {asked} of memory, but {left} of the budget of {budget} is left; ask for less, stop a unit, or raise {rule}"
            )))
        };
        if let Some(share) =
            self.node.grants.iter().find(|grant| grant.owner == *owner).and_then(|grant| grant.memory_budget)
        {
            check(
                share,
                self.admitted(|record| record.key.owner == *owner).1,
                format!("memoryBudget of the owner {owner} in the policy"),
            )?;
        }
        check(self.node.budget(), requested, "--memory-budget".to_owned())
    }

    /// The number of units that hold a share of the budget, and the sum of their requests.
    pub(super) fn admitted(&self, counts: impl Fn(&Record) -> bool) -> (usize, u64) {
        let request = |record: &Record| {
            (counts(record) && !record.status.is_over())
                .then(|| record.limits.memory_request.saturating_add(record.spec.memory_overhead()))
        };
        let units = super::lock(&self.units);
        units
            .values()
            .filter_map(|unit| unit.read(request))
            .fold((0, 0), |(count, sum), request| (count + 1, sum.saturating_add(request)))
    }

    /// Makes room among the units that have ended and left nothing but their result.
    pub(super) fn drop_old_results(&self) {
        let is_result =
            |unit: &&Arc<Supervised>| unit.read(|unit| unit.status.is_over() && unit.status.mount.is_none());
        let mut results: Vec<_> = super::lock(&self.units).values().filter(is_result).cloned().collect();
        results.sort_by_key(|unit| std::cmp::Reverse(unit.read(|unit| unit.since)));
        for unit in results.iter().skip(MAX_RESULTS - 1) {
            unit.apply(Event::Stop { wanted: Wanted::Removed, within: None });
        }
    }
}

/// Judging by its text alone, which proves nothing of a path that may have symbolic links.
pub fn is_plainly_inside(roots: &[PathBuf], path: &Path) -> bool {
    roots.iter().any(|root| path.starts_with(root)) && path.components().all(|part| part.as_os_str() != "..")
}

/// Each start compares its target with every other, so this goes by bytes. Neither may have a spare slash or dot.
pub fn overlaps(one: &Path, other: &Path) -> bool {
    let [one, other] = [one, other].map(|path| path.as_os_str().as_bytes());
    let (short, long) = if one.len() < other.len() { (one, other) } else { (other, one) };
    matches!(long.get(short.len()), None | Some(b'/'))
        && short.last() == long.get(short.len().wrapping_sub(1))
        && long.starts_with(short)
}

pub fn occupied(field: &str, target: &Path) -> Refusal {
    Refusal::invalid(
        field,
        format!("{target:?} holds someone else's mount; unmount it, or choose another target"),
    )
}
