//! The node's mount namespaces, and visits to them. Only a process with one thread can make one.

use super::files;
use super::mount::Place;
use super::mount_table::{self, Entry, Propagation};
use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{chroot, fchdir, pivot_root};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The host's namespace, to which every visit returns.
pub struct Host {
    proc: File,
    namespace: Namespace,
}

pub struct Namespace {
    file: File,
    pub inode: u64,
    /// Names it for people, by its oldest process.
    pub label: String,
}

/// Makes the host's /proc the working directory, as `Place::detach` needs.
pub fn work_from_proc() -> Result<()> {
    std::env::set_current_dir("/proc").context("cannot enter /proc")
}

/// In ascending order.
pub fn all_pids() -> Vec<u32> {
    let mut pids: Vec<u32> =
        files::list(Path::new("/proc")).iter().filter_map(|path| files::name(path).parse().ok()).collect();
    pids.sort_unstable();
    pids
}

/// Moves into one of PID 1's namespaces, as /proc names it.
pub fn join_hosts(name: &str) -> Result<()> {
    let path = format!("/proc/1/ns/{name}");
    File::open(&path)
        .and_then(|hosts| Ok(move_into_link_name_space(hosts.as_fd(), None)?))
        .with_context(|| format!("cannot enter {path}"))
}

/// Moves into a new mount namespace, in which nothing propagates.
pub fn leave_hosts_mounts() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace")?;
    Place::open(Path::new("/"))?.set_propagation(Propagation::Private)
}

/// Makes a mount the root of such a namespace. All outside it go, so that it keeps no volume busy.
pub fn change_root(root: &Place) -> Result<()> {
    fchdir(root)?;
    let pivoted = pivot_root(".", ".");
    if !matches!(pivoted, Err(Errno::PERM | Errno::NOSYS)) {
        pivoted.and_then(|()| unmount(".", UnmountFlags::DETACH))?;
    } else {
        // containerd's seccomp profile denies the call, and allows what it does.
        let (tree, own) = (root.clone_tree()?, File::open("/proc/self/ns/mnt")?);
        // Otherwise the unmount would reach the peers of what is in the new root.
        root.set_propagation(Propagation::Private)?;
        unmount("/", UnmountFlags::DETACH).context("cannot unmount the old root")?;
        // This leads to the top of the namespace, on which the old root was.
        move_into_link_name_space(own.as_fd(), Some(LinkNameSpaceType::Mount))?;
        tree.attach(&Place::open(Path::new("/"))?)?;
        fchdir(&tree).and_then(|()| chroot("."))?;
    }
    Ok(std::env::set_current_dir("/")?)
}

impl Host {
    pub fn here() -> Result<Self> {
        let file = File::open("/proc/self/ns/mnt").context("cannot open the mount namespace")?;
        let namespace = Namespace { inode: file.metadata()?.ino(), file, label: "the host".to_owned() };
        Ok(Self { proc: File::open("/proc")?, namespace })
    }

    pub fn is(&self, namespace: &Namespace) -> bool {
        namespace.inode == self.namespace.inode
    }

    /// Calls `each` for the host's namespace, and then for every other that has a process.
    pub fn for_each_namespace(&self, mut each: impl FnMut(&Namespace)) {
        each(&self.namespace);
        let mut members: BTreeMap<u64, Vec<u32>> = BTreeMap::new();
        for pid in all_pids() {
            if let Ok(found) = fs::metadata(format!("/proc/{pid}/ns/mnt")) {
                members.entry(found.ino()).or_default().push(pid);
            }
        }
        members.remove(&self.namespace.inode);
        for (inode, pids) in members {
            if let Some(namespace) =
                pids.into_iter().find_map(|pid| Namespace::of(pid).filter(|found| found.inode == inode))
            {
                each(&namespace);
            }
        }
    }

    /// Runs `work` with `namespace`'s root as this process's root.
    pub fn visit<T>(&self, namespace: &Namespace, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.is(namespace) {
            return work();
        }
        let result = self.enter(namespace).and_then(|()| work());
        // Going on inside a container would let its paths stand in for the host's.
        if self.enter(&self.namespace).is_err() {
            std::process::abort();
        }
        result
    }

    /// The whole table, which a process that has changed its root would not show.
    pub fn table_of(&self, namespace: &Namespace) -> Result<Vec<Entry>> {
        self.visit(namespace, || Ok(mount_table::parse(&fs::read("self/mountinfo")?)))
    }

    fn enter(&self, namespace: &Namespace) -> Result<()> {
        move_into_link_name_space(namespace.file.as_fd(), Some(LinkNameSpaceType::Mount))
            .context("cannot enter the mount namespace")?;
        Ok(fchdir(&self.proc)?)
    }
}

impl Namespace {
    pub fn of(pid: u32) -> Option<Self> {
        let file = File::open(format!("/proc/{pid}/ns/mnt")).ok()?;
        let command = fs::read(format!("/proc/{pid}/comm")).ok()?;
        let label = format!("pid {pid} ({})", command.trim_ascii_end().escape_ascii());
        Some(Self { inode: file.metadata().ok()?.ino(), file, label })
    }
}
