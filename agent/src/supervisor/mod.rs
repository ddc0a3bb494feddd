//! The supervisor: it takes requests, owns the records, and carries out the state machine's effects.
//!
//! It runs on one thread, and makes no system call that a FUSE daemon answers: helpers make those. It may die at
//! any moment, and the next supervisor carries on from the records.
//!
//! Each module imports only from the rows below it:
//!
//! | module | job |
//! |---|---|
//! | `requests` | What the servers in `front` call |
//! | `phases` | The step that a unit performs in each phase |
//! | `handle` | `Supervisor`, which bundles what requests and phases share |
//! | `sources` | What differs between a program, a kernel mount, a sidecar and a systemd service |
//! | `health`, `logs` | Probes, pressure and pending uploads; reading a unit's output |
//! | `table` | All units, their share of the budget, and the event stream |
//! | `unit` | One unit's record, and the only way to change it |
//! | `runs` | One process tree in one cgroup: a daemon, a command or a stand-in |
//! | `stores` | Caches, runtimes, secrets and the results of forced stops |
//! | `env` | The node: folders, cgroups, the keeper and watchers |
//! | `record`, `settings` | What is stored of a unit; the operator's flags |

mod env;
mod handle;
mod health;
mod logs;
mod phases;
mod record;
pub mod requests;
mod runs;
mod settings;
mod sources;
mod stores;
mod sync;
mod table;
mod unit;

pub use env::install_binary;
pub use handle::Supervisor;
pub use record::{Backlog, Record, Replacement};
pub use settings::{HostSettings, Settings};
pub use sources::CallerHandoff;
pub use table::{Answer, Demand, UnitEvent};
