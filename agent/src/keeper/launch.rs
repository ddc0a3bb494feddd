//! Turns a child of the keeper, already in its run's cgroup, into a daemon. The child resets everything that a
//! process inherits, so that none of the agent's state leaks into the daemon.

use super::runtime_root::RuntimeRoot;
use crate::linux::{files, fuse, host, packets};
use crate::protocol::keeper as protocol;
use crate::unit::{User, variables};
use anyhow::{Context, Result, bail};
use caps::CapSet;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Access, Gid, Mode, StatVfsMountFlags, Uid};
use rustix::process::{Resource, Rlimit, setrlimit};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::ffi::CString;
use std::fs::File;
use std::io::Write;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

pub const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Debug, Serialize, Deserialize)]
pub struct Launch {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Variables, and the files that hold their values.
    pub secret_env: BTreeMap<String, PathBuf>,
    pub runtime_root: Option<RuntimeRoot>,
    /// Goes first in PATH.
    pub bin: PathBuf,
    pub log: PathBuf,
    pub open_files: u64,
    pub oom_score_adj: i32,
    pub capabilities: Option<BTreeSet<String>>,
    /// Drop `CAP_SYS_RESOURCE`, which lets a process lower its `oom_score_adj` or ignore a quota.
    pub drop_sys_resource: bool,
    pub user: Option<User>,
    /// The target and options of a FUSE mount to make on the program's behalf.
    pub fuse: Option<(PathBuf, String)>,
    pub service: Option<ServiceLaunch>,
}

/// The settings that systemd would apply to a command. The keeper's child also expands `$` in the command, because
/// only the child has the secrets.
#[derive(Debug, Serialize, Deserialize)]
pub struct ServiceLaunch {
    pub directory: Option<PathBuf>,
    /// `$MAINPID`, for a stop command.
    pub main_pid: Option<i32>,
}

/// Replies `Ok` just before `execve`, which closes the channel, and with an error if any step fails.
/// `stdio` is a socket with one message, which lists the standard streams to replace and carries their descriptors.
pub fn run(channel: &UnixStream, stdio: Option<BorrowedFd<'_>>) -> i32 {
    let Err(error) = protocol::read_work(&mut std::io::BufReader::new(channel))
        .and_then(|launch| execute(launch, channel, stdio));
    if stdio.is_some() {
        let _ = writeln!(std::io::stderr(), "mountwarden: {error:#}");
    }
    protocol::reply::<()>(channel, Err(error));
    127
}

