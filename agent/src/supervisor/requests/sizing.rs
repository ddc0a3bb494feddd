//! The sizer's requests: what the units need set aside, and what is.

use crate::supervisor::handle::Supervisor;
use crate::supervisor::table::{Answer, Demand, Reservation};
use crate::unit::{Code, Grant, Refusal};
use tokio::sync::watch;

pub fn watch_demand(supervisor: &Supervisor, grant: &Grant) -> Result<watch::Receiver<Demand>, Refusal> {
    Ok(reservation(supervisor, grant)?.watch_demand())
}

/// Returns what the admitted units request.
pub fn reserve(supervisor: &Supervisor, grant: &Grant, answer: Answer) -> Result<u64, Refusal> {
    let reservation = reservation(supervisor, grant)?;
    reservation.set_answer(answer);
    Ok(reservation.requested())
}

fn reservation<'a>(supervisor: &'a Supervisor, grant: &Grant) -> Result<&'a Reservation, Refusal> {
    grant.check_operator()?;
    supervisor.units().reservation().ok_or_else(|| {
        Code::FailedPrecondition
            .because("the budget is fixed; give the agent --memory-reservation to size it")
    })
}
