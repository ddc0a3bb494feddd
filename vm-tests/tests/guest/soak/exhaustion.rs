//! The node runs out of a resource. No running mount is harmed, the outcome is reported, and a stop still works.

use crate::rig::*;
use std::io::Read;
use std::os::unix::net::UnixStream;

/// Writes through one mount while `strain` runs. Then stops the unit while the result of `strain` is still held.
fn assert_unharmed<T>(node: &Node, options: &str, strain: impl FnOnce() -> T) {
    let volume = node.mount("kept", options, "");
    let (writer, agent) =
        (Writer::begin(&volume.path("records")), [node.supervisor_pid(), node.keeper_pid()]);
    let _held = strain();
    writer.assert_advances();
    writer.finish(&format!("{}/records", volume.store));
    node.stop_cleanly("kept");
    assert!(agent.into_iter().all(is_alive));
}

fn heap_of(node: &Node) -> u64 {
    number(&format!("/proc/{}/status", node.supervisor_pid()), "RssAnon:")
}

#[test]
fn a_full_var_refuses_what_needs_room_and_says_so() {
    let mut node = Node::stopped("--data-dir /var/scratch/var/mountwarden");
    mount_tmpfs("/var/scratch/var", c"size=1m");
    node.serve();
    let crashing = node.mount("crashing", "", "");
    assert_unharmed(&node, "", || {
        fs::write("/var/scratch/var/filler", noise(2 << 20)).unwrap_err();
        assert_contains(
            node.cli(&node.volume("cached").words("--cache", "")).fails(Code::FailedPrecondition),
            "No space left",
        );
        crashing.tell("exit=1");
        node.wait("crashing", "to say why", |unit| {
            unit.last_ending.iter().any(|last| last.message.contains("needs room in --data-dir"))
        });
        assert!(is_dead(&crashing.target));
    });
    fs::remove_file("/var/scratch/var/filler").unwrap();
    node.wait_ready("crashing", 2);
    crashing.assert_works();
}

#[test]
fn a_watcher_that_never_reads_costs_a_bounded_backlog_and_finds_a_gap() {
    let node = Node::new();
    assert_unharmed(&node, "", || {
        let mut events = node.call(node.client().watch(v1::WatchRequest::default())).unwrap();
        // Large events, so that the transport's buffers are soon full.
        let labels = (0..32).map(|index| (index.to_string(), "x".repeat(500))).collect();
        let spec = v1::Spec { labels, ..v1::Spec::program(["/no/such/program"]) };
        let churn = || {
            (0..500).for_each(|_| _ = node.start(v1::StartRequest::new("churn", spec.clone())).unwrap_err())
        };
        churn();
        let before = heap_of(&node);
        churn();
        assert!(heap_of(&node) < before + 1024, "from {before} to {} KiB", heap_of(&node));
        let mut kinds =
            std::iter::repeat_with(|| node.runtime.block_on(events.message()).unwrap().unwrap().kind());
        assert!(kinds.any(|kind| kind == v1::EventKind::Gap));
    });
}

#[test]
fn a_process_with_a_thousand_idle_connections_keeps_512_and_is_named() {
    let node = Node::with("--systemd-socket /run/mountwarden/systemd/private");
    let most = Some(4096);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: most, maximum: most },
    )
    .unwrap();
    for socket in ["/run/mountwarden/systemd/private", mountwarden_api::DEFAULT_SOCKET] {
        assert_unharmed(&node, "", || {
            fs::write(Node::LOG, "").unwrap();
            let connections: Vec<UnixStream> =
                (0..1000).map(|_| UnixStream::connect(socket).unwrap()).collect();
            assert_eq!((&connections[999]).read(&mut [0]).unwrap(), 0);
            assert!(names(&format!("/proc/{}/fd", node.supervisor_pid())).len() < 600);
            assert_contains(
                read(Node::LOG),
                &format!(
                    "512 connections open; have it close some owner=root uid=0 pid={}",
                    std::process::id()
                ),
            );
            println!(
                "with the idle connections to {socket}, the supervisor's heap has {} KiB",
                heap_of(&node)
            );
            connections
        });
    }
}

#[test]
fn when_the_node_runs_out_of_memory_the_agent_and_the_mounts_within_their_requests_survive() {
    let node = Node::new();
    let bursting = node.mount("bursting", "--memory-request 32Mi", "");
    mount_tmpfs("/var/scratch/memory", c"size=100%");
    assert_unharmed(&node, "--memory 32Mi", || {
        fs::write("/proc/self/oom_score_adj", "-1000").unwrap();
        // The pages belong to the hog's file, so by its own size the hog is the OOM killer's last choice.
        let hog = "echo 0 >/proc/self/oom_score_adj; cd /var/scratch/memory; exec >file; rm file; exec cat /dev/zero";
        let ended = Command::new("sh").args(["-c", hog]).status().unwrap();
        fs::write("/proc/self/oom_score_adj", "0").unwrap();
        assert_eq!((ended.code(), number("/proc/vmstat", "oom_kill") > 0), (None, true));
    });
    assert_eq!(node.unit("bursting").run, 1);
    bursting.assert_works();
}
