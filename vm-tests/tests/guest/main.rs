//! The tests that need a kernel of their own. They run the static binary, and judge by what the kernel
//! shows. `vm-tests/run` boots a guest for them; anywhere else they refuse to start.

mod rig;

mod agent_death;
mod api;
mod bad_input;
mod bare;
mod bench;
mod binds;
mod cache_sizes;
mod caches;
mod cluster;
mod command_line;
mod cost;
mod crashes;
mod drain;
mod environment;
mod features;
mod hangs;
mod hosts;
mod kernel_mounts;
mod kill_points;
mod limits;
mod logs;
mod metrics;
mod no_controllers;
mod pods;
mod policy;
mod real_daemons;
mod records;
mod repair;
mod runtimes;
mod secrets;
mod services;
mod sidecars;
mod slow;
mod soak;
mod starting;
mod stopping;
mod uninstall;
mod unprivileged;
mod upgrade;
mod uploads;
