//! Tells the requests that ask for what a unit already has. kubelet repeats each publish for as long as its pod runs.

use super::start_request::StartRequest;
use crate::supervisor::handle::Supervisor;
use crate::supervisor::record::Record;
use crate::supervisor::stores::SecretStore;
use crate::unit::{Bind, Key, Secrets, Wanted};

pub fn repeats_start(supervisor: &Supervisor, request: &StartRequest) -> bool {
    is_up_and(supervisor, &request.key, |record| {
        record.spec == request.spec && request.binds.iter().all(|bind| has_bind(record, bind))
    })
}

pub fn repeats_bind(supervisor: &Supervisor, key: &Key, bind: &Bind) -> bool {
    is_up_and(supervisor, key, |record| has_bind(record, bind))
}

pub fn repeats_secrets(supervisor: &Supervisor, key: &Key, secrets: &Secrets) -> bool {
    let dir = supervisor.env().run_dir();
    is_up_and(supervisor, key, |record| SecretStore::at(dir.secrets(record.id)).holds(secrets))
}

fn is_up_and(supervisor: &Supervisor, key: &Key, holds: impl Fn(&Record) -> bool) -> bool {
    supervisor.units().find(key).is_some_and(|unit| {
        unit.read(|record| record.status.wanted == Wanted::Up && !record.status.is_over() && holds(record))
    })
}

fn has_bind(record: &Record, bind: &Bind) -> bool {
    record.status.binds.iter().any(|bound| bound.is_made_for(bind))
}
