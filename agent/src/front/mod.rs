//! The supervisor's servers. Each only translates its protocol; the rules are in `unit` and `supervisor`.

mod caller;
pub mod fuse_socket;
pub mod grpc;
pub mod metrics;
pub mod systemd;
