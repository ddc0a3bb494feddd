//! The Helm chart, installed with Helm.

use super::rig::*;

const FEATURES: &str = "/etc/kubernetes/node-feature-discovery/features.d/mountwarden";

#[test]
fn the_charts_values_reach_the_agent_and_an_uninstall_leaves_nothing() {
    let Cluster { node } = &Cluster::empty();
    api("PATCH", "/api/v1/nodes/guest", json!({ "metadata": { "labels": { "example.com/pool": "big" } } }));
    let pool = |name, budget| json!({ "name": name, "values": [name], "memoryBudget": budget });
    let values = json!({
        "kubeletDir": "/var/scratch/kubelet",
        "agent": {
            "poolLabel": "example.com/pool",
            "pools": [pool("small", "256Mi"), pool("big", "1.5Gi")],
            "policy": { "version": 1, "owners": [{ "name": "driver", "memoryBudget": "64Mi" }] },
        },
        "csi": { "enabled": false },
        "metrics": { "enabled": true, "dashboard": { "enabled": true } },
        "featureFile": { "enabled": true },
    });
    helm("install", values.clone(), "").succeeds();
    assert!(Pod::labelled(AGENT_LABEL).name.starts_with("mountwarden-pool-big-"));
    let info = node.cli("info -o json").json();
    assert_eq!(
        (&info["mount_roots"], &info["memory_budget_bytes"]),
        (&json!(["/var/scratch/kubelet"]), &json!(3 << 29))
    );
    assert_eq!(node.cli_as("driver", "info -o json").json()["memory_left_bytes"], 64 << 20);
    assert_contains(read(FEATURES), "/ready=true");

    let volume = Volume { target: "/var/scratch/kubelet/a".into(), ..node.volume("a") };
    fs::create_dir_all(&volume.target).unwrap();
    let mut mount =
        node.command(&volume.mount_words("--cache --cache-size 1Gi --label volume=photos --report"));
    let report = r#"echo '{"pending_files": 0}'"#;
    Ran::of(mount.args([report, "--"]).args(volume.daemon("").split_whitespace())).succeeds();
    node.wait("a", "its report", |unit| unit.uploads.is_some());
    let metrics = Metrics::scrape(&format!("{NODE_ADDRESS}:9746"));
    assert_eq!(metrics.get(r#"unit_ready{unit="a",owner="root",label_volume="photos"}"#), Some(1.0));
    assert_eq!(http("GET", "http://127.0.0.1:9746/metrics", ""), None);
    node.cli("stop ''").fails(Code::InvalidArgument);
    let dashboard =
        get("/api/v1/namespaces/kube-system/configmaps/mountwarden-dashboard")["data"]["mountwarden.json"]
            .clone();
    assert_queries_hold(
        &serde_json::from_str(&text(&dashboard)).unwrap(),
        &Metrics::scrape(&format!("{NODE_ADDRESS}:9746")),
    );

    helm("upgrade", values.clone(), "--set uninstall.enabled=true").succeeds();
    await_that("the refusal", || {
        items("/api/v1/namespaces/kube-system/pods")
            .iter()
            .any(|pod| pod["status"].to_string().contains("still has units (a)"))
    });
    volume.assert_works();
    helm("upgrade", values, "--set uninstall.enabled=true,uninstall.force=true").succeeds();
    sh(AWAIT_ROLLOUT);
    volume.assert_bare();
    remove_release();
    assert_eq!(traces(), "");
}

/// Checks that each query of the dashboard and the alerts parses, and names only metrics that the agent has.
fn assert_queries_hold(dashboard: &Value, metrics: &Metrics) {
    let targets =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules: Vec<Value> = targets
        .enumerate()
        .map(|(index, target)| json!({ "record": format!("q{index}"), "expr": text(&target["expr"]).replace("$__rate_interval", "5m") }))
        .collect();
    fs::write(
        "/var/scratch/queries.json",
        json!({ "groups": [{ "name": "q", "rules": rules }] }).to_string(),
    )
    .unwrap();
    sh("promtool check rules /var/scratch/queries.json");
    let used = sh(
        r"cat /var/scratch/queries.json /payload/images/chart/files/alerts.yaml | grep -o 'mountwarden_\w*'",
    );
    used.lines().for_each(|name| assert_contains(&metrics.text, &format!("\n{name}")));
}

#[test]
fn the_manifest_for_uninstalling_leaves_nothing() {
    let Cluster { node } = &Cluster::empty();
    apply_once(AGENT_LABEL);
    node.mount("a", "", "");
    node.stop_cleanly("a");
    assert_contains(traces(), "/run/mountwarden");
    sh("kubectl apply -f /payload/mountwarden-uninstall.yaml
        kubectl rollout status --namespace kube-system daemonset/mountwarden
        kubectl delete -f /payload/mountwarden-uninstall.yaml");
    await_no_pods_of_ours();
    assert_eq!(traces(), "");
}

#[test]
fn the_charts_alerts_fire_when_they_should_and_bad_values_are_refused() {
    let _node = Node::of_host();
    let rendered = helm(
        "template",
        json!({ "metrics": { "alerts": { "enabled": true } } }),
        "-s templates/monitoring.yaml",
    );
    fs::write("/payload/vm-tests/alerts.yaml", rendered.succeeds().split_once("\nspec:\n").unwrap().1)
        .unwrap();
    sh("promtool test rules /payload/vm-tests/alerts.test.yaml");

    let scraped = json!({ "metrics": { "enabled": true, "podMonitor": { "enabled": true } } });
    let rendered = helm("template", scraped, "").succeeds();
    ["kind: PodMonitor", "- port: metrics", "- name: metrics"]
        .iter()
        .for_each(|part| assert_contains(&rendered, part));

    for (values, flags) in
        [(json!({ "agent": { "memoryBudget": "1Gi" } }), ""), (json!({}), "--kube-version 1.32")]
    {
        let fixed = helm("template", values, flags).succeeds();
        assert!(
            fixed.contains("memory: 1Gi") && !fixed.contains("sizer") && !fixed.contains("RESERVATION"),
            "{fixed}"
        );
    }

    let pools = ["a", "b"].map(|name| json!({ "name": name, "values": ["x"], "memoryBudget": "1Gi" }));
    for (values, cause) in [
        (json!({ "agent": { "memoryBugdet": "1Gi" } }), "memoryBugdet"),
        (json!({ "agent": { "pools": pools } }), "two agents on a node"),
        (json!({ "agent": { "env": { "MOUNTWARDEN_MOUNT_ROOT": "/a" } } }), "set agent.mountRoots instead"),
        (json!({ "agent": { "resources": { "limits": { "memory": "1Gi" } } } }), "set agent.memoryCeiling"),
        (json!({ "metrics": { "address": "localhost" } }), "address"),
        (json!({ "metrics": { "podMonitor": { "enabled": true } } }), "set metrics.enabled too"),
    ] {
        assert_contains(helm("template", values, "").stderr, cause);
    }
}
