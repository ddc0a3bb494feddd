//! How the agent tells one mount from another.

use serde::{Deserialize, Serialize};

/// Identifies a mount. The kernel reuses `id` and `device` at once, but never reuses `unique`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountId {
    pub id: u64,
    pub device: u64,
    /// Known from Linux 6.8 on, for mounts that root may look into.
    pub unique: Option<u64>,
}
