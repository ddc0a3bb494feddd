//! The messages between the supervisor and the keeper.
//!
//! An order is one SEQPACKET message. Its first descriptor is a *channel*: a stream socket on which
//! the keeper's new child reads one line of work and writes lines of results. So the keeper never
//! waits for a child, and never holds a caller's data.
//!
//! If the supervisor did not start the keeper, its first orders are `Bequeath` and `Become`. After that, both are the
//! same version. So those two, the format of a reply and `keeper_argv` must never change. The rest may.

use crate::layout::RunDir;
use crate::linux::cgroup::Cgroup;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::ffi::OsStr;
use std::io::{BufRead, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

pub const MAX_ORDER_BYTES: usize = 2048;
/// The prefix of the keeper's error when it could not start a job at all.
pub const CANNOT_FORK: &str = "cannot fork a helper";

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Keep the FUSE connections across the `Become` that follows. A release that never sends this would not know of
    /// them, and their callers would wait for ever.
    Bequeath,
    /// Execute the second descriptor. That closes the channel and the connection.
    Become,
    /// Fork into the cgroup of the second descriptor. The work is a `Launch`, which may need a third descriptor.
    Spawn {
        run: String,
    },
    /// Fork a helper. Its work is a `Job`, after one byte that carries the job's lock and any descriptor that it needs.
    Helper,
    Ping,
    /// Keep copies of a run's FUSE descriptors. They wait on the socket that is the second descriptor.
    Keep {
        run: Cgroup,
        limit: Duration,
    },
    /// Replies whether the keeper has that run's descriptors.
    Keeps {
        run: Cgroup,
    },
    /// Close a run's descriptors. If there is a second descriptor, first send them to the stand-in at its other end.
    Release {
        run: Cgroup,
    },
}

pub type Reply<T> = Result<T, String>;

pub fn keeper_argv(dir: &RunDir) -> [&OsStr; 3] {
    ["mountwarden".as_ref(), "keeper".as_ref(), dir.path().as_os_str()]
}

/// Reads one line of work. The rest of the channel is the work's input.
pub fn read_work<T: DeserializeOwned>(channel: &mut impl BufRead) -> Result<T> {
    let mut line = String::new();
    channel.read_line(&mut line)?;
    serde_json::from_str(&line).context("the supervisor sent no work")
}

/// A supervisor that has gone needs no reply, so failure is ignored.
pub fn reply<T: Serialize>(mut channel: &UnixStream, result: Result<T>) {
    let reply: Reply<T> = result.map_err(|error| format!("{error:#}"));
    if let Ok(line) = serde_json::to_string(&reply) {
        let _ = channel.write_all((line + "\n").as_bytes());
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_order_that_crosses_versions_keeps_its_form() {
        assert_eq!(serde_json::to_string(&super::Order::Become).unwrap(), r#""Become""#);
        assert_eq!(serde_json::to_string(&super::Order::Bequeath).unwrap(), r#""Bequeath""#);
    }
}
