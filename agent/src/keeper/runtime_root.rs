//! Moves a process into a runtime before it executes the daemon. The new root is read-only, and shows only the parts
//! of the host that the daemon needs.
//!
//! The daemon keeps the host's network and PID namespaces. A runtime is for hosts that lack the daemon. It does not
//! confine a daemon that runs as root.

use crate::layout::{FUSE_SOCKET, FUSERMOUNT_NAMES, inside};
use crate::linux::mount::PathFd;
use crate::linux::mount_table::Propagation;
use crate::linux::{fuse, namespace};
use crate::unit::mount_options::SAFE_FLAGS;
use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::MountFlags;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

const DEVICES: [&str; 6] =
    ["/dev/full", "/dev/fuse", "/dev/null", "/dev/random", "/dev/urandom", "/dev/zero"];
/// The socket's folder is mounted here, and not the socket itself, because each agent makes a new socket.
const SOCKET_FOLDER: &str = "/run/mountwarden/agent";
const LINKS: [(&str, &str); 4] =
    [("dev/fd", "/proc/self/fd"), ("dev/stdin", "fd/0"), ("dev/stdout", "fd/1"), ("dev/stderr", "fd/2")];

/// What a runtime's root is built from. The paths are host paths.
#[derive(Debug, Serialize, Deserialize)]
pub struct RuntimeRoot {
    pub root: PathBuf,
    pub cgroup: PathBuf,
    pub bin: PathBuf,
    pub secrets: PathBuf,
    pub stage: Option<PathBuf>,
    pub cache: Option<PathBuf>,
    pub resolv_conf: Option<String>,
}

impl RuntimeRoot {
    pub fn enter(&self, is_root: bool) -> Result<()> {
        let root = private_clone(&self.root, SAFE_FLAGS | MountFlags::RDONLY)?;
        let mounts = self.prepare_mounts(is_root)?;
        unshare(CloneFlags::CLONE_NEWCGROUP)?;
        namespace::leave_hosts_mounts()?;
        root.attach(&PathFd::follow(&self.root)?)?;
        rustix::process::fchdir(&root)?;
        for (point, mount, kind) in mounts {
            attach(&root, &point, &mount, kind).with_context(|| format!("cannot mount {point:?}"))?;
        }
        LINKS.iter().try_for_each(|(link, target)| std::os::unix::fs::symlink(target, link))?;
        let bin = Path::new(inside::BIN).strip_prefix("/")?;
        std::fs::create_dir_all(bin)?;
        std::os::unix::fs::symlink(Path::new(SOCKET_FOLDER).join(FUSE_SOCKET), bin.join(FUSE_SOCKET))?;
        if !is_root {
            make_fuse_device().context("cannot make /dev/fuse")?;
        }
        if let Some(text) = &self.resolv_conf {
            let own = Path::new("run/mountwarden/resolv.conf");
            std::fs::write(own, text)?;
            root.beneath(own)?.clone_mount()?.attach(&root.beneath(Path::new("etc/resolv.conf"))?)?;
        }
        namespace::change_root(&root).context("cannot change the root")
    }

    /// Returns each mount with its mount point and file type, parents first. Call this in the host's mount namespace,
    /// where the clones must be made.
    fn prepare_mounts(&self, is_root: bool) -> Result<Vec<(PathBuf, PathFd, FileType)>> {
        let read_only = SAFE_FLAGS | MountFlags::RDONLY;
        let tmpfs = |mode| PathFd::new_mount("tmpfs", [("source", Some("tmpfs")), ("mode", Some(mode))]);
        let mut folders = vec![
            ("/dev", tmpfs("755")?),
            ("/run", tmpfs("755")?),
            ("/tmp", tmpfs("1777")?),
            ("/proc", private_clone("/proc", SAFE_FLAGS)?),
            ("/sys", private_clone("/sys", read_only)?),
            // Daemons size their buffers from the top of this tree.
            ("/sys/fs/cgroup", private_clone(&self.cgroup, read_only)?),
            (SOCKET_FOLDER, private_clone(&self.bin, read_only)?),
            (inside::SECRETS, private_clone(&self.secrets, read_only)?),
        ];
        if let Some(cache) = &self.cache {
            folders.push((inside::CACHE, private_clone(cache, SAFE_FLAGS)?));
        }
        if let Some(stage) = &self.stage {
            // The clone stays a peer of the host's mount, so the daemon's mount propagates to the host.
            folders.push((inside::STAGE, PathFd::open(stage)?.clone_tree()?));
        }
        let mut mounts: Vec<_> =
            folders.into_iter().map(|(point, mount)| (point.into(), mount, FileType::Directory)).collect();

        let resolver = inside::FILES
            .into_iter()
            .filter(|file| self.resolv_conf.is_none() || *file != "/etc/resolv.conf");
        let host_files = DEVICES
            .into_iter()
            .filter(|device| is_root || *device != fuse::DEVICE)
            .map(|device| (device, MountFlags::NOSUID))
            .chain(resolver.map(|file| (file, read_only)));
        for (file, flags) in host_files.filter(|(file, _)| Path::new(file).exists()) {
            mounts.push((file.into(), private_clone(file, flags)?, FileType::RegularFile));
        }
        for name in FUSERMOUNT_NAMES.into_iter().filter(|name| self.bin.join(name).exists()) {
            let program = private_clone(self.bin.join(name), read_only)?;
            mounts.push((Path::new(inside::BIN).join(name), program, FileType::RegularFile));
        }
        Ok(mounts)
    }
}

/// libfuse gives up if it cannot open the device, and only root may be able to open the host's.
fn make_fuse_device() -> rustix::io::Result<()> {
    let (path, mode) = ("dev/fuse", Mode::from_raw_mode(0o666));
    mknodat(CWD, path, FileType::CharacterDevice, mode, makedev(10, 229))
        .and_then(|()| rustix::fs::chmod(path, mode))
}

fn private_clone(path: impl AsRef<Path>, flags: MountFlags) -> Result<PathFd> {
    let path = path.as_ref();
    let mount =
        PathFd::follow_to_any(path).with_context(|| format!("cannot open {path:?}"))?.clone_mount()?;
    mount.set_propagation(Propagation::Private)?;
    mount.restrict(flags).map(|()| mount)
}

/// Creates a missing mount point. Any that the runtime lacks is inside one of the new tmpfs mounts.
fn attach(root: &PathFd, point: &Path, mount: &PathFd, kind: FileType) -> Result<()> {
    let relative = point.strip_prefix("/")?;
    if !relative.exists() {
        std::fs::create_dir_all(if kind == FileType::Directory {
            relative
        } else {
            relative.parent().unwrap_or(relative)
        })?;
        if kind != FileType::Directory {
            std::fs::write(relative, "")?;
        }
    }
    mount.attach(&root.beneath(relative)?)
}
