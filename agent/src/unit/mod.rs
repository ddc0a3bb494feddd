//! What a unit is: its spec, the validation of specs, and its state machine.
//! Everything here is pure: no I/O and no clock.

mod bind;
mod cause;
mod checks;
mod fuse_options;
mod identity;
pub mod machine;
mod mask;
#[cfg(test)]
mod model;
mod mount_id;
pub mod mount_options;
mod name;
pub mod nfs_options;
pub mod paths;
mod pause;
mod pod;
mod policy;
mod program;
pub mod quantity;
mod refusal;
mod repair;
mod resources;
mod rule;
mod secrets;
mod service;
pub mod service_status;
mod spec;
mod status;
mod target;
pub mod variables;

pub use bind::{Bind, MAX_BINDS, ResolvedBind};
pub use cause::Cause;
pub use checks::{MAX_DURATION, MAX_PATH_BYTES, check_duration, check_path, check_text};
pub use fuse_options::FuseOptions;
pub use identity::{Identity, volume_at};
pub use machine::{Effect, Event, Notification, STEADY_AFTER};
pub use mask::Mask;
pub use mount_id::MountId;
pub use name::{Digest, Key, Name, Owner};
pub use pause::{DEFAULT_PAUSE_LIMIT, PauseReport, STAND_IN_MEMORY, StandIn};
pub use pod::PodUid;
pub use policy::{Grant, MountFlag, Policy};
pub use program::{Cache, Placeholders, Program, SECRETS_VARIABLE, User};
pub use refusal::{Code, Refusal};
pub use repair::{Consumer, RepairReport};
pub use resources::{Limits, MIN_MEMORY, Resources};
pub use rule::Rule;
pub use secrets::{MAX_SECRET_BYTES, MAX_SECRETS, Secrets};
pub use service::{RestartOn, Service, ServiceKind};
pub use service_status::ServiceStatus;
pub use spec::{KernelMount, Labels, Restart, RestartMode, Sidecar, Source, Spec, Stop};
pub use status::{Counters, Ending, Health, Phase, State, UnitStatus, Wanted};
pub use target::Target;
