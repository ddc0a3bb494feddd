//! The CSI driver from dist/mountwarden-csi.yaml, unedited, with real daemons and servers.

use super::volumes::*;

fn with_driver() -> Cluster {
    let cluster = Cluster::new();
    apply_once(DRIVER_LABEL);
    cluster
}

fn stored(s3: &S3, name: &str) -> String {
    fs::read_to_string(format!("{}/{name}", s3.bucket)).unwrap_or_default()
}

#[test]
fn pods_share_a_daemon_only_if_their_fs_groups_match() {
    let s3 = S3::start();
    let Cluster { node } = &with_driver();
    fs::write(format!("{}/old", s3.bucket), "old").unwrap();
    let first = apply_released_bucket(&s3.url(), &[]);
    let mut reader = with_claim("sleep 100000", 2000);
    reader["volumes"][0]["persistentVolumeClaim"]["readOnly"] = true.into();
    let first = first.ready();
    let [reader, other] = [("reader", reader), ("other", with_claim("sleep 100000", 3000))]
        .map(|(name, spec)| Pod::create(name, spec));
    let (reader, other) = (reader.ready(), other.ready());

    let unit = first.unit(node);
    assert_eq!((reader.unit(node).name, units(node).len()), (unit.name.clone(), 2));
    let labels = unit.spec.unwrap().labels;
    assert_eq!(["volume", "namespace", "pod"].map(|key| &labels[key]), ["bucket", "default", "bucket"]);
    assert_eq!(read(format!("{}/memory.max", cgroup_of(node.pid(&unit.name)))), (128 << 20).to_string());
    assert_eq!(
        reader.sh("stat -c %g /data/old; touch /data/new 2>&1 || true"),
        "2000\ntouch: /data/new: Read-only file system"
    );
    assert_eq!(other.sh("echo other > /data/new; stat -c %g /data/old /data/new"), "3000\n3000");

    assert_eq!(
        get("/apis/storage.k8s.io/v1/csinodes/guest")["spec"]["drivers"][0]["allocatable"]["count"],
        64
    );
    await_that("the volume's statistics", || {
        let pods = get("/api/v1/nodes/guest/proxy/stats/summary")["pods"].clone();
        let mut pods = pods.as_array().into_iter().flatten().filter(|pod| pod["podRef"]["uid"] == *first.uid);
        pods.any(|pod| {
            pod["volume"]
                .as_array()
                .into_iter()
                .flatten()
                .any(|volume| volume["name"] == "data" && volume["capacityBytes"].as_u64() > Some(0))
        })
    });

    let daemon = node.pid(&unit.name);
    first.delete();
    assert_eq!((reader.sh("cat /data/old").as_str(), node.pid(&unit.name)), ("old", daemon));
    Pod::delete_all(&[reader, other]);
    assert_eq!(stored(&s3, "new"), "other\n");
    assert_no_volume_is_left(node);
}

#[test]
fn the_drivers_and_the_agents_pods_are_replaced_under_a_writer_and_keys_are_rotated() {
    let mut s3 = S3::start();
    let Cluster { node } = &with_driver();
    let example = apply_released_bucket(&s3.url(), &[]).ready();
    let writer = Pod::create("writer", with_claim(WRITER, 2000)).ready();
    let (name, records) = (writer.unit(node).name, || read(format!("{}/records", writer.target())));
    let daemon = node.pid(&name);

    Pod::labelled(DRIVER_LABEL).delete();
    let driver = Pod::labelled(DRIVER_LABEL);
    assert_records_grow(records);
    let set_selector = |value: Value| {
        api(
            "PATCH",
            AGENT_DAEMON_SET,
            json!({ "spec": { "template": { "spec": { "nodeSelector": { "absent": value } } } } }),
        )
    };
    set_selector("true".into());
    await_that("a republish with no agent", || {
        driver.log().contains("a published volume could not be checked")
    });
    assert_records_grow(records);
    set_selector(Value::Null);
    Pod::labelled(AGENT_LABEL);
    assert_records_grow(records);

    let [id, key] = ["made-up-next-id", "made-up-next-key"];
    s3.accept_only([id, key]);
    api(
        "PATCH",
        "/api/v1/namespaces/default/secrets/bucket",
        json!({ "stringData": { "accessKeyID": id, "secretAccessKey": key } }),
    );
    fs::write(format!("{}/later", s3.bucket), "later").unwrap();
    await_that("the new key to be used", || fs::read(format!("{}/later", writer.target())).is_ok());

    assert_eq!((node.pid(&name), writer.restarts()), (daemon, 0));
    let written = records();
    Pod::delete_all(&[example, writer]);
    assert!(stored(&s3, "records").starts_with(&written));
    assert_no_volume_is_left(node);
}

