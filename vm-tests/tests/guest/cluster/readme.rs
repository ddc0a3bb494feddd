//! The README's install, as a new user follows it. scripts/test-push has the cases that need no cluster.

use super::claims::{Classes, SETS, delete_claims_and_await_volumes, folder, pod};
use super::volumes::*;

/// Reads the start of a file, and the rest through the same descriptor once it is told to.
const READER: &str = "until [ -e /data/weights ]; do sleep 1; done; \
    { dd bs=64k count=16 2>/dev/null; echo waiting >&2; until [ -e /dev/shm/go ]; do sleep 1; done; cat; } \
    < /data/weights | md5sum; exec sleep 86400";

fn serve_registry(address: &str) -> Process {
    let storage = "{filesystem: {rootdirectory: /var/scratch/registry}}";
    let settings = format!("{{version: 0.1, http: {{addr: '{address}'}}, storage: {storage}}}");
    fs::write("/var/scratch/registry.yaml", settings).unwrap();
    listening(Command::new("docker-registry").args(["serve", "/var/scratch/registry.yaml"]), address)
}

#[test]
fn a_new_user_pushes_installs_and_has_a_stateful_set_read_its_bucket_through_a_crash() {
    let readme = read("/payload/README.md");
    for command in
        ["make push REGISTRY=", "apply -f examples/bucket.yaml", "apply -f examples/stateful-set.yaml"]
    {
        assert_contains(&readme, command);
    }
    let (s3, address) = (S3::start(), free_address());
    let _registry = serve_registry(&address);
    let (Cluster { node }, _classes) = (&Cluster::empty(), Classes);

    // What `make push` does once it has built dist/.
    let push =
        format!("MOUNTWARDEN_BUILD_CACHE=/payload/cache /payload/scripts/push {address}/storage /payload");
    let helm_install = sh(&push);
    sh(&helm_install);
    for name in [AGENT_LABEL, DRIVER_LABEL] {
        Pod::labelled(name);
        // The node has these layers under other names, so containerd need not fetch them again.
        let pulled = format!("Successfully pulled image \"{address}/storage/{name}:");
        await_that(&pulled, || {
            let events = items("/api/v1/namespaces/kube-system/events?fieldSelector=reason%3DPulled");
            events
                .iter()
                .map(|event| text(&event["message"]))
                .any(|said| said.starts_with(&pulled) && said.contains("@sha256:"))
        });
    }

    let example = apply_bucket("bucket", &s3.url(), &[]);
    let set = read("/payload/examples/stateful-set.yaml").replace("exec sleep 86400", READER);
    fs::write("/var/scratch/set.yaml", set).unwrap();
    kubectl("apply -f /var/scratch/set.yaml").succeeds();
    let (example, shelf) = (example.ready(), pod("shelf-0"));
    await_that("the pod's output", || example.log().ends_with("hello from a pod\n"));
    let prefix = format!("{}/{}", s3.bucket, folder("data-shelf-0"));
    await_that("the upload", || {
        fs::read_to_string(format!("{prefix}/owner")).is_ok_and(|owner| owner == "shelf-0\n")
    });

    // Far more than the kernel reads ahead, so that the rest must come from the next daemon.
    fs::write("/var/scratch/weights", noise(4 << 20)).unwrap();
    let sum = sh(&format!("md5sum < /var/scratch/weights; mv /var/scratch/weights {prefix}/"));
    await_that("the first read", || shelf.log().contains("waiting"));
    let v1::Unit { name, cgroup, .. } = shelf.unit(node);
    fs::write(format!("/sys/fs/cgroup{cgroup}/cgroup.kill"), "1").unwrap();
    shelf.sh("touch /dev/shm/go");
    await_that("the checksum", || shelf.log().contains(" -"));
    assert_eq!(shelf.log(), format!("waiting\n{sum}"));
    await_some("the next run", || {
        node.find(&name).filter(|unit| unit.run == 2 && unit.state() == v1::State::Ready)
    });
    assert_eq!(shelf.sh("cat /data/owner"), "shelf-0");
    assert_eq!(shelf.restarts(), 0);

    api("DELETE", SETS, Value::Null);
    Pod::delete_all(&[example, shelf]);
    delete_claims_and_await_volumes();
    assert_no_volume_is_left(node);
}
