//! Watching units that are up: whether their mounts answer, whether limits hold them back, and what they have yet
//! to upload.

mod batch_probe;
mod monitor;
mod pressure;
mod probe;
mod uploads;

pub use batch_probe::BatchProber;
pub use monitor::monitor;
pub use probe::probe_for_caller;
pub use uploads::UploadMonitor;
