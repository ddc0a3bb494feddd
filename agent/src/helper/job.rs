//! What every job states: its result type, its lock, and how a helper runs it.

use super::abandonment::killably;
use super::lock::LockClass;
use crate::linux::files;
use anyhow::{Context, Result};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use std::io::{BufReader, Read};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;

pub trait Job {
    type Output: Serialize + DeserializeOwned;
    const LOCK: LockClass;
    /// Whether the helper may be killed at any point. Other jobs change state that the next job relies on.
    const IS_KILLABLE: bool = matches!(Self::LOCK, LockClass::Resolve | LockClass::Survey);
    /// Whether a tenant chooses how much the helper reads. If memory runs out, it is killed before any daemon.
    const READS_TENANT_INPUT: bool = matches!(Self::LOCK, LockClass::Survey | LockClass::Files);
    /// Whether the job only asks about mounts, and leaves its process fit for another such job.
    const IS_PROBE: bool = matches!(Self::LOCK, LockClass::Probe);

    fn run(self, io: JobIo<'_>) -> Result<Self::Output>;
}

/// A helper's channel to the supervisor, and the descriptor that came with its job.
pub struct JobIo<'a> {
    channel: BufReader<&'a UnixStream>,
    passed: Option<BorrowedFd<'a>>,
}

impl<'a> JobIo<'a> {
    pub fn new(channel: BufReader<&'a UnixStream>, passed: Option<BorrowedFd<'a>>) -> Self {
        Self { channel, passed }
    }

    pub fn supervisor(&self) -> &'a UnixStream {
        self.channel.get_ref()
    }

    pub fn optional_descriptor(&self) -> Option<BorrowedFd<'a>> {
        self.passed
    }

    pub fn descriptor(&self) -> Result<BorrowedFd<'a>> {
        self.passed.context("the job came without its descriptor")
    }

    /// The bytes that the supervisor sends after the job.
    pub fn into_input(self) -> impl Read {
        self.channel
    }
}

pub fn execute<J: Job>(job: J, io: JobIo<'_>) -> Result<Value> {
    if J::READS_TENANT_INPUT {
        files::set("/proc/self/oom_score_adj", "1000")?;
    }
    let output = if J::IS_KILLABLE { killably(io.supervisor(), || job.run(io)) } else { job.run(io) };
    Ok(serde_json::to_value(output?)?)
}
