//! The fixtures that the tests share: an agent for each test, containers, servers, and views of the kernel.

mod callers;
mod container;
mod http;
mod kernel;
mod node;
mod servers;
mod volume;

pub use callers::{Caller, Readers, fill_for_readers};
pub use container::Container;
pub use http::{Metrics, http};
pub use kernel::*;
pub use node::{AGENT, Node, Ran};
pub use servers::{Nfs, S3, Sshd, free_address, listening, resolver};
pub use volume::{Volume, Writer};

pub use mountwarden_api::v1;
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
pub use std::fs;
pub use std::time::{Duration, Instant};
pub use tonic::Code;

use std::fmt::Display;
use std::os::unix::process::CommandExt;
use std::process::Child;
pub use std::process::{Command, Stdio};

/// The timeout for waits. Only a failing test reaches it.
pub const PATIENCE: Duration = Duration::from_secs(90);

#[track_caller]
pub fn wait_for<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    poll_for(what, Duration::from_millis(20), PATIENCE, look)
}

#[track_caller]
pub fn poll_for<T>(
    what: &str,
    interval: Duration,
    patience: Duration,
    mut look: impl FnMut() -> Option<T>,
) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < patience, "gave up waiting for {what}");
        std::thread::sleep(interval);
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

#[track_caller]
pub fn assert_contains(text: impl Display, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// How many consumers the last restart repaired, and how many it did not.
pub fn counts(unit: &v1::Unit) -> (u32, u32) {
    let repair = unit.last_repair.as_ref().unwrap();
    (repair.repaired, repair.failed)
}

/// Runs a script that must succeed, and returns its output.
#[track_caller]
pub fn sh(script: &str) -> String {
    Ran::of(Command::new("sh").args(["-ec", script])).succeeds()
}

/// A command that runs the agent's binary as `systemd-run`.
pub fn systemd_run(words: &str) -> Command {
    let mut command = Command::new(AGENT);
    command.arg0("systemd-run").args(words.split_whitespace());
    command
}

/// Sends one message on a SEQPACKET socket, and returns the first reply. The reply is empty if the peer hung up.
pub fn exchange(socket: &str, message: &[u8]) -> String {
    use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};
    let connection = rustix::net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    rustix::net::connect(&connection, &SocketAddrUnix::new(socket).unwrap()).unwrap();
    let _ = rustix::net::send(&connection, message, SendFlags::NOSIGNAL);
    let mut reply = vec![0; 1 << 16];
    let length = (0..2).find_map(|_| rustix::net::recv(&connection, &mut reply[..], RecvFlags::empty()).ok());
    String::from_utf8_lossy(&reply[..length.unwrap().0]).into_owned()
}

/// An image for squashfuse that anyone may read, with /file and /sub/file.
pub fn squash_image() -> &'static str {
    sh(
        "cd /var/scratch; mkdir -p tree/sub; echo squashed | tee tree/file > tree/sub/file; mksquashfs tree image -quiet -no-progress",
    );
    "/var/scratch/image"
}

/// Checks that the process has no capabilities and cannot gain any.
#[track_caller]
pub fn assert_unprivileged(pid: u32, user: u64) {
    let status = format!("/proc/{pid}/status");
    assert_eq!([number(&status, "Uid:"), number(&status, "NoNewPrivs:")], [user, 1]);
    assert_eq!(["CapPrm:", "CapEff:", "CapBnd:"].map(|set| field(&status, set)), ["0000000000000000"; 3]);
}

pub const TRACE: &str = "/var/scratch/trace";

/// Attaches strace, which writes to `TRACE` and can fail a system call or kill its caller.
pub fn trace(pid: u32, flags: &str) -> Process {
    let tracer = Process::capture(
        Command::new("strace").args(["-qq", "-o", TRACE, "-p", &pid.to_string()]).args(flags.split(' ')),
    );
    wait_until("strace", || {
        number(&format!("/proc/{pid}/status"), "TracerPid:") != 0
            && read(format!("/proc/{}/wchan", tracer.pid())) == "do_wait"
    });
    tracer
}

/// Bytes that neither repeat nor compress.
pub fn noise(length: usize) -> Vec<u8> {
    let states = std::iter::successors(Some(length as u64), |state| {
        Some(state.wrapping_mul(6364136223846793005).wrapping_add(1))
    });
    states.map(|state| state.to_be_bytes()[0]).take(length).collect()
}

pub fn seconds(seconds: i64) -> Option<prost_types::Duration> {
    Some(prost_types::Duration { seconds, nanos: 0 })
}

/// A process that ends with the test.
pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")))
    }

    /// Spawns the command and captures its output for `finish`.
    pub fn capture(command: &mut Command) -> Self {
        Self::spawn(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()))
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.0.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn finish(mut self) -> Ran {
        let code = wait_for("a command to end", || self.0.try_wait().unwrap()).code();
        let [stdout, stderr] = [
            self.0.stdout.take().map(std::io::read_to_string),
            self.0.stderr.take().map(std::io::read_to_string),
        ];
        Ran { code, stdout: stdout.unwrap().unwrap(), stderr: stderr.unwrap().unwrap() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        // A process that is blocked on a frozen daemon cannot be reaped yet.
        if !std::thread::panicking() {
            let _ = self.0.wait();
        }
    }
}
