//! The two programs that `self-test` has the agent run: a FUSE daemon, and a container that crashes it.

use crate::linux::mount::PathFd;
use crate::linux::{fuse, namespace};
use anyhow::{Result, ensure};
use fuser::{Config, Errno, Filesystem, INodeNo, ReplyEntry, Request, Session, SessionACL};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Looking this name up makes the daemon take more memory than its limit.
const FATAL_NAME: &str = "overrun";
pub const MEMORY_LIMIT: u32 = 32 << 20;
const REPAIR_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Subcommand)]
pub enum Role {
    Daemon { target: PathBuf },
    Consumer { target: PathBuf },
}

pub fn run(role: Role) -> Result<()> {
    match role {
        Role::Daemon { target } => serve(&target),
        Role::Consumer { target } => consume(&target),
    }
}

struct EmptyFilesystem;

impl Filesystem for EmptyFilesystem {
    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        if name == FATAL_NAME {
            std::hint::black_box(vec![1_u8; 2 * MEMORY_LIMIT as usize]);
        }
        reply.error(Errno::ENOENT);
    }
}

fn serve(target: &Path) -> Result<()> {
    let device = fuse::open_device()?;
    fuse::new_mount(&device)?.attach(&PathFd::open(target)?)?;
    Ok(Session::from_fd(EmptyFilesystem, device.into(), SessionACL::All, Config::default())?.run()?)
}

/// The consumer holds a private copy of the mount, as a container does. So only a repair can give it the new mount.
fn consume(target: &Path) -> Result<()> {
    let (volume, root) = (PathFd::open(target)?.clone_mount()?, PathFd::new_mount("tmpfs", [])?);
    namespace::leave_hosts_mounts()?;
    root.attach(&PathFd::open(target)?)?;
    std::fs::create_dir(target.join("volume"))?;
    volume.attach(&root.beneath(Path::new("volume"))?)?;
    namespace::change_root(&root)?;

    let answers = || {
        let lookup = std::fs::metadata("/volume/absent").map_err(|error| error.kind());
        lookup.err() == Some(std::io::ErrorKind::NotFound)
            && rustix::fs::statfs("/volume").is_ok_and(|found| u32::try_from(found.f_type) == Ok(fuse::MAGIC))
    };
    ensure!(answers(), "the mount does not answer");
    let crash = std::fs::metadata(Path::new("/volume").join(FATAL_NAME)).map_err(|error| error.kind());
    ensure!(crash.err() != Some(std::io::ErrorKind::NotFound), "the daemon outlived twice its memory limit");
    let crashed = Instant::now();
    while !answers() {
        ensure!(crashed.elapsed() < REPAIR_TIMEOUT, "the mount was not repaired");
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}
