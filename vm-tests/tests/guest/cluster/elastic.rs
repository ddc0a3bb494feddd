//! The agent's pod requests what its units do, and never at another pod's cost.

use super::rig::*;

fn await_request(amount: &str) {
    await_that(&format!("a request of {amount}"), || agents_request() == amount);
}

/// Takes all but `free` mebibytes of what the scheduler has left.
fn fill_node(free: u64) -> Pod {
    let amount = |value: &Value, unit: &str| value.as_str()?.strip_suffix(unit)?.parse::<u64>().ok();
    let allocatable =
        amount(&get("/api/v1/nodes/guest")["status"]["allocatable"]["memory"], "Ki").unwrap() >> 10;
    let request =
        |pod: &Value| amount(&pod["spec"]["containers"][0]["resources"]["requests"]["memory"], "Mi");
    let taken: u64 = items("/api/v1/pods").iter().filter_map(request).sum();
    let mut spec = Pod::spec("sleep 100000");
    spec["containers"][0]["resources"] =
        json!({ "requests": { "memory": format!("{}Mi", allocatable - taken - free) } });
    Pod::create("filler", spec).ready()
}

#[test]
fn the_request_follows_the_units_evicts_no_one_and_outlasts_the_pod_and_the_api_server() {
    let Cluster { node } = &Cluster::new();
    await_request("64Mi");
    let agent = Pod::labelled(AGENT_LABEL);
    let starts = (0..30).map(|index| node.begin(&format!("run u{index} --memory 16Mi -- sleep 100000")));
    starts.collect::<Vec<_>>().into_iter().for_each(|start| _ = start.finish().succeeds());
    await_request("608Mi");
    await_that("kubelet to take the new size", || {
        agent.object()["status"]["containerStatuses"][0]["resources"]["requests"]["memory"] == "608Mi"
    });
    assert_eq!(agent.restarts(), 0);
    (1..30).for_each(|index| _ = node.stop(&format!("u{index}")));
    let volume = node.mount("a", "--memory 112Mi", "");
    await_request("256Mi");

    let filler = fill_node(100);
    let refusal = node.cli("run large --memory 256Mi -- sleep 100000").fails(Code::ResourceExhausted);
    assert_contains(refusal, "evicts no one");
    node.cli("run fitting --memory 200Mi -- sleep 100000").succeeds();
    assert_eq!(agents_request(), "356Mi");
    await_that("kubelet to take the last room", || {
        agent.object()["status"]["containerStatuses"][0]["resources"]["requests"]["memory"] == "356Mi"
    });
    assert_eq!((&filler.object()["status"]["phase"], filler.restarts()), (&json!("Running"), 0));
    filler.delete();
    node.stop("fitting");

    agent.delete();
    await_request("256Mi");
    await_that("the new agent to know", || {
        node.cli("info -o json").json()["memory_reserved_bytes"] == 256 << 20
    });

    let server: u32 = sh("pgrep -x kube-apiserver").trim().parse().unwrap();
    signal(server, Signal::STOP);
    let [small, large] =
        ["96Mi", "512Mi"].map(|size| node.cli(&format!("run {size} --memory {size} -- sleep 100000")));
    signal(server, Signal::CONT);
    small.succeeds();
    assert_contains(large.fails(Code::ResourceExhausted), "check the API server");
    volume.assert_works();
    await_request("352Mi");

    ["96Mi", "a", "u0"].iter().for_each(|name| _ = node.stop(name));
    await_request("64Mi");
}

#[test]
fn a_sizer_may_resize_no_other_pod() {
    let (_cluster, sizer) = (Cluster::new(), Pod::labelled("mountwarden-sizer"));
    let token = kubectl(&format!(
        "create token mountwarden-sizer -n kube-system --bound-object-kind Pod --bound-object-name {}",
        sizer.name
    ));
    // kubectl reads what it patches.
    sh("kubectl -n kube-system create role look --verb get --resource pods,pods/resize
        kubectl -n kube-system create rolebinding look --role look --serviceaccount kube-system:mountwarden-sizer");
    // Kubernetes itself refuses to resize a pod that requests nothing.
    let mut spec = Pod::spec("sleep 100000");
    spec["containers"][0]["resources"] = json!({ "requests": { "memory": "16Mi" } });
    let other = json!({ "metadata": { "name": "other" }, "spec": spec });
    let other = Pod::of(&api("POST", "/api/v1/namespaces/kube-system/pods", other)).ready();
    let patch = r#"{"spec":{"containers":[{"name":"main","resources":{"requests":{"memory":"1Gi"}}}]}}"#;
    let resize = format!("patch pod other -n kube-system --subresource resize -p {patch}");
    assert_contains(
        kubectl(&format!("--token {} {resize}", token.succeeds())).stderr,
        "only the agent's pod",
    );
    other.delete();
}
