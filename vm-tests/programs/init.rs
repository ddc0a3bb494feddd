//! The guest's init. It mounts a node's file systems, runs one command, and powers off.
//!
//! Init starts from an initramfs that holds /payload. If the guest has a disk, init switches to the Debian root there.
//! Otherwise the root is a read-only tmpfs with only the payload. On request, init hands PID 1 over to systemd, and a
//! child process runs the command.

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change, mount_move, mount_remount};
use rustix::system::{RebootCommand, reboot};
use std::error::Error;
use std::ffi::CStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const DISK: &str = "/dev/nvme0n1";

fn main() {
    let status = run().unwrap_or_else(|error| {
        println!("init: {error}");
        1
    });
    println!("guest exit status: {status}");
    let _ = rustix::termios::tcdrain(std::io::stdout());
    let _ = reboot(RebootCommand::PowerOff);
}

fn run() -> Result<i32> {
    if std::process::id() != 1 {
        while !Command::new("/bin/systemctl")
            .args(["is-active", "--quiet", "dbus"])
            .stderr(Stdio::null())
            .status()?
            .success()
        {
            std::thread::sleep(Duration::from_millis(500));
        }
        return run_command(&std::env::args().nth(1).unwrap_or_default());
    }
    let (command, own) = (fs::read_to_string("/command")?, fs::read("/init")?);
    let [bare, systemd] = ["/bare", "/systemd"].map(|marker| Path::new(marker).exists());
    enter_root(bare)?;
    mount_node(bare)?;
    // This fails without the cpu controller, and is not needed then.
    let _ = hold_kernel_patches();
    if !systemd {
        return run_command(&command);
    }
    fs::write("/init", own)?;
    fs::set_permissions("/init", PermissionsExt::from_mode(0o755))?;
    Command::new("/init").arg(command).spawn()?;
    Err(Command::new("/lib/systemd/systemd").args(["--unit=dbus.service", "--show-status=no"]).exec().into())
}

fn run_command(lines: &str) -> Result<i32> {
    let mut words = lines.lines();
    let mut command = Command::new(words.next().ok_or("no command")?);
    command
        .args(words)
        .env("PATH", "/payload:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
        .env("MOUNTWARDEN_GUEST", "1");
    let main = command.spawn()?.id();
    // As PID 1, this process must also reap orphans.
    loop {
        if let Some((pid, status)) = rustix::process::wait(rustix::process::WaitOptions::empty())?
            && u32::try_from(pid.as_raw_pid()) == Ok(main)
        {
            return Ok(status.exit_status().unwrap_or(1));
        }
    }
}

fn enter_root(bare: bool) -> Result {
    if bare {
        make("tmpfs", "/new", MountFlags::empty(), c"mode=755")?;
    } else {
        make("devtmpfs", "/dev", MountFlags::empty(), c"")?;
        fs::create_dir("/new")?;
        while !Path::new(DISK).exists() {
            std::thread::sleep(Duration::from_millis(10));
        }
        mount(DISK, "/new", "ext4", MountFlags::empty(), None)?;
    }
    fs::create_dir("/new/payload")?;
    for file in fs::read_dir("/payload")? {
        let path = file?.path();
        fs::copy(&path, Path::new("/new").join(path.strip_prefix("/")?))?;
    }
    std::env::set_current_dir("/new")?;
    mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    Ok(std::env::set_current_dir("/")?)
}

fn mount_node(bare: bool) -> Result {
    let none = MountFlags::empty();
    make("proc", "/proc", none, c"")?;
    make("sysfs", "/sys", none, c"")?;
    make("cgroup2", "/sys/fs/cgroup", none, c"nsdelegate")?;
    make("devtmpfs", "/dev", none, c"")?;
    make("devpts", "/dev/pts", none, c"")?;
    // As on Talos and Bottlerocket.
    make("tmpfs", "/run", MountFlags::NOEXEC | MountFlags::NOSUID, c"mode=755")?;
    if bare {
        make("tmpfs", "/var", none, c"mode=755")?;
        // The program `container` needs this directory.
        fs::create_dir("/mnt")?;
        mount_remount("/", MountFlags::RDONLY, "")?;
    } else {
        rustix::system::sethostname(b"guest")?;
        for (name, target) in
            [("fd", "/proc/self/fd"), ("stdout", "/proc/self/fd/1"), ("stderr", "/proc/self/fd/2")]
        {
            std::os::unix::fs::symlink(target, Path::new("/dev").join(name))?;
        }
        // FUSE is a module in older kernels.
        Command::new("/sbin/modprobe").arg("fuse").status()?;
        Command::new("/bin/ip").args(["link", "set", "lo", "up"]).status()?;
    }
    Ok(mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?)
}

/// Keeps the kernel from patching its own code during the tests. It does so when the first CPU quota or memory cgroup
/// is created, and when the last is removed. Under QEMU's emulation, another core that is running that code can then
/// crash the guest.
fn hold_kernel_patches() -> Result {
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu")?;
    // systemd would disable the controller again, unless a child cgroup uses it too.
    fs::create_dir_all("/sys/fs/cgroup/quota/holder")?;
    fs::write("/sys/fs/cgroup/quota/cgroup.subtree_control", "+cpu")?;
    let second_core = |online| fs::write("/sys/devices/system/cpu/cpu1/online", online);
    second_core("0")?;
    fs::write("/sys/fs/cgroup/quota/cpu.max", "100000")?;
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory")?;
    fs::write("/sys/fs/cgroup/quota/cgroup.subtree_control", "+memory")?;
    Ok(second_core("1")?)
}

fn make(kind: &str, point: &str, flags: MountFlags, options: &CStr) -> Result {
    fs::create_dir_all(point)?;
    mount(kind, point, kind, flags, options).map_err(|error| format!("cannot mount {point}: {error}").into())
}
