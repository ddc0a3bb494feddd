//! A test consumer, built as a container runtime builds a container: a mount namespace with its own root and only the
//! given volumes. Tests reach its files through /proc/PID/root.
//!
//! Each argument is `SOURCE:DESTINATION[:OPTION,...]`. The source may be `tmpfs`, and the options are `ro`, `nosuid`,
//! `noexec` and `slave`. The program prints a line when it is ready, and exits when its standard input closes.

use nix::sched::{CloneFlags, unshare};
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind_recursive, mount_change,
    mount_remount, unmount,
};
use std::error::Error;
use std::fs;
use std::path::Path;

const ROOT: &str = "/mnt";

fn main() -> Result<(), Box<dyn Error>> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    mount("root", ROOT, "tmpfs", MountFlags::empty(), None)?;
    for volume in std::env::args().skip(1) {
        add(&volume).map_err(|error| format!("{volume}: {error}"))?;
    }
    std::env::set_current_dir(ROOT)?;
    rustix::process::pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")?;
    println!("ready");
    std::io::stdin().read_line(&mut String::new())?;
    Ok(())
}

fn add(volume: &str) -> Result<(), Box<dyn Error>> {
    let mut parts = volume.split(':');
    let (source, destination) = (parts.next().unwrap_or_default(), parts.next().ok_or("no destination")?);
    let options: Vec<&str> = parts.next().unwrap_or_default().split(',').collect();
    let point = format!("{ROOT}{destination}");
    if Path::new(source).is_file() {
        fs::write(&point, "")?;
    } else {
        fs::create_dir_all(&point)?;
    }
    if source == "tmpfs" {
        return Ok(mount("tmpfs", &point, "tmpfs", MountFlags::empty(), None)?);
    }
    mount_bind_recursive(source, &point)?;
    if !options.contains(&"slave") {
        mount_change(&point, MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    }
    let flags = [("ro", MountFlags::RDONLY), ("nosuid", MountFlags::NOSUID), ("noexec", MountFlags::NOEXEC)];
    let flags: MountFlags =
        flags.into_iter().filter(|(name, _)| options.contains(name)).map(|(_, flag)| flag).collect();
    if !flags.is_empty() {
        mount_remount(&point, flags | MountFlags::NODEV | MountFlags::BIND, "")?;
    }
    Ok(())
}
