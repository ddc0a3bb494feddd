//! The calls of `AgentService`.

use super::replies::{self, Detail};
use super::{decode, events};
use crate::front::caller::Caller;
use crate::linux::host;
use crate::supervisor::requests::{self, DEFAULT_DRAIN_TIMEOUT, StartRequest, Unbound};
use crate::supervisor::{Record, Supervisor};
use crate::unit::{Code, Digest, Key, Labels, Refusal, Secrets};
use futures_util::stream::{self, BoxStream, StreamExt};
use mountwarden_api::v1::{self, agent_service_server::AgentService, import_runtime_request::Part};
use std::path::Path;
use std::sync::Arc;
use tonic::{Request, Response, Status, Streaming};

type Reply<T> = Result<Response<T>, Status>;

pub struct Service(pub Arc<Supervisor>);

impl Service {
    /// Logs a change, and counts it if it fails. `call` begins with the method's name.
    async fn change<T>(
        &self,
        caller: &Caller,
        call: &str,
        subject: &str,
        labels: &Labels,
        work: impl Future<Output = Result<T, Status>>,
    ) -> Reply<T> {
        let reply = caller.change(call, subject, labels, work).await.map(Response::new);
        reply.inspect_err(|status| self.0.units().counters().count_refusal(call, status.code()))
    }

    /// Like `change`, and logs the unit's labels if the unit exists.
    async fn change_unit<T, F>(
        &self,
        caller: &Caller,
        call: &str,
        name: &str,
        work: impl FnOnce(Key) -> F,
    ) -> Reply<T>
    where
        F: Future<Output = Result<T, Status>>,
    {
        let key = requests::key(&self.0, &caller.grant, name);
        let labels = key
            .iter()
            .flat_map(|key| self.0.units().get(key))
            .flat_map(|record| record.spec.labels.clone())
            .collect();
        self.change(caller, call, name, &labels, async { work(key?).await }).await
    }
}

fn summaries(records: &[Record]) -> Vec<v1::Unit> {
    records.iter().map(|record| replies::unit(record, Detail::Summary)).collect()
}

fn optional_key(caller: &Caller, name: &str) -> Result<Option<Key>, Refusal> {
    (!name.is_empty()).then(|| caller.grant.qualified_key(name)).transpose()
}

fn is_visible(caller: &Caller, all_owners: bool, record: &Record) -> bool {
    record.key.owner == caller.grant.owner || all_owners && caller.grant.may_see(&record.key.owner)
}

#[tonic::async_trait]
impl AgentService for Service {
    type WatchStream = BoxStream<'static, Result<v1::WatchResponse, Status>>;
    type WatchDemandStream = BoxStream<'static, Result<v1::WatchDemandResponse, Status>>;
    type ExportSetAsideStream = BoxStream<'static, Result<v1::ExportSetAsideResponse, Status>>;
    type LogsStream = BoxStream<'static, Result<v1::LogsResponse, Status>>;

    async fn start(&self, request: Request<v1::StartRequest>) -> Reply<v1::StartResponse> {
        let (caller, v1::StartRequest { name, spec, secrets, binds }) = Caller::of(request)?;
        let labels = spec.as_ref().map(|spec| spec.labels.clone()).unwrap_or_default();
        let targets: Vec<&String> = binds.iter().map(|bind| &bind.target).collect();
        let call =
            if binds.is_empty() { "Start".to_owned() } else { format!("Start with binds {targets:?} of") };
        let request = caller.grant.key(&name).and_then(|key| {
            let binds = binds.into_iter().map(decode::bind).collect();
            Ok(StartRequest { key, spec: Arc::new(decode::spec(spec)?), secrets: Secrets(secrets), binds })
        });
        let caller = caller
            .repeating_if(request.as_ref().is_ok_and(|request| requests::repeats_start(&self.0, request)));
        let start = async {
            Ok(v1::StartResponse {
                unit: Some(replies::unit(
                    &requests::start(&self.0, &caller.grant, request?).await?,
                    Detail::Whole,
                )),
            })
        };
        self.change(&caller, &call, &name, &labels, start).await
    }

    async fn stop(&self, request: Request<v1::StopRequest>) -> Reply<v1::StopResponse> {
        let (caller, v1::StopRequest { name, grace }) = Caller::of(request)?;
        let stop = |key| async move {
            let outcome = requests::stop(&self.0, &key, decode::duration("grace", grace)?).await?;
            Ok(v1::StopResponse { result: Some(replies::stop_result(outcome)) })
        };
        self.change_unit(&caller, "Stop", &name, stop).await
    }

