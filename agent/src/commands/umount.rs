//! `umount`, for services on a host that has no such program.

use clap::Parser;
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};
use std::path::PathBuf;
use std::process::ExitCode;

/// The exit code of util-linux's `umount` when the kernel refuses.
const FAILURE: u8 = 32;

/// Unmounts directories
#[derive(Parser)]
#[command(name = "umount")]
struct Arguments {
    /// Abort the requests that are waiting
    #[arg(short, long)]
    force: bool,
    /// Unmount even if it is busy
    #[arg(short, long)]
    lazy: bool,
    /// Print no error
    #[arg(short, long)]
    quiet: bool,
    #[arg(required = true)]
    directories: Vec<PathBuf>,
}

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let mut code = ExitCode::SUCCESS;
    let mut flags = UnmountFlags::empty();
    flags.set(UnmountFlags::FORCE, arguments.force);
    flags.set(UnmountFlags::DETACH, arguments.lazy);
    for directory in &arguments.directories {
        // Strips a trailing slash, which would make the kernel ask a dead mount whether it is a directory.
        let why = match unmount(directory.components().collect::<PathBuf>(), flags) {
            Ok(()) => continue,
            Err(Errno::INVAL) => "not mounted".to_owned(),
            Err(Errno::BUSY) => "target is busy".to_owned(),
            Err(Errno::NOENT) => "no mount point specified".to_owned(),
            Err(error) => error.to_string(),
        };
        if !arguments.quiet {
            super::print_error(&format!("umount: {}: {why}.", directory.display()));
        }
        code = ExitCode::from(FAILURE);
    }
    code
}
