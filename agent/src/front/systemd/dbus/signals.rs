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

/// What the connections were last told of each unit.
type Told = BTreeMap<Name, (UnitId, ServiceStatus)>;

pub async fn announce(manager: Arc<Manager>, mut events: Receiver<UnitEvent>) {
    let mut told = Told::new();
    catch_up(&manager, &mut told);
    loop {
        match events.recv().await {
            Ok(UnitEvent { record, .. }) if manager.shows(&record) => tell(&manager, &mut told, &record),
            Ok(_) => {}
            Err(RecvError::Lagged(_)) => {
                events = events.resubscribe();
                catch_up(&manager, &mut told);
            }
            Err(RecvError::Closed) => return,
        }
    }
}

fn catch_up(manager: &Manager, told: &mut Told) {
    let units = manager.units();
    let is_gone = |name: &&Name| units.binary_search_by(|unit| unit.key.name.cmp(name)).is_err();
    for name in told.keys().filter(is_gone).cloned().collect::<Vec<_>>() {
        remove(manager, told, &name);
    }
    units.iter().for_each(|record| tell(manager, told, record));
}

fn tell(manager: &Manager, told: &mut Told, record: &Record) {
    let (name, status) = (&record.key.name, objects::status(Some(record)));
    let (text, path) = (name.to_string(), objects::path_of(&name.to_string()));
    let is_loaded = record.status.phase != Phase::Gone && record.is_loaded_service();
    let earlier = match told.get(name).filter(|(id, _)| *id == record.id) {
        Some((_, earlier)) => *earlier,
        None if is_loaded => {
            remove(manager, told, name);
            manager.signal("UnitNew", &(&text, &path));
            ServiceStatus::ABSENT
        }
        None => return,
    };
    told.insert(name.clone(), (record.id, status));
    for ((interface, now), (_, before)) in
        objects::changing(status).into_iter().zip(objects::changing(earlier))
    {
        if now != before {
            let signal = Message::signal(&path, "org.freedesktop.DBus.Properties", "PropertiesChanged");
            manager.broadcast(signal, &(interface, now, Vec::<String>::new()));
        }
    }
    if !is_loaded {
        remove(manager, told, name);
    }
}

fn remove(manager: &Manager, told: &mut Told, name: &Name) {
    if told.remove(name).is_some() {
        manager.signal("UnitRemoved", &(name.to_string(), objects::path_of(&name.to_string())));
    }
}
