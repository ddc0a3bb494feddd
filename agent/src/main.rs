//! mountwarden: a node agent that runs FUSE daemons under cgroup limits, with no init system.
//!
//! One binary plays every part, chosen by `argv[0]` or by subcommand. Imports go one way:
//! `commands` → `front` → `supervisor` → `keeper`, `stand_in` → `helper` → `protocol` → `layout` → `linux` → `unit`.

mod commands;
mod front;
#[cfg(test)]
mod fuzz;
mod helper;
mod keeper;
mod layout;
mod linux;
mod protocol;
mod stand_in;
mod supervisor;
mod sync;
mod unit;

use std::path::Path;
use std::process::ExitCode;

fn main() -> ExitCode {
    // The tests' build unwinds. A panic must end its process too, and not only one task.
    #[cfg(panic = "unwind")]
    {
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            print(panic);
            std::process::abort();
        }));
    }
    let called_as = std::env::args_os().next().unwrap_or_default();
    match Path::new(&called_as).file_name().and_then(|name| name.to_str()) {
        Some(name) if layout::FUSERMOUNT_NAMES.contains(&name) => commands::fusermount::main(),
        Some("systemd-run") => commands::systemd_run::main(),
        Some("umount") => commands::umount::main(),
        _ => commands::cli::main(),
    }
}
