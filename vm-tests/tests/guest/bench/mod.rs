//! The benchmarks. They print what `make bench` reports, and assert only that the mounts work, never their speed.

mod bus;
mod contenders;
mod pause;
mod pods;
mod profile;
mod scale;

use crate::rig::*;
use rustix::event::{PollFd, PollFlags, poll};
use std::io::Write;

const IMAGE: &str = "/payload/image.sqfs";
const UNRELATED: &str = "/var/scratch/unrelated";

/// Starts an agent with room for a thousand units.
fn node(flags: &str) -> Node {
    sh("tar --skip-old-files --keep-directory-symlink -xf /payload/squashfuse.tar -C /");
    let mut node = Node::with(&format!("--memory-budget 5Gi {flags}"));
    node.watch_for(Duration::from_secs(30 * 60));
    node
}

fn daemon(target: &str) -> [&str; 4] {
    ["/usr/bin/squashfuse", "-f", IMAGE, target]
}

fn start_bare<const N: usize>(argv: [&str; N]) -> Process {
    Process::spawn(Command::new(argv[0]).args(&argv[1..]).stdout(Stdio::null()))
}

/// The running program `floor`. Its cgroups are removed with the node's.
struct Floor(Process);

impl Floor {
    fn new() -> Self {
        Self(Process::spawn(Command::new("/payload/floor").arg(Node::SUBTREE).stdin(Stdio::piped())))
    }

    fn start(&mut self, argv: [&str; 4]) {
        self.0.0.stdin.as_mut().unwrap().write_all((argv.join(" ") + "\n").as_bytes()).unwrap();
    }
}

fn mount_unrelated(count: usize) {
    mount_tmpfs(UNRELATED, c"");
    for index in 0..count {
        let point = format!("{UNRELATED}/{index}");
        fs::create_dir(&point).unwrap();
        rustix::mount::mount_bind(&point, &point).unwrap();
    }
}

fn unmount_unrelated() {
    rustix::mount::unmount(UNRELATED, rustix::mount::UnmountFlags::DETACH).unwrap();
}

/// A request for a unit that is named after its target, with the limits that every contender sets.
fn request(target: &str) -> v1::StartRequest {
    let resources = v1::Resources {
        memory_request_bytes: Some(1 << 20),
        memory_limit_bytes: Some(64 << 20),
        cpu_limit_millis: Some(2000),
        ..Default::default()
    };
    let spec = v1::Spec { resources: Some(resources), ..v1::Spec::program(daemon(target)).on(target) };
    v1::StartRequest::new(target.rsplit('/').next().unwrap(), spec)
}

/// Returns when the mount answers.
fn await_mount(target: &str) {
    let table = fs::File::open("/proc/self/mountinfo").unwrap();
    while rustix::fs::statfs(target).unwrap().f_type != 0x6573_5546 {
        poll(&mut [PollFd::new(&table, PollFlags::PRI)], None).unwrap();
    }
}

fn millis(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64() * 1000.0
}

fn sleep_until(time: Instant) {
    std::thread::sleep(time.saturating_duration_since(Instant::now()));
}

fn percentile(values: &[f64], percent: usize) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent / 100).min(sorted.len() - 1)]
}

fn median(values: &[f64]) -> f64 {
    percentile(values, 50)
}

/// The CPU time of a single-threaded process, in milliseconds.
fn cpu_of(process: &str) -> f64 {
    number(&format!("/proc/{process}/schedstat"), "") as f64 / 1e6
}

/// Measures the CPU time of the supervisor, the keeper and all helpers.
fn agents_cpu(node: &Node) -> impl Fn() -> [f64; 2] + use<> {
    let (supervisor, keeper) = (node.supervisor_pid().to_string(), node.keeper_cgroups().remove(0));
    move || [cpu_of(&supervisor), number(&format!("{keeper}/cpu.stat"), "usage_usec") as f64 / 1000.0]
}

/// Waits until every process that reacts to the last mount is idle. The agent delays reading the mount table by twenty
/// times the duration of a read.
fn settle(cpu: impl Fn() -> f64) {
    let mut before = cpu();
    for _ in 0..20 {
        std::thread::sleep(Duration::from_millis(300));
        if cpu() - std::mem::replace(&mut before, cpu()) < 5.0 {
            return;
        }
    }
}

fn print_memory(node: &Node, mounts: usize) {
    let [supervisor, keeper] = node.pss_kibibytes().map(|size| size as f64 / 1024.0);
    println!(
        "PSS with {mounts} mounts: {:.1} MiB (supervisor {supervisor:.1}, keeper and prober {keeper:.1})",
        supervisor + keeper
    );
}

/// The two volumes take turns.
fn compare_reads_and_writes(volumes: [(&str, &Volume); 2], data: &[u8]) {
    let mut times = [(); 4].map(|()| Vec::new());
    for (turn, (_, volume)) in volumes.repeat(40).into_iter().enumerate() {
        times[turn % 2].push(millis(|| fs::write(volume.path("file"), data).unwrap()));
        times[2 + turn % 2].push(millis(|| assert!(fs::read(volume.path("file")).unwrap() == data)));
    }
    for (index, times) in times.iter().enumerate() {
        let [low, middle, high] = [25, 50, 75].map(|percent| percentile(times, percent));
        let (what, name) = (["writing", "reading"][index / 2], volumes[index % 2].0);
        println!(
            "{} MiB, {what}, {name}: median {middle:.0} ms, quartiles {low:.0} to {high:.0}",
            data.len() >> 20
        );
    }
}
