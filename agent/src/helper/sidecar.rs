//! Mounts for an unprivileged daemon, and hands a sidecar its FUSE connection.
//!
//! A tenant controls the sidecar and the folder of its socket, so only a helper touches either.

use super::probe::top;
use crate::layout::{FUSE_SOCKET, FUSERMOUNT_NAMES, SIDECAR_PROGRAM};
use crate::linux::mount::PathFd;
use crate::linux::{fuse, host, packets};
use crate::protocol::fuse::{FuseReply, FuseRequest};
use crate::unit::{FuseOptions, MountId, Sidecar, User};
use anyhow::{Context, Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::Mode;
use rustix::io::retry_on_intr;
use rustix::net::{SocketFlags, accept_with};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

/// How often the socket is checked. kubelet may mount a tmpfs over the folder, and the pod may delete the socket.
const CHECK_INTERVAL: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };
const REQUEST_TIMEOUT: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };
/// Limits what a flood of bad requests costs the node.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
struct FileId {
    device: u64,
    inode: u64,
}

pub fn mount_fuse(target: &Path, device: impl AsFd, options: &str, user: Option<User>) -> Result<MountId> {
    let options = FuseOptions::parse_safe(options).map_err(|why| anyhow!(why))?;
    let directory = PathFd::open(target).with_context(|| format!("cannot open {target:?}"))?;
    ensure!(!directory.stat()?.is_mount_root, "{target:?} is a mount point already");
    let mount = fuse::new_shared_mount(device, &options, user)?;
    mount.attach(&directory)?;
    Ok(mount.stat()?.into())
}

#[derive(Serialize, Deserialize)]
pub enum SidecarMount {
    /// The given descriptor is the mount's connection.
    New(MountId),
    /// An earlier helper made the mount.
    Existing(MountId),
}

pub fn mount_for_sidecar(
    target: &Path,
    device: BorrowedFd<'_>,
    sidecar: &Sidecar,
    is_first: bool,
) -> Result<SidecarMount> {
    if let Some((mount, _)) = top(target)? {
        return Ok(SidecarMount::Existing(mount));
    }
    if is_first {
        install_client(&sidecar.folder)?;
    }
    mount_fuse(target, device, &sidecar.options, None).map(SidecarMount::New)
}

/// When `serve_socket` returns. At a mount request it hands the connection over, if it has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ServeUntil {
    /// At the sidecar's first mount request. Until then the helper keeps the client programs in the folder.
    FirstMount,
    /// When the sidecar asks to mount again, or to unmount.
    MountOrUnmount,
    /// When the sidecar asks to mount again.
    NextMount,
}

pub fn serve_socket(
    sidecar: &Sidecar,
    device: Option<BorrowedFd<'_>>,
    until: ServeUntil,
    supervisor: &UnixStream,
) -> Result<()> {
    let granted = FuseOptions::parse_safe(&sidecar.options).map_err(|why| anyhow!(why))?;
    let mut socket: Option<(OwnedFd, FileId)> = None;
    let mut installed_in = None;
    loop {
        // Installs again only if the folder was replaced, which a pod cannot do. Each copy is charged to the agent,
        // so a pod must not be able to cause more.
        let folder = file_id(&sidecar.folder, ".");
        let folder = if until == ServeUntil::FirstMount { folder } else { None };
        if std::mem::replace(&mut installed_in, folder) != folder {
            let _ = install_client(&sidecar.folder);
        }
        if socket.as_ref().is_none_or(|(_, known)| file_id(&sidecar.folder, FUSE_SOCKET) != Some(*known)) {
            socket = listen(&sidecar.folder).ok();
        }
        let mut waits = vec![PollFd::new(supervisor, PollFlags::RDHUP)];
        waits.extend(socket.as_ref().map(|(listener, _)| PollFd::new(listener, PollFlags::IN)));
        retry_on_intr(|| poll(&mut waits, Some(&CHECK_INTERVAL)))?;
        super::abandonment::ensure_wanted(supervisor)?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let Some(caller) = socket.as_ref().and_then(|(listener, _)| accept_with(listener, flags).ok()) else {
            continue;
        };
        // Hangs up without a reply: the client then retries, whereas a refusal is final.
        if retry_on_intr(|| poll(&mut [PollFd::new(&caller, PollFlags::IN)], Some(&REQUEST_TIMEOUT)))? == 0 {
            continue;
        }

        // The request's mount point is inside the pod, and is ignored.
        let wants_mount =
            packets::read_request(&caller).map_err(|error| format!("{error:#}")).and_then(|request| {
                match request {
                    FuseRequest::Mount { options, .. } => {
                        granted.check_covers(&FuseOptions::parse_safe(&options)?).map(|()| true)
                    }
                    FuseRequest::Unmount { .. } => Ok(false),
                }
            });
        let (reply, passed, is_last) = match (wants_mount, device) {
            (Ok(true), Some(device)) => (FuseReply::Done, vec![device], true),
            (Ok(true), None) => (FuseReply::AskAgain, vec![], true),
            (Ok(false), _) => (FuseReply::Done, vec![], until == ServeUntil::MountOrUnmount),
            (Err(why), _) => (FuseReply::Refused(packets::shortened(why)), vec![], false),
        };
        if packets::send(&caller, &reply, &passed).is_ok() && is_last {
            return Ok(());
        }
        std::thread::sleep(PAUSE_AFTER_REFUSAL);
    }
}

/// Runs `work` with the folder as the working directory, which also keeps the socket's path short.
fn in_folder<T>(folder: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    PathFd::open(folder)
        .and_then(rustix::process::fchdir)
        .with_context(|| format!("cannot open {folder:?}"))?;
    let umask = rustix::process::umask(Mode::empty());
    let result = work();
    rustix::process::umask(umask);
    crate::linux::namespace::work_from_proc().and(result)
}

/// Puts the programs in the folder, so that the sidecar's image needs none of ours. No link is followed.
fn install_client(folder: &Path) -> Result<()> {
    in_folder(folder, || {
        if fs::symlink_metadata(SIDECAR_PROGRAM).is_err() {
            // Nothing listens yet. The socket file tells the programs where to connect.
            packets::listen(FUSE_SOCKET.as_ref())?;
            let temporary = ".mountwarden.draft";
            let _ = fs::remove_file(temporary);
            let mut copy = File::options().write(true).create_new(true).mode(0o755).open(temporary)?;
            std::io::copy(&mut File::open(host::OWN_BINARY)?, &mut copy)?;
            drop(copy);
            fs::rename(temporary, SIDECAR_PROGRAM)?;
        }
        FUSERMOUNT_NAMES.iter().for_each(|name| _ = std::os::unix::fs::symlink(SIDECAR_PROGRAM, name));
        Ok(())
    })
    .with_context(|| format!("cannot put the sidecar's programs in {folder:?}"))
}

fn listen(folder: &Path) -> Result<(OwnedFd, FileId)> {
    let listener = in_folder(folder, || packets::listen(FUSE_SOCKET.as_ref()))?;
    Ok((listener, file_id(folder, FUSE_SOCKET).context("the socket has gone")?))
}

fn file_id(folder: &Path, name: &str) -> Option<FileId> {
    in_folder(folder, || Ok(fs::symlink_metadata(name)?))
        .ok()
        .map(|found| FileId { device: found.dev(), inode: found.ino() })
}