    async fn restart(&self, request: Request<v1::RestartRequest>) -> Reply<v1::RestartResponse> {
        let (caller, request) = Caller::of(request)?;
        let (grant, name) = (&caller.grant, request.name.clone());
        let restart = |key| async move {
            let (record, outcome) =
                requests::restart(&self.0, grant, &key, decode::restart_request(request)?).await?;
            Ok(v1::RestartResponse {
                unit: Some(replies::unit(&record, Detail::Whole)),
                stop_result: Some(replies::stop_result(outcome)),
            })
        };
        self.change_unit(&caller, "Restart", &name, restart).await
    }

    async fn bind(&self, request: Request<v1::BindRequest>) -> Reply<v1::BindResponse> {
        let (caller, v1::BindRequest { name, bind }) = Caller::of(request)?;
        let bind = decode::bind(bind.unwrap_or_default());
        let key = requests::key(&self.0, &caller.grant, &name);
        let caller = caller.repeating_if(key.is_ok_and(|key| requests::repeats_bind(&self.0, &key, &bind)));
        let grant = &caller.grant;
        let call = format!("Bind {:?} of", bind.target);
        let bind = |key| async move {
            Ok(requests::bind(&self.0, grant, &key, bind).await.map(|()| v1::BindResponse {})?)
        };
        self.change_unit(&caller, &call, &name, bind).await
    }

    async fn unbind(&self, request: Request<v1::UnbindRequest>) -> Reply<v1::UnbindResponse> {
        let (caller, v1::UnbindRequest { target }) = Caller::of(request)?;
        let path = Path::new(&target);
        let units = self.0.units().list(|record| {
            is_visible(&caller, true, record)
                && record.status.binds.iter().any(|resolved| resolved.is_at(path))
        });
        let labels = units.iter().flat_map(|record| record.spec.labels.clone()).collect();
        let unbind = async {
            let stop_result = match requests::unbind(&self.0, &caller.grant, path).await? {
                Unbound::StillRunning => None,
                Unbound::Stopped(outcome) => Some(replies::stop_result(outcome)),
            };
            Ok(v1::UnbindResponse { stop_result })
        };
        self.change(&caller, "Unbind", &target, &labels, unbind).await
    }

    async fn set_limits(&self, request: Request<v1::SetLimitsRequest>) -> Reply<v1::SetLimitsResponse> {
        let (caller, v1::SetLimitsRequest { name, resources }) = Caller::of(request)?;
        let set = |key| async move {
            let record =
                requests::set_limits(&self.0, &key, decode::resources(resources.unwrap_or_default())).await?;
            Ok(v1::SetLimitsResponse { unit: Some(replies::unit(&record, Detail::Whole)) })
        };
        self.change_unit(&caller, "SetLimits", &name, set).await
    }

    async fn set_secrets(&self, request: Request<v1::SetSecretsRequest>) -> Reply<v1::SetSecretsResponse> {
        let (caller, v1::SetSecretsRequest { name, secrets }) = Caller::of(request)?;
        let (key, secrets) = (requests::key(&self.0, &caller.grant, &name), Secrets(secrets));
        let caller =
            caller.repeating_if(key.is_ok_and(|key| requests::repeats_secrets(&self.0, &key, &secrets)));
        let set = |key| async move {
            Ok(requests::set_secrets(&self.0, &key, &secrets).map(|()| v1::SetSecretsResponse {})?)
        };
        self.change_unit(&caller, "SetSecrets", &name, set).await
    }

    async fn stats(&self, request: Request<v1::StatsRequest>) -> Reply<v1::StatsResponse> {
        let (caller, request) = Caller::of(request)?;
        let stats = requests::stats(&self.0, &requests::key(&self.0, &caller.grant, &request.name)?).await?;
        Ok(Response::new(replies::stats(stats)))
    }

