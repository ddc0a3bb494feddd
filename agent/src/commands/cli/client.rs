//! The commands that call the agent.

use super::arguments::{CacheCall, Call, Output, RuntimeCall, SetAsideCall};
use super::import::import_runtime;
use super::progress::with_progress;
use super::unit_arguments::read_secrets;
use super::{json, lookup, self_test, text, top};
use crate::commands::print_error;
use anyhow::Result;
use mountwarden_api::{Client, v1};
use serde_json::Value;
use std::io::{IsTerminal, Write};
use std::path::Path;
use std::time::Duration;
use tonic::{Code, Status};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

const REPLY_MARGIN: Duration = Duration::from_secs(3);
const RECONNECT_DELAY: Duration = Duration::from_millis(500);

impl Output {
    pub fn print(self, text: impl FnOnce() -> String, json: impl FnOnce() -> Value) -> Result<()> {
        let page = if self == Self::Json { json().to_string() } else { text() };
        Ok(writeln!(std::io::stdout(), "{}", page.trim_end())?)
    }

    /// Each row is a result, what was checked, and a message that may be empty.
    pub fn print_checks(self, rows: &[[String; 3]]) -> Result<()> {
        let object = |[result, check, message]: &[String; 3]| serde_json::json!({ "check": check, "result": result, "message": (!message.is_empty()).then_some(message) });
        self.print(|| text::table(rows.iter().cloned()), || rows.iter().map(object).collect())
    }

    /// For a call whose reply is empty.
    fn done(self, text: String) -> Result<()> {
        self.print(|| text, || serde_json::json!({}))
    }
}

pub async fn run(call: Call, socket: &Path, output: Output) -> Result<()> {
    dispatch(call, socket, output).await.map_err(|error| explain(error, socket))
}

fn explain(error: anyhow::Error, socket: &Path) -> anyhow::Error {
    match error.downcast_ref::<Status>().and_then(transport_error) {
        Some(fault) => Status::unavailable(format!(
            "cannot reach the agent at {socket:?}: {fault}; check that `mountwarden serve` is running, and that you are root"
        ))
        .into(),
        None => error,
    }
}

async fn drain(mut agent: Client, timeout: Option<prost_types::Duration>, output: Output) -> Result<()> {
    let reply = with_progress("draining", agent.drain(v1::DrainRequest { timeout })).await?;
    print_outcomes(&reply.into_inner().units, &[v1::State::Stuck], output)
}

/// The root cause of a transport error. `None` if the agent itself sent the status.
fn transport_error(status: &Status) -> Option<String> {
    let causes = std::iter::successors(std::error::Error::source(status), |error| error.source());
    causes.last().map(ToString::to_string)
}

