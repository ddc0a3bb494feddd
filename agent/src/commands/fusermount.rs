//! `fusermount` and `fusermount3`, for daemons whose FUSE library runs one.
//!
//! It mounts with the caller's own privileges, or else asks the agent to mount. It passes the FUSE connection back
//! over the socket that `_FUSE_COMMFD` names. It reads no other variable, because go-fuse passes none.

use super::sidecar;
use crate::linux::{descriptors, fuse, sys};
use crate::protocol::fuse::FuseRequest;
use crate::unit::FuseOptions;
use anyhow::{Context, Result, anyhow, bail};
use clap::Parser;
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, mount, unmount};
use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// Mounts or unmounts a FUSE file system
#[derive(Debug, Parser)]
#[command(name = "fusermount3", version = concat!("version: 3 (mountwarden ", env!("CARGO_PKG_VERSION"), ")"), args_override_self = true)]
struct Arguments {
    /// Mount options, separated by commas
    #[arg(short, long, allow_hyphen_values = true)]
    options: Vec<String>,
    /// Unmount
    #[arg(short, long)]
    unmount: bool,
    /// Unmount even if it is busy
    #[arg(short = 'z', long)]
    lazy: bool,
    /// Print no error
    #[arg(short, long)]
    quiet: bool,
    /// The caller has mounted by itself, and wants the mount removed when it dies
    #[arg(long)]
    auto_unmount: bool,
    /// The socket on which the connection is passed back
    #[arg(long, env = "_FUSE_COMMFD")]
    comm_fd: Option<i32>,
    mountpoint: PathBuf,
}

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let Err(error) = run(&arguments) else { return ExitCode::SUCCESS };
    if !arguments.quiet {
        super::print_error(&format!("fusermount3: {error:#}"));
    }
    ExitCode::FAILURE
}

/// `auto_unmount` is accepted and ignored, because the agent removes a dead mount itself. Until then the dead mount
/// must stay, to keep writes off the bare directory and to allow the repair of consumers.
fn run(arguments: &Arguments) -> Result<()> {
    // Strips a trailing slash, which would make the kernel ask a dead mount whether it is a directory.
    let mountpoint: PathBuf = arguments.mountpoint.components().collect();
    let may_mount = caps::has_cap(None, caps::CapSet::Effective, caps::Capability::CAP_SYS_ADMIN)?;
    let uses_agent = !may_mount && sidecar::has_agent();
    if arguments.unmount && uses_agent {
        return sidecar::ask(&FuseRequest::Unmount { mountpoint: std::path::absolute(mountpoint)? })
            .map(drop);
    }
    if arguments.unmount {
        return unmount_fuse(&mountpoint, arguments.lazy);
    }
    if arguments.auto_unmount {
        return Ok(());
    }
    let socket =
        arguments.comm_fd.context("_FUSE_COMMFD is not set; a FUSE library runs this program, not a user")?;
    let socket = sys::inherited_descriptor(socket).context("_FUSE_COMMFD names no open descriptor")?;
    let options = arguments.options.join(",");
    if !uses_agent {
        return mount_fuse(&mountpoint, FuseOptions::parse(&options).map_err(|why| anyhow!(why))?, &socket);
    }
    let device = sidecar::ask(&FuseRequest::Mount { mountpoint: std::path::absolute(mountpoint)?, options })?;
    pass_back(&socket, device.context("the agent sent no connection")?)
}

fn pass_back(socket: &OwnedFd, device: impl AsFd) -> Result<()> {
    descriptors::send(socket, &[0], &[device.as_fd()]).context("cannot pass the connection back")
}

fn mount_fuse(mountpoint: &Path, mut options: FuseOptions, socket: &OwnedFd) -> Result<()> {
    let root_mode =
        std::fs::metadata(mountpoint).with_context(|| format!("cannot mount on {mountpoint:?}"))?.mode()
            & libc::S_IFMT;
    let device = fuse::open_device()?;
    let (user, group) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
    options
        .data
        .push(format!("fd={},rootmode={root_mode:o},user_id={user},group_id={group}", device.as_raw_fd()));
    let data = options.data.join(",");
    let kind = options.subtype.as_ref().map_or("fuse".to_owned(), |subtype| format!("fuse.{subtype}"));
    let source = options.source.or(options.subtype).unwrap_or_else(|| fuse::DEVICE.to_owned());
    match mount(&source, mountpoint, &kind, options.flags, &*CString::new(data.clone())?) {
        Err(Errno::PERM) => {
            bail!("cannot mount on {mountpoint:?} without CAP_SYS_ADMIN; let the daemon keep it")
        }
        mounted => {
            mounted.with_context(|| format!("cannot mount on {mountpoint:?} with the options {data:?}"))?
        }
    }
    pass_back(socket, device).inspect_err(|_| _ = unmount(mountpoint, UnmountFlags::DETACH))
}

fn unmount_fuse(mountpoint: &Path, lazy: bool) -> Result<()> {
    let failure = || format!("failed to unmount {mountpoint:?}");
    let stat = crate::linux::mount::PathFd::follow(mountpoint).with_context(failure)?.stat()?;
    // A daemon that cleans up after the agent has unmounted must not remove whatever is there now.
    if !stat.is_mount_root
        || !crate::linux::mount_table::find(stat.mount_id)?.is_some_and(|entry| entry.is_fuse())
    {
        bail!("{}: it is not a FUSE mount (Invalid argument)", failure());
    }
    unmount(mountpoint, if lazy { UnmountFlags::DETACH } else { UnmountFlags::empty() }).with_context(failure)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_librarys_command_line_is_understood() {
        let parse = |line: &str| Arguments::try_parse_from(line.split(' ')).unwrap();
        for line in
            ["fusermount3 -o rw,nosuid -- /t", "fusermount3 /t -o rw,nosuid", "fusermount -orw,nosuid /t"]
        {
            let arguments = parse(line);
            assert_eq!(
                (arguments.options, arguments.mountpoint),
                (vec!["rw,nosuid".to_owned()], "/t".into())
            );
        }
        for line in ["f -u -q -z -- /t", "f -uz /t", "f --unmount --quiet --lazy -- /t"] {
            assert!(parse(line).unmount && parse(line).lazy);
        }
    }
}
