//! Invalid input is refused before anything starts, and the error names the field. Unusual but valid input works.

use crate::rig::*;

#[test]
fn each_bad_field_is_named_and_nothing_starts() {
    let node = Node::new();
    let volume = node.volume("a");
    fs::write("/var/lib/kubelet/file", "").unwrap();
    let on = |target: &str| volume.spec("").on(target);
    let limited = |resources| v1::Spec { resources: Some(resources), ..volume.spec("") };
    let with = |program| v1::Spec {
        source: Some(v1::spec::Source::Program(v1::Program { argv: vec!["true".into()], ..program })),
        ..Default::default()
    };
    let variable = |name: &str, value: &str| {
        with(v1::Program { env: [(name.into(), value.into())].into(), ..Default::default() })
    };
    let cases = [
        ("spec.source", v1::Spec::default()),
        ("spec.target.path", on("relative")),
        ("spec.target.path", on("")),
        ("spec.target.path", on("/var/lib/kubelet/missing")),
        ("spec.target.path", on("/var/lib/kubelet/file")),
        ("spec.target.path", on("/var/lib/kubelet/a\0")),
        ("spec.target.path", on(&"/x".repeat(3000))),
        ("spec.program.argv", v1::Spec::program([""; 0])),
        ("spec.program.argv", v1::Spec::program(["./relative"])),
        ("spec.program.argv", v1::Spec::program(vec!["true"; 4097])),
        ("spec.program.argv[1]", v1::Spec::program(["true", "a\0b"])),
        ("spec.program.argv[1]", v1::Spec::program(["true", &"é".repeat(70_000)])),
        ("spec.program.env", variable("A=B", "")),
        ("spec.program.env", variable(&"é=".repeat(70_000), "")),
        ("spec.program.env[\"A\"]", variable("A", "\0")),
        (
            "spec.program.capabilities.keep",
            with(v1::Program {
                capabilities: Some(v1::Capabilities { keep: vec!["ALL".into()] }),
                ..Default::default()
            }),
        ),
        (
            "spec.resources.memory_limit_bytes",
            limited(v1::Resources { memory_limit_bytes: Some(4096), ..Default::default() }),
        ),
        (
            "spec.resources.memory_request_bytes",
            limited(v1::Resources { memory_request_bytes: Some(u64::MAX), ..Default::default() }),
        ),
        (
            "spec.resources.cpu_limit_millis",
            limited(v1::Resources { cpu_limit_millis: Some(1), ..Default::default() }),
        ),
        ("spec.resources.pids_limit", limited(v1::Resources { pids_limit: Some(0), ..Default::default() })),
        (
            "spec.resources.open_files_limit",
            limited(v1::Resources { open_files_limit: Some(3), ..Default::default() }),
        ),
        ("spec.start_timeout", v1::Spec { start_timeout: seconds(-1), ..volume.spec("") }),
        (
            "spec.stop.grace",
            v1::Spec {
                stop: Some(v1::StopPolicy { grace: seconds(i64::MAX), ..Default::default() }),
                ..volume.spec("")
            },
        ),
        (
            "spec.restart.mode",
            v1::Spec {
                restart: Some(v1::RestartPolicy { mode: 99, ..Default::default() }),
                ..volume.spec("")
            },
        ),
    ];
    let named = ["", "a/b", "a\0", &"n".repeat(256)]
        .map(|name| ("name", v1::StartRequest::new(name, volume.spec(""))));
    for (field, request) in
        cases.map(|(field, spec)| (field, v1::StartRequest::new("a", spec))).into_iter().chain(named)
    {
        let status = node.start(request).unwrap_err();
        assert_eq!(status.code(), Code::InvalidArgument, "{field}: {status}");
        assert!(status.message().starts_with(&format!("{field}: ")), "{field}: {status}");
    }
    node.assert_empty();
}

