//! The stand-in's end of its socket, which is its standard input.

use crate::linux::packets;
use crate::protocol::keeper::Reply;
use crate::protocol::stand_in::Order;
use anyhow::{Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::{SocketFlags, accept_with};
use rustix::stdio::stdin;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

/// A supervisor sends its order as soon as it has connected.
const ORDER_TIMEOUT: Duration = Duration::from_secs(5);

pub fn await_input(socket: impl AsFd, timeout: Duration) -> Result<()> {
    let timeout = timeout.try_into()?;
    ensure!(
        retry_on_intr(|| poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&timeout)))? > 0,
        "no order came"
    );
    Ok(())
}

pub fn accept_order() -> Result<(Order, OwnedFd)> {
    let supervisor = accept_with(stdin(), SocketFlags::CLOEXEC)?;
    await_input(&supervisor, ORDER_TIMEOUT)?;
    Ok((packets::read_request(&supervisor)?, supervisor))
}

/// A supervisor that has gone needs no reply, so failure is ignored.
pub fn acknowledge(supervisor: &OwnedFd, result: Result<(), &anyhow::Error>) {
    let reply: Reply<()> = result.map_err(|error| packets::shortened(format!("{error:#}")));
    let _ = packets::send(supervisor, &reply, &[]);
}
