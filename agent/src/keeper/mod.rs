//! The keeper: the parent of every daemon and helper, so that the supervisor may die.
//!
//! The keeper forks, records exit statuses, trims logs and holds copies of FUSE connections. It has one thread and keeps
//! its other state in files. So an upgrade is an `execve` that hands over only those copies and the listening socket,
//! which is the keeper's standard input.

mod connections;
pub mod exits;
pub mod host_disks;
pub mod launch;
pub mod runtime_root;
mod talos_shutdown;
mod trim;

use crate::layout::RunDir;
use crate::linux::cgroup::Cgroup;
use crate::linux::{descriptors, files, namespace, sys};
use crate::protocol::keeper::{self as protocol, Order};
use anyhow::{Context, Result};
use connections::Connections;
use host_disks::HostDisks;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::{SocketFlags, accept_with};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::stdio::stdin;
use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;

/// Runs until there is no supervisor and nothing left to look after. A new keeper first moves into `cgroup`. After an
/// upgrade, the keeper is there already.
pub fn run(dir: &RunDir, cgroup: Option<&Cgroup>) -> Result<()> {
    if let Some(cgroup) = cgroup {
        sys::close_inherited_descriptors();
        rustix::process::setsid()?;
        files::set(cgroup.file("cgroup.procs"), "0")?;
        // If this is not allowed, the keeper can be OOM-killed, and is then replaced.
        let _ = files::set("/proc/self/oom_score_adj", "-1000");
        // A pod's network is deleted with the pod. Without access to PID 1, the keeper stays in the agent's network.
        let _ = namespace::join_hosts("net");
    }
    let mut connections = Connections::inherit();
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    // Reset the signals once, so that each child only has to unblock them.
    sys::reset_signals();
    rustix::thread::set_name(c"mountwarden")?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    SigSet::from_iter([Signal::SIGCHLD, Signal::SIGPIPE]).thread_block()?;
    let child_exits =
        SignalFd::with_flags(&Signal::SIGCHLD.into(), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let logs = trim::Trimmer::watch(dir.logs())?;

    let mut supervisor = accept_with(stdin(), SocketFlags::CLOEXEC).ok();
    let mut host_disks = supervisor.is_none().then(|| HostDisks::watch(dir)).flatten();
    let mut has_children = exits::reap(dir, |_| {});
    let mut bequeaths = false;
    let mut shutdown = talos_shutdown::Watch::default();
    loop {
        supervisor = supervisor.or_else(|| accept_with(stdin(), SocketFlags::CLOEXEC).ok());
        let watched = if supervisor.is_none() { host_disks.as_ref() } else { None };
        let has_work = || exits::any_unfinished(dir) || watched.is_some() && host_disks::any_staged(dir);
        let next_shutdown_check =
            if supervisor.is_none() { shutdown.free_hung_mounts(dir, &mut connections) } else { None };
        let next_deadline = connections.expire(supervisor.is_some());
        if supervisor.is_none() && !has_children && connections.is_empty() && !has_work() {
            return Ok(());
        }
        let socket = supervisor.as_ref().map_or(stdin(), AsFd::as_fd);
        let inputs = [child_exits.as_fd(), logs.as_fd(), socket];
        let mut poll_fds = Vec::from(inputs.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        poll_fds.extend(watched.map(|table| PollFd::new(table, PollFlags::PRI)));
        let timeout =
            next_shutdown_check.into_iter().chain(next_deadline).min().and_then(|time| time.try_into().ok());
        retry_on_intr(|| poll(&mut poll_fds, timeout.as_ref()))?;
        let [exited, logged, has_order, mounts_changed] =
            std::array::from_fn(|index| poll_fds.get(index).is_some_and(|wait| !wait.revents().is_empty()));

        // Handle exits before orders, so that the reply to a ping means that all exits are recorded.
        if exited {
            child_exits.read_signal()?;
            has_children = exits::reap(dir, |bereaved| connections.check(|run| run == bereaved));
        }
        if mounts_changed && watched.is_some_and(|host_disks| host_disks.end_units_if_gone(dir)) {
            connections.release_all();
        }
        if logged {
            logs.trim_written();
        }
        if has_order && let Some(connection) = &supervisor {
            let mut message = [0; protocol::MAX_ORDER_BYTES];
            match descriptors::receive(connection, &mut message) {
                Ok((length @ 1.., descriptors)) => {
                    has_children |=
                        handle_order(dir, &mut connections, &mut bequeaths, &message[..length], descriptors)
                }
                _ => (supervisor, host_disks, bequeaths) = (None, HostDisks::watch(dir), false),
            }
        }
    }
}

/// Returns whether a child was forked.
fn handle_order(
    dir: &RunDir,
    connections: &mut Connections,
    bequeaths: &mut bool,
    message: &[u8],
    descriptors: Vec<OwnedFd>,
) -> bool {
    let mut descriptors = descriptors.into_iter();
    let Some(channel) = descriptors.next().map(UnixStream::from) else { return false };
    let second = descriptors.next();
    let passed = descriptors.next();
    let passed = passed.as_ref().map(AsFd::as_fd);
    let kept: Vec<_> = [channel.as_fd()].into_iter().chain(passed).collect();
    let result = match (serde_json::from_slice(message), second) {
        (Ok(Order::Ping), None) => return answer(&channel, Ok(())),
        (Ok(Order::Keep { run, limit }), Some(socket)) => {
            return answer(&channel, connections.keep(run, limit, &socket));
        }
        (Ok(Order::Keeps { run }), None) => return answer(&channel, Ok(connections.keeps(&run))),
        (Ok(Order::Release { run }), stand_in) => {
            return answer(&channel, connections.release(&run, stand_in));
        }
        (Ok(Order::Bequeath), None) => {
            *bequeaths = true;
            return answer(&channel, Ok(()));
        }
        (Ok(Order::Spawn { run }), Some(cgroup)) => exits::record_spawn(&dir.runs().join(run), || {
            sys::fork(Some(cgroup.as_fd()), &kept, || launch::run(&channel, passed)).context("cannot fork")
        }),
        (Ok(Order::Helper), None) => {
            sys::fork(None, &kept, || crate::helper::run(&channel)).map(drop).context(protocol::CANNOT_FORK)
        }
        (Ok(Order::Become), Some(program)) => {
            if !*bequeaths {
                connections.release_all();
            }
            let result =
                connections.bequeath().and_then(|environment| exec_new_binary(dir, &program, &environment));
            // The `execve` has failed. Another keeper takes over, and no stand-in could get these copies.
            connections.release_all();
            result
        }
        _ => Err(anyhow::anyhow!("the keeper does not know the order {}", message.escape_ascii())),
    };
    result.map_err(|error| protocol::reply::<()>(&channel, Err(error))).is_ok()
}

/// Replies to an order that forks no child.
fn answer(channel: &UnixStream, result: Result<impl serde::Serialize>) -> bool {
    protocol::reply(channel, result);
    false
}

fn exec_new_binary(dir: &RunDir, program: &OwnedFd, environment: &[CString]) -> Result<()> {
    let argv = protocol::keeper_argv(dir).map(|word| CString::new(word.as_bytes()));
    let argv = argv.into_iter().collect::<Result<Vec<_>, _>>()?;
    let Err(error) =
        nix::unistd::execveat(program, c"", &argv, environment, nix::fcntl::AtFlags::AT_EMPTY_PATH);
    Err(error).context("the keeper cannot execute the new binary")
}
