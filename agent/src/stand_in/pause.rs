//! The pause: this thread learns what was open, holds requests until there is a new mount, and reports the outcome.

use super::connection::Connection;
use super::nodes::{Fate, Nodes};
use super::old_mount::{OldMount, OwnRequests, Pin};
use super::orders::acknowledge;
use super::server::Server;
use super::wire::{Operation, Request};
use crate::linux::open_files::{self, OpenFile};
use crate::linux::{file_locks, files, process};
use crate::protocol::stand_in::{NAME, Successor, Work};
use crate::unit::PauseReport;
use anyhow::{Result, ensure};
use rustix::fs::FileType;
use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

/// Files that are not checked in this time count as kept. Each is checked in any case before it is read.
const CHECK_TIME: Duration = Duration::from_secs(1);

pub enum Message {
    Request(Request),
    /// With the supervisor's connection.
    Resume(Successor, OwnedFd),
}

#[derive(Clone)]
pub struct Pause {
    connection: Arc<Connection>,
    nodes: Arc<Nodes>,
    server: Arc<Server>,
    work: Arc<Work>,
    began: Instant,
}

impl Pause {
    pub fn new(
        connection: &Arc<Connection>,
        nodes: &Arc<Nodes>,
        server: &Arc<Server>,
        work: Work,
        began: Instant,
    ) -> Self {
        Self {
            connection: Arc::clone(connection),
            nodes: Arc::clone(nodes),
            server: Arc::clone(server),
            work: Arc::new(work),
            began,
        }
    }

    pub fn run(self, pin: Pin, own_requests: &OwnRequests, messages: &Receiver<Message>) -> Result<()> {
        let mut old = OldMount::open(pin, &self.nodes, own_requests)?;
        let open_files = open_files::on_device(self.work.device)?;
        old.learn_all(&open_files);
        let descriptors = Vec::from_iter(open_files.iter().filter_map(OpenFile::fdinfo));
        let files = self.regular_files(open_files);
        // If the stand-in is not resumed, the supervisor counts all of these as broken.
        self.write_report(&files, Duration::ZERO);
        // The kernel's list may skip a lock, but only it has those that are awaited, or kept by a mapping.
        let mut locks = file_locks::on_device(self.work.device)?;
        locks.extend(
            descriptors.iter().flat_map(|fdinfo| file_locks::of_descriptor(fdinfo, self.work.device)),
        );
        let honoured = self.nodes.honour(&locks);
        files.iter().filter(|_| !locks.is_empty()).for_each(|id| old.poison(*id));
        honoured?;
        let hides_locks = self.nodes.is_writable() && old.daemon_keeps_locks(&files);
        ensure!(!hides_locks, "the daemon keeps its own locks, so their holders are unknown");

        let mut held = Vec::new();
        let (successor, supervisor) = loop {
            match messages.recv()? {
                Message::Request(request) => held.extend(self.hold(&mut old, request)),
                Message::Resume(successor, supervisor) => break (successor, supervisor),
            }
        };
        self.nodes.honour(&locks)?;
        drop(old);
        nix::unistd::setfsgid(nix::unistd::getegid());
        self.server.resume(&successor)?;
        held.into_iter().for_each(|request| self.server.enqueue(request));
        self.report(supervisor, Some((files, self.began.elapsed())))?;

        let mut mount = successor.mount;
        loop {
            match messages.recv()? {
                Message::Request(request) => self.server.enqueue(request),
                // A new supervisor repeats the order.
                Message::Resume(successor, supervisor) if successor.mount == mount => {
                    acknowledge(&supervisor, Ok(()))
                }
                // The new daemon has crashed in its turn.
                Message::Resume(successor, supervisor) => match self.server.resume(&successor) {
                    Ok(()) => {
                        mount = successor.mount;
                        self.report(supervisor, None)?;
                    }
                    Err(error) => acknowledge(&supervisor, Err(&error)),
                },
            }
        }
    }

    /// A close is answered at once, because a killed process waits for that.
    fn hold(&self, old: &mut OldMount<'_>, request: Request) -> Option<Request> {
        old.guess(request.node);
        if request.operation != Operation::Flush {
            return Some(request);
        }
        if old.has_writer(request.node) == Some(true) {
            self.nodes.condemn(request.node, Fate::Broken);
        }
        self.connection.reply(request.unique, &self.nodes.answer_flush(request.node));
        None
    }

    /// Leaves out the files of an earlier stand-in, which counts them by itself.
    fn regular_files(&self, mut open: Vec<OpenFile>) -> BTreeSet<u64> {
        let pids = BTreeSet::from_iter(open.iter().map(|file| file.pid));
        let stand_ins =
            Vec::from_iter(pids.into_iter().filter(|pid| process::name(*pid).as_deref() == Some(NAME)));
        open.retain(|file| !stand_ins.contains(&file.pid));
        let is_regular =
            |id: &u64| self.nodes.get(*id).is_none_or(|node| node.kind() == FileType::RegularFile);
        open.iter().map(|file| file.handle.node()).filter(is_regular).collect()
    }

    /// Checks the files against the new mount, in a thread, since that may hang. `first` has the files and the length
    /// of the stand-in's own pause. After a later one, it counts the files that are still open and were kept so far.
    fn report(&self, supervisor: OwnedFd, first: Option<(BTreeSet<u64>, Duration)>) -> Result<()> {
        let (files, length) = first.clone().unwrap_or_default();
        self.write_report(&files, length);
        acknowledge(&supervisor, Ok(()));
        let pause = self.clone();
        let check = move || {
            let files = first.map(|(files, _)| files).unwrap_or_else(|| {
                let mut open =
                    pause.regular_files(open_files::on_device(pause.work.device).unwrap_or_default());
                open.retain(|id| pause.nodes.kept(*id).is_ok());
                open
            });
            let began = Instant::now();
            files.iter().take_while(|_| began.elapsed() < CHECK_TIME).for_each(|id| pause.server.check(*id));
            pause.write_report(&files, length);
            acknowledge(&supervisor, Ok(()));
        };
        Ok(std::thread::Builder::new().spawn(check).map(drop)?)
    }

    /// The length is zero until the stand-in is resumed. Callers must be served even if there is no room for the report.
    fn write_report(&self, files: &BTreeSet<u64>, length: Duration) {
        let count = |is_kept| files.iter().filter(|id| self.nodes.kept(**id).is_ok() == is_kept).count();
        let [kept, broken] = [true, false].map(|is_kept| count(is_kept).try_into().unwrap_or(u32::MAX));
        let report = PauseReport { length, kept, broken, ..PauseReport::default() };
        let _ = files::replace(&self.work.report, &serde_json::to_vec(&report).unwrap_or_default());
    }
}
