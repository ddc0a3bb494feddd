//! Mount operations on descriptors. A path is resolved once, and every later operation uses the descriptor.
//!
//! Resolving a path can block for ever on a FUSE daemon, so only helpers may resolve a target.
//! `open_cached` is the exception: it never waits.

use super::mount_table::{self, Propagation};
use super::sys;
use crate::unit::MountId;
use anyhow::{Context, Result};
use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags, makedev, openat2, statx,
};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags,
    OpenTreeFlags, UnmountFlags, fsconfig_create, fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen,
    move_mount, open_tree, unmount,
};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

const STATX_MNT_ID_UNIQUE: StatxFlags = StatxFlags::from_bits_retain(0x4000);

/// An `O_PATH` descriptor of a file or a mount. While it is open, its mount is busy.
#[derive(Debug)]
pub struct PathFd(OwnedFd);

/// What the kernel knows about a path's mount without asking the file system.
#[derive(Clone, Copy, Debug)]
pub struct MountStat {
    pub mount_id: u64,
    pub unique_mount_id: Option<u64>,
    pub device: u64,
    pub is_mount_root: bool,
    /// The daemon has sent an invalid reply, and FUSE now refuses even `statx`.
    pub is_damaged: bool,
}

impl From<MountStat> for MountId {
    fn from(stat: MountStat) -> Self {
        Self { id: stat.mount_id, device: stat.device, unique: stat.unique_mount_id }
    }
}

