//! What a unit is: its spec, the rules for one, and its life as a state machine.
//! Everything here is pure: no I/O and no clock.

mod life;
mod machine;
#[cfg(test)]
mod model;
mod name;
pub mod quantity;
mod refusal;
mod resources;
mod spec;

pub use life::{Cause, Ending, Health, Life, MountId, Phase, RepairReport, State, Wanted};
pub use machine::{Effect, Event, News, STEADY_AFTER};
pub use name::{Key, Name, Owner};
pub use refusal::{Code, Refusal};
pub use resources::{Limits, MIN_MEMORY, Resources};
pub use spec::{Program, Restart, RestartMode, Source, Spec, Stop, Target, check_duration};
