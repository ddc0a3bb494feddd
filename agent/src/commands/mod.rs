//! The programs that the binary can be run as, and the subcommands of `mountwarden`.

pub mod cli;
mod console;
mod feature_file;
pub mod fusermount;
mod host_entry;
mod init;
mod self_test_daemon;
mod serve;
mod sidecar;
pub mod systemd_run;
pub mod umount;

use crate::layout::{DEFAULT_RUN_DIR, RunDir};
use std::io::Write;
use std::path::PathBuf;

/// Unlike `eprintln!`, this cannot panic.
fn print_error(message: &str) {
    let _ = writeln!(std::io::stderr(), "{message}");
}

/// The gRPC socket of the agent that the environment names.
fn default_socket() -> PathBuf {
    let run_dir = std::env::var_os("MOUNTWARDEN_RUN_DIR").unwrap_or(DEFAULT_RUN_DIR.into());
    std::env::var_os("MOUNTWARDEN_SOCKET")
        .map_or_else(|| RunDir::new(run_dir.into()).api_socket(), PathBuf::from)
}
