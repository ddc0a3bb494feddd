//! The gRPC API of mountwarden, and a client for it.
//!
//! ```no_run
//! use mountwarden_api::v1::{Resources, Spec, StartRequest};
//!
//! # async fn example() -> Result<(), tonic::Status> {
//! let target = "/var/lib/kubelet/plugins/example/photos";
//! let spec = Spec {
//!     resources: Some(Resources { memory_limit_bytes: Some(256 << 20), ..Default::default() }),
//!     ..Spec::program(["rclone", "mount", "store:photos", target]).on(target)
//! };
//! let mut agent = mountwarden_api::connect(mountwarden_api::DEFAULT_SOCKET);
//! agent.start(StartRequest::new("photos", spec)).await?;
//! # Ok(())
//! # }
//! ```

use hyper_util::rt::TokioIo;
use std::path::PathBuf;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

/// The messages and services of the `mountwarden.v1` package.
#[expect(clippy::large_enum_variant, reason = "boxing a variant would break callers")]
pub mod v1 {
    tonic::include_proto!("mountwarden.v1");

    /// The package's encoded `FileDescriptorSet`, for server reflection.
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}

/// Where the agent listens unless it is told otherwise.
pub const DEFAULT_SOCKET: &str = "/run/mountwarden/api/v1.sock";

/// The list of a node's units may exceed gRPC's default limit of 4 MiB.
const MAX_REPLY_BYTES: usize = 64 << 20;

/// A client of the agent. Clones share one connection.
pub type Client = v1::agent_service_client::AgentServiceClient<Channel>;

/// Returns a client that connects at its first call, and again whenever the agent has restarted.
/// While the agent is down, calls fail with `UNAVAILABLE`.
///
/// # Panics
///
/// Outside a Tokio runtime.
pub fn connect(socket: impl Into<PathBuf>) -> Client {
    Client::new(channel(socket)).max_decoding_message_size(MAX_REPLY_BYTES)
}

/// The connection under [`connect`], for the agent's other services, such as health.
///
/// # Panics
///
/// Outside a Tokio runtime.
pub fn channel(socket: impl Into<PathBuf>) -> Channel {
    let socket = socket.into();
    let connector = tower::service_fn(move |_| {
        let socket = socket.clone();
        async move { UnixStream::connect(socket).await.map(TokioIo::new) }
    });
    Endpoint::from_static("http://localhost").connect_with_connector_lazy(connector)
}

impl v1::Spec {
    /// A spec that runs `argv` as a plain process, with every default.
    pub fn program(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let argv = argv.into_iter().map(Into::into).collect();
        let program = v1::Program { argv, ..Default::default() };
        Self { source: Some(v1::spec::Source::Program(program)), ..Default::default() }
    }

    /// The same spec, mounting on `target`.
    #[must_use]
    pub fn on(self, target: impl Into<String>) -> Self {
        let location = Some(v1::target::Location::Path(target.into()));
        Self { target: Some(v1::Target { location, create: false }), ..self }
    }
}

impl v1::StartRequest {
    /// A request to start `spec` under `name`.
    pub fn new(name: impl Into<String>, spec: v1::Spec) -> Self {
        Self { name: name.into(), spec: Some(spec), ..Default::default() }
    }
}
