//! The stand-in's main thread: it takes requests and orders, and keeps the deadline. It never waits for a file system.

use super::connection::{Connection, KILL_CHECK_INTERVAL};
use super::nodes::{Fate, Nodes};
use super::old_mount::{OwnRequests, Pin};
use super::orders::{accept_order, acknowledge};
use super::pause::{Message, Pause};
use super::server::Server;
use super::wire::{Operation, Request};
use crate::protocol::stand_in::{Order, Work};
use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::stdio::stdin;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

pub struct Dispatcher {
    connection: Arc<Connection>,
    nodes: Arc<Nodes>,
    own_requests: Arc<OwnRequests>,
    server: Arc<Server>,
    pause: Sender<Message>,
    deadline: Instant,
}

impl Dispatcher {
    pub fn start(connection: Connection, pin: Pin, work: Work, paused_at: Instant) -> Result<Self> {
        let connection = Arc::new(connection);
        let nodes = Arc::new(Nodes::new(work.device, pin.is_writable()));
        let own_requests = Arc::new(OwnRequests::new());
        let server = Server::new(&connection, &nodes, work.ready_at, paused_at);
        let deadline = paused_at + work.limit;
        let (sender, messages) = mpsc::channel();
        let pause = Pause::new(&connection, &nodes, &server, work, paused_at);
        let (ending, own) = (Arc::clone(&connection), Arc::clone(&own_requests));
        std::thread::Builder::new().spawn(move || ending.exit(pause.run(pin, &own, &messages)))?;
        Ok(Self { connection, nodes, own_requests, server, pause: sender, deadline })
    }

    pub fn run(self) -> ! {
        self.connection.exit(self.serve())
    }

    fn serve(&self) -> Result<()> {
        let mut buffer = Vec::new();
        let mut checked_at = Instant::now();
        loop {
            let time_left =
                (!self.server.is_serving()).then(|| self.deadline.saturating_duration_since(Instant::now()));
            if time_left == Some(Duration::ZERO) {
                return Ok(());
            }
            let next_check = self.connection.has_unanswered().then_some(KILL_CHECK_INTERVAL);
            let timeout = time_left.into_iter().chain(next_check).min().map(TryInto::try_into).transpose()?;
            let mut inputs =
                [self.connection.as_fd(), stdin()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            retry_on_intr(|| poll(&mut inputs, timeout.as_ref()))?;
            let [has_request, has_order] = inputs.map(|input| !input.revents().is_empty());

            if has_request && let Some(request) = self.connection.read(&mut buffer)? {
                self.dispatch(request);
            }
            if has_order {
                match accept_order() {
                    Ok((Order::End, _)) => return Ok(()),
                    Ok((Order::Resume(successor), supervisor)) => {
                        _ = self.pause.send(Message::Resume(successor, supervisor))
                    }
                    Ok((Order::Begin(_), supervisor)) => acknowledge(&supervisor, Ok(())),
                    Err(_) => {}
                }
            }
            if checked_at.elapsed() >= KILL_CHECK_INTERVAL {
                self.connection.free_killed_callers();
                checked_at = Instant::now();
            }
        }
    }

    fn dispatch(&self, request: Request) {
        let is_serving = self.server.is_serving();
        let answer = match request.operation {
            Operation::Refused(error) => Err(error),
            Operation::Release { .. } => {
                self.connection.reply(request.unique, &Ok(Vec::new()));
                if is_serving {
                    self.server.enqueue(request);
                }
                return;
            }
            Operation::Write => {
                self.nodes.condemn(request.node, Fate::Broken);
                Err(Errno::IO)
            }
            _ if !is_serving && self.own_requests.include(&request) => {
                OwnRequests::answer(&request, &self.nodes)
            }
            Operation::Lock => Err(Errno::NOLCK),
            _ if !is_serving => return drop(self.pause.send(Message::Request(request))),
            Operation::Flush => self.nodes.answer_flush(request.node),
            _ => return self.server.enqueue(request),
        };
        self.connection.reply(request.unique, &answer);
    }
}
