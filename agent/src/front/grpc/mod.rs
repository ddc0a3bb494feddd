//! The gRPC front: `mountwarden.v1`, with the standard health and reflection services, on the
//! operator's socket and on one for each owner.

mod authority;
mod connection;
mod decode;
mod events;
mod replies;
mod service;

use crate::supervisor::Supervisor;
use crate::unit::Grant;
use anyhow::{Context, Result};
use connection::Connection;
use futures_util::stream::{self, BoxStream, StreamExt};
use mountwarden_api::v1::{self, agent_service_server::AgentServiceServer};
use service::Service;
use std::path::Path;
use std::sync::Arc;
use tokio::net::UnixListener;
use tonic::transport::Server;

const MAX_REQUEST_BYTES: usize = 1 << 20;

pub async fn serve(supervisor: Arc<Supervisor>) -> Result<()> {
    let dir = supervisor.env().run_dir();
    // The operator's socket is created last, so once it exists, all sockets exist.
    let listeners =
        supervisor.env().grants().iter().rev().map(|grant| listen(&dir.socket_of(&grant.owner), grant));
    let connections = stream::select_all(listeners.collect::<Result<Vec<_>>>()?);

    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<AgentServiceServer<Service>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    tracing::info!(socket = ?dir.api_socket(), version = env!("CARGO_PKG_VERSION"), "serving");
    Server::builder()
        .add_service(
            AgentServiceServer::new(Service(supervisor)).max_decoding_message_size(MAX_REQUEST_BYTES),
        )
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .serve_with_incoming(connections.map(std::io::Result::Ok))
        .await
        .context("cannot serve the API")
}

fn listen(path: &Path, grant: &Arc<Grant>) -> Result<BoxStream<'static, Connection>> {
    let listener = super::caller::listen(path, grant, |path| Ok(UnixListener::bind(path)?))?;
    let accept = async |(listener, grant): (UnixListener, Arc<Grant>)| loop {
        if let Ok(connection) = Connection::new(super::caller::accept(&listener).await, &grant) {
            return Some((connection, (listener, grant)));
        }
    };
    Ok(stream::unfold((listener, Arc::clone(grant)), accept).boxed())
}
