//! The messages that the agent's own programs exchange. Each file says which of them cross releases.

pub mod fuse;
pub mod keeper;
pub mod systemd_run;
