//! The socket on which `fusermount` asks the agent to mount for a unit that runs as an ordinary user. Anyone may
//! connect, but only a unit's own processes are served.

use super::caller::Caller;
use crate::layout::FUSE_SOCKET;
use crate::linux::packets::{self, Socket};
use crate::protocol::fuse::FuseReply;
use crate::supervisor::Supervisor;
use crate::supervisor::requests;
use crate::unit::Key;
use anyhow::{Context, Result, ensure};
use rustix::process::Pid;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, Weak};

pub fn open(supervisor: &Arc<Supervisor>) -> Result<()> {
    let path = supervisor.env().run_dir().bin().join(FUSE_SOCKET);
    let listener = packets::register(packets::listen(&path)?)?;
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o666))?;
    tokio::spawn(serve(Arc::clone(supervisor), listener));
    Ok(())
}

async fn serve(supervisor: Arc<Supervisor>, listener: Socket) {
    let mut in_progress: Vec<Weak<Key>> = Vec::new();
    loop {
        let socket = packets::accept(&listener).await;
        in_progress.retain(|key| key.strong_count() > 0);
        match identify(&supervisor, &socket) {
            // One call at a time for each unit, so that no unit can use up the agent's descriptors.
            Ok(key) if in_progress.iter().filter_map(Weak::upgrade).any(|busy| *busy == key) => {
                let _ = packets::send(&socket, &FuseReply::AskAgain, &[]);
            }
            Ok(key) => {
                let supervisor = Arc::clone(&supervisor);
                let key = Arc::new(key);
                in_progress.push(Arc::downgrade(&key));
                tokio::spawn(async move {
                    let answer = async {
                        requests::serve_daemon(&supervisor, &key, packets::await_request(&socket).await?)
                            .await
                    };
                    reply(&socket, answer.await);
                });
            }
            Err(error) => reply(&socket, Err(error)),
        }
        // A flood of callers must not keep the other tasks waiting.
        tokio::task::yield_now().await;
    }
}

fn identify(supervisor: &Supervisor, socket: &Socket) -> Result<Key> {
    let caller = Caller::on(socket, supervisor.env().operator())?;
    let key = requests::unit_of_daemon(
        supervisor,
        Pid::from_raw(caller.pid).context("the caller is outside the agent's PID namespace")?,
    )?;
    // The pid may have been reused since the caller connected.
    ensure!(
        supervisor.units().get(&key)?.spec.user().is_some_and(|user| user.uid == caller.uid),
        "it is another's unit"
    );
    Ok(key)
}

fn reply(socket: &Socket, answer: Result<Option<File>>) {
    let _ = match answer {
        Ok(device) => {
            packets::send(socket, &FuseReply::Done, &Vec::from_iter(device.as_ref().map(AsFd::as_fd)))
        }
        Err(error) => {
            packets::send(socket, &FuseReply::Refused(packets::shortened(format!("{error:#}"))), &[])
        }
    };
}
