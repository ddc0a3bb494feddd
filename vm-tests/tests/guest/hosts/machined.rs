//! Simulates how Talos handles an extension: the rules for its files, how the service is run, and the shutdown.
//!
//! Talos ignores unknown keys, so a misspelt key would go unnoticed. The types here refuse unknown keys.

use crate::rig::*;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_remount};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

const DISK: &str = "/dev/nvme0n1";
pub const SERVICE_CGROUP: &str = "/sys/fs/cgroup/system/extensions/mountwarden";
const CONTAINER_ROOT: &str = "/usr/local/lib/containers/mountwarden";
const LOG: &str = "/system/service.log";

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Service {
    pub name: String,
    pub runner_mode: Option<String>,
    pub container: Container,
    pub depends: Vec<Value>,
    pub restart: String,
    pub pre_shutdown: Option<Hook>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Container {
    pub entrypoint: String,
    args: Vec<String>,
    environment: Vec<String>,
    pub security: Option<Security>,
    pub mounts: Option<Vec<Bind>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Security {
    rootfs_propagation: String,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Bind {
    source: String,
    destination: String,
    r#type: String,
    options: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hook {
    pub entrypoint: String,
    args: Vec<String>,
    pub timeout: String,
}

#[track_caller]
pub fn yaml<T: DeserializeOwned>(path: &str) -> T {
    serde_yaml_ng::from_str(&read(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
}

pub fn unpack(archive: &str, folder: &str) {
    tar::Archive::new(File::open(format!("/payload/{archive}.tar")).unwrap()).unpack(folder).unwrap();
}

/// A node with a read-only root, no shell, and /var on a disk.
pub struct Machine {
    /// The variables that an ExtensionServiceConfig would set.
    pub environment: Vec<String>,
    running: Option<Process>,
}

impl Machine {
    /// `image` names an image in /payload. Its `rootfs/usr/local` becomes the node's /usr/local.
    pub fn boot(image: &str) -> Self {
        if !exists("/system") {
            mount_remount("/", MountFlags::empty(), "").unwrap();
            unpack("tools", "/");
            for folder in ["/etc", "/system", "/tmp", "/usr/local"] {
                fs::create_dir_all(folder).unwrap();
            }
            ["/etc/hosts", "/etc/resolv.conf"].iter().for_each(|file| fs::write(file, "").unwrap());
            mount_remount("/", MountFlags::RDONLY, "").unwrap();
        }
        for folder in ["/system", "/tmp"] {
            mount("tmpfs", folder, "tmpfs", MountFlags::NOEXEC, None).unwrap();
        }
        mount_tmpfs("/system/image", c"");
        unpack(&format!("{image}-amd64"), "/system/image");
        if exists("/system/image/rootfs") {
            rustix::mount::mount_bind("/system/image/rootfs/usr/local", "/usr/local").unwrap();
        }
        fs::create_dir_all(SERVICE_CGROUP).unwrap();
        assert!(!exists("/bin/sh") && the_mount_at("/run").options.contains("noexec"));
        let machine = Self { environment: Vec::new(), running: None };
        machine.mount_var();
        machine
    }

    pub fn mount_var(&self) {
        mount(DISK, "/var", "ext4", MountFlags::empty(), None).unwrap();
    }

    fn service(&self) -> Service {
        yaml("/usr/local/etc/containers/mountwarden.yaml")
    }

    pub fn start_service(&mut self) {
        let Service { container, runner_mode, .. } = self.service();
        let environment = [&container.environment[..], &self.environment].concat();
        if runner_mode.is_some() {
            let mut command = Command::new(&container.entrypoint);
            command.args(&container.args).env_clear();
            command.envs(environment.iter().map(|variable| variable.split_once('=').unwrap()));
            // Join the service's cgroup for a moment, because a child starts in its parent's cgroup.
            fs::write(format!("{SERVICE_CGROUP}/cgroup.procs"), "0").unwrap();
            self.run(&mut command);
            return fs::write("/sys/fs/cgroup/cgroup.procs", "0").unwrap();
        }
        let mut spec =
            containerds_spec(CONTAINER_ROOT, &[&[container.entrypoint], &container.args[..]].concat());
        for bind in container.mounts.unwrap() {
            fs::create_dir_all(&bind.source).unwrap();
            spec["mounts"].as_array_mut().unwrap().push(json!(bind));
        }
        spec["process"]["env"] = json!(environment);
        spec["process"]["oomScoreAdj"] = json!(-600);
        spec["linux"]["rootfsPropagation"] = json!(container.security.unwrap().rootfs_propagation);
        spec["linux"]["cgroupsPath"] = json!(SERVICE_CGROUP.strip_prefix("/sys/fs/cgroup"));
        assert_eq!(
            spec["process"]["rlimits"],
            json!([{ "type": "RLIMIT_NOFILE", "hard": 1024, "soft": 1024 }])
        );
        let filter = spec["linux"]["seccomp"].to_string();
        assert!(filter.contains("\"open_tree\"") && !filter.contains("pivot_root"), "{filter}");
        self.run_container(&spec);
    }

    /// Runs the agent's image as the DaemonSet does: privileged, in the host's PID namespace.
    pub fn start_pod(&mut self) {
        let mut spec = containerds_spec("/system/image", &["/usr/bin/mountwarden".into(), "serve".into()]);
        spec["linux"]["namespaces"].as_array_mut().unwrap().retain(|namespace| namespace["type"] != "pid");
        spec["linux"]["seccomp"] = Value::Null;
        spec["linux"]["cgroupsPath"] = json!("/kubepods/burstable/podagent/agent");
        spec["process"]["env"] =
            json!([&self.environment[..], &["MOUNTWARDEN_ENTER_HOST=true".into()]].concat());
        // To inspect PID 1, the pod needs every capability that PID 1 has.
        for set in ["bounding", "effective", "permitted"] {
            let set = spec["process"]["capabilities"][set].as_array_mut().unwrap();
            set.extend(WITHHELD.map(Value::from));
        }
        self.run_container(&spec);
    }

    fn run_container(&mut self, spec: &Value) {
        fs::create_dir_all("/system/bundle").unwrap();
        fs::write("/system/bundle/config.json", spec.to_string()).unwrap();
        self.run(
            Command::new("runc").args("--root /system/runc run --bundle /system/bundle agent".split(' ')),
        );
    }

    fn run(&mut self, command: &mut Command) {
        let log = File::options().create(true).append(true).open(LOG).unwrap();
        let mut process =
            Process::spawn(command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log));
        wait_until("the service", || {
            assert!(process.is_running(), "the service ended");
            Ran::of(Command::new(AGENT).arg("health")).code == Some(0)
        });
        self.running = Some(process);
    }

    /// Signals only the service's first process, for which runc stands in. Talos would kill it after 10 s.
    pub fn stop_service(&mut self) {
        let (mut process, began) = (self.running.take().unwrap(), Instant::now());
        signal(process.pid(), Signal::TERM);
        assert_eq!(wait_for("the service to end", || process.0.try_wait().unwrap()).code(), Some(0));
        assert!(began.elapsed() < Duration::from_secs(10), "{:?}", began.elapsed());
    }

    pub fn kill_service(&mut self) {
        kill_cgroup(SERVICE_CGROUP);
        self.running.take().unwrap().0.wait().unwrap();
        // Many kernels kill whatever is cloned into a cgroup that was once killed.
        remove_cgroup(SERVICE_CGROUP);
        fs::create_dir(SERVICE_CGROUP).unwrap();
    }

    pub fn run_shutdown_hook(&self) {
        let hook = self.service().pre_shutdown.unwrap();
        Ran::of(Command::new(hook.entrypoint).args(hook.args).env_clear()).succeeds();
    }

    /// Unmounts as Talos does. Each mount is opened and synced with no time limit, and then gets one plain unmount. The
    /// disk must be free afterwards.
    pub fn unmount_var(&self) {
        let mut points: Vec<String> = mounts().into_iter().map(|mount| mount.point).collect();
        points.retain(|point| point.starts_with("/var/"));
        points.sort_by_key(|point| std::cmp::Reverse(point.len()));
        for point in points.iter().map(String::as_str).chain(["/var"]) {
            let _ = File::open(point).map(rustix::fs::syncfs);
            rustix::mount::unmount(point, UnmountFlags::empty())
                .unwrap_or_else(|error| panic!("{point}: {error}"));
        }
        let exclusively = rustix::fs::OFlags::EXCL.bits().cast_signed();
        wait_until("the disk to be free", || {
            File::options().read(true).custom_flags(exclusively).open(DISK).is_ok()
        });
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("the service's log:\n{}", fs::read_to_string(LOG).unwrap_or_default());
        }
        ["/sys/fs/cgroup/system", "/sys/fs/cgroup/kubepods"].into_iter().for_each(kill_cgroup);
        self.running = None;
        remove_cgroup("/sys/fs/cgroup/system");
        unmount_all_under(&["/system", "/tmp", "/usr/local", "/var/"]);
        if mounts_at("/var").len() == 1 {
            self.mount_var();
        }
        // The next machine gets an empty disk.
        fs::rename("/var/lib", format!("/var/used-{}", names("/var").len())).unwrap();
        rustix::mount::unmount("/var", UnmountFlags::DETACH).unwrap();
    }
}

const WITHHELD: [&str; 2] = ["CAP_SYS_BOOT", "CAP_SYS_MODULE"];

/// An OCI spec with containerd's defaults and seccomp profile, for the capabilities and devices that Talos grants.
fn containerds_spec(root: &str, argv: &[String]) -> Value {
    let (state, socket) = ("/system/containerd", "/system/containerd.sock");
    let ctr = || {
        let mut command = Command::new("ctr");
        command.args(["--address", socket, "containers"]);
        command
    };
    if !exists(state) {
        fs::write("/system/containerd.toml", "version = 2\ndisabled_plugins = ['io.containerd.grpc.v1.cri']")
            .unwrap();
        let flags = format!(
            "--config /system/containerd.toml --root {state} --state {state}-state --address {socket}"
        );
        let _containerd =
            Process::spawn(Command::new("containerd").args(flags.split(' ')).stderr(Stdio::null()));
        let granted = caps::all().into_iter().map(|capability| capability.to_string());
        let granted: Vec<String> = granted
            .filter(|name| !WITHHELD.contains(&&**name))
            .map(|name| format!("--cap-add={name}"))
            .collect();
        let flags = ["create", "--rootfs", "--read-only", "--net-host", "--seccomp"];
        wait_until("containerd", || exists(socket));
        Ran::of(ctr().args(flags).args(&granted).args([root, "agent"]).args(argv)).succeeds();
        fs::write("/system/spec.json", Ran::of(ctr().args(["info", "--spec", "agent"])).succeeds()).unwrap();
    }
    let mut spec: Value = serde_json::from_str(&read("/system/spec.json")).unwrap();
    spec["linux"]["resources"] = json!({ "devices": [{ "allow": true, "access": "rwm" }] });
    assert_eq!(spec["process"]["noNewPrivileges"], true);
    spec
}
