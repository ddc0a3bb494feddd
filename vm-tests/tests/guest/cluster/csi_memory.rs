//! The annotation on a claim that sets its daemon's memory.

use super::volumes::*;

#[test]
fn the_command_in_an_oom_event_gives_the_daemon_more_memory_for_good() {
    let s3 = S3::start();
    let Cluster { node } = &install(json!({}), "");
    let pod = apply_released_bucket(&s3.url(), &[]).ready();
    let name = pod.unit(node).name;
    let limit_file = || format!("{}/memory.max", cgroup_of(node.pid(&name)));
    let raised = (256 << 20).to_string();

    fs::write(limit_file(), "0").unwrap();
    await_some("the next run", || {
        node.find(&name).filter(|unit| unit.run == 2 && unit.state() == v1::State::Ready)
    });
    pod.await_warning("VolumeDaemonOOMKilled");
    let (daemon, warnings) = (node.pid(&name), pod.warnings());
    let event = warnings.lines().find(|line| line.starts_with("VolumeDaemonOOMKilled")).unwrap();
    sh(event.split('`').nth(1).unwrap());
    await_that("the new limit", || read(limit_file()) == raised);
    assert_eq!(node.pid(&name), daemon);

    Pod::labelled(DRIVER_LABEL).delete();
    Pod::labelled(DRIVER_LABEL);
    kubectl("annotate --overwrite pvc bucket csi.mountwarden/memory=3Gi").succeeds();
    pod.await_warning("3Gi is out of bounds; give 32Mi to 2Gi");
    assert_eq!((node.pid(&name), read(limit_file())), (daemon, raised.clone()));

    kubectl("annotate --overwrite pvc bucket csi.mountwarden/memory=256Mi").succeeds();
    pod.delete();
    let later = Pod::create("later", with_claim("sleep 100000", 2000)).ready();
    assert_eq!(later.unit(node).name, name);
    await_that("the new daemon's limit", || read(limit_file()) == raised);
    later.delete();
    assert_no_volume_is_left(node);
}
