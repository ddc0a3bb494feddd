//! The calls of `AgentService`.

use super::replies::{self, Detail};
use super::requests;
use crate::linux::host;
use crate::supervisor::{DEFAULT_DRAIN_TIMEOUT, Record, Supervisor};
use crate::unit::{Key, Name, Owner, Refusal};
use futures_util::stream::{self, BoxStream, StreamExt};
use mountwarden_api::v1::{self, EventKind, agent_service_server::AgentService};
use std::sync::Arc;
use tokio::sync::broadcast::error::RecvError;
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Response, Status};

type Reply<T> = Result<Response<T>, Status>;

pub struct Service(pub Arc<Supervisor>);

/// Lets a caller in by its peer credentials, which back up the socket's mode.
fn admit<T>(request: Request<T>) -> Result<(Owner, T), Status> {
    match request.extensions().get::<UdsConnectInfo>().and_then(|connection| connection.peer_cred) {
        Some(caller) if caller.uid() == 0 => Ok((Owner::default(), request.into_inner())),
        _ => Err(Status::permission_denied("only root may call this socket")),
    }
}

fn key(owner: Owner, name: &str) -> Result<Key, Refusal> {
    Ok(Key { owner, name: Name::parse(name)? })
}

fn summaries(records: &[Record]) -> Vec<v1::Unit> {
    records.iter().map(|record| replies::unit(record, Detail::Summary)).collect()
}

#[tonic::async_trait]
impl AgentService for Service {
    type WatchStream = BoxStream<'static, Result<v1::WatchResponse, Status>>;
    type LogsStream = BoxStream<'static, Result<v1::LogsResponse, Status>>;

    async fn start(&self, request: Request<v1::StartRequest>) -> Reply<v1::StartResponse> {
        let (owner, request) = admit(request)?;
        let record = self.0.start(key(owner, &request.name)?, requests::spec(request.spec)?).await?;
        Ok(Response::new(v1::StartResponse { unit: Some(replies::unit(&record, Detail::Whole)) }))
    }

    async fn stop(&self, request: Request<v1::StopRequest>) -> Reply<v1::StopResponse> {
        let (owner, request) = admit(request)?;
        let forced =
            self.0.stop(&key(owner, &request.name)?, requests::duration("grace", request.grace)?).await?;
        Ok(Response::new(v1::StopResponse { result: Some(replies::stop_result(forced)) }))
    }

    async fn get(&self, request: Request<v1::GetRequest>) -> Reply<v1::GetResponse> {
        let (owner, request) = admit(request)?;
        let record = self.0.get(&key(owner, &request.name)?)?;
        Ok(Response::new(v1::GetResponse { unit: Some(replies::unit(&record, Detail::Whole)) }))
    }

    async fn list(&self, request: Request<v1::ListRequest>) -> Reply<v1::ListResponse> {
        let (owner, _) = admit(request)?;
        Ok(Response::new(v1::ListResponse { units: summaries(&self.0.list(&owner)) }))
    }

    async fn watch(&self, request: Request<v1::WatchRequest>) -> Reply<Self::WatchStream> {
        let (owner, request) = admit(request)?;
        let name = (!request.name.is_empty()).then(|| Name::parse(&request.name)).transpose()?;
        let supervisor = Arc::clone(&self.0);
        let concerns = {
            let owner = owner.clone();
            move |record: &Record| {
                record.key.owner == owner && name.as_ref().is_none_or(|name| record.key.name == *name)
            }
        };
        // The subscription and the snapshot are of one moment, at first and after each gap.
        let events = stream::unfold(None, move |subscription| {
            let (supervisor, owner, concerns) = (Arc::clone(&supervisor), owner.clone(), concerns.clone());
            async move {
                let Some(mut events) = subscription else {
                    let records = supervisor.list(&owner);
                    let current = records.iter().filter(|record| concerns(record));
                    let mut batch: Vec<_> =
                        current.map(|record| replies::event(EventKind::Current, Some(record))).collect();
                    batch.push(replies::event(EventKind::Synced, None));
                    return Some((batch, Some(supervisor.watch())));
                };
                match tokio::sync::broadcast::Receiver::recv(&mut events).await {
                    Ok((news, record)) => {
                        let record: Arc<Record> = record;
                        let event = concerns(&record)
                            .then(|| replies::event(replies::event_kind(news), Some(&record)));
                        Some((Vec::from_iter(event), Some(events)))
                    }
                    Err(RecvError::Lagged(_)) => Some((vec![replies::event(EventKind::Gap, None)], None)),
                    Err(RecvError::Closed) => None,
                }
            }
        });
        Ok(Response::new(events.flat_map(stream::iter).map(Ok).boxed()))
    }

    async fn logs(&self, request: Request<v1::LogsRequest>) -> Reply<Self::LogsStream> {
        let (owner, request) = admit(request)?;
        let reader = self.0.logs(&key(owner, &request.name)?, request.tail, request.follow)?;
        let chunks = stream::try_unfold(reader, async |mut reader| {
            let chunk = reader.next().await.map_err(Refusal::from)?;
            Ok(chunk
                .map(|chunk| (v1::LogsResponse { data: chunk.data, skipped_bytes: chunk.skipped }, reader)))
        });
        Ok(Response::new(chunks.boxed()))
    }

    async fn info(&self, request: Request<v1::InfoRequest>) -> Reply<v1::InfoResponse> {
        admit(request)?;
        let (info, node) = (self.0.info(), &self.0.node);
        Ok(Response::new(v1::InfoResponse {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            kernel: host::kernel_release(),
            cgroup: replies::text(info.cgroup.path()),
            mount_roots: node.settings.roots.mount_roots.iter().map(|root| replies::text(root)).collect(),
            memory_budget_bytes: node.budget(),
            memory_requested_bytes: info.memory_requested,
            units: replies::count(info.units),
            max_units: node.settings.max_units,
            defaults: Some(replies::resources(node.defaults.into())),
            draining: info.draining,
            warnings: info.warnings,
        }))
    }

    async fn drain(&self, request: Request<v1::DrainRequest>) -> Reply<v1::DrainResponse> {
        let (_, request) = admit(request)?;
        let timeout = requests::duration("timeout", request.timeout)?.unwrap_or(DEFAULT_DRAIN_TIMEOUT);
        Ok(Response::new(v1::DrainResponse { units: summaries(&self.0.drain(timeout).await?) }))
    }

    async fn undrain(&self, request: Request<v1::UndrainRequest>) -> Reply<v1::UndrainResponse> {
        admit(request)?;
        Ok(Response::new(v1::UndrainResponse { units: summaries(&self.0.undrain().await?) }))
    }
}
