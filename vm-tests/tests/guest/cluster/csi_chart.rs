//! The CSI driver, installed with Helm and the values that an operator would give.

use super::volumes::*;

const SOURCES: &str = "/var/scratch/sources";

/// The calls of NodePublishVolume that have succeeded, by the driver's metrics.
fn publishes(driver: &Pod) -> u32 {
    let url = format!("http://{}:9809/metrics", text(&driver.object()["status"]["podIP"]));
    let series = r#"csi_plugin_operations_seconds_count{driver_name="csi.mountwarden",grpc_status_code="OK",method_name="/csi.v1.Node/NodePublishVolume"} "#;
    let metrics = http("GET", &url, "").unwrap().1;
    metrics.lines().find_map(|line| line.strip_prefix(series)).map_or(0, |count| count.parse().unwrap())
}

#[test]
fn the_quick_start_works_a_changed_profile_harms_no_live_volume_and_an_uninstall_leaves_nothing() {
    let s3 = S3::start();
    let Cluster { node } = &install(json!({}), "");
    let pod = apply_released_bucket(&s3.url(), &[]).ready();
    await_that("the pod's output", || pod.log().ends_with("hello from a pod\n"));
    let log = Pod::labelled(DRIVER_LABEL).log();
    assert!(log.lines().all(|line| line.contains(" INFO ")), "{log}");
    let unit = pod.unit(node);
    let (daemon, old_driver) = (node.pid(&unit.name), Pod::labelled(DRIVER_LABEL));

    let changed = json!({
        "csi": { "profiles": { "rclone-s3": { "env": { "RCLONE_CHECKERS": "2" } } } },
        "metrics": { "enabled": true },
    });
    helm("upgrade", changed, "").succeeds();
    await_that("the old driver to go", || old_driver.object().is_null());
    sh(AWAIT_ROLLOUT);
    let driver = Pod::labelled(DRIVER_LABEL);
    await_that("a republish", || publishes(&driver) > 0);
    let (before, warnings, log) = (publishes(&driver), pod.warnings(), driver.log());
    assert_contains(&log, "waiting for the previous driver to exit");
    await_that("two more", || publishes(&driver) > before + 1);
    assert_eq!(driver.log(), log);
    assert_eq!((pod.warnings(), node.pid(&unit.name)), (warnings, daemon));
    let later = Pod::create("later", with_claim("sleep 100000", 2000)).ready();
    assert_eq!(variable(node.pid(&later.unit(node).name), "RCLONE_CHECKERS"), "2");
    Pod::delete_all(&[pod, later]);
    assert_eq!(read(format!("{}/hello-mountwarden.txt", s3.bucket)), "hello from a pod");

    sh(
        "helm upgrade mountwarden /payload/images/chart --namespace kube-system --reuse-values --set uninstall.enabled=true",
    );
    sh(AWAIT_ROLLOUT);
    remove_release();
    assert_eq!(traces(), "");
}

#[test]
fn a_store_with_a_private_ca_and_a_cluster_name_serves_persistent_and_inline_volumes() {
    let (s3, _resolver) = (
        S3::start_with_tls("s3.storage.svc.cluster.local"),
        resolver(NODE_ADDRESS, "s3.storage.svc.cluster.local"),
    );
    let bundles =
        ["rclone-s3", "s3"].map(|profile| format!("--set-file csi.profiles.{profile}.caBundle={}", S3::CA));
    let values = json!({
        "agent": { "memoryCeiling": "1Gi" },
        "csi": { "inlineEndpoints": [s3.url()], "namespaceSharePercent": 25 },
    });
    let Cluster { node } = &install(
        values,
        &format!("--values /payload/examples/values/private-store.yaml {}", bundles.join(" ")),
    );
    fs::write(format!("{}/old", s3.bucket), "over TLS").unwrap();
    let [bucket, inline] =
        [apply_released_bucket(&s3.url(), &[]), apply_bucket("inline", &s3.url(), &[])].map(Pod::ready);
    assert_eq!(
        inline.sh("cat /data/old; touch /data/new 2>&1 || true"),
        "over TLStouch: /data/new: Read-only file system"
    );
    assert_eq!(bucket.sh("cat /data/old"), "over TLS");
    assert_eq!(Ran::of(Command::new("getent").args(["hosts", "s3.storage.svc.cluster.local"])).code, Some(2));
    let cgroup = inline.cgroup();
    assert!(cgroup_of(node.pid(&inline.unit(node).name)).starts_with(&format!("{cgroup}/mountwarden/")));

    let greedy = Pod::create("greedy", with_claim("sleep 100000", 3000));
    greedy.await_warning("the namespace default has 256Mi of its 256Mi");
    Pod::delete_all(&[greedy, bucket, inline]);
    await_that("the pod's cgroup to go", || !exists(&cgroup));
    assert_no_volume_is_left(node);
}

