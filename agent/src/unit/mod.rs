//! What a unit is: its spec, the rules for one, and its life as a state machine.
//! Everything here is pure: no I/O and no clock.

mod bind;
mod checks;
mod fuse_options;
mod life;
mod machine;
mod mask;
#[cfg(test)]
mod model;
pub mod mount_options;
mod name;
pub mod nfs_options;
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
mod spec;
pub mod variables;

pub use bind::{Bind, Bound, MAX_BINDS};
pub use checks::{MAX_DURATION, check_duration, check_path};
pub use fuse_options::FuseOptions;
pub use life::{Cause, Ending, Health, Life, MountId, Phase, State, Tally, Wanted};
pub use machine::{Effect, Event, News, STEADY_AFTER};
pub use mask::Mask;
pub use name::{Digest, Key, Name, Owner};
pub use pod::PodUid;
pub use policy::{Grant, MountFlag, Policy};
pub use program::{Cache, Placeholders, Program, SECRETS_VARIABLE, User};
pub use refusal::{Code, Refusal};
pub use repair::{Consumer, RepairReport};
pub use resources::{Limits, MIN_MEMORY, Resources};
pub use rule::Rule;
pub use secrets::{MAX_SECRET_BYTES, MAX_SECRETS, Secrets};
pub use service::{RestartOn, Service, ServiceKind, ServiceStatus};
pub use spec::{KernelMount, Labels, Restart, RestartMode, Sidecar, Source, Spec, Stop, Target};
