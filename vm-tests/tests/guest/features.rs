//! The feature file for Node Feature Discovery.

use crate::rig::*;
use std::os::unix::fs::PermissionsExt;
use std::time::SystemTime;

const FOLDER: &str = "/var/scratch/features.d";
const FILE: &str = "/var/scratch/features.d/mountwarden";

/// Reads the feature file as NFD does, checks that it is complete, and returns its expiry time.
fn expiry() -> SystemTime {
    let text = wait_for("the feature file", || fs::read_to_string(FILE).ok());
    let (first, features) = text.split_once('\n').unwrap();
    let features: Vec<_> = features.lines().map(|line| line.split_once('/').unwrap()).collect();
    assert!(features.iter().all(|(prefix, _)| *prefix == "mountwarden.feature.node.kubernetes.io"));
    let version = format!("version={}", env!("CARGO_PKG_VERSION"));
    assert!(
        features.iter().map(|(_, feature)| *feature).eq(["ready=true", "api=v1", &version, "fuse=true"]),
        "{text}"
    );
    humantime::parse_rfc3339(first.strip_prefix("# +expiry-time=").unwrap()).unwrap()
}

fn wait_until_renewed() {
    let first = expiry();
    wait_until("a renewal", || expiry() > first);
}

fn wait_until_expired() {
    wait_until("the features to expire", || expiry() + Duration::from_secs(2) < SystemTime::now());
}

#[test]
fn the_feature_file_is_always_whole_and_expires_unless_the_agent_is_healthy() {
    let mut node = Node::with(&format!("--feature-file {FILE} --feature-lifetime 2s --probe-timeout 1s"));
    assert!(expiry() <= SystemTime::now() + Duration::from_secs(2));
    assert_eq!(
        [FOLDER, FILE].map(|path| fs::metadata(path).unwrap().permissions().mode() & 0o777),
        [0o755, 0o644]
    );
    let tracer = trace(node.supervisor_pid(), "-e trace=%file");
    wait_until_renewed();
    wait_until_renewed();
    drop(tracer);
    let calls = read(TRACE);
    assert!(
        calls
            .lines()
            .filter(|call| call.contains(&format!("\"{FILE}\"")))
            .all(|call| call.starts_with("rename"))
    );
    assert_contains(&calls, "/features.d/.mountwarden");

    signal(node.keeper_pid(), Signal::STOP);
    wait_until_expired();
    signal(node.keeper_pid(), Signal::CONT);
    wait_until_renewed();
    node.cli("drain").succeeds();
    wait_until_expired();
    node.cli("drain --undo").succeeds();
    wait_until_renewed();
    node.end_supervisor(Signal::TERM);
    wait_until_expired();
}

#[test]
fn a_feature_file_that_cannot_be_written_stops_nothing() {
    let node = Node::with("--feature-file /proc/nowhere/mountwarden");
    node.mount("a", "", "").assert_works();
    assert_contains(read(Node::LOG), "the feature file is not renewed");
}
