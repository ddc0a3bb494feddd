//! A FUSE daemon that misbehaves on request. It serves a folder, which stands in for a remote store.
//!
//! Flags choose how the daemon starts and exits. To trigger a fault while it runs, look up a name that begins with `!`
//! in the mount's root. See `faults`.

mod faults;
mod files;

use clap::Parser;
use nix::sys::signal::{SigSet, Signal};
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
use rustix::io::{FdFlags, IoSliceMut, fcntl_setfd};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use std::error::Error;
use std::ffi::CString;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

#[derive(Parser)]
struct Flags {
    target: PathBuf,
    store: PathBuf,
    /// Start slowly: mount only once this file exists.
    #[arg(long)]
    mount_after: Option<PathBuf>,
    /// Fail to start for as long as this file exists.
    #[arg(long)]
    fail_while: Option<PathBuf>,
    /// Mount, and never read a request.
    #[arg(long)]
    never_answer: bool,
    /// Go on in a child, and exit 0.
    #[arg(long)]
    fork: bool,
    /// Mount as go-fuse does: through the `fusermount3` on PATH, with no other variable.
    #[arg(long)]
    fusermount: bool,
    /// Mount for this user alone, and become it.
    #[arg(long)]
    user: Option<u32>,
    /// Upload late: keep new files in this folder, and move them to the store after the unmount.
    #[arg(long)]
    cache: Option<PathBuf>,
    /// After the unmount, wait until this file exists.
    #[arg(long)]
    leave_after: Option<PathBuf>,
    /// After the unmount, take this long to leave.
    #[arg(long, default_value = "0")]
    linger_ms: u64,
    /// After the unmount, leave with an error.
    #[arg(long)]
    fail_at_end: bool,
    #[arg(long)]
    ignore_sigterm: bool,
    /// Start a child that holds the connection open and does nothing.
    #[arg(long)]
    share_connection: bool,
    /// Serve on several threads, each with a descriptor of its own.
    #[arg(long)]
    clone_fd: bool,
    /// Log a line at every request.
    #[arg(long)]
    chatty: bool,
    /// Mount without the `nosuid,nodev` that FUSE libraries add.
    #[arg(long)]
    suid_and_dev: bool,
    /// Do nothing.
    #[arg(long)]
    idle: bool,
}

fn main() -> ExitCode {
    match run(&Flags::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log(&format!("testfs: {error}"));
            ExitCode::FAILURE
        }
    }
}

/// Ignores write errors, because real daemons keep running when their log is full.
fn log(line: &str) {
    let _ = std::io::stdout().write_all(format!("{line}\n").as_bytes());
}

fn run(flags: &Flags) -> Result {
    if flags.ignore_sigterm {
        SigSet::from(Signal::SIGTERM).thread_block()?;
    }
    if flags.idle {
        faults::freeze();
    }
    if flags.fork {
        Command::new("/proc/self/exe")
            .args(std::env::args().skip(1).filter(|word| word != "--fork"))
            .spawn()?;
        return Ok(());
    }
    log("starting");
    if flags.fail_while.as_deref().is_some_and(Path::exists) {
        return Err("the store refused the key".into());
    }
    flags.mount_after.as_deref().into_iter().for_each(wait_for);
    // Refuse to mount on a mount point, as rclone and mount-s3 do.
    if statx(CWD, &flags.target, AtFlags::empty(), StatxFlags::empty())?
        .stx_attributes
        .contains(StatxAttributes::MOUNT_ROOT)
    {
        return Err("the target is already a mount point".into());
    }
    let connection =
        if flags.fusermount { mount_through_helper(&flags.target)? } else { mount_directly(flags)? };
    if flags.share_connection {
        Command::new("/proc/self/exe").args(["--idle", "-", "-"]).stdin(connection.try_clone()?).spawn()?;
    }
    if flags.never_answer {
        faults::freeze();
    }
    if let Some(user) = flags.user {
        nix::unistd::setgid(user.into())?;
        nix::unistd::setuid(user.into())?;
    }

    let files = files::Files::new(flags.cache.as_ref().unwrap_or(&flags.store), &flags.target, flags.chatty);
    let mut config = fuser::Config::default();
    (config.n_threads, config.clone_fd) = (flags.clone_fd.then_some(4), flags.clone_fd);
    fuser::Session::from_fd(files, connection, fuser::SessionACL::All, config)?.run()?;
    log("unmounted");
    flags.leave_after.as_deref().into_iter().for_each(wait_for);
    std::thread::sleep(Duration::from_millis(flags.linger_ms));
    for file in flags.cache.iter().flat_map(fs::read_dir).flatten().flatten() {
        fs::rename(file.path(), flags.store.join(file.file_name()))?;
    }
    if flags.fail_at_end { Err("the last upload failed".into()) } else { Ok(()) }
}

fn wait_for(file: &Path) {
    while !file.exists() {
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn mount_directly(flags: &Flags) -> Result<OwnedFd> {
    let device = File::options().read(true).write(true).open("/dev/fuse")?;
    let (user, others) = flags.user.map_or((0, ",allow_other"), |user| (user, ""));
    let options = format!("fd={},rootmode=40000,user_id={user},group_id={user}{others}", device.as_raw_fd());
    let safe = if flags.suid_and_dev { MountFlags::empty() } else { MountFlags::NOSUID | MountFlags::NODEV };
    mount("testfs", &flags.target, "fuse.testfs", safe, &*CString::new(options)?)?;
    Ok(device.into())
}

fn mount_through_helper(target: &Path) -> Result<OwnedFd> {
    let (ours, theirs) = std::os::unix::net::UnixDatagram::pair()?;
    fcntl_setfd(&theirs, FdFlags::empty())?;
    let mut helpers = std::env::split_paths(&std::env::var("PATH")?)
        .map(|folder| folder.join("fusermount3"))
        .collect::<Vec<_>>();
    helpers.retain(|helper| helper.exists());
    let mut helper = Command::new(helpers.first().ok_or("no fusermount3 on PATH")?);
    helper.env_clear().env("_FUSE_COMMFD", theirs.as_raw_fd().to_string());
    if !helper.arg(target).args(["-o", "subtype=testfs,allow_other"]).status()?.success() {
        return Err("fusermount3 failed".into());
    }
    let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(&ours, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(mut passed)) => Ok(passed.next().ok_or("no descriptor")?),
        _ => Err("no descriptor".into()),
    }
}

fn unmount_own(target: &Path) {
    let _ = unmount(target, UnmountFlags::DETACH);
}
