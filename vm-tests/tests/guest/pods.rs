//! Units that are charged to a pod, and what `info` reports about the node. These tests create the pod cgroups
//! themselves. The tests in `cluster` use a real kubelet.

use crate::rig::*;

const POD: &str = "/sys/fs/cgroup/kubepods/burstable/pod0a-1b";

#[test]
fn a_pods_unit_is_never_shared_and_needs_its_pod() {
    let node = Node::new();
    let volume = node.volume("a");
    let refusal = |options: &str, code| node.cli(&volume.words(options, "")).fails(code);
    assert_contains(refusal("--pod 0a-1b", Code::FailedPrecondition), "no cgroup for the pod 0a-1b");
    fs::create_dir_all(POD).unwrap();
    assert_contains(refusal("--pod ../burstable/pod0a-1b", Code::InvalidArgument), "spec.pod_uid: ");
    let [own, also_own, other] =
        ["pods/0a-1b/x", "pods/0a-1b/y", "pods/2c/x"].map(|path| node.directory(path));
    assert_contains(refusal(&format!("--pod 0a-1b --bind {own}"), Code::InvalidArgument), "cannot be shared");
    node.assert_empty();

    node.cli(&volume.shared_words(&format!("--pod 0a-1b --memory 32Mi --bind {own}"), "")).succeeds();
    node.cli(&format!("bind a --target {also_own}")).succeeds();
    assert_contains(
        node.cli(&format!("bind a --target {other}")).fails(Code::InvalidArgument),
        "cannot be shared",
    );
    node.cli(&volume.shared_words(&format!("--pod 0a-1b --memory 32Mi --bind {other}"), ""))
        .fails(Code::InvalidArgument);
    assert_eq!(mounts_at(&other), []);

    node.crash("a");
    assert!(cgroup_of(node.pid("a")).starts_with(&format!("{POD}/mountwarden/")));
    assert_eq!(read(format!("{POD}/memory.max")), "max");
    assert_eq!(node.cli("status a -o json").json()["pod_uid"], "0a-1b");
    assert_eq!(node.cli("info -o json").json()["memory_requested_bytes"], 32 << 20);
    node.stop_cleanly("a");
    assert!(!exists(&format!("{POD}/mountwarden")));
}

#[test]
fn a_unit_goes_with_its_pod_even_while_no_agent_runs() {
    let mut node = Node::new();
    fs::create_dir_all(POD).unwrap();
    let volume = node.mount("a", "--pod 0a-1b", "");
    node.end_supervisor(Signal::TERM);
    kill_cgroup(POD);
    remove_cgroup(POD);
    node.serve();
    wait_until("the unit to go", || node.find("a").is_none());
    volume.assert_bare();
    assert!(!exists(POD));
}

#[test]
fn info_counts_starts_in_flight_against_what_is_left() {
    let node = Node::with("--memory-budget 256Mi --max-units 5");
    let left = || {
        let info = node.cli("info -o json").json();
        (info["memory_left_bytes"].as_u64().unwrap() >> 20, info["units_left"].as_u64().unwrap())
    };
    assert_eq!(left(), (256, 5));
    let slow = node.volume("slow");
    let _start = node.begin(&slow.words("--memory 200Mi", "--mount-after GATE"));
    node.wait_state("slow", v1::State::Starting);
    assert_eq!(left(), (56, 4));
    node.cli(&node.volume("b").words("--memory 57Mi", "")).fails(Code::ResourceExhausted);
    node.mount("b", "--memory 56Mi", "");
    assert_eq!(left(), (0, 3));
}

#[test]
fn info_lists_the_fuse_mounts_that_are_not_ours_even_if_they_hang() {
    let node = Node::new();
    let (own, bound, copy) = (node.mount("own", "", ""), node.directory("bound"), node.directory("subpath"));
    node.cli(&node.volume("shared").shared_words(&format!("--bind {bound}"), "")).succeeds();
    rustix::mount::mount_bind(&own.target, &copy).unwrap();
    mount_tmpfs(&node.directory("tmpfs"), c"");
    let (foreign, outside) = (node.directory("for eign"), "/var/scratch/outside");
    fs::create_dir(outside).unwrap();
    let _daemons = [&foreign, outside].map(|target| {
        let daemon =
            Process::capture(Command::new("testfs").args([target, "/var/scratch", "--never-answer"]));
        wait_until("a foreign mount", || !mounts_at(target).is_empty());
        daemon
    });
    assert_eq!(
        node.cli("info -o json").json()["foreign_mounts"],
        json!([{ "target": foreign, "type": "fuse.testfs" }])
    );
    assert_contains(node.cli("info").succeeds(), &format!("{foreign} (fuse.testfs)"));
}
