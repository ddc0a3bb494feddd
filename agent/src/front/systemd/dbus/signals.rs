//! Turns the changes of an owner's services into systemd's signals.

use super::manager::Manager;
use super::objects;
use crate::layout::UnitId;
use crate::supervisor::{Record, UnitEvent};
use crate::unit::{Name, Phase, ServiceStatus};
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::sync::broadcast::{Receiver, error::RecvError};
use zbus::Message;

/// The status that was last signalled for each unit.
type LastSignalled = BTreeMap<Name, (UnitId, ServiceStatus)>;

pub async fn emit_changes(manager: Arc<Manager>, mut events: Receiver<UnitEvent>) {
    let mut last_signalled = LastSignalled::new();
    resync(&manager, &mut last_signalled);
    loop {
        match events.recv().await {
            Ok(UnitEvent { record, .. }) if manager.shows(&record) => {
                emit_change(&manager, &mut last_signalled, &record)
            }
            Ok(_) => {}
            Err(RecvError::Lagged(_)) => {
                events = events.resubscribe();
                resync(&manager, &mut last_signalled);
            }
            Err(RecvError::Closed) => return,
        }
    }
}

fn resync(manager: &Manager, last_signalled: &mut LastSignalled) {
    let units = manager.units();
    let is_gone = |name: &&Name| units.binary_search_by(|unit| unit.key.name.cmp(name)).is_err();
    for name in last_signalled.keys().filter(is_gone).cloned().collect::<Vec<_>>() {
        remove(manager, last_signalled, &name);
    }
    units.iter().for_each(|record| emit_change(manager, last_signalled, record));
}

fn emit_change(manager: &Manager, last_signalled: &mut LastSignalled, record: &Record) {
    let name = &record.key.name;
    let status = objects::status(Some(record));
    let text = name.to_string();
    let path = objects::path_of(&name.to_string());
    let is_loaded = record.status.phase != Phase::Gone && record.is_loaded_service();
    let earlier = match last_signalled.get(name).filter(|(id, _)| *id == record.id) {
        Some((_, earlier)) => *earlier,
        None if is_loaded => {
            remove(manager, last_signalled, name);
            manager.signal("UnitNew", &(&text, &path));
            ServiceStatus::ABSENT
        }
        None => return,
    };
    last_signalled.insert(name.clone(), (record.id, status));
    for ((interface, now), (_, before)) in
        objects::signalled_properties(status).into_iter().zip(objects::signalled_properties(earlier))
    {
        if now != before {
            let signal = Message::signal(&path, "org.freedesktop.DBus.Properties", "PropertiesChanged");
            manager.broadcast(signal, &(interface, now, Vec::<String>::new()));
        }
    }
    if !is_loaded {
        remove(manager, last_signalled, name);
    }
}

fn remove(manager: &Manager, last_signalled: &mut LastSignalled, name: &Name) {
    if last_signalled.remove(name).is_some() {
        manager.signal("UnitRemoved", &(name.to_string(), objects::path_of(&name.to_string())));
    }
}