impl PathFd {
    /// Creates a detached mount. An error includes the file system's own message.
    pub fn new_mount<'a>(
        kind: &str,
        parameters: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
    ) -> Result<Self> {
        let context = match fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC) {
            Err(Errno::NODEV) => anyhow::bail!("this kernel has no {kind} file system; load its module"),
            opened => opened.with_context(|| format!("cannot make a {kind} mount"))?,
        };
        let explain = |what: String| {
            let mut message = [0; 512];
            let length = rustix::io::read(&context, &mut message).unwrap_or(0);
            let detail = String::from_utf8_lossy(message.get(2..length).unwrap_or_default());
            if detail.is_empty() { what } else { format!("{what} ({})", detail.trim_end()) }
        };
        for (name, value) in parameters {
            set_parameter(&context, name, value)
                .with_context(|| explain(format!("{kind} refused the option {name:?}")))?;
        }
        fsconfig_create(&context)
            .and_then(|()| fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty()))
            .map(Self)
            .with_context(|| explain(format!("cannot make a {kind} mount")))
    }

    /// Whether this kernel's `kind` file system accepts a parameter.
    pub fn takes_parameter(kind: &str, name: &str, value: Option<&str>) -> bool {
        fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)
            .and_then(|context| set_parameter(&context, name, value))
            .is_ok()
    }

    /// Opens a file of any type, following symbolic links.
    pub fn follow_to_any(path: &Path) -> rustix::io::Result<Self> {
        Self::resolve(CWD, path, OFlags::empty(), ResolveFlags::NO_MAGICLINKS)
    }

    /// Opens a directory, following symbolic links.
    pub fn follow(path: &Path) -> rustix::io::Result<Self> {
        Self::resolve(CWD, path, OFlags::DIRECTORY, ResolveFlags::NO_MAGICLINKS)
    }

    /// Opens the target of a magic link in /proc, such as a process's root.
    pub fn of_link(link: &Path) -> rustix::io::Result<Self> {
        Self::resolve(CWD, link, OFlags::DIRECTORY, ResolveFlags::empty())
    }

    /// Like `of_link`, for a file of any type.
    pub fn of_link_to_any(link: &Path) -> rustix::io::Result<Self> {
        Self::resolve(CWD, link, OFlags::empty(), ResolveFlags::empty())
    }

    /// Opens a path below this directory and on its mount. No symbolic link is followed, but the last name may be one.
    pub fn entry(&self, path: &Path) -> rustix::io::Result<Self> {
        if path.as_os_str().is_empty() {
            return rustix::io::fcntl_dupfd_cloexec(self, 0).map(Self);
        }
        let rules = ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH | ResolveFlags::NO_XDEV;
        Self::resolve(self, path, OFlags::NOFOLLOW, rules)
    }

    /// Opens the file for reading. Only the file's own permissions are checked, and not its folders'.
    pub fn reopen(&self) -> rustix::io::Result<OwnedFd> {
        rustix::fs::open(self.proc_link(), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
    }

    /// For the system calls that take no `O_PATH` descriptor.
    pub fn proc_link(&self) -> PathBuf {
        Path::new("/proc").join(self.link())
    }

    /// Opens a path that must hold no symbolic link.
    pub fn open(path: &Path) -> rustix::io::Result<Self> {
        Self::resolve(CWD, path, OFlags::empty(), ResolveFlags::NO_SYMLINKS)
    }

    /// Like `open`, but fails unless the kernel has the whole path cached. So no daemon is asked.
    pub fn open_cached(path: &Path) -> rustix::io::Result<Self> {
        Self::resolve(CWD, path, OFlags::empty(), ResolveFlags::NO_SYMLINKS | ResolveFlags::CACHED)
    }

    /// Opens a path below this directory. A tenant may control the components, so symbolic links are refused.
    pub fn beneath(&self, path: &Path) -> Result<Self> {
        let relative = path.strip_prefix("/").unwrap_or(path);
        if relative.as_os_str().is_empty() {
            return Ok(Self(self.0.try_clone()?));
        }
        match Self::resolve(
            self,
            relative,
            OFlags::empty(),
            ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH,
        ) {
            Err(Errno::LOOP) => anyhow::bail!("{relative:?} leads through a symbolic link"),
            opened => opened.with_context(|| format!("cannot open {relative:?}")),
        }
    }

    fn resolve(from: impl AsFd, path: &Path, flags: OFlags, rules: ResolveFlags) -> rustix::io::Result<Self> {
        // Rebuilding the path drops a trailing `/` or `/.`, which would send a request to a dead mount.
        let path: PathBuf = path.components().collect();
        let open = || openat2(&from, &path, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), rules);
        // Any mount or rename on the node can make a lookup fail with EAGAIN.
        std::iter::repeat_with(open)
            .take(128)
            .find(|result| !matches!(result, Err(Errno::AGAIN)))
            .unwrap_or(Err(Errno::AGAIN))
            .map(Self)
    }

    pub fn stat(&self) -> Result<MountStat> {
        // With an empty mask, FUSE answers even callers that have no access to the mount.
        let statx_with = |mask| statx(self, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, mask);
        let basic = match statx_with(StatxFlags::empty()) {
            Err(Errno::IO) => return self.stat_from_table(),
            result => result.context("statx failed")?,
        };
        let unique = statx_with(STATX_MNT_ID_UNIQUE)
            .ok()
            .filter(|found| found.stx_mask & STATX_MNT_ID_UNIQUE.bits() != 0);
        Ok(MountStat {
            mount_id: basic.stx_mnt_id,
            unique_mount_id: unique.map(|found| found.stx_mnt_id),
            device: makedev(basic.stx_dev_major, basic.stx_dev_minor),
            is_mount_root: basic.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
            is_damaged: false,
        })
    }

    /// Unlike `stat`, this works for a damaged file in another namespace.
    pub fn mount_id(&self) -> Result<u64> {
        let info = super::files::read(format!("/proc/self/fdinfo/{}", self.0.as_raw_fd()))?;
        info.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok()).context("no mount ID")
    }

    fn stat_from_table(&self) -> Result<MountStat> {
        let entry = mount_table::find(self.mount_id()?)?.context("it is no longer mounted")?;
        let is_mount_root = entry.point == self.path()?;
        Ok(MountStat {
            mount_id: entry.id,
            unique_mount_id: None,
            device: entry.device,
            is_mount_root,
            is_damaged: true,
        })
    }

    /// The kind of file, as the kernel has it cached.
    pub fn kind(&self) -> Result<rustix::fs::FileType> {
        let found = statx(self, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE)?;
        Ok(rustix::fs::FileType::from_raw_mode(found.stx_mode.into()))
    }

    /// Whether this is surely a directory with no mount on it.
    pub fn is_bare_directory(&self) -> bool {
        statx(self, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).is_ok_and(|found| {
            rustix::fs::FileType::from_raw_mode(found.stx_mode.into()).is_dir()
                && !found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
        })
    }

    /// The current path, with no symbolic link or `..`.
    pub fn path(&self) -> Result<PathBuf> {
        std::fs::read_link(self.proc_link()).context("cannot read /proc/self/fd")
    }

    /// Creates a detached bind mount of this path, without the mounts below it.
    pub fn clone_mount(&self) -> Result<Self> {
        self.open_tree(OpenTreeFlags::empty())
    }

    /// Like `clone_mount`, but includes the mounts below.
    pub fn clone_tree(&self) -> Result<Self> {
        self.open_tree(OpenTreeFlags::AT_RECURSIVE)
    }

    fn open_tree(&self, flags: OpenTreeFlags) -> Result<Self> {
        let always =
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
        open_tree(self, "", always | flags).map(Self).context("cannot clone the mount")
    }

    /// Sets the per-mount flags in `flags`, and clears none. Flags of the file system are ignored.
    pub fn restrict(&self, flags: MountFlags) -> Result<()> {
        let attributes = [
            (MountFlags::RDONLY, MountAttrFlags::MOUNT_ATTR_RDONLY),
            (MountFlags::NOSUID, MountAttrFlags::MOUNT_ATTR_NOSUID),
            (MountFlags::NODEV, MountAttrFlags::MOUNT_ATTR_NODEV),
            (MountFlags::NOEXEC, MountAttrFlags::MOUNT_ATTR_NOEXEC),
            (MountFlags::NODIRATIME, MountAttrFlags::MOUNT_ATTR_NODIRATIME),
            (MountFlags::NOATIME, MountAttrFlags::MOUNT_ATTR_NOATIME),
            (MountFlags::STRICTATIME, MountAttrFlags::MOUNT_ATTR_STRICTATIME),
            (MountFlags::NOSYMFOLLOW, MountAttrFlags::MOUNT_ATTR_NOSYMFOLLOW),
        ];
        let set: MountAttrFlags =
            attributes.into_iter().filter(|(flag, _)| flags.contains(*flag)).map(|(_, set)| set).collect();
        // The atime modes share one field, which must be cleared before it is set.
        let atime = MountAttrFlags::MOUNT_ATTR__ATIME;
        let clear = if set.intersects(atime) { atime.bits() } else { 0 };
        sys::set_mount_attributes(self.as_fd(), set.bits().into(), clear.into(), 0)
            .context("cannot set the mount's flags")
    }

    pub fn set_propagation(&self, propagation: Propagation) -> Result<()> {
        let flag = match propagation {
            Propagation::Private => MountPropagationFlags::PRIVATE,
            Propagation::Slave => MountPropagationFlags::DOWNSTREAM,
            Propagation::Shared => MountPropagationFlags::SHARED,
        };
        sys::set_mount_attributes(self.as_fd(), 0, 0, flag.bits().into())
            .context("cannot set the mount's propagation")
    }

    /// Attaches a clone.
    pub fn attach(&self, onto: &Self) -> Result<()> {
        self.move_to(onto, MoveMountFlags::empty()).context("cannot attach the mount")
    }

    fn move_to(&self, onto: &Self, flags: MoveMountFlags) -> rustix::io::Result<()> {
        let always = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        move_mount(self, "", onto, "", always | flags)
    }

    /// Attaches a clone beneath the mount `old`, so that detaching `old` never exposes the directory. Returns whether
    /// that worked: it needs Linux 6.5, and fails in a few layouts.
    pub fn attach_beneath(&self, old: &Self) -> bool {
        self.move_to(old, MoveMountFlags::MOVE_MOUNT_BENEATH).is_ok()
    }

    /// The fallback for `attach_beneath`, which leaves `point` bare for an instant. Stacking the two mounts instead
    /// would grow the mount table at every crash.
    pub fn replace(&self, old: Self, point: &Path) -> Result<()> {
        old.detach()?;
        self.attach(&Self::open(point)?)
    }

    /// Whether the mount is locked: a user namespace has inherited it, and cannot unmount it.
    pub fn is_locked(&self) -> bool {
        // This descriptor keeps the mount busy, so the call changes nothing.
        unmount(self.link(), UnmountFlags::EXPIRE) == Err(Errno::INVAL)
    }

    /// Unmounts lazily, so open files keep working. The working directory must be the host's /proc, because a
    /// container's /proc does not show this process. The module `namespace` sees to that.
    pub fn detach(self) -> Result<()> {
        unmount(self.link(), UnmountFlags::DETACH).context("cannot unmount")
    }

    /// The descriptor's link, relative to /proc.
    fn link(&self) -> PathBuf {
        format!("self/fd/{}", self.0.as_raw_fd()).into()
    }
}

fn set_parameter(context: &OwnedFd, name: &str, value: Option<&str>) -> rustix::io::Result<()> {
    match value {
        Some(value) => fsconfig_set_string(context, name, value),
        None => fsconfig_set_flag(context, name),
    }
}

impl From<OwnedFd> for PathFd {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor)
    }
}

impl AsFd for PathFd {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.as_fd()
    }
}
