//! The methods of systemd's manager and of its units.

use super::{objects, properties};
use crate::front::caller::Caller;
use crate::front::systemd::draft::Draft;
use crate::front::systemd::drop_ins;
use crate::linux::packets;
use crate::supervisor::requests::{self, StartRequest, TransientUnit};
use crate::supervisor::{CallerHandoff, Record, Supervisor};
use crate::unit::{Grant, Refusal};
use anyhow::Context;
use rustix::fs::{Mode, OFlags};
use serde::Serialize;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use tokio::sync::broadcast;
use tonic::{Code, Status};
use wildmatch::WildMatch;
use zbus::message::{Builder, Flags, Type};
use zbus::{DynamicType, Message, ObjectPath, Variant};

const MANAGER: &str = "org.freedesktop.systemd1.Manager";
/// A connection that falls further behind is closed, and its driver connects again.
const SIGNAL_BACKLOG: usize = 2048;
const MAX_NAMES: usize = 4096;

pub struct Manager {
    supervisor: Arc<Supervisor>,
    grant: Arc<Grant>,
    drop_ins: PathBuf,
    signals: broadcast::Sender<Message>,
    last_job: AtomicU32,
}

/// An error's name after `org.freedesktop.`, and its text.
struct MethodError(&'static str, String);

type PropertyList<'a> = Vec<(&'a str, Variant<'a>)>;

impl Manager {
    pub fn new(supervisor: &Arc<Supervisor>, grant: &Arc<Grant>, drop_ins: PathBuf) -> Arc<Self> {
        Arc::new(Self {
            supervisor: Arc::clone(supervisor),
            grant: Arc::clone(grant),
            drop_ins,
            signals: broadcast::Sender::new(SIGNAL_BACKLOG),
            last_job: AtomicU32::new(0),
        })
    }

    pub fn grant(&self) -> &Arc<Grant> {
        &self.grant
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Message> {
        self.signals.subscribe()
    }

    pub fn shows(&self, record: &Record) -> bool {
        record.key.owner == self.grant.owner && record.spec.is_service()
    }

    /// The owner's loaded services, sorted by name.
    pub fn units(&self) -> Vec<Record> {
        self.supervisor.units().list(|record| self.shows(record) && record.is_loaded_service())
    }

    pub fn signal(&self, member: &str, body: &(impl Serialize + DynamicType)) {
        self.broadcast(Message::signal(objects::ROOT, MANAGER, member), body);
    }

    pub fn broadcast(&self, signal: Builder<'_>, body: &(impl Serialize + DynamicType)) {
        if self.signals.receiver_count() > 0 {
            match signal.build(body) {
                Ok(signal) => _ = self.signals.send(signal),
                Err(error) => tracing::error!("cannot make a signal: {error}"),
            }
        }
    }

    /// `None` if the message wants no reply.
    pub async fn answer(self: &Arc<Self>, caller: &Caller, call: Message) -> Option<Message> {
        if call.message_type() != Type::MethodCall {
            return None;
        }
        let reply = self.dispatch(caller, &call).await.or_else(|MethodError(name, text)| {
            Message::error(&call.header(), format!("org.freedesktop.{name}"))
                .build(&packets::shortened(text).replace('\0', ""))
        });
        if call.primary_header().flags().contains(Flags::NO_REPLY_EXPECTED) { None } else { reply.ok() }
    }

    async fn dispatch(self: &Arc<Self>, caller: &Caller, call: &Message) -> Result<Message, MethodError> {
        let header = call.header();
        let body = call.body();
        let reply = Message::method_return(&header);
        let member = header.member().map_or("", |member| member.as_str());
        let unit_at_path = header.path().and_then(|path| objects::name_at(path.as_str()));
        Ok(match (member, unit_at_path) {
            ("GetAll", Some(name)) => {
                reply.build(&objects::properties(&name, self.record(&name).as_ref(), body.deserialize()?))
            }
            ("Get", Some(name)) => {
                let (interface, property): (&str, &str) = body.deserialize()?;
                let value =
                    objects::properties(&name, self.record(&name).as_ref(), interface).remove(property);
                reply.build(&value.ok_or(MethodError(
                    "DBus.Error.UnknownProperty",
                    format!("Unknown property {property:?}."),
                ))?)
            }
            // There is nothing to do: no signal is filtered, and drop-ins are read at each start.
            ("AddMatch" | "RemoveMatch" | "Subscribe" | "Unsubscribe" | "Reload" | "Ping", _) => {
                reply.build(&())
            }
            ("Hello", _) => reply.build(&":1.0"),
            ("StartTransientUnit", None) => {
                let (name, mode, property_list, aux_units): (
                    &str,
                    &str,
                    PropertyList<'_>,
                    Vec<(&str, PropertyList<'_>)>,
                ) = body.deserialize()?;
                let request =
                    check_mode(mode).and_then(|()| self.translate(name, property_list, aux_units.is_empty()));
                let unit =
                    crate::front::systemd::start(&self.supervisor, caller, (member, name), request).await?;
                reply.build(&self.job(name, async move { unit.started().await }))
            }
            ("StopUnit", None) => {
                let (name, mode): (&str, &str) = body.deserialize()?;
                let unit = check_mode(mode).map_err(Status::from).map(|()| self.require(name))??;
                caller.note(&format!("{member} {name:?}"));
                reply.build(&self.job(name, unit.stop()))
            }
            ("ResetFailedUnit", None) => {
                let name = body.deserialize()?;
                self.require(name)?.reset_failed();
                caller.note(&format!("{member} {name:?}"));
                reply.build(&())
            }
            ("ResetFailed", None) => {
                caller.note(member);
                self.units()
                    .iter()
                    .filter_map(|unit| requests::find_service(&self.supervisor, &unit.key))
                    .for_each(|unit| unit.reset_failed());
                reply.build(&())
            }
            ("GetUnit", None) => {
                let name = body.deserialize()?;
                self.require(name)?;
                reply.build(&objects::path_of(name))
            }
            ("LoadUnit", None) => reply.build(&objects::path_of(body.deserialize()?)),
            ("ListUnits", None) => reply.build(&self.list(&[], &[])),
            ("ListUnitsFiltered", None) => reply.build(&self.list(&check_count(body.deserialize()?)?, &[])),
            ("ListUnitsByPatterns", None) => {
                let (states, patterns) = body.deserialize()?;
                reply.build(&self.list(&check_count(states)?, &check_count(patterns)?))
            }
            ("ListUnitsByNames", None) => {
                let row = |name| objects::row(name, self.record(name).as_ref());
                reply.build(&check_count(body.deserialize()?)?.into_iter().map(row).collect::<Vec<_>>())
            }
            _ => {
                return Err(MethodError(
                    "DBus.Error.UnknownMethod",
                    format!("The agent does not support the method {member}."),
                ));
            }
        }?)
    }

    fn translate(
        &self,
        name: &str,
        property_list: PropertyList<'_>,
        has_no_aux_units: bool,
    ) -> Result<(StartRequest, Option<CallerHandoff>), Refusal> {
        if !has_no_aux_units {
            return Err(Refusal::invalid("aux", "further units are not supported; start each by itself"));
        }
        let mut draft = Draft::default();
        property_list.into_iter().try_for_each(|(name, value)| properties::apply(&mut draft, name, value))?;
        drop_ins::apply(&self.drop_ins, &self.grant.key(name)?.name.to_string(), &mut draft)?;
        let handoff = draft.terminal()?.map(|(path, numbers)| open_terminal(path, &numbers)).transpose();
        Ok((
            draft.finish(&self.grant, name)?,
            handoff.map_err(|error| Refusal::invalid("TTYPath", format!("{error:#}")))?,
        ))
    }

    /// Runs `work` as a job. The job's end is signalled even if its caller has disconnected.
    fn job(
        self: &Arc<Self>,
        unit: &str,
        work: impl Future<Output = &'static str> + Send + 'static,
    ) -> ObjectPath<'static> {
        let id = self.last_job.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
        let path = objects::path(format!("{}/job/{id}", objects::ROOT));
        let this = Arc::clone(self);
        let unit = unit.to_owned();
        let job = path.clone();
        tokio::spawn(async move {
            this.signal("JobNew", &(id, &job, &unit));
            let result = work.await;
            // Yields, so that the state change which ends the job is signalled before `JobRemoved`.
            tokio::task::yield_now().await;
            this.signal("JobRemoved", &(id, &job, &unit, result));
        });
        path
    }

    fn require(&self, name: &str) -> Result<TransientUnit, MethodError> {
        let unit = self.grant.key(name).ok().and_then(|key| requests::find_service(&self.supervisor, &key));
        unit.ok_or_else(|| MethodError("systemd1.NoSuchUnit", format!("Unit {name} not loaded.")))
    }

    fn record(&self, name: &str) -> Option<Record> {
        self.require(name).ok().map(|unit| unit.record())
    }

    fn list(&self, states: &[&str], patterns: &[&str]) -> Vec<objects::Row> {
        let patterns: Vec<WildMatch> = patterns.iter().map(|pattern| WildMatch::new(pattern)).collect();
        let is_wanted = |(name, _, load, active, sub, ..): &objects::Row| {
            (states.is_empty() || [load, active, sub].into_iter().any(|state| states.contains(state)))
                && (patterns.is_empty() || patterns.iter().any(|pattern| pattern.matches(name)))
        };
        self.units()
            .iter()
            .map(|unit| objects::row(&unit.key.name.to_string(), Some(unit)))
            .filter(is_wanted)
            .collect()
    }
}

fn check_count(names: Vec<&str>) -> Result<Vec<&str>, MethodError> {
    (names.len() <= MAX_NAMES)
        .then_some(names)
        .ok_or_else(|| MethodError("DBus.Error.LimitsExceeded", format!("Give at most {MAX_NAMES} names.")))
}

/// No job ever waits for another here, so both modes behave the same.
fn check_mode(mode: &str) -> Result<(), Refusal> {
    match mode {
        "fail" | "replace" => Ok(()),
        _ => Err(Refusal::invalid("mode", format!("{mode:?} is not supported; give fail or replace"))),
    }
}

/// The driver reads until the terminal has been opened and then closed by every process. So the terminal is opened
/// before anything can fail. `NOCTTY` keeps the daemon from getting SIGHUP when the driver closes its end.
fn open_terminal(path: &Path, numbers: &[u8]) -> anyhow::Result<CallerHandoff> {
    let flags = OFlags::WRONLY | OFlags::NOCTTY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let terminal =
        rustix::fs::open(path, flags, Mode::empty()).with_context(|| format!("cannot open {path:?}"))?;
    let (ours, theirs) = std::os::unix::net::UnixDatagram::pair()?;
    packets::send(ours, &numbers, &vec![terminal.as_fd(); numbers.len()])?;
    Ok(CallerHandoff::Stdio(theirs.into()))
}

impl From<zbus::Error> for MethodError {
    fn from(_: zbus::Error) -> Self {
        // zbus' own message may quote a secret.
        Self("DBus.Error.InvalidArgs", "The arguments do not fit the method's signature.".to_owned())
    }
}

impl From<Status> for MethodError {
    fn from(status: Status) -> Self {
        let name = match status.code() {
            Code::AlreadyExists => "systemd1.UnitExists",
            Code::InvalidArgument => "DBus.Error.InvalidArgs",
            Code::PermissionDenied => "DBus.Error.AccessDenied",
            Code::ResourceExhausted => "DBus.Error.LimitsExceeded",
            _ => "DBus.Error.Failed",
        };
        Self(name, status.message().to_owned())
    }
}
