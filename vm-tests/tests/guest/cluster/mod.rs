//! The tests on real Kubernetes. They share one cluster, so each test removes its own pods and units.

mod accounting;
mod chart;
mod claims;
mod csi;
mod csi_chart;
mod csi_memory;
mod csi_pause;
mod csi_sidecar;
mod daemon_images;
mod daemon_set;
mod elastic;
mod plugin;
mod readme;
mod rig;
pub mod volumes;