#[test]
fn after_an_oom_kill_the_same_pod_reads_again_and_its_deletion_loses_no_pending_upload() {
    let mut s3 = S3::start();
    let uploads = s3.slow_down(1_000_000);
    let Cluster { node } = &with_driver();
    sh(&format!("cd {}; mkdir sub; echo below > sub/file", s3.bucket));
    let example = apply_released_bucket(&s3.url(), &[]).ready();
    let mut spec = with_claim("sleep 100000", 2000);
    spec["containers"][0]["volumeMounts"] = json!([{ "name": "data", "mountPath": "/data" }, { "name": "data", "mountPath": "/sub", "subPath": "sub" }]);
    let pod = Pod::create("user", spec).ready();
    example.delete();

    let name = pod.unit(node).name;
    let mut unfinished = fs::File::create(format!("{}/sub/file", pod.target())).unwrap();
    std::io::Write::write_all(&mut unfinished, b"half").unwrap();
    fs::write(format!("{}/memory.max", cgroup_of(node.pid(&name))), "0").unwrap();
    let unit = await_some("the next run", || {
        node.find(&name).filter(|unit| unit.run == 2 && unit.state() == v1::State::Ready)
    });
    assert_eq!((unit.last_ending.unwrap().reason(), unit.last_repair.unwrap().failed), (v1::Reason::Oom, 0));
    assert_eq!((pod.sh("cat /data/sub/file /sub/file").as_str(), pod.restarts()), ("below\nbelow", 0));
    drop(unfinished);
    let export = "kubectl exec -n kube-system ds/mountwarden -- mountwarden set-aside export";
    assert_eq!(sh(&format!("{export} | tar -xO --wildcards '*/not-closed/bucket/sub/file'")), "half");
    node.cli(&format!("set-aside remove {name}")).succeeds();

    let held = uploads.write().unwrap();
    let sums =
        pod.sh("cd /data; for n in 1 2 3; do head -c 1000000 /dev/urandom > late$n; done; md5sum late*");
    pod.begin_deleting();
    await_that("the stop", || node.unit(&name).state() == v1::State::Stopping);
    assert!(
        fs::metadata(format!("{}/late3", s3.bucket)).map_or(0, |file| file.len()) < 1_000_000,
        "nothing was pending"
    );
    drop(held);
    pod.delete();
    assert_eq!(sh(&format!("cd {}; md5sum late*", s3.bucket)).trim_end(), sums);
    assert_no_volume_is_left(node);
}

/// Simulates the reboot: kubelet, the pod's processes and the mount all end, and only kubelet is started again.
#[test]
fn a_publish_that_fails_after_a_reboot_does_not_leave_its_pod_terminating() {
    let mut s3 = S3::start();
    let Cluster { node } = &with_driver();
    let pod = apply_released_bucket(&s3.url(), &[]).ready();
    let (cgroup, unit) = (pod.cgroup(), pod.unit(node).name);
    restart_kubelet(|| {
        kill_cgroup(&cgroup);
        node.stop_cleanly(&unit);
        s3.go_down();
    });
    pod.await_warning("check the endpoint, the bucket and the keys");
    pod.delete();
    await_that("the last attempt to end", || units(node).is_empty());
    assert_no_volume_is_left(node);
}

