//! The agent as it is packaged for each host OS. None of these hosts is booted: a guest reproduces their conditions.

mod arm64;
mod flatcar;
mod kubernetes;
mod machined;
mod talos;
pub mod workload;