fn execute(mut launch: Launch, channel: &UnixStream, stdio: Option<BorrowedFd<'_>>) -> Result<Infallible> {
    files::set("/proc/self/oom_score_adj", &launch.oom_score_adj.to_string())?;
    rustix::process::setsid()?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    rustix::process::setpriority_process(None, 0).context("cannot reset the nice value")?;
    redirect_output(&launch.log)?;
    stdio.map_or(Ok(()), take_stdio)?;
    let service = launch.service.as_ref();
    let directory = service.and_then(|service| service.directory.as_deref()).unwrap_or(Path::new("/"));
    std::env::set_current_dir(directory).with_context(|| format!("cannot enter {directory:?}"))?;
    if let Some(pid) = service.and_then(|service| service.main_pid) {
        launch.env.insert("MAINPID".to_owned(), pid.to_string());
    }
    let mut env = Vec::new();
    for (name, file) in &launch.secret_env {
        let value = std::fs::read(file).with_context(|| format!("cannot read the secret for {name:?}"))?;
        env.push((name.clone(), value));
    }
    let connection = launch.fuse.as_ref().map(|(target, options)| {
        let device = fuse::open_device()?;
        crate::helper::mount_fuse(target, &device, options, launch.user).map(|_| device)
    });
    let connection = connection.transpose()?;
    if let Some(runtime_root) = &launch.runtime_root {
        runtime_root.enter(launch.user.is_none()).context("cannot enter the runtime")?;
    }
    let open_files = Some(launch.open_files);
    setrlimit(Resource::Nofile, Rlimit { current: open_files, maximum: open_files }).with_context(|| {
        format!(
            "cannot allow {} open files; ask for fewer, or raise the sysctl fs.nr_open",
            launch.open_files
        )
    })?;
    if let Some(user) = launch.user {
        become_user(user).with_context(|| format!("cannot become the user {}", user.uid))?;
    } else if let Some(keep) = &launch.capabilities {
        keep_capabilities(keep).context("cannot drop capabilities")?;
    } else if launch.drop_sys_resource {
        for set in [CapSet::Bounding, CapSet::Inheritable] {
            caps::drop(None, set, caps::Capability::CAP_SYS_RESOURCE)
                .context("cannot drop CAP_SYS_RESOURCE")?;
        }
    }

    let path =
        format!("{}:{}", launch.bin.display(), launch.env.get("PATH").map_or(USUAL_PATH, String::as_str));
    let name = launch.argv.first().context("no program")?;
    let program = match find_program(name, &path) {
        // Drivers stop their mounts with the host's `umount`, and some hosts have none.
        found
            if launch.service.is_some()
                && files::name(name.as_ref()) == "umount"
                && !found.as_ref().is_ok_and(|file| file.exists()) =>
        {
            PathBuf::from(host::OWN_BINARY)
        }
        found => found?,
    };
    launch.env.insert("PATH".to_owned(), path);
    env.extend(launch.env.into_iter().map(|(name, value)| (name, value.into_bytes())));
    if launch.service.is_some() {
        let texts =
            env.iter().map(|(name, value)| (name.clone(), String::from_utf8_lossy(value).into_owned()));
        launch.argv = variables::expand(&launch.argv, &texts.collect());
    }
    let argv = launch.argv.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>()?;
    let env = env.iter().map(|(name, value)| CString::new([name.as_bytes(), b"=", value].concat()));
    let env = env.collect::<Result<Vec<_>, _>>()?;
    connection.map_or(Ok(()), |device| fuse::pass_on(device.into()))?;

    protocol::reply(channel, Ok(()));
    nix::sys::signal::SigSet::empty().thread_set_mask()?;
    // Not `execvp`, which would hand a file without a `#!` line to a shell.
    let Err(error) = nix::unistd::execve(&CString::new(program.as_os_str().as_bytes())?, &argv, &env);
    if error == nix::errno::Errno::ENOENT && program.exists() {
        bail!("cannot execute {program:?}: its interpreter or its dynamic loader is missing");
    }
    if rustix::fs::statvfs(&program).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC)) {
        bail!(
            "cannot execute {program:?}: it is on a noexec mount; move it, or for a runtime, move --data-dir"
        );
    }
    Err(std::io::Error::from(error)).with_context(|| format!("cannot execute {program:?}"))
}

/// Output goes to a file. A pipe would block the daemon, and so its mount, while the reader is dead.
fn redirect_output(log: &Path) -> Result<()> {
    let log = File::options().append(true).open(log).with_context(|| format!("cannot open {log:?}"))?;
    rustix::stdio::dup2_stdin(File::open("/dev/null").context("cannot open /dev/null")?)?;
    rustix::stdio::dup2_stdout(&log)?;
    Ok(rustix::stdio::dup2_stderr(&log)?)
}

fn take_stdio(socket: BorrowedFd<'_>) -> Result<()> {
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&socket, PollFlags::IN)], None))?;
    let (numbers, passed) = packets::receive::<Vec<u8>>(socket)?.context("the caller has gone")?;
    numbers.into_iter().zip(passed).try_for_each(|(number, descriptor)| match number {
        0 => rustix::stdio::dup2_stdin(descriptor),
        1 => rustix::stdio::dup2_stdout(descriptor),
        _ => rustix::stdio::dup2_stderr(descriptor),
    })?;
    Ok(())
}

fn become_user(user: User) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    keep_capabilities(&BTreeSet::new())?;
    rustix::thread::set_thread_groups(&[])?;
    rustix::thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(rustix::thread::set_thread_res_uid(uid, uid, uid)?)
}

/// At `execve`, root regains every capability in the bounding and inheritable sets, so this reduces both sets.
fn keep_capabilities(keep: &BTreeSet<String>) -> Result<()> {
    for capability in caps::read(None, CapSet::Bounding)? {
        if !keep.contains(&capability.to_string()) {
            caps::drop(None, CapSet::Bounding, capability)?;
        }
    }
    caps::clear(None, CapSet::Inheritable)?;
    Ok(rustix::thread::set_no_new_privs(true)?)
}

pub fn find_program(name: &str, path: &str) -> Result<PathBuf> {
    if name.contains('/') {
        return Ok(name.into());
    }
    let files = || std::env::split_paths(path).map(|folder| folder.join(name)).filter(|file| file.is_file());
    files()
        .find(|file| rustix::fs::access(file, Access::EXEC_OK).is_ok())
        // Fall back to a file that is not executable, so that `execve` tells the caller why.
        .or_else(|| files().next())
        .with_context(|| format!("cannot find {name:?} in {path}; install it, or give its absolute path"))
}