async fn dispatch(call: Call, socket: &Path, output: Output) -> Result<()> {
    let mut agent = mountwarden_api::connect(socket);
    match call {
        Call::Mount(mount) => start(agent, mount.into_request()?, output).await,
        Call::Run(unit) => start(agent, unit.into_request()?, output).await,
        Call::Stop { name, grace } => {
            let stop = agent.stop(v1::StopRequest { name: name.clone(), grace });
            let result = with_progress(&format!("stopping {name}"), stop)
                .await?
                .into_inner()
                .result
                .unwrap_or_default();
            output.print(
                || format!("{name} is stopped: {}", text::stop_result(&result)),
                || json::stop_result(&result),
            )
        }
        Call::Restart { name, runtime, wait, force, argv } => {
            let request = v1::RestartRequest {
                name: name.clone(),
                argv,
                runtime: runtime.unwrap_or_default(),
                wait,
                force,
            };
            let reply =
                with_progress(&format!("restarting {name}"), agent.restart(request)).await?.into_inner();
            let unit = v1::Unit { stop_result: reply.stop_result, ..reply.unit.unwrap_or_default() };
            output.print(|| text::restarted(&unit), || json::unit(&unit))
        }
        Call::Bind { name, target, read_only, subpath, create_target, pod_name } => {
            let done = format!("{name} is bound on {target:?}");
            let bind = v1::Bind {
                target,
                read_only,
                subpath: subpath.unwrap_or_default(),
                create: create_target,
                pod: pod_name.unwrap_or_default(),
            };
            agent.bind(v1::BindRequest { name, bind: Some(bind) }).await?;
            output.done(done)
        }
        Call::Unbind { target } => {
            let unbind = agent.unbind(v1::UnbindRequest { target: target.clone() });
            let stopped =
                with_progress(&format!("unbinding {target}"), unbind).await?.into_inner().stop_result;
            let rest = stopped
                .as_ref()
                .map(|result| format!(", and its unit is stopped: {}", text::stop_result(result)));
            output.print(
                || format!("{target:?} is unbound{}", rest.unwrap_or_default()),
                || serde_json::json!({ "stop_result": stopped.as_ref().map(json::stop_result) }),
            )
        }
        Call::SetLimits { name, resources } => {
            let request = v1::SetLimitsRequest { name, resources: Some(resources.into()) };
            let unit = agent.set_limits(request).await?.into_inner().unit.unwrap_or_default();
            output.print(|| text::resources(&unit.resources.unwrap_or_default()), || json::unit(&unit))
        }
        Call::SetSecrets { name, secrets } => {
            agent
                .set_secrets(v1::SetSecretsRequest { name: name.clone(), secrets: read_secrets(&secrets)? })
                .await?;
            output.done(format!("{name} has its new secrets"))
        }
        Call::Stats { name } => {
            let stats = agent.stats(v1::StatsRequest { name }).await?.into_inner();
            output.print(|| text::stats(&stats), || json::stats(&stats))
        }
        Call::Runtime(RuntimeCall::Import { name, archive }) => {
            let runtime =
                with_progress(&format!("importing {name}"), import_runtime(agent, name.clone(), &archive))
                    .await?;
            output.print(|| format!("{name} is {}", runtime.digest), || json::runtime(&runtime))
        }
        Call::Runtime(RuntimeCall::List) => {
            let runtimes = agent.list_runtimes(v1::ListRuntimesRequest {}).await?.into_inner().runtimes;
            output.print(|| text::runtimes(&runtimes), || runtimes.iter().map(json::runtime).collect())
        }
        Call::Runtime(RuntimeCall::Remove { name }) => {
            agent.remove_runtime(v1::RemoveRuntimeRequest { name: name.clone() }).await?;
            output.done(format!("{name} is removed"))
        }
        Call::Cache(CacheCall::List) => {
            let caches = agent.list_caches(v1::ListCachesRequest {}).await?.into_inner().caches;
            for cache in caches.iter().filter(|cache| !cache.problem.is_empty()) {
                print_error(&format!(
                    "mountwarden: cannot measure the cache of {}: {}",
                    cache.name, cache.problem
                ));
            }
            let all = v1::ListRequest { all_owners: true, omit_usage: true, ..Default::default() };
            let units = agent.list(all).await?.into_inner().units;
            output.print(|| text::caches(&caches, &units), || caches.iter().map(json::cache).collect())
        }
        Call::Cache(CacheCall::Prune { name }) => {
            with_progress(
                &format!("pruning {name}"),
                agent.prune_cache(v1::PruneCacheRequest { name: name.clone() }),
            )
            .await?;
            output.done(format!("the cache of {name} is gone"))
        }
        Call::SetAside(call) => set_aside(agent, call, output).await,
        Call::List { labels } => {
            let units = agent
                .list(v1::ListRequest {
                    labels: labels.into_iter().collect(),
                    all_owners: true,
                    ..Default::default()
                })
                .await?
                .into_inner()
                .units;
            output.print(|| text::list(&units), || units.iter().map(json::unit).collect())
        }
        Call::Status { name, tail } => {
            let (name, unit) = lookup::find(&mut agent, &name).await?;
            let log = match output {
                // The unit may have gone meanwhile, and its status is worth having without its log.
                Output::Text => end_of_log(agent, name, tail).await.unwrap_or_default(),
                Output::Json => Vec::new(),
            };
            output.print(|| text::status(&unit) + &text::log(&log), || json::unit(&unit))
        }
        Call::Logs { name, tail, follow } => {
            let (name, _) = lookup::find(&mut agent, &name).await?;
            logs(agent, v1::LogsRequest { name, tail, follow }).await
        }
        Call::Watch { name } => {
            watch(agent, v1::WatchRequest { name: name.unwrap_or_default(), all_owners: true }, output).await
        }
        Call::Top { interval, once } => top::run(agent, interval, once, output).await,
        Call::Info => {
            let info = agent.info(v1::InfoRequest {}).await?.into_inner();
            output.print(|| text::info(&info), || json::info(&info))
        }
        Call::SelfTest => self_test::run(agent, output).await,
        Call::Health => {
            HealthClient::new(mountwarden_api::channel(socket)).check(HealthCheckRequest::default()).await?;
            output.done("the agent is serving".to_owned())
        }
        Call::Drain { best_effort: true, timeout, .. } => {
            let time = timeout.and_then(|time| Duration::try_from(time).ok()).unwrap_or_default();
            match tokio::time::timeout(time.saturating_add(REPLY_MARGIN), drain(agent, timeout, output)).await
            {
                Ok(Ok(())) => {}
                Ok(Err(error)) => print_error(&format!("mountwarden: {:#}", explain(error, socket))),
                Err(_) => print_error("mountwarden: the agent does not answer"),
            }
            Ok(())
        }
        Call::Drain { undo: false, timeout, .. } => drain(agent, timeout, output).await,
        Call::Drain { undo: true, .. } => {
            let units = with_progress("starting the drained units", agent.undrain(v1::UndrainRequest {}))
                .await?
                .into_inner()
                .units;
            print_outcomes(&units, &[v1::State::Failed, v1::State::Stuck], output)
        }
    }
}

