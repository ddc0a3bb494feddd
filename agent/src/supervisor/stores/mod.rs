//! The files that the agent keeps for its units. A store is a view of a folder, and knows nothing of the unit table.

mod caches;
mod forced_stops;
mod runtimes;
mod secrets;
pub mod trash;

pub use caches::CacheStore;
pub use forced_stops::{ForcedStops, StopSubject};
pub use runtimes::{RuntimeName, RuntimeStore};
pub use secrets::SecretStore;
