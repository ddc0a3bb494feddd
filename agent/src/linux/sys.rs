//! The system calls that have no safe wrapper. This is the only file that may say `unsafe`.
#![allow(unsafe_code)]

use rustix::process::Pid;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use tokio::io::{Interest, unix::AsyncFd};

const CLONE_INTO_CGROUP: u64 = 1 << 33;

fn checked(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Runs `child` in a fork of this process, which starts inside `cgroup` if one is given. The fork keeps only the
/// standard streams and `keep`, and exits with the code that `child` returns.
///
/// The caller must have one thread, as the keeper does.
pub fn fork(
    cgroup: Option<BorrowedFd<'_>>,
    keep: &[BorrowedFd<'_>],
    child: impl FnOnce() -> i32,
) -> io::Result<Pid> {
    let pid = checked(match cgroup {
        Some(cgroup) => clone_into(cgroup),
        // SAFETY: with one thread, no lock is held in the copy, so it may allocate. libc's own fork tells the copy
        // its thread ID, which `abort` signals.
        None => unsafe { libc::fork() }.into(),
    })?;
    if let Some(pid) = i32::try_from(pid).ok().and_then(Pid::from_raw) {
        return Ok(pid);
    }
    let mut kept: Vec<u32> = keep.iter().map(|fd| fd.as_raw_fd().unsigned_abs()).collect();
    kept.sort_unstable();
    let mut first = 3;
    for next in kept.into_iter().chain([u32::MAX]) {
        if next > first {
            // SAFETY: the owners of these descriptors are in frames that the copy never returns to.
            unsafe { libc::syscall(libc::SYS_close_range, first, next - 1, 0) };
        }
        first = first.max(next.saturating_add(1));
    }
    // A panic must not unwind into the keeper's loop.
    let code = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).unwrap_or(101);
    // SAFETY: `_exit` ends the process without running the destructors of the descriptors closed above.
    unsafe { libc::_exit(code) }
}

/// fork(2) into a cgroup, which libc cannot do.
fn clone_into(cgroup: BorrowedFd<'_>) -> libc::c_long {
    let arguments = libc::clone_args {
        flags: CLONE_INTO_CGROUP,
        pidfd: 0,
        child_tid: 0,
        parent_tid: 0,
        exit_signal: libc::SIGCHLD.unsigned_abs().into(),
        stack: 0,
        stack_size: 0,
        tls: 0,
        set_tid: 0,
        set_tid_size: 0,
        cgroup: cgroup.as_raw_fd().unsigned_abs().into(),
    };
    // SAFETY: without CLONE_VM or a stack this is fork(2). With one thread, no lock is held in the copy.
    unsafe { libc::syscall(libc::SYS_clone3, &raw const arguments, size_of_val(&arguments)) }
}

/// Closes every descriptor above the standard streams. Call this before opening any descriptor.
pub fn close_inherited_descriptors() {
    // SAFETY: nothing in this process owns one of them yet.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}

/// Duplicates a descriptor that the parent process passed by number. Call this before opening any descriptor.
pub fn inherited_descriptor(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: F_DUPFD_CLOEXEC touches no memory, and fails if `fd` is not open.
    let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) };
    checked(copy.into())?;
    // SAFETY: the kernel has just made `copy`, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

/// Takes over a descriptor that this process left open across its own `execve`. Call it once for each.
pub fn bequeathed_descriptor(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: F_SETFD touches no memory, and fails if `fd` is not open.
    checked(unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) }.into())?;
    // SAFETY: the descriptor is open, and its owner ended with the earlier program.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Gives every signal its default action, and unblocks them all.
pub fn reset_signals() {
    /// The kernel's `struct sigaction`, whose layout differs from libc's.
    #[derive(Default)]
    #[repr(C)]
    struct SignalAction {
        handler: libc::sighandler_t,
        flags: u64,
        restorer: usize,
        mask: u64,
    }
    let action = SignalAction { handler: libc::SIG_DFL, ..SignalAction::default() };
    let empty_set = 0_u64;
    let none = std::ptr::null_mut::<u64>();
    for signal in 1..=64 {
        // SAFETY: SIG_DFL runs no code of ours. libc's wrapper would skip its own signals.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &raw const action, none, 8) };
    }
    // SAFETY: the kernel reads the 8 bytes of `empty_set`.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &raw const empty_set, none, 8) };
}

/// Has the kernel send this process SIGIO when a socket gets data, or is hung up on.
pub fn signal_on_input(socket: BorrowedFd<'_>) -> io::Result<()> {
    for (command, value) in
        [(libc::F_SETOWN, rustix::process::getpid().as_raw_pid()), (libc::F_SETFL, libc::O_ASYNC)]
    {
        // SAFETY: both commands take a number, and touch no memory.
        checked(unsafe { libc::fcntl(socket.as_raw_fd(), command, value) }.into())?;
    }
    Ok(())
}

