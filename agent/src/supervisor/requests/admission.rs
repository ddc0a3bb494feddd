//! Whether the node has room for a unit or a bind: a free target, a free slot, and memory in the budget.

use crate::linux::host;
use crate::supervisor::handle::Supervisor;
use crate::supervisor::record::Record;
use crate::unit::paths::overlaps;
use crate::unit::quantity::show_bytes;
use crate::unit::{Code, Grant, Owner, Refusal, Wanted};
use std::path::{Path, PathBuf};

/// A target inside another would be lost whenever the outer one is mounted again.
pub fn check_target_is_free(
    supervisor: &Supervisor,
    grant: &Grant,
    field: &str,
    target: &Path,
) -> Result<(), Refusal> {
    let target = &target.components().collect::<PathBuf>();
    let overlap = |record: &Record| {
        let own = if record.status.is_over() { None } else { record.target.as_ref() };
        own.into_iter().chain(record.bind_paths()).find(|theirs| overlaps(theirs, target)).cloned()
    };
    let Some(other) = supervisor.units().first(|record| overlap(record).is_some()) else { return Ok(()) };
    let other = other.record();
    let mount = match overlap(&other) {
        Some(theirs) if grant.may_see(&other.key.owner) => {
            format!("the mount of {} on {theirs:?}", other.key.name)
        }
        _ => "a mount of another owner's".to_owned(),
    };
    let status = &other.status;
    if status.is_ending(&other.spec) && !status.is_over() && status.wanted != Wanted::Drained {
        return Err(Code::Aborted.because(format!("{mount} is being stopped; try again when it is gone")));
    }
    Err(Refusal::invalid(
        field,
        format!("{target:?} overlaps {mount}; remove that, or choose another target"),
    ))
}

pub fn occupied(field: &str, target: &Path) -> Refusal {
    Refusal::invalid(
        field,
        format!("{target:?} holds someone else's mount; unmount it, or choose another target"),
    )
}

/// Whether one more unit fits, which requests `request` bytes.
pub fn check_room(supervisor: &Supervisor, owner: &Owner, request: u64) -> Result<(), Refusal> {
    let max_units = supervisor.env().settings().max_units;
    let all = supervisor.units().admitted(|_| true);
    if all.units >= max_units as usize {
        let why = format!("the node has its limit of {max_units} units; stop one, or raise --max-units");
        return Err(Code::ResourceExhausted.because(why));
    }
    check_budgets(supervisor, owner, request, all.memory)
}

/// Whether a unit may request `more` bytes than it does.
pub fn check_growth(supervisor: &Supervisor, owner: &Owner, more: u64) -> Result<(), Refusal> {
    check_budgets(supervisor, owner, more, supervisor.units().admitted(|_| true).memory)
}

/// Checks the owner's budget, and then the node's.
fn check_budgets(
    supervisor: &Supervisor,
    owner: &Owner,
    request: u64,
    requested_by_all: u64,
) -> Result<(), Refusal> {
    let grant = supervisor.env().grants().iter().find(|grant| grant.owner == *owner);
    if let Some(budget) = grant.and_then(|grant| grant.memory_budget) {
        let requested = supervisor.units().admitted(|record| record.key.owner == *owner).memory;
        check_budget(
            request,
            requested,
            budget,
            &format!("memoryBudget of the owner {owner} in the policy"),
        )?;
    }
    let setting = match supervisor.units().reservation() {
        Some(_) => "--memory-budget, which is agent.memoryCeiling in the chart",
        None => "--memory-budget",
    };
    check_budget(request, requested_by_all, supervisor.env().budget(), setting)
}

/// Waits for the sizer if `more` bytes are not set aside yet. Returns whether it waited, and so let other calls run.
pub async fn await_reservation(supervisor: &Supervisor, more: u64) -> Result<bool, Refusal> {
    let Some(reservation) = supervisor.units().reservation().filter(|it| !it.fits(more)) else {
        return Ok(false);
    };
    reservation.grow(more).await.map(|()| true).map_err(|problem| {
        let left = reservation.reserved().saturating_sub(reservation.requested());
        let [asked, left] = [more, left].map(show_bytes);
        Code::ResourceExhausted.because(format!(
            "the unit requests {asked} of memory, but {left} is set aside and unused, and no more can be: {problem}"
        ))
    })
}

fn check_budget(request: u64, requested: u64, budget: u64, setting: &str) -> Result<(), Refusal> {
    let left = budget.saturating_sub(requested);
    if request <= left {
        return Ok(());
    }
    let [asked, left, budget] = [request, left, budget].map(show_bytes);
    Err(Code::ResourceExhausted.because(format!(
        "the unit requests {asked} of memory, but {left} of the budget of {budget} is left; \
         ask for less, stop a unit, or raise {setting}"
    )))
}

/// A stand-in must see every process, to know which files are open, written or locked.
pub fn check_can_keep_open_files(what: &str) -> Result<(), Refusal> {
    if host::is_container_mode() {
        let why = format!(
            "{what} needs the host's PID namespace, which this agent lacks; run the agent in host mode"
        );
        return Err(Code::FailedPrecondition.because(why));
    }
    Ok(())
}