#[test]
fn a_wrong_key_an_unknown_profile_and_a_forbidden_attribute_are_named_and_leave_nothing() {
    let s3 = S3::start();
    let Cluster { node } = &with_driver();
    let cases = [
        ("key", (S3::KEY, "made-up-wrong-key"), "SignatureDoesNotMatch"),
        ("profile", ("profile: rclone-s3", "profile: nonesuch"), "nonesuch"),
        ("attribute", ("memory: 128Mi", "cacheDir: /etc"), "cacheDir"),
    ];
    let pods = cases.map(|(name, fault, _)| {
        let names = renamed(name);
        let edits: Vec<(&str, &str)> =
            names.iter().map(|(old, new)| (*old, new.as_str())).chain([fault]).collect();
        apply_released_bucket(&s3.url(), &edits)
    });
    let inline = apply_bucket("inline", &s3.url(), &[]);
    for (pod, (_, _, cause)) in pods.iter().zip(cases) {
        pod.await_warning(cause);
        assert!(!pod.warnings().contains("made-up-wrong-key"));
    }
    inline.await_warning("inlineEndpoints");
    assert_contains(kubectl("describe pod key").succeeds(), "check the endpoint, the bucket and the keys");
    Pod::delete_all(&[&pods[..], &[inline]].concat());
    await_that("the last attempt to end", || units(node).is_empty());
    assert_no_volume_is_left(node);
}

#[test]
fn s3fs_and_sshfs_serve_pods_that_are_not_root_from_their_runtimes() {
    let (s3, sshd) = (S3::start(), Sshd::start());
    let Cluster { node } = &with_driver();
    let bucket = apply_released_bucket(&s3.url(), &[("rclone-s3", "s3fs")]);
    let indented = |text: String| text.replace('\n', "\n    ");
    let (host, port) = sshd.address.split_once(':').unwrap();
    let known_host = format!("[{host}]:{port} {}", read("/etc/ssh/ssh_host_ed25519_key.pub"));
    fs::create_dir("/var/scratch/share").unwrap();
    let edits = [
        ("YOUR_PRIVATE_KEY", &*indented(read(Sshd::KEY))),
        ("YOUR_KNOWN_HOSTS", &known_host),
        ("files.example.com:22", &sshd.address),
        ("your-user", "root"),
        ("/srv/share", "/var/scratch/share"),
    ];
    let (shell, bucket) = (apply_example("sshfs", &edits).ready(), bucket.ready());
    assert_eq!(stored(&s3, "hello-mountwarden.txt"), "hello from a pod\n");
    assert_eq!(bucket.sh("cat /data/hello*; stat -c %g /data/hello*"), "hello from a pod\n2000");
    assert_eq!(shell.sh("echo over ssh > /data/file; cat /data/file"), read("/var/scratch/share/file"));
    assert_eq!([&bucket, &shell].map(|pod| the_mount_at(&pod.target()).kind), ["fuse.s3fs", "fuse.sshfs"]);
    Pod::delete_all(&[bucket, shell]);
    assert_no_volume_is_left(node);
}

#[test]
fn a_node_directory_is_limited_shared_within_its_namespace_and_goes_with_the_last_pod() {
    let Cluster { node } = &with_driver();
    let first = apply_example("node-directory", &[]);
    let spec = with_inline(json!({ "nodeDirectory": "sockets", "size": "16Mi" }));
    let second = Pod::create("second", spec.clone());
    let foreign = json!({ "metadata": { "name": "foreign" }, "spec": spec });
    let foreign = Pod::of(&api("POST", "/api/v1/namespaces/kube-public/pods", foreign));
    let [first, second, foreign] = [first, second, foreign].map(Pod::ready);
    let script = "echo hello > /data/note; head -c 17000000 /dev/zero 2>&1 > /data/big || true";
    assert_contains(first.sh(script), "head: ");
    assert_contains(the_mount_at(&first.target()).super_options, "size=16384k");
    assert_eq!(names(&foreign.target()), [""; 0]);
    Pod::delete_all(&[first, foreign]);
    assert_eq!(second.sh("cat /data/note"), "hello");
    second.delete();
    assert_no_volume_is_left(node);
}