/// The user namespace that owns a namespace.
pub fn owner_of_namespace(namespace: &File) -> io::Result<File> {
    const NS_GET_USERNS: u32 = 0xb701;
    // SAFETY: this request takes no argument.
    let owner = checked(unsafe { libc::syscall(libc::SYS_ioctl, namespace.as_raw_fd(), NS_GET_USERNS) })?;
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(RawFd::try_from(owner).map_err(io::Error::other)?) })
}

/// `mount_setattr(2)` on a mount and those below it. A `propagation` of 0 leaves it as it is.
pub fn set_mount_attributes(mount: BorrowedFd<'_>, set: u64, clear: u64, propagation: u64) -> io::Result<()> {
    let attributes = libc::mount_attr { attr_set: set, attr_clr: clear, propagation, userns_fd: 0 };
    // SAFETY: the kernel reads the empty path and exactly the size given of `attributes`.
    checked(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH | libc::AT_RECURSIVE,
            &raw const attributes,
            size_of_val(&attributes),
        )
    })
    .map(drop)
}

/// Whether the mount with this unique ID is in this namespace. `None` before Linux 6.8, or if seccomp hides the call.
pub fn is_mounted(unique_id: u64) -> Option<bool> {
    const SYS_STATMOUNT: libc::c_long = 457;
    /// The first version of the kernel's `struct mnt_id_req`.
    #[repr(C)]
    struct Request {
        size: u32,
        spare: u32,
        mount_id: u64,
        wanted_fields: u64,
    }
    let request = Request { size: 24, spare: 0, mount_id: unique_id, wanted_fields: 0 };
    // Room for a `struct statmount`, which is never read.
    let mut stat = [0_u64; 64];
    // SAFETY: the kernel reads the 24 bytes of `request`, and writes at most the size given of `stat`.
    match checked(unsafe {
        libc::syscall(SYS_STATMOUNT, &raw const request, stat.as_mut_ptr(), size_of_val(&stat), 0)
    }) {
        Ok(_) => Some(true),
        Err(error) => (error.kind() == io::ErrorKind::NotFound).then_some(false),
    }
}

/// Attaches a newly opened FUSE device to the connection that `attached` has.
pub fn clone_fuse_device(fresh: &File, attached: BorrowedFd<'_>) -> io::Result<()> {
    const FUSE_DEV_IOC_CLONE: u32 = 0x8004_e500;
    let number = attached.as_raw_fd();
    // SAFETY: the kernel reads the 4 bytes of `number`.
    checked(unsafe {
        libc::syscall(libc::SYS_ioctl, fresh.as_raw_fd(), FUSE_DEV_IOC_CLONE, &raw const number)
    })
    .map(drop)
}

/// The kernel's `struct file_handle`, as FUSE fills it in.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct FuseHandle {
    bytes: u32,
    kind: i32,
    node_high: u32,
    node_low: u32,
    generation: u32,
}

impl FuseHandle {
    #[expect(clippy::cast_possible_truncation, reason = "the node is split in two")]
    pub fn new(node: u64, generation: u32) -> Self {
        const FILEID_INO64_GEN: i32 = 0x81;
        Self {
            bytes: 12,
            kind: FILEID_INO64_GEN,
            node_high: (node >> 32) as u32,
            node_low: node as u32,
            generation,
        }
    }

    /// Sends no request to the daemon.
    pub fn of(file: BorrowedFd<'_>) -> io::Result<Self> {
        let (mut handle, mut mount_id) = (Self::new(0, 0), 0_i32);
        // SAFETY: the kernel writes at most `bytes` bytes after the handle's first two fields, and one number.
        checked(unsafe {
            libc::syscall(
                libc::SYS_name_to_handle_at,
                file.as_raw_fd(),
                c"".as_ptr(),
                &raw mut handle,
                &raw mut mount_id,
                libc::AT_EMPTY_PATH,
            )
        })?;
        Ok(handle)
    }

    pub fn node(self) -> u64 {
        u64::from(self.node_high) << 32 | u64::from(self.node_low)
    }

    pub fn generation(self) -> u32 {
        self.generation
    }

    /// Returns an `O_PATH` descriptor. `mount` is any file that is open on the mount.
    pub fn open(self, mount: BorrowedFd<'_>) -> io::Result<OwnedFd> {
        let flags = libc::O_PATH | libc::O_CLOEXEC;
        // SAFETY: the kernel reads the handle, whose `bytes` are those of its last three fields.
        let file = checked(unsafe {
            libc::syscall(libc::SYS_open_by_handle_at, mount.as_raw_fd(), &raw const self, flags)
        })?;
        // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
        Ok(unsafe { OwnedFd::from_raw_fd(RawFd::try_from(file).map_err(io::Error::other)?) })
    }
}

/// Takes a read lease, and gives it back. The kernel refuses one while the file has a writer.
pub fn try_read_lease(file: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: this command takes a number, and touches no memory.
    let set = |kind: i32| checked(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, kind) }.into());
    set(libc::F_RDLCK).and_then(|_| set(libc::F_UNLCK)).map(drop)
}

