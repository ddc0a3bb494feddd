//! The ways in. Each front only translates its protocol; the rules live in `unit` and `supervisor`.

pub mod cli;
mod console;
mod features;
pub mod fusermount;
mod grpc;
mod host_entry;
mod init;
mod metrics;
mod serve;
mod trial;
