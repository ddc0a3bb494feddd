//! The ways in. Each front only translates its protocol; the rules live in `unit` and `supervisor`.

pub mod cli;
pub mod fusermount;
mod grpc;
mod serve;
