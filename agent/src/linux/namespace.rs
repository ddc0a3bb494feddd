//! Lists, enters and creates mount namespaces. Only a single-threaded process can enter one.

use super::mount::PathFd;
use super::mount_table::{self, Entry, Propagation};
use super::{files, packets, process, sys};
use crate::unit::Consumer;
use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{WaitOptions, chroot, fchdir, pivot_root};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The host's mount namespace, to which `visit` always returns.
pub struct Host {
    proc: File,
    namespace: Namespace,
}

pub struct Namespace {
    file: File,
    pub inode: u64,
    pid: u32,
    /// A name for messages, taken from the namespace's oldest process.
    pub label: String,
}

/// Makes the host's /proc the working directory, as `PathFd::detach` needs.
pub fn work_from_proc() -> Result<()> {
    std::env::set_current_dir("/proc").context("cannot enter /proc")
}

/// In ascending order.
pub fn all_pids() -> Result<Vec<u32>> {
    let mut pids: Vec<u32> = files::try_list(Path::new("/proc"))?
        .iter()
        .filter_map(|path| files::name(path).parse().ok())
        .collect();
    pids.sort_unstable();
    Ok(pids)
}

/// Enters one of PID 1's namespaces. `name` is its entry in /proc/1/ns.
pub fn join_hosts(name: &str) -> Result<()> {
    let path = format!("/proc/1/ns/{name}");
    File::open(&path)
        .and_then(|hosts| Ok(move_into_link_name_space(hosts.as_fd(), None)?))
        .with_context(|| format!("cannot enter {path}"))
}

/// Moves into a new mount namespace, in which nothing propagates.
pub fn leave_hosts_mounts() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace")?;
    PathFd::open(Path::new("/"))?.set_propagation(Propagation::Private)
}

/// Clones the tree that is mounted on `point`, locked so that no one can clear its flags or unmount a part of it. The
/// kernel locks only mounts that it copies into another user namespace, so a child process creates such a namespace.
pub fn clone_locked(point: &Path) -> Result<PathFd> {
    let (parent_end, child_end) = packets::pair()?;
    let clone = || {
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)
            .context("cannot make a user namespace")?;
        PathFd::open(point)?.clone_tree()
    };
    let child = sys::fork(None, &[child_end.as_fd()], || {
        let tree = clone();
        let error = tree.as_ref().err().map(|error| format!("{error:#}"));
        packets::send(&child_end, &error, &Vec::from_iter(tree.iter().map(AsFd::as_fd))).is_err().into()
    })?;
    drop(child_end);
    let reply = packets::receive::<Option<String>>(&parent_end);
    rustix::process::waitpid(Some(child), WaitOptions::empty())?;
    let (error, mut passed) = reply?.unwrap_or_default();
    passed.pop().map(PathFd::from).with_context(|| error.unwrap_or_else(|| "the child was killed".to_owned()))
}

/// Makes a mount the root of a private mount namespace. All other mounts are detached, so that the namespace keeps no
/// volume busy.
pub fn change_root(root: &PathFd) -> Result<()> {
    fchdir(root)?;
    let pivoted = pivot_root(".", ".");
    if !matches!(pivoted, Err(Errno::PERM | Errno::NOSYS)) {
        pivoted.and_then(|()| unmount(".", UnmountFlags::DETACH))?;
    } else {
        // containerd's seccomp profile denies `pivot_root`, but allows these equivalent steps.
        let tree = root.clone_tree()?;
        let namespace = File::open("/proc/self/ns/mnt")?;
        // Otherwise the unmount would propagate to the peers of the mounts in the new root.
        root.set_propagation(Propagation::Private)?;
        unmount("/", UnmountFlags::DETACH).context("cannot unmount the old root")?;
        // Entering the namespace again moves to its top mount, on which the old root was mounted.
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
        tree.attach(&PathFd::open(Path::new("/"))?)?;
        fchdir(&tree).and_then(|()| chroot("."))?;
    }
    Ok(std::env::set_current_dir("/")?)
}

impl Host {
    pub fn here() -> Result<Self> {
        let file = File::open("/proc/self/ns/mnt").context("cannot open the mount namespace")?;
        let namespace =
            Namespace { inode: file.metadata()?.ino(), file, pid: 0, label: "the host".to_owned() };
        Ok(Self { proc: File::open("/proc")?, namespace })
    }

    pub fn is(&self, namespace: &Namespace) -> bool {
        namespace.inode == self.namespace.inode
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// Whether another user namespace owns `namespace`, so that its root user may change the mounts.
    pub fn is_foreign(&self, namespace: &Namespace) -> Result<bool> {
        let owner = |namespace: &Namespace| sys::owner_of_namespace(&namespace.file)?.metadata();
        Ok(!self.is(namespace) && owner(namespace)?.ino() != owner(&self.namespace)?.ino())
    }

    /// The processes of every other namespace, by its inode.
    pub fn others(&self) -> Result<BTreeMap<u64, Vec<u32>>> {
        let mut members: BTreeMap<u64, Vec<u32>> = BTreeMap::new();
        for pid in all_pids()? {
            if let Ok(found) = fs::metadata(format!("/proc/{pid}/ns/mnt")) {
                members.entry(found.ino()).or_default().push(pid);
            }
        }
        members.remove(&self.namespace.inode);
        Ok(members)
    }

    /// Calls `each` for the host's namespace, and then for every other that has a process.
    pub fn for_each_namespace(&self, mut each: impl FnMut(&Namespace)) -> Result<()> {
        each(&self.namespace);
        for (inode, pids) in self.others()? {
            Namespace::among(inode, &pids).iter().for_each(&mut each);
        }
        Ok(())
    }

    /// Opens a consumer's namespace again. `None` if the namespace has no process left.
    pub fn reopen(&self, consumer: &Consumer) -> Result<Option<Namespace>> {
        if consumer.inode == self.namespace.inode {
            return Ok(Some(Self::here()?.namespace));
        }
        Ok(match Namespace::among(consumer.inode, &[consumer.pid]) {
            None => {
                self.others()?.get(&consumer.inode).and_then(|pids| Namespace::among(consumer.inode, pids))
            }
            found => found,
        })
    }

    /// Runs `work` with `namespace`'s root as this process's root.
    pub fn visit<T>(&self, namespace: &Namespace, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.is(namespace) {
            return work();
        }
        let result = self.enter(namespace).and_then(|()| work());
        // If this process stayed in a container, it would mistake the container's paths for the host's.
        if self.enter(&self.namespace).is_err() {
            std::process::abort();
        }
        result
    }

    /// The namespace's mount table, or an empty one if it has no `wanted` mount. The table is opened from inside the
    /// namespace, because a chrooted process would show only a part.
    pub fn table_of(&self, namespace: &Namespace, wanted: impl Fn(&Entry) -> bool) -> Result<Vec<Entry>> {
        mount_table::read_if_any(self.visit(namespace, || Ok(File::open("self/mountinfo")?))?, wanted)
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
        Some(Self { inode: file.metadata().ok()?.ino(), file, pid, label: process::label(pid)? })
    }

    /// Opens the namespace through the first of `pids` that is still a member.
    pub fn among(inode: u64, pids: &[u32]) -> Option<Self> {
        pids.iter().find_map(|pid| Self::of(*pid).filter(|found| found.inode == inode))
    }

    pub fn consumer(&self) -> Consumer {
        Consumer { inode: self.inode, pid: self.pid, label: self.label.clone() }
    }
}
