//! Secrets reach their daemon, and appear nowhere else.

use crate::rig::*;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

const MARKER: &str = "made-up-secret-marker";

fn rotate(node: &Node, token: &str) {
    let secrets = ["id", "key"].map(|key| (key.to_owned(), token.repeat(200).into_bytes())).into();
    node.call(node.client().set_secrets(v1::SetSecretsRequest { name: "a".into(), secrets })).unwrap();
}

#[test]
fn a_secret_that_a_daemon_prints_shows_in_no_reply_error_log_or_file_on_disk() {
    let node = Node::new();
    let volume = node.volume("a");
    fs::write("/run/marker", MARKER).unwrap();
    let options = volume.mount_words("--secret key=@/run/marker --secret-env TOKEN=key");
    let error = node
        .script(&options, "echo file: $(cat $MOUNTWARDEN_SECRETS/key) variable: $TOKEN; exit 1")
        .fails(Code::Internal);
    fs::remove_file("/run/marker").unwrap();
    let stars = "*".repeat(MARKER.len());
    assert_contains(&error, &format!("file: {stars} variable: {stars}"));

    // The old value stays hidden after a rotation.
    rotate(&node, "new");
    assert_contains(node.cli("logs a").succeeds(), &stars);
    let replies =
        ["logs a", "status a", "status a -o json", "list -o json"].map(|words| node.cli(words).succeeds());
    assert!(!format!("{error} {replies:?} {:?}", node.unit("a")).contains(MARKER));
    let holders = || {
        sh(&format!(
            "grep -rlsF {MARKER} /run/mountwarden /var/lib/mountwarden /var/lib/kubelet /var/scratch || true"
        ))
    };
    assert!(
        holders().lines().all(|file| file.contains("/state/tmpfs/logs/") || file.contains("/state/secrets/")),
        "{}",
        holders()
    );
    node.stop_cleanly("a");
    assert_eq!(holders(), "");
    node.assert_empty();

    let mistake = node.cli(&format!("run a --secret key={MARKER} -- true")).stderr;
    assert!(mistake.contains("KEY=@FILE") && !mistake.contains(MARKER));
    assert_contains(
        node.cli("run a --secret ../x=@/etc/hosts -- true").fails(Code::InvalidArgument),
        "secrets: ",
    );
    assert_contains(
        node.cli("run a --secret-env A=missing -- true").fails(Code::InvalidArgument),
        "\"missing\"",
    );
}

#[test]
fn a_secret_is_a_file_in_memory_that_only_root_can_read_and_is_in_no_variable_unasked() {
    let node = Node::new();
    fs::write("/var/scratch/marker", MARKER).unwrap();
    node.cli("run a --secret key=@/var/scratch/marker -- sleep 1000").succeeds();
    let daemon = node.pid("a");
    let file = format!("{}/key", variable(daemon, "MOUNTWARDEN_SECRETS"));
    assert_eq!((read(&file).as_str(), fs::metadata(&file).unwrap().mode() & 0o777), (MARKER, 0o400));
    assert_eq!(sh(&format!("stat -fc %T {file}")), "ramfs\n");
    assert_contains(
        Ran::of(Command::new("setpriv").args(["--reuid", "65534", "cat", &file])).stderr,
        "Permission denied",
    );
    assert!(
        !["environ", "cmdline"].iter().any(|file| read(format!("/proc/{daemon}/{file}")).contains(MARKER))
    );
}

#[test]
fn concurrent_rotations_never_show_a_partial_file_and_a_restart_uses_the_newest() {
    let node = Node::new();
    fs::write("/var/scratch/first", "000,".repeat(200)).unwrap();
    let options = "--secret key=@/var/scratch/first --secret-env TOKEN=key";
    let volume = node.mount("a", options, "");
    let (daemon, done) = (node.pid("a"), AtomicBool::new(false));
    let folder = variable(daemon, "MOUNTWARDEN_SECRETS");
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let mut seen = std::collections::BTreeSet::new();
            while !done.load(SeqCst) {
                let token = read(format!("{folder}/key"));
                assert_eq!(token, token[..4].repeat(200));
                seen.insert(token);
            }
            seen.len()
        });
        let node = &node;
        let rotators = [1, 2].map(|first| {
            scope.spawn(move || (0..50).for_each(|index| rotate(node, &format!("{first}{index:02},"))))
        });
        let outcomes = rotators.map(std::thread::ScopedJoinHandle::join);
        done.store(true, SeqCst);
        assert!(outcomes.iter().all(Result::is_ok) && reader.join().unwrap() > 10);
    });
    assert_eq!((node.pid("a"), read(format!("{folder}/id"))), (daemon, read(format!("{folder}/key"))));

    fs::write("/var/scratch/last", "newest").unwrap();
    node.cli("set-secrets a --secret key=@/var/scratch/last").succeeds();
    node.cli("set-secrets a --secret other=@/var/scratch/last").fails(Code::InvalidArgument);
    // A repeated start with another secret is no conflict, and does not restore an old secret.
    node.cli(&volume.words(options, "")).succeeds();
    node.crash("a");
    assert_eq!(
        (variable(node.pid("a"), "TOKEN").as_str(), names(&folder)),
        ("newest", vec!["key".to_owned()])
    );
}
