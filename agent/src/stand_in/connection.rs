//! The dead daemon's FUSE connection, and the requests on it that have no reply yet.

use super::wire::{self, Answer, Operation, Request};
use crate::linux::process::Status;
use crate::linux::{files, fuse, sys};
use crate::protocol::stand_in::Work;
use crate::sync::lock;
use anyhow::{Context, Result, ensure};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::{Errno, IoSlice};
use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// The kernel refuses a buffer that could not hold the largest write which the daemon allowed. Untouched pages are free.
const BUFFER_BYTES: std::ops::RangeInclusive<usize> = (1 << 20) + 8192..=1 << 30;
pub const KILL_CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub struct Connection {
    device: File,
    control: fuse::Connection,
    problem_file: PathBuf,
    /// The caller of each request, and when the request came.
    unanswered: Mutex<HashMap<u64, (u32, Instant)>>,
}

impl Connection {
    /// The mount must be pinned.
    pub fn take_over(descriptors: Vec<OwnedFd>, work: &Work) -> Result<Self> {
        let own = fuse::open_device()?;
        let is_attached = |descriptor: &OwnedFd| sys::clone_fuse_device(&own, descriptor.as_fd()).is_ok();
        ensure!(descriptors.iter().any(is_attached), "the connection has ended");
        fcntl_setfl(&own, OFlags::NONBLOCK)?;
        fuse::resend(&own);
        // A kernel that cannot resend now fails the requests that the daemon had read. They would otherwise hang.
        drop(descriptors);
        Ok(Self {
            device: own,
            control: fuse::Connection::open(work.device)?,
            problem_file: work.problem.clone(),
            unanswered: Mutex::default(),
        })
    }

    /// `None` if no request needs a reply. Exits if the kernel has ended the connection.
    pub fn read(&self, buffer: &mut Vec<u8>) -> Result<Option<Request>> {
        let length = match rustix::io::read(&self.device, &mut buffer[..]) {
            Err(Errno::NODEV | Errno::CONNABORTED) => self.exit(Ok(())),
            Err(Errno::AGAIN | Errno::INTR | Errno::NOENT) => return Ok(None),
            Err(Errno::INVAL) if buffer.len() < *BUFFER_BYTES.end() => {
                *buffer = vec![0; *BUFFER_BYTES.start().max(&(buffer.len() * 2))];
                return Ok(None);
            }
            read => read.context("cannot read the connection")?,
        };
        let request =
            Request::parse(&buffer[..length]).filter(|request| request.operation != Operation::Notice);
        Ok(request.inspect(|request| {
            _ = lock(&self.unanswered).insert(request.unique, (request.pid, Instant::now()))
        }))
    }

    /// Only the first reply to a request counts.
    pub fn reply(&self, unique: u64, answer: &Answer) {
        if lock(&self.unanswered).remove(&unique).is_some() {
            let header = wire::reply_header(unique, answer);
            // If the kernel refuses a reply, it fails the request by itself.
            let _ = rustix::io::writev(
                &self.device,
                &[IoSlice::new(&header), IoSlice::new(answer.as_deref().unwrap_or(&[]))],
            );
        }
    }

    pub fn has_unanswered(&self) -> bool {
        !lock(&self.unanswered).is_empty()
    }

    /// A caller cannot die before its reply. FUSE's own interrupts are no help: they also come for harmless signals,
    /// and only for the first.
    pub fn free_killed_callers(&self) {
        let mut slow: Vec<_> =
            lock(&self.unanswered).iter().map(|(unique, asked)| (*unique, *asked)).collect();
        slow.retain(|(_, (pid, since))| {
            since.elapsed() >= KILL_CHECK_INTERVAL && Status::of(*pid).is_killed()
        });
        slow.into_iter().for_each(|(unique, _)| self.reply(unique, &Err(Errno::INTR)));
    }

    /// Any thread may call this. It fails every caller first, because a thread that waits for the new mount delays the
    /// closing of the device.
    pub fn exit(&self, result: Result<()>) -> ! {
        // The abort makes the main thread exit too, with a result of its own.
        static FIRST: Mutex<()> = Mutex::new(());
        let _first = lock(&FIRST);
        if let Err(error) = &result {
            let _ = files::replace(&self.problem_file, format!("{error:#}").as_bytes());
        }
        let _ = self.control.abort();
        std::process::exit(result.is_err().into())
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }
}
