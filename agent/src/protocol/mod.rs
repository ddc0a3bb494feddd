//! The messages that the agent's own programs exchange. Each file says which messages must stay compatible across
//! releases.

pub mod fuse;
pub mod keeper;
pub mod stand_in;
pub mod systemd_run;
