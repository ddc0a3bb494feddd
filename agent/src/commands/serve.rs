//! `mountwarden serve`: claims the node, adopts its units, and serves the API until it is signalled.

use super::feature_file;
use crate::front::{fuse_socket, grpc, metrics, systemd};
use crate::linux::{files, host};
use crate::supervisor::requests;
use crate::supervisor::{Settings, Supervisor};
use anyhow::Result;
use nix::sys::signal::SigSet;
use std::sync::Arc;
use tokio::signal::unix::{SignalKind, signal};

pub async fn serve(settings: Settings) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // The parent may have blocked these signals.
    SigSet::empty().thread_set_mask()?;
    let mut signalled = async || tokio::select! { _ = terminate.recv() => {} _ = interrupt.recv() => {} };
    let supervisor = tokio::select! {
        opened = requests::open(settings) => opened?,
        () = signalled(), if !host::is_container_mode() => return Ok(()),
    };
    tokio::select! {
        result = run(Arc::clone(&supervisor)) => return result,
        () = signalled() => {}
    }
    if host::is_container_mode() {
        tracing::info!("exiting; the daemons cannot outlive this container, and come back with it");
        requests::drain_for_exit(&supervisor).await;
    } else {
        // No cleanup is needed: the agent must survive being killed at any point anyway.
        tracing::info!("exiting; the units go on, and `mountwarden drain` is what stops them");
    }
    Ok(())
}

async fn run(supervisor: Arc<Supervisor>) -> Result<()> {
    let settings = supervisor.env().settings();
    if let Some(address) = settings.metrics_address {
        tokio::spawn(metrics::serve(Arc::clone(&supervisor), address));
    }
    if let Some(path) = settings.feature_file.clone() {
        tokio::spawn(feature_file::renew(Arc::clone(&supervisor), path));
    }
    // Removes old sockets, since an owner may have left the policy. The folders stay, since drivers may have mounted
    // them.
    let owners = files::list(&supervisor.env().run_dir().owners());
    owners.iter().flat_map(|folder| files::list(folder)).try_for_each(|socket| files::remove(&socket))?;
    fuse_socket::open(&supervisor)?;
    supervisor.env().grants().iter().try_for_each(|grant| systemd::open(&supervisor, grant))?;
    grpc::serve(supervisor).await
}
