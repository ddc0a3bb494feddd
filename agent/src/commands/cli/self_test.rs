//! `mountwarden self-test`: has the agent mount, crash, repair and stop a file system of its own.
//!
//! It uses only the API, so it can run in any pod that has the operator's socket.

use super::arguments::Output;
use crate::commands::self_test_daemon::MEMORY_LIMIT;
use anyhow::{Context, Result, ensure};
use mountwarden_api::{Client, v1};
use std::time::Duration;

/// In a child of the keeper, this path is the agent's binary on any host.
const AGENT: &str = "/proc/self/exe";
const DAEMON: &str = "mountwarden-self-test";
const CONSUMER: &str = "mountwarden-self-test-consumer";
const STATE_TIMEOUT: Duration = Duration::from_secs(60);

struct SelfTest {
    agent: Client,
    passed: Vec<(&'static str, String)>,
}

pub async fn run(mut agent: Client, output: Output) -> Result<()> {
    let info = agent.info(v1::InfoRequest {}).await?.into_inner();

    let target = format!("{}/{DAEMON}", info.mount_roots.first().context("the agent has no mount root")?);
    let mut test = SelfTest { agent, passed: Vec::new() };
    // Cleans up after an interrupted self-test.
    let _ = test.stop().await;
    let exercised = test.exercise(&target).await;
    let result = exercised.and(test.stop().await);

    let passed = test.passed.into_iter().map(|(step, message)| ["ok".to_owned(), step.to_owned(), message]);
    let warnings = info.warnings.into_iter().map(|text| ["warning".to_owned(), "agent".to_owned(), text]);
    let rows: Vec<[String; 3]> = passed.chain(warnings).collect();
    output.print_checks(&rows)?;
    result.context("the self-test failed")
}

impl SelfTest {
    async fn exercise(&mut self, target: &str) -> Result<()> {
        let spec = |role: &str| v1::Spec {
            resources: Some(v1::Resources {
                memory_limit_bytes: Some(MEMORY_LIMIT.into()),
                cpu_limit_millis: Some(1000),
                ..Default::default()
            }),
            ..v1::Spec::program([AGENT, "trial", role, target])
        };
        let mut mount = spec("daemon").on(target);
        mount.target.iter_mut().for_each(|target| target.create = true);
        let started = self.agent.start(v1::StartRequest::new(DAEMON, mount)).await?.into_inner();
        self.passed.push(("mount", format!("on {target}, in {}", started.unit.unwrap_or_default().cgroup)));

        self.agent.start(v1::StartRequest::new(CONSUMER, spec("consumer"))).await?;
        let consumer = self.await_state(CONSUMER, &[v1::State::Exited, v1::State::Failed]).await?;
        let daemon = self.await_state(DAEMON, &[v1::State::Ready, v1::State::Failed]).await?;
        let ending = daemon.last_ending.unwrap_or_default();
        if ending.reason() == v1::Reason::Oom {
            self.passed.push(("memory limit", "the daemon was killed when it overran it".to_owned()));
        }
        ensure!(
            consumer.state() == v1::State::Exited && ending.reason() == v1::Reason::Oom,
            "the consumer last printed {:?}. The daemon: {}",
            self.last_line(CONSUMER).await?,
            ending.message
        );
        self.passed.push(("repair", "a running consumer got the new mount".to_owned()));
        Ok(())
    }

    async fn stop(&mut self) -> Result<()> {
        let request = |name: &str| v1::StopRequest { name: name.to_owned(), grace: None };
        let consumer = self.agent.stop(request(CONSUMER)).await;
        let result = self.agent.stop(request(DAEMON)).await?.into_inner().result.unwrap_or_default();
        consumer?;
        ensure!(result.outcome() == v1::StopOutcome::Clean, "the stop was forced: {}", result.message);
        if !self.passed.is_empty() {
            self.passed.push(("stop", "clean".to_owned()));
        }
        Ok(())
    }

    async fn await_state(&self, name: &str, states: &[v1::State]) -> Result<v1::Unit> {
        let wait = async {
            loop {
                let reply = self.agent.clone().get(v1::GetRequest { name: name.to_owned() }).await?;
                if let Some(unit) = reply.into_inner().unit.filter(|unit| states.contains(&unit.state())) {
                    return Ok(unit);
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        tokio::time::timeout(STATE_TIMEOUT, wait)
            .await
            .with_context(|| format!("timed out waiting for {name}"))?
    }

    async fn last_line(&self, name: &str) -> Result<String> {
        let request = v1::LogsRequest { name: name.to_owned(), tail: Some(1), follow: false };
        let chunk = self.agent.clone().logs(request).await?.into_inner().message().await?;
        Ok(String::from_utf8_lossy(chunk.unwrap_or_default().data.trim_ascii()).into_owned())
    }
}
