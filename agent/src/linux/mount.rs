//! Mounts, handled by descriptor: a path is resolved once, and what it led to is then worked on.
//!
//! Resolving a path can wait for ever on a FUSE daemon, so only helpers use these on targets.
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

/// A place in the file tree. While it is open, its mount is busy.
#[derive(Debug)]
pub struct PathFd(OwnedFd);

/// What the kernel says of a place without asking its file system.
#[derive(Clone, Copy, Debug)]
pub struct MountStat {
    pub mount_id: u64,
    pub unique_mount_id: Option<u64>,
    pub device: u64,
    pub is_mount_root: bool,
    /// A daemon has given a nonsensical answer, and FUSE now refuses even `statx`.
    pub is_damaged: bool,
}

impl From<MountStat> for MountId {
    fn from(stat: MountStat) -> Self {
        Self { id: stat.mount_id, device: stat.device, unique: stat.unique_mount_id }
    }
}

impl PathFd {
    /// A new mount, attached nowhere. An error carries the file system's own words.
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
            let words = String::from_utf8_lossy(message.get(2..length).unwrap_or_default());
            if words.is_empty() { what } else { format!("{what} ({})", words.trim_end()) }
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

    /// Whether this kernel's file system of that kind knows a parameter.
    pub fn takes_parameter(kind: &str, name: &str, value: Option<&str>) -> bool {
        fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)
            .and_then(|context| set_parameter(&context, name, value))
            .is_ok()
    }

    /// Opens anything, following symbolic links.
    pub fn follow_to_any(path: &Path) -> rustix::io::Result<Self> {
        Self::resolve(CWD, path, OFlags::empty(), ResolveFlags::NO_MAGICLINKS)
    }

    /// Opens a directory, following symbolic links.
    pub fn follow(path: &Path) -> rustix::io::Result<Self> {
        Self::resolve(CWD, path, OFlags::DIRECTORY, ResolveFlags::NO_MAGICLINKS)
    }

    /// Opens what a link in /proc stands for, such as a process's root.
    pub fn of_link(link: &Path) -> rustix::io::Result<Self> {
        Self::resolve(CWD, link, OFlags::DIRECTORY, ResolveFlags::empty())
    }

    /// Opens a path that must hold no symbolic link.
    pub fn open(path: &Path) -> rustix::io::Result<Self> {
        Self::resolve(CWD, path, OFlags::empty(), ResolveFlags::NO_SYMLINKS)
    }

    /// The same, but only as far as the kernel has the path cached, so that no daemon is asked.
    pub fn open_cached(path: &Path) -> rustix::io::Result<Self> {
        Self::resolve(CWD, path, OFlags::empty(), ResolveFlags::NO_SYMLINKS | ResolveFlags::CACHED)
    }

    /// Opens a path below this place, whose components may be a tenant's: none may be a symbolic link.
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
        // Rebuilding the path drops a trailing `/` or `/.`, for which a dead mount would be asked.
        let path: PathBuf = path.components().collect();
        let open = || openat2(&from, &path, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), rules);
        // Any mount or rename on the node can make a lookup ask to be tried again.
        std::iter::repeat_with(open)
            .take(128)
            .find(|result| !matches!(result, Err(Errno::AGAIN)))
            .unwrap_or(Err(Errno::AGAIN))
            .map(Self)
    }

    pub fn stat(&self) -> Result<MountStat> {
        // With an empty mask FUSE answers even those whom the mount does not let in.
        let ask = |mask| statx(self, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, mask);
        let basic = match ask(StatxFlags::empty()) {
            Err(Errno::IO) => return self.stat_from_table(),
            asked => asked.context("statx failed")?,
        };
        let unique =
            ask(STATX_MNT_ID_UNIQUE).ok().filter(|found| found.stx_mask & STATX_MNT_ID_UNIQUE.bits() != 0);
        Ok(MountStat {
            mount_id: basic.stx_mnt_id,
            unique_mount_id: unique.map(|found| found.stx_mnt_id),
            device: makedev(basic.stx_dev_major, basic.stx_dev_minor),
            is_mount_root: basic.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
            is_damaged: false,
        })
    }

    fn stat_from_table(&self) -> Result<MountStat> {
        let info = super::files::read(format!("/proc/self/fdinfo/{}", self.0.as_raw_fd()))?;
        let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
        let entry = mount_table::find(id.context("no mount ID")?)?.context("it is no longer mounted")?;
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

    /// Where it is, with no symbolic link or `..`.
    pub fn path(&self) -> Result<PathBuf> {
        std::fs::read_link(Path::new("/proc").join(self.link())).context("cannot read /proc/self/fd")
    }

    /// A new mount of this place, attached nowhere, without the mounts below it.
    pub fn clone_mount(&self) -> Result<Self> {
        self.open_tree(OpenTreeFlags::empty())
    }

    /// The same, with the mounts below it.
    pub fn clone_tree(&self) -> Result<Self> {
        self.open_tree(OpenTreeFlags::AT_RECURSIVE)
    }

    fn open_tree(&self, flags: OpenTreeFlags) -> Result<Self> {
        let always =
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
        open_tree(self, "", always | flags).map(Self).context("cannot clone the mount")
    }

    /// Adds those of `flags` that belong to a mount and not to its file system, and clears none.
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
        // The ways of keeping access times are one field, which must be cleared to be set.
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

    /// Attaches a clone under the mount `old`, so that detaching that uncovers nothing. Returns whether
    /// it could, which takes Linux 6.5 and fails in a few layouts.
    pub fn attach_beneath(&self, old: &Self) -> bool {
        self.move_to(old, MoveMountFlags::MOVE_MOUNT_BENEATH).is_ok()
    }

    /// The other way, which leaves `point` bare for an instant. Stacking the two instead would grow the
    /// table at every crash.
    pub fn replace(&self, old: Self, point: &Path) -> Result<()> {
        old.detach()?;
        self.attach(&Self::open(point)?)
    }

    /// Whether a user namespace has inherited the mount, so that no one can unmount it there.
    pub fn is_locked(&self) -> bool {
        // This descriptor keeps the mount busy, so the call changes nothing.
        unmount(self.link(), UnmountFlags::EXPIRE) == Err(Errno::INVAL)
    }

    /// Unmounts it at once; open files keep working. The working directory must be the host's
    /// /proc, which `namespace` keeps it at, because a container's /proc does not show this process.
    pub fn detach(self) -> Result<()> {
        unmount(self.link(), UnmountFlags::DETACH).context("cannot unmount")
    }

    /// Its name relative to /proc.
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
