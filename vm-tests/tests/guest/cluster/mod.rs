//! The tests on real Kubernetes. They share one cluster, and each leaves it with no pod or unit of its own.

mod accounting;
mod chart;
mod csi;
mod csi_chart;
mod csi_sidecar;
mod daemon_set;
mod rig;
pub mod volumes;
