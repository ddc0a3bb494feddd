//! Fixtures for the CSI driver's tests: they apply the example files and inspect the resulting pods.

pub use super::rig::*;

pub const DRIVER_LABEL: &str = "mountwarden-csi";

/// Installs the chart, replacing whatever was installed.
pub fn install(values: Value, flags: &str) -> Cluster {
    let cluster = Cluster::empty();
    helm("install", values, flags).succeeds();
    Pod::labelled(DRIVER_LABEL);
    cluster
}

/// Applies a file of examples/ with some of its text replaced, as a user would, and returns its pod.
pub fn apply_example(file: &str, edits: &[(&str, &str)]) -> Pod {
    let mut manifest = read(format!("/payload/examples/{file}.yaml"));
    for (old, new) in edits {
        assert_contains(&manifest, old);
        manifest = manifest.replace(old, new);
    }
    fs::write("/var/scratch/example.yaml", manifest).unwrap();
    let applied = kubectl("apply -f /var/scratch/example.yaml -o name").succeeds();
    let name = applied.lines().find_map(|line| line.strip_prefix("pod/")).unwrap();
    Pod::of(&get(&format!("/api/v1/namespaces/default/pods/{name}")))
}

/// Like `apply_example`, for an example that has a bucket.
pub fn apply_bucket(file: &str, endpoint: &str, edits: &[(&str, &str)]) -> Pod {
    let own = [
        ("YOUR_ACCESS_KEY_ID", S3::KEY_ID),
        ("YOUR_SECRET_ACCESS_KEY", S3::KEY),
        ("https://s3.example.com", endpoint),
        ("your-bucket", "bucket"),
    ];
    apply_example(file, &[&own, edits].concat())
}

/// Applies the example of an existing bucket, with the released profile. Its objects are all called `bucket`.
pub fn apply_released_bucket(endpoint: &str, edits: &[(&str, &str)]) -> Pod {
    let own = [("existing-bucket", "bucket"), ("profile: s3", "profile: rclone-s3")];
    apply_bucket("existing-bucket", endpoint, &[&own, edits].concat())
}

/// The edits that give the bucket example's objects another name.
pub fn renamed(name: &str) -> [(&'static str, String); 4] {
    ["name: bucket", "volumeHandle: bucket", "volumeName: bucket", "claimName: bucket"]
        .map(|field| (field, field.replace("bucket", name)))
}

/// A pod that is not root, with the bucket example's claim at /data.
pub fn with_claim(script: &str, fs_group: u32) -> Value {
    let mut spec = Pod::spec_with("", script);
    spec["volumes"] = json!([{ "name": "data", "persistentVolumeClaim": { "claimName": "bucket" } }]);
    spec["securityContext"] = json!({ "runAsUser": 1000, "runAsGroup": 1000, "fsGroup": fs_group });
    spec
}

/// A pod that is not root, with an inline volume at /data.
pub fn with_inline(attributes: Value) -> Value {
    let mut spec = with_claim("sleep 100000", 2000);
    spec["volumes"] =
        json!([{ "name": "data", "csi": { "driver": "csi.mountwarden", "volumeAttributes": attributes } }]);
    spec
}

impl Pod {
    /// The target of the node's only CSI volume.
    pub fn target(&self) -> String {
        let folder = format!("{}/pods/{}/volumes/kubernetes.io~csi", Node::ROOT, self.uid);
        format!("{folder}/{}/mount", names(&folder).concat())
    }

    #[track_caller]
    pub fn unit(&self, node: &Node) -> v1::Unit {
        let target = self.target();
        units(node)
            .into_iter()
            .find(|unit| unit.binds.iter().any(|bind| bind.target == target))
            .expect("no unit")
    }

    /// What `kubectl describe pod` shows as warnings.
    pub fn warnings(&self) -> String {
        let events =
            items(&format!("/api/v1/events?fieldSelector=type%3DWarning,involvedObject.uid%3D{}", self.uid));
        events
            .iter()
            .map(|event| format!("{}: {}\n", text(&event["reason"]), text(&event["message"])))
            .collect()
    }

    #[track_caller]
    pub fn await_warning(&self, part: &str) {
        await_that(&format!("a warning with {part:?}"), || self.warnings().contains(part));
    }
}

pub fn units(node: &Node) -> Vec<v1::Unit> {
    node.call(node.client().list(v1::ListRequest::default())).unwrap().units
}

#[track_caller]
pub fn assert_no_volume_is_left(node: &Node) {
    assert_eq!(units(node), []);
    let is_volumes =
        |mount: &Mount| mount.point.contains("kubernetes.io~csi") || mount.point.contains("/stages/");
    assert_eq!(mounts().into_iter().filter(is_volumes).collect::<Vec<_>>(), []);
    assert_eq!(node.run_cgroups(), [""; 0]);
    await_that("the caches to go", || names_if_any("/var/lib/mountwarden/caches").is_empty());
    assert_eq!(names("/var/lib/kubelet/plugins/csi.mountwarden"), ["csi.sock"]);
}