#[test]
fn with_api_access_the_driver_lifts_its_taint_and_tells_a_pod_what_befell_its_daemon() {
    let profile = json!({
        "program": "/payload/testfs",
        "args": ["$(MOUNTWARDEN_TARGET)", "/var/scratch/store"],
        "flush": ["false"],
        "memory": { "default": "32Mi" },
        "tokenAudience": "store.example.com",
    });
    let values = json!({ "csi": {
        "startupTaint": "example.com/no-driver",
        "tokenRequests": [{ "audience": "store.example.com" }],
        "profiles": { "test": profile },
    } });
    set_taints(json!([{ "key": "example.com/no-driver", "effect": "NoSchedule" }]));
    let Cluster { node } = &install(values, "");
    await_that("the taint to go", || get("/api/v1/nodes/guest")["spec"]["taints"].is_null());

    let store = node.volume("store").store;
    fs::create_dir(format!("{store}/sub")).unwrap();
    let mut spec = with_inline(json!({ "profile": "test" }));
    spec["containers"][0]["volumeMounts"][0]["subPath"] = "sub".into();
    let pod = Pod::create("tenant", spec).ready();
    let token = read(format!("{}/token", variable(node.pid(&pod.unit(node).name), "MOUNTWARDEN_SECRETS")));
    let review = json!({ "spec": { "token": token, "audiences": ["store.example.com"] } });
    let reviewed = api("POST", "/apis/authentication.k8s.io/v1/tokenreviews", review);
    assert_eq!(reviewed["status"]["user"]["username"], "system:serviceaccount:default:default");

    fs::remove_dir(format!("{store}/sub")).unwrap();
    Volume { target: pod.target(), ..node.volume("store") }.tell("eat");
    pod.await_warning("VolumeDaemonOOMKilled");
    pod.await_warning("VolumeRepairFailed");
    pod.delete();
    pod.await_warning("VolumeStopForced");
    assert_no_volume_is_left(node);
}

#[test]
fn a_storage_node_uses_its_own_directory_or_fails_and_other_nodes_use_nfs() {
    let _nfs = Nfs::start();
    let Cluster { node } = &install(json!({ "agent": { "sourceRoots": [SOURCES] } }), "");
    sh(&format!(
        "mkdir -p {SOURCES}/data {SOURCES}/tank; echo local > {SOURCES}/data/file; echo remote > {}/file",
        Nfs::EXPORT
    ));
    let (root, server) =
        (("/var/mnt/kubernetes-local", SOURCES), ("storage-1.example.com:/tank", "127.0.0.1:/"));
    // kubelet must not change the files' group to this fsGroup.
    let fs_group = ("runAsGroup: 1000", "runAsGroup: 1000, fsGroup: 2000");
    let local = apply_example("local", &[root, ("storage-1", "guest"), fs_group]);
    let away = apply_example("local-else-nfs", &[root, server]);
    let here =
        apply_example("local-else-nfs", &[root, server, ("storage-1", "guest"), ("local-else-nfs", "here")]);
    let (local, away) = (local.ready(), away.ready());
    assert_eq!([&local, &away].map(|pod| pod.sh("cat /data/file")), ["local", "remote"]);
    assert_eq!(the_mount_at(&away.target()).kind, "nfs4");

    here.await_warning("is not a mount point");
    assert_eq!(mounts_at(&here.target()), []);
    mount_tmpfs(&format!("{SOURCES}/tank"), c"");
    fs::write(format!("{SOURCES}/tank/file"), "dataset").unwrap();
    let here = here.ready();
    assert_eq!(
        (here.sh("cat /data/file").as_str(), the_mount_at(&here.target()).kind.as_str()),
        ("dataset", "tmpfs")
    );
    Pod::delete_all(&[local, away, here]);
    assert_eq!(sh(&format!("cd {SOURCES}/data; cat file; stat -c %g . file")), "local\n0\n0\n");

    let asks = format!("{SOURCES}/data\n      applyFSGroup: \"true\"");
    let source = ("/var/mnt/kubernetes-local/data", asks.as_str());
    let names = [": local\n", ": local}"].map(|name| (name, name.replace("local", "owned")));
    let renames = names.iter().map(|(old, new)| (*old, new.as_str()));
    let owner = apply_example(
        "local",
        &renames.chain([source, ("storage-1", "guest"), fs_group]).collect::<Vec<_>>(),
    )
    .ready();
    assert_eq!(owner.sh("echo more >> /data/file; touch /data/new; stat -c %g /data/new"), "2000");
    owner.delete();
    assert_no_volume_is_left(node);
}
