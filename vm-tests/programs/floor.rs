//! The baseline for the benchmarks: a minimal launcher that gives a daemon limits.
//!
//! `floor PARENT` reads command lines, and starts each in a new cgroup below PARENT. It keeps no records, does not wait
//! for the daemon, and sends no reply.

#[path = "../../agent/src/linux/sys.rs"]
#[allow(dead_code)]
mod sys;

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

const LIMITS: [(&str, &str); 4] =
    [("memory.max", "64M"), ("memory.low", "1M"), ("cpu.max", "200000"), ("pids.max", "4096")];

fn main() -> io::Result<()> {
    let parent = std::env::args().nth(1).unwrap_or_default();
    for (index, line) in io::stdin().lines().enumerate() {
        let (line, cgroup) = (line?, format!("{parent}/floor-{index}"));
        let mut words = line.split(' ');
        let mut daemon = Command::new(words.next().unwrap_or_default());
        daemon.args(words).stdout(Stdio::null());
        fs::create_dir(&cgroup)?;
        LIMITS.iter().try_for_each(|(file, value)| fs::write(format!("{cgroup}/{file}"), value))?;
        sys::fork(Some(File::open(&cgroup)?.as_fd()), &[], || daemon.exec().raw_os_error().unwrap_or(1))?;
    }
    Ok(())
}
