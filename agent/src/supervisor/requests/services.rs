//! The requests of `systemd-run` and of D-Bus callers.

use super::drain::check_not_draining;
use super::start::{Admission, admit};
use super::start_request::StartRequest;
use super::stop::stop_unit;
use crate::supervisor::handle::Supervisor;
use crate::supervisor::logs::describe_failure;
use crate::supervisor::record::Record;
use crate::supervisor::sources::CallerHandoff;
use crate::supervisor::sync::uncancelled;
use crate::supervisor::unit::Unit;
use crate::unit::service_status::{is_collectable, start_result};
use crate::unit::{Code, Grant, Key, Refusal, UnitStatus};
use std::sync::Arc;

/// A handle on one service. It stays valid after the service has been collected.
pub struct TransientUnit(Arc<Unit>);

impl TransientUnit {
    pub fn record(&self) -> Record {
        self.0.record()
    }

    /// Waits for the start job, and returns its result in systemd's words.
    pub async fn started(&self) -> &'static str {
        let spec = self.0.read(|record| Arc::clone(&record.spec));
        let record = self.0.wait_until(|status| start_result(status, &spec).is_some()).await;
        start_result(&record.status, &record.spec).unwrap_or("failed")
    }

    pub async fn ended(&self) -> Record {
        self.0.wait_until(UnitStatus::is_at_rest).await
    }

    pub fn failure(&self) -> Refusal {
        describe_failure(&self.0, &self.record())
    }

    /// Begins the stop at once. The future gives the job's result. A failure stays on record until it is reset.
    pub fn stop(self) -> impl Future<Output = &'static str> {
        let has_work = self.0.read(|record| !record.status.is_over() || record.status.mount.is_some());
        if has_work {
            self.0.request_removal();
        }
        async move { if has_work && stop_unit(&self.0, None).await.is_err() { "failed" } else { "done" } }
    }

    pub fn reset_failed(&self) {
        if self.0.read(|record| record.status.is_over()) {
            self.0.request_removal();
        }
    }
}

/// Returns once the service is admitted. Unlike `start`, it refuses a name that is in use.
pub async fn start_service(
    supervisor: &Arc<Supervisor>,
    grant: &Arc<Grant>,
    mut request: StartRequest,
    mut handoff: Option<CallerHandoff>,
) -> Result<TransientUnit, Refusal> {
    let rules = supervisor.env().rules();
    if let Some(rule) = rules.iter().find(|rule| rule.matches(&request.key.name, &request.spec)) {
        rule.apply(Arc::make_mut(&mut request.spec));
    }
    request.check(grant)?;
    let (supervisor, grant) = (Arc::clone(supervisor), Arc::clone(grant));
    uncancelled(async move {
        loop {
            check_not_draining(supervisor.env())?;
            let is_loaded = |old: &Record| !is_collectable(&old.status, &old.spec);
            if supervisor.units().find(&request.key).is_some_and(|old| old.read(is_loaded)) {
                let why = format!("Unit {} was already loaded or has a fragment file.", request.key.name);
                return Err(Code::AlreadyExists.because(why));
            }
            if let Admission::Admitted(unit) = admit(&supervisor, &grant, &request, &mut handoff).await? {
                return Ok(TransientUnit(unit));
            }
        }
    })
    .await
}

pub fn find_service(supervisor: &Supervisor, key: &Key) -> Option<TransientUnit> {
    supervisor.units().find(key).filter(|unit| unit.read(Record::is_loaded_service)).map(TransientUnit)
}