/// The kernel's `struct fsxattr`.
#[derive(Default)]
#[repr(C)]
struct FileAttributes {
    flags: u32,
    extent_size: u32,
    extent_count: u32,
    project: u32,
    cow_extent_size: u32,
    padding: [u8; 8],
}

fn file_attributes(file: &File) -> io::Result<FileAttributes> {
    const FS_IOC_FSGETXATTR: u32 = 0x801c_581f;
    let mut attributes = FileAttributes::default();
    // SAFETY: the kernel writes one `struct fsxattr`.
    checked(unsafe {
        libc::syscall(libc::SYS_ioctl, file.as_raw_fd(), FS_IOC_FSGETXATTR, &raw mut attributes)
    })?;
    Ok(attributes)
}

pub fn project_id(file: &File) -> io::Result<u32> {
    Ok(file_attributes(file)?.project)
}

/// If `inherit` is set, files that are created in the directory join its project.
pub fn set_project_id(file: &File, project: u32, inherit: bool) -> io::Result<()> {
    const FS_IOC_FSSETXATTR: u32 = 0x401c_5820;
    const FS_XFLAG_PROJINHERIT: u32 = 0x200;
    let mut attributes = FileAttributes { project, ..file_attributes(file)? };
    attributes.flags |= if inherit { FS_XFLAG_PROJINHERIT } else { 0 };
    // SAFETY: the kernel reads one `struct fsxattr`.
    checked(unsafe {
        libc::syscall(libc::SYS_ioctl, file.as_raw_fd(), FS_IOC_FSSETXATTR, &raw const attributes)
    })
    .map(drop)
}

/// The kernel's `struct if_dqblk`.
#[derive(Default)]
#[repr(C)]
pub struct Quota {
    pub hard_blocks: u64,
    soft_blocks: u64,
    pub used_bytes: u64,
    hard_files: u64,
    soft_files: u64,
    pub used_files: u64,
    block_grace_time: u64,
    file_grace_time: u64,
    valid_fields: u32,
}

/// `quotactl_fd(2)` on the project quotas of the file system that `file` is on.
///
/// # Safety
/// `T` must be the structure that `command` reads or writes.
unsafe fn project_quotactl<T>(file: &File, command: u32, project: u32, data: &mut T) -> io::Result<()> {
    const SYS_QUOTACTL_FD: libc::c_long = 443;
    const PRJQUOTA: u32 = 2;
    let data = std::ptr::from_mut(data);
    // SAFETY: the caller guarantees that `data` has the right type.
    checked(unsafe {
        libc::syscall(SYS_QUOTACTL_FD, file.as_raw_fd(), command << 8 | PRJQUOTA, project, data)
    })
    .map(drop)
}

pub fn project_quota(file: &File, project: u32) -> io::Result<Quota> {
    const Q_GETQUOTA: u32 = 0x80_0007;
    let mut quota = Quota::default();
    // SAFETY: this command writes a `struct if_dqblk`.
    unsafe { project_quotactl(file, Q_GETQUOTA, project, &mut quota) }.map(|()| quota)
}

/// 0 is no limit.
pub fn set_project_limits(file: &File, project: u32, hard_blocks: u64, hard_files: u64) -> io::Result<()> {
    const Q_SETQUOTA: u32 = 0x80_0008;
    const QIF_LIMITS: u32 = 1 | 4;
    let mut quota = Quota { hard_blocks, hard_files, valid_fields: QIF_LIMITS, ..Quota::default() };
    // SAFETY: this command reads a `struct if_dqblk`.
    unsafe { project_quotactl(file, Q_SETQUOTA, project, &mut quota) }
}

pub fn enforces_project_quotas(file: &File) -> bool {
    const Q_XGETQSTATV: u32 = 0x5808;
    const FS_QUOTA_PDQ_ENFD: u16 = 1 << 5;
    #[repr(C)]
    struct State {
        version: i8,
        flags: u16,
        rest: [u64; 19],
    }
    let mut state = State { version: 1, flags: 0, rest: [0; 19] };
    // SAFETY: this command writes the 160 bytes of a `struct fs_quota_statv`.
    unsafe { project_quotactl(file, Q_XGETQSTATV, 0, &mut state) }.is_ok()
        && state.flags & FS_QUOTA_PDQ_ENFD != 0
}

/// Finds a child that has ended, and leaves it a zombie so that /proc still describes it. Returns its pid, whether a
/// signal killed it, and the signal or exit code. Fails if there are no children.
pub fn peek_zombie() -> io::Result<Option<(Pid, bool, i32)>> {
    // SAFETY: all zeros is a valid `siginfo_t`, which `waitid` fills in for SIGCHLD or leaves so.
    // rustix does not give the pid, and nix rejects real-time signals.
    let (pid, code, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        checked(
            libc::waitid(libc::P_ALL, 0, &mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT).into(),
        )?;
        (info.si_pid(), info.si_code, info.si_status())
    };
    Ok(Pid::from_raw(pid).map(|pid| (pid, code != libc::CLD_EXITED, status)))
}

/// Lets tasks wait for a descriptor.
pub fn register(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same for as long as the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}
