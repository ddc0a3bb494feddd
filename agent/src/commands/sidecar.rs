//! The unprivileged side of a mount: asking the agent for the connection, and `mountwarden sidecar`.

use crate::layout::{FUSE_SOCKET, inside};
use crate::linux::{fuse, packets, sys};
use crate::protocol::fuse::{FuseReply, FuseRequest};
use anyhow::{Context, Result, bail};
use rustix::net::SocketFlags;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Long enough for the agent to be replaced.
const AGENT_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_DELAY: Duration = Duration::from_millis(100);

pub fn run(argv: &[OsString]) -> Result<()> {
    sys::close_inherited_descriptors();
    let (program, arguments) = argv.split_first().context("name a program")?;
    let request = FuseRequest::Mount { mountpoint: fuse::PASSED.into(), options: String::new() };
    fuse::pass_on(ask(&request)?.context("the agent sent no connection")?)?;
    let error = std::process::Command::new(program).args(arguments).exec();
    Err(error).with_context(|| format!("cannot execute {program:?}"))
}

/// Whether an agent's socket exists. The agent itself may be restarting.
pub fn has_agent() -> bool {
    sockets().iter().any(|socket| socket.exists())
}

pub fn ask(request: &FuseRequest) -> Result<Option<OwnedFd>> {
    let began = Instant::now();
    let sockets = sockets();
    while began.elapsed() < AGENT_TIMEOUT {
        let socket = sockets.iter().find(|socket| socket.exists());
        if let Some(Ok(connection)) = socket.map(|socket| packets::connect(socket, SocketFlags::empty())) {
            // A refusal may come before the request is read.
            let _ = packets::send(&connection, request, &[]);
            match packets::receive(&connection)? {
                Some((FuseReply::Done, passed)) => return Ok(passed.into_iter().next()),
                Some((FuseReply::Refused(why), _)) => bail!("the agent refuses: {why}"),
                Some((FuseReply::AskAgain, _)) | None => {}
            }
        }
        std::thread::sleep(RETRY_DELAY);
    }
    bail!(
        "no agent answers on {:?}; mount the volume's emptyDir there, and check that the agent runs",
        sockets[0]
    )
}

/// The socket beside the path that this program was run by comes first, since go-fuse passes on no variables.
fn sockets() -> [PathBuf; 2] {
    let called = Path::new(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()));
    [called.with_file_name(FUSE_SOCKET), Path::new(inside::BIN).join(FUSE_SOCKET)]
}
