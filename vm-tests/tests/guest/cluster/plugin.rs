//! `kubectl mountwarden`, for a user who may only list pods and execute in them.

use super::volumes::*;

fn plugin(words: &str) -> Ran {
    kubectl(&format!("mountwarden --as operator --timeout 3m {words}"))
}

#[test]
fn the_plugin_shows_mounts_uploads_and_checks_with_only_the_rights_of_exec() {
    let mut s3 = S3::start();
    let link = s3.slow_down(1_000_000);
    let Cluster { node } = &install(json!({}), "");
    let rule = |resource: &str, verbs: &[&str]| json!({ "apiGroups": [""], "resources": [resource], "verbs": verbs });
    let rules = [rule("pods", &["get", "list"]), rule("pods/exec", &["create"])];
    let role = json!({ "metadata": { "name": "operator" }, "rules": rules });
    api("POST", "/apis/rbac.authorization.k8s.io/v1/clusterroles", role);
    kubectl("create clusterrolebinding operator --clusterrole operator --user operator").succeeds();
    let first = apply_released_bucket(&s3.url(), &[]).ready();
    let second = Pod::create("second", with_claim("sleep 100000", 2000)).ready();
    let name = first.unit(node).name;

    let list = plugin("list").succeeds();
    let row: Vec<&str> = list.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(row[..5], ["default", "bucket", "bucket,second", "guest", "ready"], "{list}");
    for subject in ["second", "pvc/bucket", "pv/bucket"] {
        let status = plugin(&format!("status {subject}")).succeeds();
        assert_contains(&status, &format!("bucket on node guest, unit {name}"));
        assert_contains(&status, &format!("{}, for second", second.target()));
    }
    let log = plugin("logs pvc/bucket -n default").succeeds();
    assert!(node.cli("logs bucket").succeeds().starts_with(&log), "{log}");
    assert_contains(plugin("doctor").succeeds(), "guest  ok");

    // The file is newer than the agent's latest count.
    let held = link.write().unwrap();
    fs::write(format!("{}/late", second.target()), noise(1 << 20)).unwrap();
    let pending = plugin("uploads guest");
    assert_eq!(pending.code, Some(3), "{pending:?}");
    assert_contains(pending.stdout, &format!("{name}  pending"));
    drop(held);
    await_that("the upload", || plugin("uploads guest").code == Some(0));
    assert_eq!(fs::metadata(format!("{}/late", s3.bucket)).unwrap().len(), 1 << 20);

    // Neither the driver's first imports nor kubelet's republishes are worth a warning or a line.
    let log = Pod::labelled(AGENT_LABEL).log();
    assert!(!log.contains(" WARN ") && !log.contains("SetSecrets") && !log.contains("Bind \""), "{log}");
    Pod::delete_all(&[first, second]);

    // As where the host runs the agent, this namespace has only a pod with the driver's image and the agent's socket.
    let image = Pod::labelled(DRIVER_LABEL).object()["spec"]["containers"][0]["image"].take();
    let mut spec = Pod::spec_with("/run/mountwarden/api", "");
    spec["containers"] = json!([{
        "name": "driver",
        "image": image,
        "command": ["/usr/bin/mountwarden", "pause"],
        "volumeMounts": [{ "name": "data", "mountPath": "/run/mountwarden/api" }],
    }]);
    let metadata = json!({ "name": "driver", "labels": { "app.kubernetes.io/name": DRIVER_LABEL } });
    let pods = "/api/v1/namespaces/kube-public/pods";
    let copy = Pod::of(&api("POST", pods, json!({ "metadata": metadata, "spec": spec }))).ready();
    let checked = plugin("doctor --agent-namespace kube-public");
    copy.delete();
    assert_contains(checked.succeeds(), "guest  ok");
    assert_no_volume_is_left(node);
}