#[test]
fn a_target_that_holds_anothers_mount_is_refused_and_left_alone() {
    let node = Node::new();
    let (ours, theirs) = (node.mount("ours", "", ""), node.volume("theirs"));
    mount_tmpfs(&theirs.target, c"");
    fs::create_dir(format!("{}/inside", ours.store)).unwrap();
    std::os::unix::fs::symlink(&ours.target, "/var/lib/kubelet/link").unwrap();
    for target in [&theirs.target, &ours.target, &ours.path("inside"), "/var/lib/kubelet/link"] {
        assert_contains(
            node.cli(&format!("mount b --target {target} -- true")).fails(Code::InvalidArgument),
            "spec.target.path",
        );
    }
    assert_eq!(the_mount_at(&theirs.target).kind, "tmpfs");
    ours.assert_works();
}

#[test]
fn a_target_outside_the_mount_roots_is_refused() {
    let node = Node::new();
    std::os::unix::fs::symlink(Node::SCRATCH, "/var/lib/kubelet/link").unwrap();
    fs::create_dir_all("/var/lib/kubelet-other").unwrap();
    for target in [
        Node::SCRATCH,
        Node::ROOT,
        "/var/lib/kubelet/../../scratch",
        "/var/lib/kubelet/link",
        "/var/lib/kubelet-other",
    ] {
        assert_contains(
            node.cli(&format!("mount a --target {target} -- true")).fails(Code::PermissionDenied),
            "--mount-root",
        );
    }
    node.assert_empty();
}

#[test]
fn spaces_accents_and_a_trailing_slash_are_ordinary() {
    let node = Node::new();
    let volume = node.volume("données d'été");
    let spec = v1::Spec::program(["/payload/testfs", &volume.target, &volume.store, "--fusermount"])
        .on(volume.path(""));
    let name = r"odd\x2dname@1:2..";
    node.start(v1::StartRequest::new(name, spec)).unwrap();
    let container = Container::of(&volume.target);
    node.crash(name);
    volume.assert_works();
    assert_eq!(container.read("/data/name"), volume.name);
    drop(container);
    node.stop_cleanly(name);
    node.assert_empty();
}

#[test]
fn arguments_arrive_as_given_up_to_the_stated_limits() {
    let node = Node::with("--max-units 2");
    let mut argv = vec![
        "sh".to_owned(),
        "-c".to_owned(),
        "read x < /var/scratch/fifo".to_owned(),
        "$(id) ; * 'a b'\n".to_owned(),
        String::new(),
    ];
    argv.resize(4096, "x".repeat(200));
    sh("mkfifo /var/scratch/fifo");
    node.start(v1::StartRequest::new("a", v1::Spec::program(&argv))).unwrap();
    assert_eq!(command_line(node.pid("a")), argv);

    let huge = v1::Spec::program(vec!["x".repeat(100_000); 11]);
    assert_eq!(node.start(v1::StartRequest::new("b", huge)).unwrap_err().code(), Code::OutOfRange);
    node.cli("run b -- sleep 1000").succeeds();
    assert_contains(node.cli("run c -- sleep 1000").fails(Code::ResourceExhausted), "--max-units");
}

#[test]
fn a_second_agent_refuses_to_start_and_leaves_the_first_alone() {
    use std::os::unix::fs::MetadataExt;
    let node = Node::new();
    let volume = node.mount("a", "", "");
    let look = || {
        (
            fs::metadata(mountwarden_api::DEFAULT_SOCKET).unwrap().ino(),
            node.keeper_pid(),
            read(format!("{}/memory.max", Node::SUBTREE)),
        )
    };
    let before = look();
    let second = node.cli("serve --memory-budget 100Mi");
    assert_eq!(second.code, Some(1));
    assert_contains(second.stderr, "another agent is already running");
    assert_eq!(look(), before);
    volume.assert_works();
    node.stop_cleanly("a");
}

#[test]
fn only_root_may_call() {
    let node = Node::new();
    let as_nobody = || Ran::of(Command::new("setpriv").args(["--reuid", "65534", AGENT, "list"]));
    assert_contains(as_nobody().fails(Code::Unavailable), "Permission denied");
    sh(&format!("chmod 666 {}", mountwarden_api::DEFAULT_SOCKET));
    assert_contains(as_nobody().fails(Code::PermissionDenied), "only root");
    node.cli("list").succeeds();
}
