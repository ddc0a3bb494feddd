//! The chart's values for hosts, on the cluster that has systemd and Bottlerocket's mounts.

use super::workload::*;
use crate::cluster::volumes::*;

fn install(values: &str) {
    helm("install", json!({}), &format!("--values /payload/examples/values/{values}.yaml")).succeeds();
}

#[test]
fn on_bottlerocket_a_mount_lives_its_whole_life_and_nothing_denied_leads_to_an_unlimited_daemon() {
    let Cluster { node } = &Cluster::empty();
    assert!(has_systemd() && the_mount_at("/").options.starts_with("ro"));
    assert!(["/run", "/tmp"].iter().all(|point| the_mount_at(point).options.contains("noexec")));
    install("bottlerocket");
    let agent = Pod::labelled(AGENT_LABEL);
    let workload = Workload::mount(node, "/kubepods.slice/mountwarden");
    workload.assert_heals();
    workload.assert_survives(|| {
        agent.delete();
        Pod::labelled(AGENT_LABEL);
    });

    let runs = node.run_cgroups();
    fs::copy("/bin/sleep", "/tmp/program").unwrap();
    let denied = node.cli("run denied --env PATH=/tmp -- program 1000").fails(Code::FailedPrecondition);
    assert_contains(denied, r#"cannot execute "/tmp/program": it is on a noexec mount"#);
    let subtree = format!("{}/mountwarden", kubepods());
    sh(&format!("mount --bind -o ro {subtree} {subtree}"));
    let denied = node.cli("run denied -- sleep 987654");
    unmount(&subtree);
    // The read-only mount blocked the unit's clean-up too, so the unit fails only now.
    node.wait_state("denied", v1::State::Failed);
    let denied = denied.fails(Code::FailedPrecondition);
    ["cannot make the folder", &subtree, "Read-only"].iter().for_each(|part| assert_contains(&denied, part));
    assert_eq!((node.run_cgroups(), sh("pgrep -xf 'sleep 987654' || true")), (runs, String::new()));

    workload.assert_drained_by(|| _ = node.cli("drain").succeeds());
    node.stop("workload");
    node.cli("drain --undo").succeeds();
    node.cli("cache prune workload").succeeds();
}

#[test]
fn where_the_host_runs_the_agent_the_chart_installs_the_driver_alone_and_its_pod_has_the_command_line() {
    let mut cluster = Cluster::empty();
    cluster.node.serve();
    install("host-agent");
    let (node, driver) = (&cluster.node, Pod::labelled(DRIVER_LABEL));
    assert_eq!(items("/apis/apps/v1/namespaces/kube-system/daemonsets").len(), 1);
    let pod = apply_example("node-directory", &[]).ready();
    assert_contains(driver.exec(&["mountwarden", "status", &pod.unit(node).name]).succeeds(), &pod.target());
    assert_eq!(assert_self_test_passes(driver.exec(&["mountwarden", "self-test", "-o", "json"])), "");
    pod.delete();
    assert_no_volume_is_left(node);
}
