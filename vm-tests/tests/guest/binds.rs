//! Binds: one mount at many targets, and what a driver needs to track them.

use crate::rig::*;
use std::io::ErrorKind;

fn name_at(target: &str) -> String {
    read(format!("{target}/name"))
}

#[test]
fn a_shared_daemon_stops_only_after_its_last_bind_and_that_unbind_waits_for_the_upload() {
    let mut node = Node::new();
    let (volume, [first, second, reader]) =
        (node.volume("a"), ["first", "second", "reader"].map(|name| node.directory(name)));
    fs::create_dir("/var/scratch/cache").unwrap();
    // Each pod's publish sends the same start request, with that pod's bind.
    let publish = |target: &str| {
        volume.shared_words(
            &format!("--stop-when-unbound --bind {target}"),
            "--cache /var/scratch/cache --leave-after GATE",
        )
    };
    node.cli(&publish(&first)).succeeds();
    let daemon = node.pid("a");
    node.cli(&publish(&second)).succeeds();
    node.cli(&format!("bind a --target {reader} --read-only")).succeeds();
    node.cli(&format!("{} --chatty", publish(&node.directory("other")))).fails(Code::AlreadyExists);
    assert_eq!(fs::write(format!("{reader}/file"), "").unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
    fs::write(format!("{first}/file"), "shared").unwrap();

    for _ in 0..2 {
        assert!(node.cli(&format!("unbind --target {first}/ -o json")).json()["stop_result"].is_null());
    }
    assert_eq!(mounts_at(&first), []);
    node.kill_agent();
    node.serve();
    node.cli(&format!("unbind --target {second}")).succeeds();
    assert_eq!((read(format!("{reader}/file")).as_str(), node.pid("a")), ("shared", daemon));

    let mut last = node.begin(&format!("unbind --target {reader}"));
    wait_until("the unmount", || node.cli("logs a").succeeds().contains("unmounted"));
    let mut retry = node.begin(&format!("unbind --target {reader}"));
    node.cli(&publish(&first)).fails(Code::Aborted);
    wait_until("the retry", || read(Node::LOG).matches(&format!("Unbind {reader:?}")).count() == 2);
    assert!(last.is_running() && retry.is_running());
    volume.open_gate();
    [last, retry]
        .into_iter()
        .for_each(|unbind| assert_contains(unbind.finish().succeeds(), "its unit is stopped: clean"));
    assert_eq!(read(format!("{}/file", volume.store)), "shared");
    node.assert_empty();
}

#[test]
fn binds_and_their_containers_are_redone_after_any_crash() {
    let node = Node::new();
    let volume = node.mount("a", "", "");
    sh(&format!("mkdir {0}/sub; echo inner > {0}/sub/name", volume.store));
    let [whole, part, removed] = ["whole", "part", "removed"].map(|name| node.directory(name));
    for options in [whole.clone(), format!("{part} --subpath sub --read-only"), removed.clone()] {
        node.cli(&format!("bind a --target {options}")).succeeds();
    }
    let container = Container::of(&part);
    unmount(&removed);
    let size = mounts().len();
    for (order, run) in [("exit=1", 2), ("exit=1", 3), ("unmount-and-exit=1", 4)] {
        volume.tell(order);
        node.wait_ready("a", run);
        assert_eq!([name_at(&whole), name_at(&part)], ["a", "inner"]);
        assert!(the_mount_at(&part).options.starts_with("ro,nosuid,nodev"));
        assert_eq!((mounts().len(), mounts_at(&removed)), (size, vec![]));
        assert_eq!(container.read("/data/name"), "inner");
    }
    drop(container);
    node.cli("drain").succeeds();
    node.assert_nothing_runs();
    node.cli("drain --undo").succeeds();
    assert_eq!([name_at(&whole), name_at(&part)], ["a", "inner"]);

    // One pod's subpath is deleted. The other pods must still get the mount back.
    node.cli("drain").succeeds();
    fs::remove_dir_all(format!("{}/sub", volume.store)).unwrap();
    node.cli("drain --undo").succeeds();
    assert_eq!(name_at(&whole), "a");
    assert_contains(node.unit("a").last_repair.unwrap().message, &format!("cannot bind {part:?}"));
    node.stop_cleanly("a");
    node.assert_empty();
}

#[test]
fn repeats_and_restarts_of_the_agent_do_not_grow_the_mount_table() {
    let mut node = Node::new();
    let (volume, target) = (node.volume("a"), node.directory("pod"));
    let bind = v1::Bind { target: target.clone(), ..Default::default() };
    let request = v1::StartRequest { binds: vec![bind.clone()], ..volume.request("") };
    let kubelet = Container::with(&[format!("{}:/data:slave", Node::ROOT)]);
    let mut client = node.client();
    node.call(client.start(request.clone())).unwrap();
    let before = (mounts(), kubelet.mounts());
    for _ in 0..500 {
        node.call(client.start(request.clone())).unwrap();
        node.call(client.bind(v1::BindRequest { name: "a".into(), bind: Some(bind.clone()) })).unwrap();
    }
    for _ in 0..20 {
        node.kill_agent();
        node.serve();
    }
    node.cli(&format!("bind a --target {target} --read-only")).fails(Code::AlreadyExists);
    assert_eq!((mounts(), kubelet.mounts()), before);
}

#[test]
fn targets_are_made_and_removed_on_request_with_a_plain_rmdir() {
    let node = Node::new();
    let (volume, made) = (node.volume("a"), format!("{}/made", Node::ROOT));
    fs::remove_dir(&volume.target).unwrap();
    let used = node.directory("used");
    fs::write(format!("{used}/precious"), "").unwrap();
    node.cli(&volume.words(&format!("--create-target --bind {made} --bind {used}"), "")).succeeds();
    assert_eq!([name_at(&volume.target), name_at(&made)], ["a", "a"]);
    node.cli(&format!("bind a --target {}/no/parent --create-target", Node::ROOT))
        .fails(Code::InvalidArgument);
    node.cli(&format!("unbind --target {made}")).succeeds();
    assert!(!exists(&made));
    node.stop_cleanly("a");
    assert_eq!([names(Node::ROOT), names(&used), names(&volume.store)], [["used"], ["precious"], ["name"]]);
}

#[test]
fn a_bind_that_cannot_be_made_is_refused_and_leaves_nothing() {
    let node = Node::with("--probe-timeout 1s --probe-interval 24h");
    let (volume, target, taken) =
        (node.mount("a", "--grace 1s", ""), node.directory("pod"), node.directory("taken"));
    node.cli("run plain -- sleep 1000").succeeds();
    std::os::unix::fs::symlink("/etc", format!("{}/link", volume.store)).unwrap();
    mount_tmpfs(&taken, c"");
    let cases = [
        (format!("b --target {target}"), Code::NotFound),
        (format!("plain --target {target}"), Code::InvalidArgument),
        ("a --target relative".to_owned(), Code::InvalidArgument),
        (format!("a --target {taken}"), Code::InvalidArgument),
        (format!("a --target {}", volume.target), Code::InvalidArgument),
        ("a --target /var/scratch".to_owned(), Code::PermissionDenied),
        (format!("a --target {target} --subpath ../x"), Code::InvalidArgument),
        (format!("a --target {target} --subpath /etc"), Code::InvalidArgument),
        (format!("a --target {target} --subpath link"), Code::FailedPrecondition),
        (format!("a --target {target} --subpath name"), Code::FailedPrecondition),
        (format!("a --target {target}/new --create-target --subpath missing"), Code::FailedPrecondition),
    ];
    for (words, code) in cases {
        node.cli(&format!("bind {words}")).fails(code);
    }
    signal(node.pid("a"), Signal::STOP);
    node.cli(&format!("bind a --target {target}")).fails(Code::Unavailable);
    signal(node.pid("a"), Signal::CONT);
    wait_until("the abandoned helper to end", || node.helpers_at_work() == 0);
    assert_eq!((mounts_at(&target), names(&target), node.unit("a").binds), (vec![], vec![], vec![]));
    node.cli(&format!("unbind --target {taken}")).succeeds();
    assert_eq!(the_mount_at(&taken).kind, "tmpfs");
}

#[test]
fn a_start_that_nobody_comes_back_for_is_removed_and_a_healthy_one_can_be_found_by_its_labels() {
    let node = Node::new();
    let (never, healthy) = (node.volume("never"), node.volume("healthy"));
    let words = |volume: &Volume, flags| {
        let options = format!(
            "--start-timeout 2s --create-target --bind {0}/{1}-pod -l driver=s3 -l volume={1}",
            Node::ROOT,
            volume.name
        );
        volume.shared_words(&options, flags)
    };
    let callers =
        [node.begin(&words(&never, "--never-answer")), node.begin(&words(&healthy, "--mount-after GATE"))];
    ["never", "healthy"].iter().for_each(|name| _ = node.wait_state(name, v1::State::Starting));
    drop(callers);
    healthy.open_gate();
    node.cli("run unrelated -l driver=other -- true").succeeds();

    node.wait_state("never", v1::State::Failed);
    assert_eq!((node.run_cgroups().len(), names(&format!("{}/stages", Node::STATE)).len()), (1, 1));
    assert!(!exists(&format!("{}/never-pod", Node::ROOT)));
    assert_eq!(node.cli("list -l driver=s3 -o json").json().as_array().unwrap().len(), 2);
    let found = node.cli("list -l driver=s3 -l volume=healthy -o json").json();
    assert_eq!(
        (found.as_array().unwrap().len(), name_at(found[0]["binds"][0]["target"].as_str().unwrap())),
        (1, "healthy".to_owned())
    );
}

#[test]
fn statistics_are_the_daemons_and_a_frozen_one_gives_unavailable() {
    let node = Node::with("--probe-timeout 1s");
    let volume = node.mount("a", "", "");
    let stats = node.call(node.client().stats(v1::StatsRequest { name: "a".into() })).unwrap();
    assert_eq!(
        [stats.total_bytes, stats.used_bytes, stats.available_bytes],
        [1000, 400, 500].map(|blocks| blocks * 4096)
    );
    assert_eq!([stats.total_inodes, stats.used_inodes, stats.available_inodes], [100, 40, 60]);
    volume.tell("freeze");
    node.cli("stats a").fails(Code::Unavailable);
}

#[test]
fn a_bind_that_was_refused_as_unresponsive_is_not_made_when_the_daemon_wakes() {
    let node = Node::with("--probe-interval 24h --probe-timeout 1s");
    let (_volume, target) = (node.mount("a", "", ""), node.directory("bind"));
    let daemon = node.pid("a");
    signal(daemon, Signal::STOP);
    node.cli(&format!("bind a --target {target}")).fails(Code::Unavailable);
    signal(daemon, Signal::CONT);
    wait_until("the helper to end", || node.helpers_at_work() == 0);
    assert_eq!(mounts_at(&target), []);
}
