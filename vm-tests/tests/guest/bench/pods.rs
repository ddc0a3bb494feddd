//! Compares a pod that has a volume of the CSI driver with the same pod waiting for a mounter pod. Both use rclone.

use super::{median, millis};
use crate::cluster::volumes::*;

const ROUNDS: usize = 5;
const SHARED: &str = "/var/scratch/shared";

/// A pod that reads the bucket, and then records that on the node.
fn reader(volume: Value) -> Value {
    let mut spec = Pod::spec_with(
        SHARED,
        "until [ -e /volume/file ] || [ -e /volume/mount/file ]; do sleep 0.1; done; touch /data/done; sleep 1000",
    );
    spec["volumes"].as_array_mut().unwrap().push(volume);
    let mount = json!({ "name": "volume", "mountPath": "/volume", "mountPropagation": "HostToContainer" });
    spec["containers"][0]["volumeMounts"].as_array_mut().unwrap().push(mount);
    spec
}

fn mounter(s3: &S3, image: &str) -> Value {
    let remote = format!(
        ":s3,provider=Rclone,endpoint=\"{}\",access_key_id={},secret_access_key={}:bucket",
        s3.url(),
        S3::KEY_ID,
        S3::KEY
    );
    let mut spec = Pod::spec_with(
        SHARED,
        &format!("mkdir -p /data/mount; exec rclone mount '{remote}' /data/mount --config= --allow-other"),
    );
    spec["hostNetwork"] = json!(true);
    spec["volumes"].as_array_mut().unwrap().push(json!({ "name": "helper", "hostPath": { "path": AGENT } }));
    let container = &mut spec["containers"][0];
    (container["image"], container["securityContext"]) = (json!(image), json!({ "privileged": true }));
    container["volumeMounts"] = json!([
        { "name": "data", "mountPath": "/data", "mountPropagation": "Bidirectional" },
        { "name": "helper", "mountPath": "/usr/bin/fusermount3" },
    ]);
    spec
}

/// Polls often enough for a measurement.
fn await_promptly(what: &str, condition: impl Fn() -> bool) {
    poll_for(what, Duration::from_millis(50), CLUSTER_PATIENCE, || condition().then_some(()));
}

#[test]
fn beside_a_mounter_pod() {
    let (_cluster, s3) = (Cluster::new(), S3::start());
    apply_once(DRIVER_LABEL);
    sh(&format!(
        "ctr -n k8s.io images import /payload/tenant.tar; mkdir -p {SHARED}; echo served > {}/file",
        s3.bucket
    ));
    let (image, done) = (sh("ctr -n k8s.io images list -q | grep /tenant:"), format!("{SHARED}/done"));
    apply_released_bucket(&s3.url(), &[]).ready().delete();

    let mut times = [(); 3].map(|()| Vec::new());
    for turn in [0, 1, 2].repeat(ROUNDS) {
        let mut pods = Vec::new();
        times[turn].push(millis(|| {
            let volume = if turn == 0 {
                json!({ "name": "volume", "persistentVolumeClaim": { "claimName": "bucket" } })
            } else {
                pods.push(Pod::create("mounter", mounter(&s3, image.trim())));
                json!({ "name": "volume", "hostPath": { "path": SHARED } })
            };
            // Imitate a driver with mounter pods: kubelet starts no container before its volumes are mounted.
            if turn == 1 {
                await_promptly("the mounter", || fs::metadata(format!("{SHARED}/mount/file")).is_ok());
            }
            pods.push(Pod::create("reader", reader(volume)));
            await_promptly("the reader", || fs::remove_file(&done).is_ok());
        }));
        Pod::delete_all(&pods);
        unmount_all_under(&[SHARED]);
    }
    let [driver, waiting, together] = times.map(|times| median(&times) / 1000.0);
    println!("until a new pod has read its bucket: {driver:.1} s with the driver");
    println!("after a mounter pod: {waiting:.1} s; ratio {:.2}", driver / waiting);
    println!("started together with one: {together:.1} s; ratio {:.2}", driver / together);
}
