//! Mounts whose daemon is a process in the pod. Here the test starts that process, as an ordinary user.

use crate::rig::*;

const FOLDER: &str = "/var/lib/kubelet/empty-dir";
const TARGET: &str = "/var/lib/kubelet/volume";

fn publish(node: &Node, options: &str) {
    sh(&format!("mkdir -m 777 {FOLDER}"));
    node.cli(&format!("mount a --type sidecar --source {FOLDER} --bind {TARGET} --create-target --stop-when-unbound {options}")).succeeds();
}

fn as_tenant(words: &str) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--reuid=1000", "--regid=1000", "--clear-groups", "--no-new-privs", "--bounding-set=-all"]);
    command.args(words.split_whitespace()).env("PATH", format!("{FOLDER}:/usr/local/bin:/usr/bin:/bin"));
    command
}

fn unpublish(node: &Node) {
    node.cli(&format!("unbind --target {TARGET}")).succeeds();
    node.assert_empty();
}

#[test]
fn readers_wait_for_the_first_sidecar_and_each_later_one_gets_a_fresh_mount() {
    let mut node = Node::with("--probe-interval 200ms");
    let words = format!("mountwarden sidecar -- squashfuse -f {} /dev/fd/3", squash_image());
    publish(&node, "");
    assert_contains(
        node.wait("a", "to say so", |unit| !unit.problem.is_empty()).problem,
        "waits for its sidecar",
    );
    let reader = Process::capture(Command::new("cat").arg(format!("{TARGET}/file")));
    let mut sidecar = Process::spawn(&mut as_tenant(&words));
    assert_eq!(reader.finish().succeeds(), "squashed\n");
    assert_unprivileged(sidecar.pid(), 1000);
    node.wait("a", "to be healthy", |unit| unit.health() == v1::Health::Ok);
    let containers = [Container::of(TARGET), Container::of(&format!("{TARGET}/sub"))];

    for run in 2..=3 {
        node.kill_agent();
        assert_eq!(containers[0].read("/data/file"), "squashed");
        node.serve();
        drop(sidecar);
        node.wait_state("a", v1::State::Restarting);
        assert!(is_dead(TARGET));
        // Retry, as kubelet retries a publish.
        wait_until("the bind", || {
            node.cli(&format!("bind a --target {TARGET} --create-target")).code == Some(0)
        });
        sidecar = Process::spawn(&mut as_tenant(&words));
        assert_eq!(node.wait_ready("a", run).last_repair.unwrap().failed, 0);
        assert_eq!(containers.each_ref().map(|container| container.read("/data/file")), ["squashed"; 2]);
    }
    drop(containers);
    unpublish(&node);
}

#[test]
fn a_go_daemon_takes_the_agent_for_fusermount_and_its_own_mount_point_stays_bare() {
    let node = Node::new();
    publish(&node, "");
    sh("mkdir -m 777 /var/scratch/store /var/scratch/mnt; echo stored > /var/scratch/store/file");
    let words = "rclone mount /var/scratch/store /var/scratch/mnt --config= --cache-dir /var/scratch/store";
    let first = Process::capture(&mut as_tenant(words));
    assert_eq!((read(format!("{TARGET}/file")).as_str(), mounts_at("/var/scratch/mnt")), ("stored", vec![]));
    signal(first.pid(), Signal::TERM);
    first.finish();

    let _second = Process::spawn(&mut as_tenant(words));
    node.wait_ready("a", 2);
    assert_eq!(read(format!("{TARGET}/file")), "stored");
    unpublish(&node);
}

#[test]
fn a_sidecar_that_never_comes_holds_up_neither_a_reader_for_ever_nor_the_pods_deletion() {
    let node = Node::with("--probe-interval 100ms");
    let reader = || Process::capture(Command::new("cat").arg(format!("{TARGET}/file")));
    publish(&node, "--start-timeout 1h");
    let waiting = reader();
    wait_until("the reader to wait", || read(format!("/proc/{}/wchan", waiting.pid())).contains("fuse"));
    unpublish(&node);
    assert_eq!(waiting.finish().code, Some(1));

    fs::remove_dir_all(FOLDER).unwrap();
    publish(&node, "--start-timeout 5s");
    assert_contains(reader().finish().stderr, "not connected");
    let _late = Process::spawn(&mut as_tenant(&format!(
        "mountwarden sidecar -- squashfuse -f {} /dev/fd/3",
        squash_image()
    )));
    node.wait_ready("a", 2);
    assert_eq!(read(format!("{TARGET}/file")), "squashed");
}

#[test]
fn a_pod_gets_no_unsafe_option_and_no_file_of_the_hosts_through_its_folder() {
    let node = Node::new();
    publish(&node, "--options default_permissions");
    let socket = format!("{FOLDER}/fuse.sock");
    wait_until("the socket", || exists(&socket));
    for (options, error) in [("dev", "are not allowed"), ("blkdev", "blkdev"), ("ro", "lacks the option ro")]
    {
        let refused = Ran::of(as_tenant(&format!("fusermount3 -o {options} /etc")).env("_FUSE_COMMFD", "1"));
        assert_contains(refused.stderr, error);
    }
    assert_contains(exchange(&socket, &noise(1000)), "malformed");
    assert_contains(exchange(&socket, &[b' '; 205_000]), "the most is");
    let other = format!("mount b --type sidecar --source {FOLDER} --bind {TARGET}2 --create-target");
    assert_contains(node.cli(&other).fails(Code::InvalidArgument), "another unit has its socket there");

    fs::write("/var/scratch/hosts", "the host's").unwrap();
    sh(&format!(
        "cd {FOLDER}; rm mountwarden; ln -s /var/scratch/hosts .mountwarden.draft; ln -sf /var/scratch/hosts fuse.sock"
    ));
    wait_until("a new socket", || fs::symlink_metadata(&socket).is_ok_and(|found| !found.is_symlink()));
    assert_eq!(sh("stat -c %a /var/scratch/hosts; cat /var/scratch/hosts"), "644\nthe host's");
    assert_eq!((node.unit("a").run, exists(&format!("{FOLDER}/mountwarden"))), (1, false));
    unpublish(&node);
}

#[test]
fn a_sidecar_finds_its_own_socket_however_long_a_new_one_takes_to_make() {
    let node = Node::with("--probe-interval 200ms");
    let words = format!("mountwarden sidecar -- squashfuse -f {} /dev/fd/3", squash_image());
    let _trace = trace(node.keeper_pid(), "-f -e trace=bind -e inject=bind:delay_enter=2s");
    publish(&node, "");
    for run in 1..=2 {
        let mut sidecar = Process::spawn(&mut as_tenant(&words));
        wait_until("the sidecar to serve", || {
            assert!(sidecar.is_running(), "the sidecar of run {run} gave up");
            node.find("a").is_some_and(|unit| {
                (unit.run, unit.state(), unit.health()) == (run, v1::State::Ready, v1::Health::Ok)
            })
        });
        assert_eq!(read(format!("{TARGET}/file")), "squashed");
    }
}

#[test]
fn a_sidecar_that_is_too_slow_with_its_request_asks_again() {
    let node = Node::new();
    publish(&node, "");
    let slowly = "strace -o /dev/null -e inject=sendmsg:delay_enter=4s:when=1";
    assert_eq!(
        Ran::of(&mut as_tenant(&format!("{slowly} mountwarden sidecar -- readlink /dev/fd/3"))).succeeds(),
        "/dev/fuse\n"
    );
}
