//! Finds out whether a mount is there, and whether its daemon answers.
//!
//! `stat` is answered from a cache, and `statfs` by path succeeds on the bare directory. So a probe
//! opens the target, asks `fstatfs`, and then checks that the same mount is still in place.

use crate::linux::mount::{Facts, Place};
use crate::linux::{fuse, mount_table};
use crate::unit::MountId;
use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Gid, Uid, fstatfs};
use rustix::io::{Errno, retry_on_intr};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};
use std::os::unix::net::UnixStream;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Presence {
    /// It is what the target shows.
    OnTop,
    /// It is mounted, but under someone else's mount.
    Hidden,
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    Alive,
    Dead,
    Hidden,
    Gone,
}

impl From<Facts> for MountId {
    fn from(facts: Facts) -> Self {
        Self { id: facts.mount_id, device: facts.device, unique: facts.unique_mount_id }
    }
}

/// The mount that the target shows, if it is a mount point.
pub fn top(target: &Path) -> Result<Option<(MountId, Place)>> {
    let place = match Place::open(target) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NOTCONN) => return Ok(None),
        opened => opened.with_context(|| format!("cannot open {target:?}"))?,
    };
    let facts = place.facts()?;
    Ok(facts.is_mount_root.then(|| (facts.into(), place)))
}

/// Also returns the mount itself if it is on top.
pub fn locate(target: &Path, mount: MountId) -> Result<(Presence, Option<Place>)> {
    Ok(match top(target)? {
        Some((found, place)) if found == mount => (Presence::OnTop, Some(place)),
        // Its ID has been given to another.
        Some((found, _)) if found.id == mount.id => (Presence::Gone, None),
        _ => {
            let listed = mount_table::find(mount.id)?
                .is_some_and(|entry| entry.device == mount.device && entry.point == target);
            (if listed { Presence::Hidden } else { Presence::Gone }, None)
        }
    })
}

pub fn probe(target: &Path, mount: MountId) -> Result<Answer> {
    let alive = match locate(target, mount)? {
        (_, Some(place)) => ask(&place, mount)? != Heard::Nobody,
        (Presence::Hidden, None) => return Ok(Answer::Hidden),
        (_, None) => return Ok(Answer::Gone),
    };
    Ok(match locate(target, mount)?.0 {
        Presence::OnTop if alive => Answer::Alive,
        Presence::OnTop => Answer::Dead,
        Presence::Hidden => Answer::Hidden,
        Presence::Gone => Answer::Gone,
    })
}

/// Waits for as long as the supervisor listens.
pub fn await_mount(target: &Path, supervisor: &UnixStream) -> Result<(MountId, Answer)> {
    let table = std::fs::File::open(mount_table::OWN)?;
    loop {
        if let Some((mount, place)) = top(target)? {
            let heard = ask(&place, mount)?;
            drop(place);
            // A daemon that gives up, as s3fs does on a wrong key, may have unmounted by now.
            if heard != Heard::Kernel && locate(target, mount)?.0 == Presence::OnTop {
                return Ok((mount, if heard == Heard::Daemon { Answer::Alive } else { Answer::Dead }));
            }
        }
        let mut waits = [PollFd::new(&table, PollFlags::PRI), PollFd::new(supervisor, PollFlags::RDHUP)];
        retry_on_intr(|| poll(&mut waits, None))?;
        ensure!(waits[1].revents().is_empty(), "the supervisor stopped waiting");
    }
}

/// Who answered a `statfs`.
#[derive(PartialEq, Eq)]
enum Heard {
    Daemon,
    /// The file system is not FUSE.
    Kernel,
    Nobody,
}

fn ask(place: &Place, mount: MountId) -> Result<Heard> {
    let mut result = fstatfs(place);
    // Without `allow_other`, the kernel gives others than the mount's user zeros, and asks no daemon.
    if result.is_ok_and(|found| found.f_bsize == 0 && found.f_namelen == 0) {
        result = as_user_of(mount, || fstatfs(place))?;
    }
    Ok(match result {
        Ok(found) if u32::try_from(found.f_type) != Ok(fuse::MAGIC) => Heard::Kernel,
        Err(Errno::NOTCONN | Errno::CONNABORTED | Errno::CONNREFUSED) => Heard::Nobody,
        // An error of the daemon's own choosing is an answer too.
        Ok(_) | Err(_) => Heard::Daemon,
    })
}

/// FUSE compares the real, effective and saved IDs, so only capabilities can keep the way back open.
fn as_user_of<T>(mount: MountId, work: impl FnOnce() -> T) -> Result<T> {
    let entry = mount_table::find(mount.id)?;
    let id = |name| entry.as_ref().and_then(|entry| entry.super_option(name)?.parse().ok()).unwrap_or(0);
    let switch = |user: Uid, group: Gid| {
        set_thread_res_gid(group, group, group).and_then(|()| set_thread_res_uid(user, user, user))
    };
    rustix::thread::set_capabilities_secure_bits(rustix::thread::CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    switch(Uid::from_raw(id("user_id")), Gid::from_raw(id("group_id")))
        .context("cannot become the mount's user")?;
    let result = work();
    switch(Uid::ROOT, Gid::ROOT)?;
    Ok(result)
}
