//! What a unit is: its spec, the rules for one, and its life as a state machine.
//! Everything here is pure: no I/O and no clock.

mod bind;
mod checks;
mod life;
mod machine;
#[cfg(test)]
mod model;
pub mod mount_options;
mod name;
mod pod;
mod policy;
mod program;
pub mod quantity;
mod refusal;
mod resources;
mod secrets;
mod spec;

pub use bind::{Bind, Bound, MAX_BINDS};
pub use checks::{check_duration, check_path};
pub use life::{Cause, Ending, Health, Life, MountId, Phase, RepairReport, State, Tally, Wanted};
pub use machine::{Effect, Event, News, STEADY_AFTER};
pub use name::{Digest, Key, Name, Owner};
pub use pod::PodUid;
pub use policy::{Grant, MountFlag, Policy};
pub use program::{Cache, Placeholders, Program, SECRETS_VARIABLE};
pub use refusal::{Code, Refusal};
pub use resources::{Limits, MIN_MEMORY, Resources};
pub use secrets::{Mask, Secrets};
pub use spec::{KernelMount, Labels, Restart, RestartMode, Source, Spec, Stop, Target};
