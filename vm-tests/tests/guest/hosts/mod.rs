//! The agent in each host's own form. No such host is booted: a guest rebuilds its conditions.

mod arm64;
mod flatcar;
mod kubernetes;
mod machined;
mod talos;
pub mod workload;
