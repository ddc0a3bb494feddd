//! StorageClasses, from the examples. csi-driver/claimtest has the cases that need no node.

use super::volumes::*;

const CLAIMS: &str = "/api/v1/namespaces/default/persistentvolumeclaims";
pub const SETS: &str = "/apis/apps/v1/namespaces/default/statefulsets";
const SOURCES: &str = "/var/scratch/sources";
const EXAMPLE_ROOT: &str = "/var/mnt/kubernetes-local";

/// Removes what `Cluster` leaves. Declare it after the cluster, so that it is dropped first.
pub struct Classes;

impl Drop for Classes {
    fn drop(&mut self) {
        for path in [SETS, "/apis/storage.k8s.io/v1/storageclasses"] {
            api("DELETE", path, Value::Null);
        }
    }
}

fn claim(name: &str) -> Value {
    get(&format!("{CLAIMS}/{name}"))
}

/// The claim's folder, as the default template names it.
pub fn folder(name: &str) -> String {
    format!("default/{name}-{}", text(&claim(name)["spec"]["volumeName"]))
}

pub fn pod(name: &str) -> Pod {
    let path = format!("/api/v1/namespaces/default/pods/{name}");
    await_some(name, || Some(get(&path)).filter(|pod| !pod.is_null()).map(|pod| Pod::of(&pod))).ready()
}

#[track_caller]
fn await_event(object: &str, part: &str) {
    let path = format!("/api/v1/events?fieldSelector=involvedObject.name%3D{object}");
    await_that(&format!("an Event with {part:?}"), || get(&path).to_string().contains(part));
}

pub fn delete_claims_and_await_volumes() {
    api("DELETE", CLAIMS, Value::Null);
    await_that("the volumes to go", || items("/api/v1/persistentvolumes").is_empty());
}

#[test]
fn with_no_values_a_claim_and_each_pod_of_a_stateful_set_get_a_prefix_that_goes_with_the_claim() {
    let s3 = S3::start();
    let (Cluster { node }, _classes) = (&install(json!({}), ""), Classes);
    fs::write(format!("{}/old", s3.bucket), "kept").unwrap();
    let example = apply_bucket("bucket", &s3.url(), &[]);
    let manifest = read("/payload/examples/local-class.yaml");
    let set = manifest.split("---").last().unwrap().replace("ClassName: local", "ClassName: bucket");
    fs::write("/var/scratch/set.yaml", set).unwrap();
    kubectl("apply -f /var/scratch/set.yaml").succeeds();

    let example = example.ready();
    await_that("the pod's output", || example.log().ends_with("hello from a pod\n"));
    for name in ["notes-0", "notes-1"] {
        pod(name);
        let file = format!("{}/{}/owner", s3.bucket, folder(&format!("data-{name}")));
        await_that("the upload", || fs::read_to_string(&file).is_ok_and(|owner| owner.trim() == name));
    }
    assert_eq!(example.sh("ls /data"), "hello-mountwarden.txt");

    api("DELETE", SETS, Value::Null);
    example.delete();
    delete_claims_and_await_volumes();
    assert_eq!(sh(&format!("cd {}; find . -type f", s3.bucket)), "./old\n");
    assert_no_volume_is_left(node);
}

#[test]
fn a_local_claim_gets_a_directory_with_a_quota_on_its_node_and_other_nodes_use_nfs() {
    let _nfs = Nfs::start();
    let values = json!({ "agent": { "sourceRoots": [SOURCES, Nfs::EXPORT] } });
    let (Cluster { node }, _classes) = (&install(values, ""), Classes);
    let manifest = read("/payload/examples/local-class.yaml").replace(EXAMPLE_ROOT, SOURCES);
    let manifest = manifest.replace("1Gi", "4Mi").replace("replicas: 2", "replicas: 1");
    fs::write("/var/scratch/set.yaml", manifest).unwrap();
    kubectl("apply -f /var/scratch/set.yaml").succeeds();
    let edits = [
        (&*format!("{EXAMPLE_ROOT}/tank"), Nfs::EXPORT),
        ("storage-1.example.com:/tank", "127.0.0.1:/"),
        ("storage-1", "guest"),
    ];
    let here = apply_example("local-else-nfs-class", &edits);

    await_event("data-notes-0", "does not exist; check that its disk is there");
    assert!(!exists(SOURCES));
    // The root appears with its disk already on it.
    sh(&format!(
        "modprobe -a loop quota_v2; cd /var/scratch; truncate -s 64M disk; mkfs.ext4 -q -O quota,project disk
         mkdir mounted; mount -o loop,prjquota disk mounted; ln -s mounted {SOURCES}"
    ));
    let notes = pod("notes-0");
    let directory = format!("{SOURCES}/{}", folder("data-notes-0"));
    let fits = |size: &str| {
        notes.exec(&["sh", "-c", &format!("head -c {size} /dev/zero > /data/filler")]).code == Some(0)
    };
    assert!(!fits("6000000"));
    assert_eq!(read(format!("{directory}/owner")), "notes-0");
    api(
        "PATCH",
        &format!("{CLAIMS}/data-notes-0"),
        json!({ "spec": { "resources": { "requests": { "storage": "8Mi" } } } }),
    );
    await_that("the expansion", || claim("data-notes-0")["status"]["capacity"]["storage"] == "8Mi");
    assert!(fits("6000000") && !fits("9000000"));
    assert_contains(notes.sh("df -k /data"), " 8192 ");

    // The cluster has one node. A copy of the volume that names another storage node shows the other nodes' side.
    let here = here.ready();
    here.sh("echo shared > /data/file");
    await_event("tank", "SizeNotEnforced");
    let mut spec = get(&format!("/api/v1/persistentvolumes/{}", text(&claim("tank")["spec"]["volumeName"])))
        ["spec"]
        .take();
    assert!(spec["nodeAffinity"].is_null());
    spec["csi"]["volumeAttributes"]["storageNode"] = "elsewhere".into();
    spec["csi"]["volumeHandle"] = "away".into();
    spec["claimRef"] = json!({ "namespace": "default", "name": "bucket" });
    spec["persistentVolumeReclaimPolicy"] = "Retain".into();
    api("POST", "/api/v1/persistentvolumes", json!({ "metadata": { "name": "away" }, "spec": spec }));
    let mut spec = claim("tank")["spec"].take();
    spec["volumeName"] = "away".into();
    api("POST", CLAIMS, json!({ "metadata": { "name": "bucket" }, "spec": spec }));
    let away = Pod::create("away", with_claim("sleep 100000", 2000)).ready();
    assert_eq!(away.sh("echo more >> /data/file; head -n 1 /data/file"), "shared");
    assert_eq!([&here, &away].map(|pod| the_mount_at(&pod.target()).kind), ["tmpfs", "nfs4"]);

    api("DELETE", SETS, Value::Null);
    Pod::delete_all(&[notes, here, away]);
    api("DELETE", "/api/v1/persistentvolumes/away", Value::Null);
    delete_claims_and_await_volumes();
    for root in [SOURCES, Nfs::EXPORT] {
        assert_eq!(names(&format!("{root}/default")), [""; 0]);
    }
    await_that("the tasks' pods to go", || {
        items("/api/v1/pods?labelSelector=app.kubernetes.io/name%3Dmountwarden-directory").is_empty()
    });
    assert_no_volume_is_left(node);
}
