//! The gRPC front: `mountwarden.v1`, with the standard health and reflection services.

mod authority;
mod replies;
mod requests;
mod service;

use crate::linux::files;
use crate::supervisor::Supervisor;
use anyhow::{Context, Result};
use mountwarden_api::v1::{self, agent_service_server::AgentServiceServer};
use service::Service;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::UnixListener;
use tonic::transport::Server;

const MAX_REQUEST_BYTES: usize = 1 << 20;

pub async fn serve(supervisor: Arc<Supervisor>) -> Result<()> {
    let path = supervisor.node.run_dir.api_socket();
    files::remove(&path)?;
    // The agent's umask keeps it to root.
    let listener = UnixListener::bind(&path).with_context(|| format!("cannot listen on {path:?}"))?;
    let connections = futures_util::stream::unfold(listener, async |listener| {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    return Some((std::io::Result::Ok(authority::Connection::new(stream)), listener));
                }
                // Out of descriptors, most likely. Those who are connected are still served.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    });

    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<AgentServiceServer<Service>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    tracing::info!(socket = ?path, version = env!("CARGO_PKG_VERSION"), "serving");
    Server::builder()
        .add_service(
            AgentServiceServer::new(Service(supervisor)).max_decoding_message_size(MAX_REQUEST_BYTES),
        )
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .serve_with_incoming(connections)
        .await
        .context("cannot serve the API")
}
