//! The elastic part of the budget: what the scheduler has set aside, and what the units need of it.
//!
//! The agent has no access to Kubernetes. A sizer watches the demand, resizes the agent's pod, and reports the result.

use crate::unit::quantity::show_bytes;
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::sync::watch;

/// Longer than the sizer's calls to the API server may take, so that its cause arrives first.
const SIZER_TIMEOUT: Duration = Duration::from_secs(20);
const SILENCE: &str = "no sizer answers; check that the pod mountwarden-sizer runs on this node";

pub struct Reservation {
    demand: watch::Sender<Demand>,
    answer: watch::Sender<Answer>,
}

#[derive(Clone, Default)]
pub struct Demand {
    pub serial: u64,
    pub requested: u64,
    /// What each waiting call would add, by the serial at which it began to wait.
    pub waiting: BTreeMap<u64, u64>,
}

/// What the sizer said of the demand with this serial.
#[derive(Default)]
pub struct Answer {
    pub serial: u64,
    pub reserved: u64,
    pub problem: Option<String>,
}

impl Reservation {
    pub(super) fn new(reserved: u64) -> Self {
        Self {
            demand: watch::Sender::default(),
            answer: watch::Sender::new(Answer { reserved, ..Answer::default() }),
        }
    }

    pub fn reserved(&self) -> u64 {
        self.answer.borrow().reserved
    }

    pub fn requested(&self) -> u64 {
        self.demand.borrow().requested
    }

    pub fn watch_demand(&self) -> watch::Receiver<Demand> {
        self.demand.subscribe()
    }

    pub fn set_answer(&self, answer: Answer) {
        self.answer.send_replace(answer);
    }

    pub fn warning(&self) -> Option<String> {
        let short = (self.requested() > self.reserved()).then(|| SILENCE.to_owned());
        let problem = self.answer.borrow().problem.clone().or(short)?;
        let [requested, reserved] = [self.requested(), self.reserved()].map(show_bytes);
        Some(format!("the units request {requested} of memory, and {reserved} is set aside: {problem}"))
    }

    pub fn fits(&self, more: u64) -> bool {
        more == 0 || self.requested().saturating_add(more) <= self.reserved()
    }

    /// Asks the sizer for `more`, and waits until it fits. The error says why it does not.
    pub async fn grow(&self, more: u64) -> Result<(), String> {
        let waiter = Waiter::new(self, more);
        let (mut answers, mut demands) = (self.answer.subscribe(), self.demand.subscribe());
        let wait = async {
            while !self.fits(more) {
                if let Answer { serial, problem: Some(problem), .. } = &*answers.borrow()
                    && *serial >= waiter.serial
                {
                    return Err(problem.clone());
                }
                tokio::select! { _ = answers.changed() => {}, _ = demands.changed() => {} }
            }
            Ok(())
        };
        tokio::time::timeout(SIZER_TIMEOUT, wait).await.unwrap_or_else(|_| Err(SILENCE.to_owned()))
    }

    pub(super) fn set_requested(&self, requested: u64) {
        if requested != self.requested() {
            self.change(|demand| demand.requested = requested);
        }
    }

    /// Returns the serial of the changed demand.
    fn change(&self, change: impl FnOnce(&mut Demand)) -> u64 {
        self.demand.send_modify(|demand| {
            demand.serial += 1;
            change(demand);
        });
        self.demand.borrow().serial
    }
}

/// A call's place in the demand, until it is dropped.
struct Waiter<'a> {
    reservation: &'a Reservation,
    serial: u64,
}

impl<'a> Waiter<'a> {
    fn new(reservation: &'a Reservation, more: u64) -> Self {
        let serial = reservation.change(|demand| _ = demand.waiting.insert(demand.serial, more));
        Self { reservation, serial }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.reservation.change(|demand| _ = demand.waiting.remove(&self.serial));
    }
}