async fn start(mut agent: Client, request: v1::StartRequest, output: Output) -> Result<()> {
    let what = format!("starting {}", request.name);
    let unit = with_progress(&what, agent.start(request)).await?.into_inner().unit.unwrap_or_default();
    output.print(|| text::started(&unit), || json::unit(&unit))
}

async fn set_aside(mut agent: Client, call: SetAsideCall, output: Output) -> Result<()> {
    match call {
        SetAsideCall::List { name } => {
            let request = v1::ListSetAsideRequest { name: name.unwrap_or_default() };
            let v1::ListSetAsideResponse { files, omitted, problems } =
                agent.list_set_aside(request).await?.into_inner();
            print_problems(&problems);
            if omitted > 0 {
                print_error(&format!(
                    "mountwarden: {omitted} more files are not listed; an export has them all"
                ));
            }
            output.print(|| text::set_aside(&files), || files.iter().map(json::set_aside).collect())
        }
        SetAsideCall::Export { name, whole_cache } => {
            let mut stdout = std::io::stdout();
            anyhow::ensure!(
                !stdout.is_terminal(),
                "a terminal would garble the tar; add `> files.tar`, and run `kubectl exec` without -t"
            );
            let request = v1::ExportSetAsideRequest { name: name.unwrap_or_default(), whole_cache };
            let mut chunks = agent.export_set_aside(request).await?.into_inner();
            while let Some(chunk) = chunks.message().await? {
                stdout.write_all(&chunk.data)?;
                print_problems(&chunk.problems);
            }
            Ok(stdout.flush()?)
        }
        SetAsideCall::Remove { name } => {
            agent.remove_set_aside(v1::RemoveSetAsideRequest { name: name.clone() }).await?;
            output.done(format!("the set-aside files of {name} are gone"))
        }
    }
}

fn print_problems(problems: &[String]) {
    problems.iter().for_each(|problem| print_error(&format!("mountwarden: {problem}")));
}

/// Prints each unit's outcome. Fails if any unit is in one of `failure_states`.
fn print_outcomes(units: &[v1::Unit], failure_states: &[v1::State], output: Output) -> Result<()> {
    output.print(|| text::outcomes(units), || units.iter().map(json::unit).collect())?;
    match units.iter().filter(|unit| failure_states.contains(&unit.state())).count() {
        0 => Ok(()),
        count => Err(Status::failed_precondition(format!("{count} of the units failed or are stuck")).into()),
    }
}

async fn end_of_log(mut agent: Client, name: String, lines: u32) -> Result<Vec<u8>> {
    let mut chunks =
        agent.logs(v1::LogsRequest { name, tail: Some(lines), follow: false }).await?.into_inner();
    let mut log = Vec::new();
    while let Some(chunk) = chunks.message().await? {
        log.extend(chunk.data);
    }
    Ok(log)
}

async fn logs(mut agent: Client, request: v1::LogsRequest) -> Result<()> {
    let mut chunks = agent.logs(request).await?.into_inner();
    while let Some(chunk) = chunks.message().await? {
        if chunk.skipped_bytes > 0 {
            print_error(&format!(
                "\nmountwarden: {} bytes were trimmed before they could be read",
                chunk.skipped_bytes
            ));
        }
        std::io::stdout().write_all(&chunk.data)?;
        std::io::stdout().flush()?;
    }
    Ok(())
}

async fn watch(mut agent: Client, request: v1::WatchRequest, output: Output) -> Result<()> {
    let print = |event: &v1::WatchResponse| output.print(|| text::event(event), || json::event(event));
    let mut events = agent.watch(request.clone()).await?.into_inner();
    loop {
        while let Ok(Some(event)) = events.message().await {
            print(&event)?;
        }
        print(&v1::WatchResponse {
            kind: v1::EventKind::Gap.into(),
            time: Some(std::time::SystemTime::now().into()),
            unit: None,
        })?;
        events = loop {
            tokio::time::sleep(RECONNECT_DELAY).await;
            match agent.watch(request.clone()).await {
                Err(status) if status.code() == Code::Unavailable || transport_error(&status).is_some() => {}
                result => break result?.into_inner(),
            }
        };
    }
}
