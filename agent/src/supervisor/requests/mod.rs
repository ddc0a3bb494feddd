//! What the servers in `front` and the commands ask of the supervisor.

mod admission;
mod adopt;
mod await_ready;
mod binds;
mod caches;
mod container_mode;
mod directories;
mod drain;
mod fusermount;
mod guards;
mod info;
mod paths;
mod repeats;
mod resize;
mod restart;
mod runtimes;
mod services;
mod sizing;
mod start;
mod start_request;
mod stop;
mod uninstall;
mod units;

pub use adopt::open;
pub use binds::{Unbound, bind, unbind};
pub use caches::{
    count_left_over_caches, export_set_aside, list_caches, list_set_aside, prune_cache, remove_set_aside,
};
pub use container_mode::drain_for_exit;
pub use directories::{DirectoryRequest, delete_directory, make_directory};
pub use drain::{DEFAULT_DRAIN_TIMEOUT, drain, undrain};
pub use fusermount::{serve_daemon, unit_of_daemon};
pub use info::{check_health, foreign_mounts, info};
pub use repeats::{repeats_bind, repeats_secrets, repeats_start};
pub use resize::set_limits;
pub use restart::{RestartRequest, restart};
pub use runtimes::{import_runtime, list_runtimes, remove_runtime};
pub use services::{TransientUnit, find_service, start_service};
pub use sizing::{reserve, watch_demand};
pub use start::start;
pub use start_request::StartRequest;
pub use stop::{StopOutcome, stop};
pub use uninstall::uninstall;
pub use units::{Stats, key, logs, set_secrets, stats};
