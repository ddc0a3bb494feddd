//! `mountwarden serve`: claims the node, adopts its units, and serves the API until it is signalled.

use super::grpc;
use crate::supervisor::{Node, Settings, Supervisor};
use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

pub async fn serve(settings: Settings) -> Result<()> {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let work = async { grpc::serve(Supervisor::open(Node::claim(settings).await?).await?).await };
    // There is nothing to wind down: an exit is no worse than the kill that the agent must survive.
    tokio::select! {
        result = work => return result,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("exiting; the units go on, and `mountwarden drain` is what stops them");
    Ok(())
}
