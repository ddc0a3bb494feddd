//! The metrics port. It serves `GET /metrics` to anyone who can reach it, and nothing else.

mod node;
mod units;

use crate::supervisor::Supervisor;
use anyhow::{Context, Result};
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use prometheus_client::encoding::prometheus_text;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

/// No client may use up the agent's descriptors or memory.
const MAX_CONNECTIONS: usize = 16;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// Retries until the port is free, because a port in use must not keep mounts from being supervised.
pub async fn serve(supervisor: Arc<Supervisor>, address: SocketAddr) {
    let mut bound = bind(address).await.inspect_err(|error| tracing::error!("{error:#}; trying again"));
    let listener = loop {
        match bound {
            Ok(listener) => break listener,
            Err(_) => sleep(RETRY_DELAY).await,
        }
        bound = bind(address).await;
    };
    tracing::info!(%address, "serving metrics");
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let next_scrape = Arc::new(NextScrape::default());
    while let Ok(permit) = Arc::clone(&permits).acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(crate::linux::packets::ACCEPT_PAUSE).await;
            continue;
        };
        let connection = serve_connection(Arc::clone(&supervisor), Arc::clone(&next_scrape), stream);
        tokio::spawn(async move { (timeout(CONNECTION_TIMEOUT, connection).await, drop(permit)) });
    }
}

async fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address} for metrics"))
}

/// When the next scrape may begin.
type NextScrape = tokio::sync::Mutex<Option<Instant>>;

async fn serve_connection(supervisor: Arc<Supervisor>, next_scrape: Arc<NextScrape>, stream: TcpStream) {
    let supervisor = &supervisor;
    let next_scrape = &next_scrape;
    let service = hyper::service::service_fn(|request: Request<_>| async move {
        let (status, text) = match (request.method(), request.uri().path()) {
            (&Method::GET | &Method::HEAD, "/metrics") => {
                (StatusCode::OK, scrape(supervisor, next_scrape).await)
            }
            (_, "/metrics") => (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".to_owned()),
            _ => (StatusCode::NOT_FOUND, "there is only /metrics\n".to_owned()),
        };
        Response::builder()
            .status(status)
            .header(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)
            .body(text)
    });
    let mut server = http1::Builder::new();
    server.keep_alive(false).max_buf_size(MAX_REQUEST_BYTES);
    let _ = server.serve_connection(TokioIo::new(stream), service).await;
}

/// Scrapes are spaced so that they take at most a third of the supervisor's time, however many clients there are.
async fn scrape(supervisor: &Supervisor, next_scrape: &NextScrape) -> String {
    let mut next = next_scrape.lock().await;
    tokio::time::sleep_until(next.unwrap_or_else(Instant::now)).await;
    let began = Instant::now();
    let mut text = String::new();
    let records = supervisor.units().list(|_| true);
    let mut registry = node::registry(supervisor, &records);
    registry.register_collector(Box::new(units::Units::sample(supervisor, &records)));
    // Writing to a string cannot fail.
    let _ = prometheus_text::encode(&mut text, &registry);
    *next = Some(Instant::now() + began.elapsed() * 2);
    text
}
