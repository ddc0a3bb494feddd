//! Whether a new unit may start: its target must be its own, and the node must have room.

use super::{MAX_RESULTS, Supervisor};
use crate::helper::{Job, Resolved};
use crate::unit::quantity::show_bytes;
use crate::unit::{Code, Event, Key, Limits, MountId, Refusal, State, Wanted};
use std::path::{Path, PathBuf};
use std::time::Duration;

const FIELD: &str = "spec.target.path";
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(30);

impl Supervisor {
    /// Returns the directory that a path leads to, and the mount on it.
    pub(super) async fn resolve(
        &self,
        key: &Key,
        path: &Path,
    ) -> Result<(PathBuf, Option<MountId>), Refusal> {
        let roots = &self.node.settings.roots.mount_roots;
        let job = Job::Resolve { path: path.to_owned(), roots: roots.clone() };
        let resolved =
            tokio::time::timeout(RESOLVE_TIMEOUT, self.node.keeper.ask(key, &job)).await.map_err(|_| {
                Code::Unavailable.because(format!(
                    "{FIELD}: looking up {path:?} hangs; a mount on the way does not answer"
                ))
            })?;
        match resolved? {
            Resolved::Directory { path, mount } => Ok((path, mount)),
            Resolved::Unusable(why) => Err(Refusal::invalid(FIELD, format!("{path:?} {why}"))),
            Resolved::OutsideRoots => Err(Code::PermissionDenied.because(format!(
                "{FIELD}: {path:?} is not under a mount root {roots:?}; choose a target there, or add a --mount-root"
            ))),
        }
    }

    /// One target inside another would be dropped whenever the outer one is remounted.
    pub(super) fn check_target_is_free(&self, target: &Path) -> Result<(), Refusal> {
        let overlaps = |theirs: &PathBuf| theirs.starts_with(target) || target.starts_with(theirs);
        let clash = self
            .all()
            .into_iter()
            .find(|unit| unit.read(|unit| !unit.life.is_over() && unit.target.iter().any(overlaps)));
        let Some(other) = clash.map(|unit| unit.record()) else { return Ok(()) };
        let (name, theirs) = (&other.key.name, other.target.as_deref().unwrap_or(target));
        Err(if other.state() == State::Stopping {
            Code::Aborted.because(format!("{name} is being stopped on {theirs:?}; try again when it is gone"))
        } else {
            Refusal::invalid(
                FIELD,
                format!(
                    "{target:?} overlaps the mount of {name} on {theirs:?}; stop it, or choose another target"
                ),
            )
        })
    }

    pub(super) fn check_room(&self, limits: &Limits) -> Result<(), Refusal> {
        let ((units, requested), budget) = (self.admitted(), self.node.budget());
        let max_units = self.node.settings.max_units;
        if units >= max_units as usize {
            let why = format!("the node has its limit of {max_units} units; stop one, or raise --max-units");
            return Err(Code::ResourceExhausted.because(why));
        }
        let left = budget.saturating_sub(requested);
        if limits.memory_request > left {
            let [asked, left, budget] = [limits.memory_request, left, budget].map(show_bytes);
            return Err(Code::ResourceExhausted.because(format!(
                "the unit requests {asked} of memory, but {left} of the budget of {budget} is left; \
                 ask for less, stop a unit, or raise --memory-budget"
            )));
        }
        Ok(())
    }

    /// The number of units that hold a share of the budget, and the sum of their requests.
    pub(super) fn admitted(&self) -> (usize, u64) {
        let units = self.all();
        let requests = units.iter().filter_map(|unit| {
            unit.read(|unit| (!unit.life.is_over()).then_some(unit.limits.memory_request))
        });
        requests.fold((0, 0), |(count, sum), request| (count + 1, sum.saturating_add(request)))
    }

    /// Makes room among the units that have ended and left nothing but their result.
    pub(super) fn drop_old_results(&self) {
        let mut results = self.all();
        results.retain(|unit| unit.read(|unit| unit.life.is_over() && !unit.life.served));
        results.sort_by_key(|unit| std::cmp::Reverse(unit.read(|unit| unit.since)));
        for unit in results.iter().skip(MAX_RESULTS - 1) {
            unit.apply(Event::Stop { wanted: Wanted::Removed, within: None });
        }
    }
}