    async fn import_runtime(
        &self,
        request: Request<Streaming<v1::ImportRuntimeRequest>>,
    ) -> Reply<v1::ImportRuntimeResponse> {
        let (caller, mut parts) = Caller::of(request)?;
        let Some(Part::Header(header)) = parts.message().await?.and_then(|message| message.part) else {
            return Err(Refusal::invalid("header", "must be the first message").into());
        };
        let import = async {
            let key = caller.grant.key(&header.name)?;
            let digest = (!header.digest.is_empty())
                .then(|| Digest::parse("header.digest", &header.digest))
                .transpose()?;
            caller.grant.check_runtime(&key.name)?;
            let archive = parts.map(|message| match message.map(|message| message.part) {
                Ok(Some(Part::Data(data))) => Ok(data),
                Ok(_) => Err(Refusal::invalid("data", "must be all that follows the header")),
                Err(status) => {
                    Err(Code::Aborted.because(format!("the upload broke off: {}", status.message())))
                }
            });
            match requests::import_runtime(&self.0, key, digest, archive).await {
                // Every first import begins with the header alone, so this answer is not logged as a refusal.
                Err(refusal) if refusal.code == Code::NotFound => Ok(Err(refusal)),
                imported => Ok(Ok(imported?)),
            }
        };
        let subject = format!("{}@{}", header.name, header.digest);
        let digest =
            self.change(&caller, "ImportRuntime", &subject, &Labels::new(), import).await?.into_inner()?;
        Ok(Response::new(v1::ImportRuntimeResponse { digest: digest.to_string() }))
    }

    async fn list_runtimes(
        &self,
        request: Request<v1::ListRuntimesRequest>,
    ) -> Reply<v1::ListRuntimesResponse> {
        let (caller, _) = Caller::of(request)?;
        let runtimes =
            requests::list_runtimes(&self.0, &caller.grant)?.into_iter().map(|runtime| v1::Runtime {
                name: runtime.key.name.to_string(),
                owner: runtime.key.owner.to_string(),
                digest: runtime.digest.to_string(),
            });
        Ok(Response::new(v1::ListRuntimesResponse { runtimes: runtimes.collect() }))
    }

    async fn remove_runtime(
        &self,
        request: Request<v1::RemoveRuntimeRequest>,
    ) -> Reply<v1::RemoveRuntimeResponse> {
        let (caller, v1::RemoveRuntimeRequest { name }) = Caller::of(request)?;
        let remove = async {
            Ok(requests::remove_runtime(&self.0, &caller.grant.qualified_key(&name)?)
                .map(|()| v1::RemoveRuntimeResponse {})?)
        };
        self.change(&caller, "RemoveRuntime", &name, &Labels::new(), remove).await
    }

    async fn list_caches(&self, request: Request<v1::ListCachesRequest>) -> Reply<v1::ListCachesResponse> {
        let (caller, _) = Caller::of(request)?;
        let caches =
            requests::list_caches(&self.0, &caller.grant).await?.into_iter().map(|cache| v1::CacheFolder {
                name: cache.label.key.name.to_string(),
                owner: cache.label.key.owner.to_string(),
                path: replies::text(&cache.path),
                used_bytes: cache.usage.as_ref().map_or(0, |usage| usage.used_bytes),
                left_over: cache.left_over,
                set_aside_files: cache.usage.as_ref().map_or(0, |usage| usage.set_aside_files),
                problem: cache.usage.err().map(|error| format!("{error:#}")).unwrap_or_default(),
                labels: cache.label.labels,
                since: cache.since.map(Into::into),
            });
        Ok(Response::new(v1::ListCachesResponse { caches: caches.collect() }))
    }

    async fn prune_cache(&self, request: Request<v1::PruneCacheRequest>) -> Reply<v1::PruneCacheResponse> {
        let (caller, v1::PruneCacheRequest { name }) = Caller::of(request)?;
        let prune = async {
            Ok(requests::prune_cache(&self.0, &caller.grant.qualified_key(&name)?)
                .await
                .map(|()| v1::PruneCacheResponse {})?)
        };
        self.change(&caller, "PruneCache", &name, &Labels::new(), prune).await
    }

    async fn make_directory(
        &self,
        request: Request<v1::MakeDirectoryRequest>,
    ) -> Reply<v1::MakeDirectoryResponse> {
        let (caller, v1::MakeDirectoryRequest { directory, size_bytes, must_exist }) = Caller::of(request)?;
        let (subject, directory) = decode::directory(directory.unwrap_or_default());
        let size = Some(size_bytes).filter(|bytes| *bytes > 0);
        let make = async {
            let made = requests::make_directory(&self.0, &caller.grant, directory, size, must_exist).await?;
            Ok(v1::MakeDirectoryResponse {
                size_enforced: made.size_enforced,
                root_is_mount_point: made.root_is_mount_point,
            })
        };
        self.change(&caller, "MakeDirectory", &subject, &Labels::new(), make).await
    }

