//! `--enter-host`: enters the host's other namespaces from a privileged container that shares its PID namespace.
//!
//! The container's first process stays in the container, because `kubectl exec` joins that process's namespaces. It
//! copies the binary to the host and runs the same command from there. So no process that outlives the container
//! holds the container's image or mounts.

use crate::linux::host::OWN_BINARY;
use crate::linux::namespace::{self, Host, Namespace};
use crate::linux::selinux;
use crate::supervisor::{Settings, install_binary};
use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{SigSet, Signal, kill};
use rustix::process::{getpid, getppid, set_parent_process_death_signal};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitCode};

/// Runs `work` on the host, here or in a child. No thread may have been started yet.
pub fn run(mut settings: Settings, work: impl FnOnce(Settings) -> Result<()>) -> Result<ExitCode> {
    if settings.host.enter_host {
        let here = Host::here()?;
        let host_namespace = hosts_namespace()?;
        if !here.is(&host_namespace) {
            let binary = std::fs::read(OWN_BINARY).context("cannot read the agent's own binary")?;
            return wait_for_child(
                here.visit(&host_namespace, || spawn(&install_binary(&settings.run_dir, &binary)?))?,
            );
        }
        set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?;
        ["cgroup", "ipc", "uts"].into_iter().try_for_each(namespace::join_hosts)?;
        // The policy file is in the container, so it is read through the parent process.
        if let (Some(policy), Some(parent)) = (&mut settings.policy, getppid()) {
            let (top, path) =
                policy.strip_prefix("/").map_or(("cwd", policy.as_path()), |path| ("root", path));
            *policy = Path::new(&format!("/proc/{}/{top}", parent.as_raw_pid())).join(path);
        }
    }
    work(settings).map(|()| ExitCode::SUCCESS)
}

/// Runs `work` in the host's mount namespace. Only for a command that leaves nothing running.
pub fn visit<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    Host::here()?.visit(&hosts_namespace()?, work)
}

fn hosts_namespace() -> Result<Namespace> {
    ensure!(
        getpid().as_raw_pid() != 1,
        "--enter-host needs the host's PID namespace; set hostPID on the pod"
    );
    if let Some(namespace) = Namespace::of(1) {
        return Ok(namespace);
    }
    selinux::check().context("--enter-host may not look at PID 1")?;
    bail!("--enter-host may not look at PID 1; run the container privileged, as root")
}

fn spawn(binary: &Path) -> Result<Child> {
    let mut command = Command::new(binary);
    command.arg0("mountwarden").args(std::env::args_os().skip(1)).current_dir("/");
    command.spawn().with_context(|| format!("cannot execute {binary:?}"))
}

/// Forwards signals to the child, and returns the child's exit code.
fn wait_for_child(mut child: Child) -> Result<ExitCode> {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGCHLD]);
    signals.thread_block()?;
    loop {
        if let Some(status) = child.try_wait()? {
            let code = status.code().or(status.signal().map(|signal| 128 + signal));
            return Ok(code
                .and_then(|code| u8::try_from(code).ok())
                .map_or(ExitCode::FAILURE, ExitCode::from));
        }
        match signals.wait()? {
            Signal::SIGCHLD => {}
            signal => kill(nix::unistd::Pid::from_raw(child.id().try_into()?), signal)?,
        }
    }
}

/// Waits to be signalled. A DaemonSet's pod must keep running, even when its work is done.
pub fn pause() -> Result<()> {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    Ok(signals.wait().map(drop)?)
}
