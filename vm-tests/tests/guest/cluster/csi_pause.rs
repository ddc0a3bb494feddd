//! The attribute `keepOpenFiles`, inside a real container.

use super::volumes::*;

#[test]
fn a_reader_in_a_pod_outlasts_an_oom_kill_and_a_planned_restart() {
    let s3 = S3::start();
    let Cluster { node } = &install(json!({ "csi": { "inlineEndpoints": [s3.url()] } }), "");
    fs::write(format!("{}/weights", s3.bucket), noise(6 << 20)).unwrap();
    let secret = json!({ "metadata": { "name": "keys" }, "stringData": { "accessKeyID": S3::KEY_ID, "secretAccessKey": S3::KEY } });
    api("POST", "/api/v1/namespaces/default/secrets", secret);
    let mut spec = with_inline(
        json!({ "profile": "rclone-s3", "endpoint": s3.url(), "bucket": "bucket", "keepOpenFiles": "10m" }),
    );
    spec["volumes"][0]["csi"]["nodePublishSecretRef"] = json!({ "name": "keys" });
    // It reads a third of the file for each object that appears.
    let script = "cd /; exec 3</data/weights; echo open
        for part in 1 2 3; do until [ -e /data/part$part ]; do sleep 1; done; dd bs=64k count=32 <&3 2>/dev/null; done | md5sum
        sleep 100000";
    spec["containers"][0] = Pod::spec_with("", script)["containers"][0].take();
    let pod = Pod::create("reader", spec).ready();
    await_that("the open", || pod.log().contains("open"));

    let name = pod.unit(node).name;
    let release = |part: u32| fs::write(format!("{}/part{part}", pod.target()), "").unwrap();
    release(1);
    fs::write(format!("{}/memory.max", cgroup_of(node.pid(&name))), "0").unwrap();
    await_some("the next run", || {
        node.find(&name).filter(|unit| unit.run == 2 && unit.state() == v1::State::Ready)
    });
    release(2);
    assert_contains(node.cli(&format!("restart {name}")).succeeds(), "1 kept, 0 broken");
    release(3);
    let sum = sh(&format!("md5sum < {}/weights", s3.bucket));
    await_that("the checksum", || pod.log().contains(" -"));
    assert_contains(pod.log(), sum.trim_end());
    pod.await_warning("VolumePaused: Volume ");
    assert_contains(pod.warnings(), "open files: 1 kept, 0 broken");
    assert_eq!(pod.restarts(), 0);
    pod.delete();
    assert_no_volume_is_left(node);
}
