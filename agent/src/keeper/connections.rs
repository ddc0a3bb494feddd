//! The keeper's copies of daemons' FUSE descriptors. While a copy is open, a crash makes callers wait and not fail.
//!
//! The keeper never polls a copy, because every request on the mount would then wake it. A stand-in takes the copies
//! over soon after a crash. If no supervisor starts one, the keeper closes them at the deadline.

use super::exits::since_boot;
use crate::linux::cgroup::Cgroup;
use crate::linux::{fuse, packets, sys};
use crate::protocol::stand_in::Handover;
use anyhow::{Context, Result};
use rustix::io::{FdFlags, fcntl_setfd};
use serde::{Deserialize, Serialize};
use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

/// Each connection that crosses an `execve` is a variable with this prefix and a `Bequest` as its value.
const VARIABLE: &str = "MOUNTWARDEN_CONNECTION_";
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Connections {
    kept: Vec<(Terms, Vec<OwnedFd>)>,
    checked_at: Duration,
}

/// Times are since the boot.
#[derive(Clone, Serialize, Deserialize)]
struct Terms {
    run: Cgroup,
    limit: Duration,
    paused_at: Option<Duration>,
}

/// A newer keeper must be able to read an older keeper's.
type Bequest = (Terms, Vec<RawFd>);

impl Connections {
    /// Takes what `bequeath` left. Call this before opening any descriptor.
    pub fn inherit() -> Self {
        let values = std::env::vars().filter(|(name, _)| name.starts_with(VARIABLE));
        let inherit = |(terms, numbers): Bequest| {
            (
                terms,
                numbers.into_iter().filter_map(|number| sys::bequeathed_descriptor(number).ok()).collect(),
            )
        };
        let kept = values.filter_map(|(_, value)| serde_json::from_str(&value).ok()).map(inherit).collect();
        Self { kept, ..Self::default() }
    }

    /// Leaves the descriptors open across an `execve`, and returns the environment that describes them.
    pub fn bequeath(&self) -> Result<Vec<CString>> {
        let mut environment = Vec::new();
        for (index, (terms, descriptors)) in self.kept.iter().enumerate() {
            descriptors.iter().try_for_each(|descriptor| fcntl_setfd(descriptor, FdFlags::empty()))?;
            let bequest: Bequest = (terms.clone(), descriptors.iter().map(AsRawFd::as_raw_fd).collect());
            environment
                .push(CString::new(format!("{VARIABLE}{index}={}", serde_json::to_string(&bequest)?))?);
        }
        Ok(environment)
    }

    /// `socket` has one message, which carries the descriptors.
    pub fn keep(&mut self, run: Cgroup, limit: Duration, socket: &OwnedFd) -> Result<()> {
        let ((), descriptors) = packets::receive(socket)?.context("the descriptors did not come")?;
        if !descriptors.is_empty() && !self.keeps(&run) {
            self.kept.push((Terms { run, limit, paused_at: None }, descriptors));
        }
        Ok(())
    }

    pub fn keeps(&self, run: &Cgroup) -> bool {
        self.kept.iter().any(|(terms, _)| terms.run == *run)
    }

    pub fn release(&mut self, run: &Cgroup, stand_in: Option<OwnedFd>) -> Result<()> {
        let kept = self.kept.extract_if(.., |(terms, _)| terms.run == *run).next();
        let Some(stand_in) = stand_in else { return Ok(()) };
        let (terms, descriptors) = kept.context("the keeper has no copy of the connection")?;
        let paused_for = terms.paused_at.map_or(Duration::ZERO, |time| since_boot().saturating_sub(time));
        packets::send(
            stand_in,
            &Handover { paused_for },
            &Vec::from_iter(descriptors.iter().map(AsFd::as_fd)),
        )
    }

    pub fn release_all(&mut self) {
        self.kept.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.kept.is_empty()
    }

    /// Begins the pause of each `suspect` run whose processes have closed the connection.
    pub fn check(&mut self, is_suspect: impl Fn(&Cgroup) -> bool) {
        for (terms, descriptors) in &mut self.kept {
            if terms.paused_at.is_none()
                && is_suspect(&terms.run)
                && matches!(terms.run.has_fuse_open(), Ok(false))
            {
                terms.paused_at = Some(since_boot());
                // A caller whose request the daemon had read cannot be killed before this.
                descriptors.iter().take(1).for_each(fuse::resend);
            }
        }
    }

    /// Closes the connections whose pause is over, and returns how long to wait before the next call. Without a
    /// supervisor it also looks for crashes, since a daemon need not be the keeper's child.
    pub fn expire(&mut self, has_supervisor: bool) -> Option<Duration> {
        let now = since_boot();
        let looks = !has_supervisor && !self.is_empty();
        if looks && now >= self.checked_at + CHECK_INTERVAL {
            self.checked_at = now;
            self.check(|_| true);
        }
        let time_left = |terms: &Terms| Some((terms.paused_at? + terms.limit).saturating_sub(now));
        self.kept.retain(|(terms, _)| time_left(terms) != Some(Duration::ZERO));
        self.kept
            .iter()
            .filter_map(|(terms, _)| time_left(terms))
            .chain(looks.then_some(CHECK_INTERVAL))
            .min()
    }
}
