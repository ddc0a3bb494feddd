//! A daemon that hangs does not hang the shutdown of Talos, which opens each pod's mount before it unmounts.

use crate::rig::*;

const POD_RUNTIME: &str = "/sys/fs/cgroup/podruntime";

/// Stand-ins for Talos' container runtime and kubelet, each in its cgroup.
pub struct PodRuntime(Vec<Process>);

impl PodRuntime {
    pub fn start() -> Self {
        Self(["runtime", "kubelet"].iter().map(|name| idle_in(&format!("{POD_RUNTIME}/{name}"))).collect())
    }

    pub fn stop(&mut self) {
        self.0.clear();
    }
}

impl Drop for PodRuntime {
    fn drop(&mut self) {
        kill_cgroup(POD_RUNTIME);
        remove_cgroup(POD_RUNTIME);
    }
}

fn idle_in(cgroup: &str) -> Process {
    let process = Process::spawn(Command::new("/payload/testfs").args(["--idle", "-", "-"]));
    fs::create_dir_all(cgroup).unwrap();
    fs::write(format!("{cgroup}/cgroup.procs"), process.pid().to_string()).unwrap();
    process
}

#[test]
fn the_keeper_frees_a_hung_mount_when_the_node_goes_down_and_only_then() {
    let (mut node, mut runtime) = (Node::new(), PodRuntime::start());
    let (hung, healthy, bind) =
        (node.mount("hung", "", ""), node.mount("healthy", "", ""), node.directory("bind"));
    node.cli(&format!("bind hung --target {bind}")).succeeds();
    let pod = idle_in("/sys/fs/cgroup/kubepods/podworkload/app");
    let daemon = node.pid("hung");
    node.end_supervisor(Signal::TERM);
    signal(daemon, Signal::STOP);
    let mut open = Process::capture(Command::new("ls").arg(&bind));

    // Restart kubelet and the runtime, which leaves the pods running. Take longer over it than the keeper waits.
    runtime.stop();
    std::thread::sleep(Duration::from_secs(16));
    assert!(open.is_running());

    drop(pod);
    assert_eq!(open.finish().code, Some(2));
    assert!(is_dead(&hung.target));
    healthy.assert_works();
}
