//! The CSI driver's volumes whose daemon is a native sidecar of the pod.

use super::volumes::*;

const LIBFUSE: &str = "/fuse/mountwarden, sidecar, --, squashfuse, -f, /image.sqfs, /dev/fd/3";

/// Enforces the `restricted` Pod Security level on the default namespace until it is dropped.
struct Restriction;

impl Restriction {
    fn set(level: Value) -> Self {
        let labels = json!({ "metadata": { "labels": { "pod-security.kubernetes.io/enforce": level } } });
        api("PATCH", "/api/v1/namespaces/default", labels);
        Self
    }
}

impl Drop for Restriction {
    fn drop(&mut self) {
        std::mem::forget(Self::set(Value::Null));
    }
}

#[test]
fn restricted_pods_serve_their_own_volumes_are_repaired_and_can_be_deleted_without_a_sidecar() {
    let Cluster { node } = &install(json!({ "csi": { "sidecars": true } }), "");
    sh("ctr -n k8s.io images import /payload/tenant.tar");
    let image = sh("ctr -n k8s.io images list -q | grep /tenant:");
    let _restriction = Restriction::set(json!("restricted"));
    assert_contains(kubectl("run root --image busybox:1.37").stderr, "violates PodSecurity");

    let apply = |name: &str, image: &str, command: &str| {
        let name = format!("name: {name}");
        apply_example(
            "sidecar",
            &[("name: sidecar", &name), ("your-image-with-squashfuse", image), (LIBFUSE, command)],
        )
    };
    let never = apply("never", "busybox:1.37", "no-such-program");
    let pods = [
        apply("libfuse", image.trim(), LIBFUSE),
        apply("go", image.trim(), "rclone, mount, /store, /mnt, --config="),
    ];
    for (pod, daemon) in pods.clone().map(Pod::ready).iter().zip(["squashfuse", "rclone"]) {
        assert_eq!(kubectl(&format!("logs {} -c init", pod.name)).succeeds(), "served\n");
        let (unit, pid) = (pod.unit(node), sh(&format!("pgrep -u 1000 -x {daemon}")).trim().parse().unwrap());
        assert_unprivileged(pid, 1000);
        assert!(cgroup_of(pid).starts_with(&pod.cgroup()));

        signal(pid, Signal::KILL);
        await_that("a fresh mount", || {
            node.find(&unit.name).is_some_and(|now| now.run == 2 && now.state() == v1::State::Ready)
        });
        assert_eq!((pod.sh("cat /data/file").as_str(), pod.restarts()), ("served", 0));
    }
    assert_contains(never.unit(node).problem, "waits for its sidecar");
    Pod::delete_all(&[&pods[..], &[never]].concat());
    assert_no_volume_is_left(node);
}
