//! The commands that call the agent.

use super::arguments::{Call, Output};
use super::progress::with_progress;
use super::{complain, json, text, top};
use anyhow::Result;
use mountwarden_api::{Client, v1};
use serde_json::Value;
use std::io::Write;
use std::path::Path;
use std::time::Duration;
use tonic::{Code, Status};

const RECONNECT_DELAY: Duration = Duration::from_millis(500);

impl Output {
    pub fn print(self, text: impl FnOnce() -> String, json: impl FnOnce() -> Value) -> Result<()> {
        let page = if self == Self::Json { json().to_string() } else { text() };
        Ok(writeln!(std::io::stdout(), "{}", page.trim_end())?)
    }
}

pub async fn run(call: Call, socket: &Path, output: Output) -> Result<()> {
    let result = dispatch(call, mountwarden_api::connect(socket), output).await;
    result.map_err(|error| match error.downcast_ref::<Status>().and_then(transport_fault) {
        Some(fault) => Status::unavailable(format!(
            "cannot reach the agent at {socket:?}: {fault}; check that `mountwarden serve` is running, and that you are root"
        ))
        .into(),
        None => error,
    })
}

/// The root cause of a status that the agent did not send.
fn transport_fault(status: &Status) -> Option<String> {
    let causes = std::iter::successors(std::error::Error::source(status), |error| error.source());
    causes.last().map(ToString::to_string)
}

async fn dispatch(call: Call, mut agent: Client, output: Output) -> Result<()> {
    match call {
        Call::Mount { target, unresponsive_after, unit } => {
            start(agent, unit.into_request(Some(target), unresponsive_after), output).await
        }
        Call::Run(unit) => start(agent, unit.into_request(None, None), output).await,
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
        Call::List => {
            let units = agent.list(v1::ListRequest {}).await?.into_inner().units;
            output.print(|| text::list(&units), || units.iter().map(json::unit).collect())
        }
        Call::Status { name } => {
            let unit = agent.get(v1::GetRequest { name }).await?.into_inner().unit.unwrap_or_default();
            output.print(|| text::status(&unit), || json::unit(&unit))
        }
        Call::Logs { name, tail, follow } => logs(agent, v1::LogsRequest { name, tail, follow }).await,
        Call::Watch { name } => {
            watch(agent, v1::WatchRequest { name: name.unwrap_or_default() }, output).await
        }
        Call::Top { interval, once } => top::run(agent, interval, once, output).await,
        Call::Info => {
            let info = agent.info(v1::InfoRequest {}).await?.into_inner();
            output.print(|| text::info(&info), || json::info(&info))
        }
        Call::Drain { undo: false, timeout } => {
            let units = with_progress("draining", agent.drain(v1::DrainRequest { timeout }))
                .await?
                .into_inner()
                .units;
            report(&units, v1::State::Stuck, output)
        }
        Call::Drain { undo: true, .. } => {
            let units = with_progress("starting the drained units", agent.undrain(v1::UndrainRequest {}))
                .await?
                .into_inner()
                .units;
            report(&units, v1::State::Failed, output)
        }
    }
}

async fn start(mut agent: Client, request: v1::StartRequest, output: Output) -> Result<()> {
    let what = format!("starting {}", request.name);
    let unit = with_progress(&what, agent.start(request)).await?.into_inner().unit.unwrap_or_default();
    output.print(|| text::started(&unit), || json::unit(&unit))
}

/// Prints what became of each unit, and fails if any is in the state `bad`.
fn report(units: &[v1::Unit], bad: v1::State, output: Output) -> Result<()> {
    output.print(|| text::outcomes(units), || units.iter().map(json::unit).collect())?;
    match units.iter().filter(|unit| unit.state() == bad).count() {
        0 => Ok(()),
        count => Err(Status::failed_precondition(format!(
            "{count} of the units are {}",
            text::word(bad.as_str_name())
        ))
        .into()),
    }
}

async fn logs(mut agent: Client, request: v1::LogsRequest) -> Result<()> {
    let mut chunks = agent.logs(request).await?.into_inner();
    while let Some(chunk) = chunks.message().await? {
        if chunk.skipped_bytes > 0 {
            complain(&format!(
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
                Err(status) if status.code() == Code::Unavailable || transport_fault(&status).is_some() => {}
                result => break result?.into_inner(),
            }
        };
    }
}
