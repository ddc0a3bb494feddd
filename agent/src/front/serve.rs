//! `mountwarden serve`: claims the node, adopts its units, and serves the API until it is signalled.

use super::{features, grpc, metrics};
use crate::supervisor::{Node, Settings, Supervisor};
use anyhow::Result;
use std::sync::Arc;
use tokio::signal::unix::{SignalKind, signal};

pub async fn serve(settings: Settings) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // There is nothing to wind down: an exit is no worse than the kill that the agent must survive.
    tokio::select! {
        result = run(settings) => return result,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("exiting; the units go on, and `mountwarden drain` is what stops them");
    Ok(())
}

async fn run(settings: Settings) -> Result<()> {
    let supervisor = Supervisor::open(Node::claim(settings).await?).await?;
    let settings = &supervisor.node.settings;
    if let Some(address) = settings.metrics_address {
        tokio::spawn(metrics::serve(Arc::clone(&supervisor), address));
    }
    if let Some(path) = settings.feature_file.clone() {
        tokio::spawn(features::renew(Arc::clone(&supervisor), path));
    }
    grpc::serve(supervisor).await
}