    async fn delete_directory(
        &self,
        request: Request<v1::DeleteDirectoryRequest>,
    ) -> Reply<v1::DeleteDirectoryResponse> {
        let (caller, v1::DeleteDirectoryRequest { directory }) = Caller::of(request)?;
        let (subject, directory) = decode::directory(directory.unwrap_or_default());
        let delete = async {
            requests::delete_directory(&self.0, &caller.grant, directory).await?;
            Ok(v1::DeleteDirectoryResponse {})
        };
        self.change(&caller, "DeleteDirectory", &subject, &Labels::new(), delete).await
    }

    async fn list_set_aside(
        &self,
        request: Request<v1::ListSetAsideRequest>,
    ) -> Reply<v1::ListSetAsideResponse> {
        let (caller, v1::ListSetAsideRequest { name }) = Caller::of(request)?;
        let listing =
            requests::list_set_aside(&self.0, &caller.grant, optional_key(&caller, &name)?.as_ref()).await?;
        let files = listing.files.into_iter().map(|file| v1::SetAsideFile {
            name: file.unit.name.to_string(),
            owner: file.unit.owner.to_string(),
            path: file.path,
            size_bytes: file.size,
        });
        Ok(Response::new(v1::ListSetAsideResponse {
            files: files.collect(),
            omitted: listing.omitted,
            problems: listing.problems,
        }))
    }

    async fn export_set_aside(
        &self,
        request: Request<v1::ExportSetAsideRequest>,
    ) -> Reply<Self::ExportSetAsideStream> {
        let (caller, v1::ExportSetAsideRequest { name, whole_cache }) = Caller::of(request)?;
        // An export changes nothing, but is logged because it reads tenants' files.
        let export = async {
            let key = optional_key(&caller, &name)?;
            let output =
                requests::export_set_aside(&self.0, &caller.grant, key.as_ref(), whole_cache).await?;
            let chunks = stream::try_unfold(Some(output), async |output| {
                let Some(mut output) = output else { return Ok(None) };
                if let Some(data) = output.next().await.map_err(Refusal::from)? {
                    return Ok(Some((
                        v1::ExportSetAsideResponse { data, problems: Vec::new() },
                        Some(output),
                    )));
                }
                let problems = output.result().await.map_err(Refusal::from)?;
                Ok((!problems.is_empty())
                    .then(|| (v1::ExportSetAsideResponse { data: Vec::new(), problems }, None)))
            });
            Ok(chunks.boxed())
        };
        self.change(&caller, "ExportSetAside", &name, &Labels::new(), export).await
    }

    async fn remove_set_aside(
        &self,
        request: Request<v1::RemoveSetAsideRequest>,
    ) -> Reply<v1::RemoveSetAsideResponse> {
        let (caller, v1::RemoveSetAsideRequest { name }) = Caller::of(request)?;
        let remove = async {
            requests::remove_set_aside(&self.0, &caller.grant.qualified_key(&name)?).await?;
            Ok(v1::RemoveSetAsideResponse {})
        };
        self.change(&caller, "RemoveSetAside", &name, &Labels::new(), remove).await
    }

    async fn get(&self, request: Request<v1::GetRequest>) -> Reply<v1::GetResponse> {
        let (caller, request) = Caller::of(request)?;
        let record = self.0.units().get(&requests::key(&self.0, &caller.grant, &request.name)?)?;
        Ok(Response::new(v1::GetResponse { unit: Some(replies::unit(&record, Detail::Whole)) }))
    }

    async fn list(&self, request: Request<v1::ListRequest>) -> Reply<v1::ListResponse> {
        let (caller, v1::ListRequest { labels, all_owners, target, omit_usage }) = Caller::of(request)?;
        let has_labels =
            |record: &Record| labels.iter().all(|(key, value)| record.spec.labels.get(key) == Some(value));
        let has_target = |record: &Record| target.is_empty() || record.is_at(target.as_ref());
        let records = self.0.units().list(|record| {
            is_visible(&caller, all_owners, record) && has_labels(record) && has_target(record)
        });
        let detail = if omit_usage { Detail::Event } else { Detail::Summary };
        Ok(Response::new(v1::ListResponse {
            units: records.iter().map(|record| replies::unit(record, detail)).collect(),
        }))
    }

