//! The ways in. Each front only translates its protocol; the rules live in `unit` and `supervisor`.

mod caller;
pub mod cli;
mod console;
mod features;
mod fuse_socket;
pub mod fusermount;
mod grpc;
mod host_entry;
mod init;
mod metrics;
mod serve;
mod sidecar;
pub mod systemd;
mod trial;
pub mod umount;