    async fn watch(&self, request: Request<v1::WatchRequest>) -> Reply<Self::WatchStream> {
        let (caller, v1::WatchRequest { name, all_owners }) = Caller::of(request)?;
        let key = (!name.is_empty()).then(|| requests::key(&self.0, &caller.grant, &name)).transpose()?;
        let is_watched = move |record: &Record| {
            key.as_ref().map_or_else(|| is_visible(&caller, all_owners, record), |key| record.key == *key)
        };
        Ok(Response::new(events::stream(Arc::clone(&self.0), is_watched).map(Ok).boxed()))
    }

    async fn logs(&self, request: Request<v1::LogsRequest>) -> Reply<Self::LogsStream> {
        let (caller, request) = Caller::of(request)?;
        let reader = requests::logs(
            &self.0,
            &requests::key(&self.0, &caller.grant, &request.name)?,
            request.tail,
            request.follow,
        )?;
        let chunks = stream::try_unfold(reader, async |mut reader| {
            let chunk = reader.next().await.map_err(Refusal::from)?;
            Ok(chunk
                .map(|chunk| (v1::LogsResponse { data: chunk.data, skipped_bytes: chunk.skipped }, reader)))
        });
        Ok(Response::new(chunks.boxed()))
    }

    async fn info(&self, request: Request<v1::InfoRequest>) -> Reply<v1::InfoResponse> {
        let (Caller { grant, .. }, _) = Caller::of(request)?;
        let info = requests::info(&self.0, &grant);
        let foreign = requests::foreign_mounts(&self.0, &grant).map_err(Refusal::from)?;
        Ok(Response::new(v1::InfoResponse {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            kernel: host::kernel_release(),
            cgroup: replies::text(info.cgroup.path()),
            owner: grant.owner.to_string(),
            mount_roots: grant.mount_roots.iter().map(|root| replies::text(root)).collect(),
            source_roots: grant.source_roots.iter().map(|root| replies::text(root)).collect(),
            memory_budget_bytes: info.memory_budget,
            memory_requested_bytes: info.memory_requested,
            units: replies::count(info.units),
            max_units: self.0.env().settings().max_units,
            defaults: Some(replies::resources((*self.0.env().defaults()).into())),
            draining: info.draining,
            can_keep_open_files: !host::is_container_mode(),
            warnings: info.warnings,
            memory_left_bytes: info.memory_left,
            memory_reserved_bytes: info.memory_reserved,
            units_left: replies::count(info.units_left),
            foreign_mounts: foreign
                .into_iter()
                .map(|mount| v1::ForeignMount { target: replies::text(&mount.point), r#type: mount.kind })
                .collect(),
        }))
    }

    async fn drain(&self, request: Request<v1::DrainRequest>) -> Reply<v1::DrainResponse> {
        let (caller, request) = Caller::of(request)?;
        let drain = async {
            caller.grant.check_operator()?;
            let timeout = decode::duration("timeout", request.timeout)?.unwrap_or(DEFAULT_DRAIN_TIMEOUT);
            Ok(v1::DrainResponse { units: summaries(&requests::drain(&self.0, timeout).await?) })
        };
        self.change(&caller, "Drain", "", &Labels::new(), drain).await
    }

    async fn undrain(&self, request: Request<v1::UndrainRequest>) -> Reply<v1::UndrainResponse> {
        let (caller, _) = Caller::of(request)?;
        let undrain = async {
            caller.grant.check_operator()?;
            Ok(v1::UndrainResponse { units: summaries(&requests::undrain(&self.0).await?) })
        };
        self.change(&caller, "Undrain", "", &Labels::new(), undrain).await
    }

    async fn watch_demand(&self, request: Request<v1::WatchDemandRequest>) -> Reply<Self::WatchDemandStream> {
        let (Caller { grant, .. }, _) = Caller::of(request)?;
        Ok(Response::new(events::demands(requests::watch_demand(&self.0, &grant)?).map(Ok).boxed()))
    }

    async fn reserve(&self, request: Request<v1::ReserveRequest>) -> Reply<v1::ReserveResponse> {
        let (Caller { grant, .. }, request) = Caller::of(request)?;
        let requested_bytes = requests::reserve(&self.0, &grant, decode::answer(request))?;
        Ok(Response::new(v1::ReserveResponse { requested_bytes }))
    }
}
