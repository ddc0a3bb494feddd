//! The agent as a DaemonSet, from dist/mountwarden.yaml.

use super::rig::*;

#[test]
fn an_operator_with_no_shell_on_the_host_can_debug() {
    let (cluster, agent) = (Cluster::new(), Pod::labelled(AGENT_LABEL));
    cluster.node.mount("photos", "", "");
    let run = |words: &[&str]| agent.exec(&[&["mountwarden"], words].concat());
    let list = run(&["list"]).succeeds();
    assert!(list.lines().any(|row| row.starts_with("photos  ") && row.contains("  ready  ")), "{list}");
    assert_contains(run(&["status", "photos"]).succeeds(), "/var/lib/kubelet/photos");
    assert_eq!(run(&["logs", "photos"]).succeeds(), "starting\n");
    let findings = run(&["doctor", "-o", "json"]).json();
    assert!(findings.as_array().unwrap().iter().all(|finding| finding["result"] == "ok"), "{findings}");
    await_that("the daemon's output", || {
        agent.log().contains(r#"Output unit=photos owner=root line="starting""#)
    });
}

#[test]
fn a_daemon_holds_nothing_of_the_agents_pod_which_has_no_credentials() {
    let (cluster, agent) = (Cluster::new(), Pod::labelled(AGENT_LABEL));
    let spec = agent.object()["spec"].clone();
    assert_eq!(spec["priorityClassName"], "system-node-critical");
    // The pod has no token volume, and no hostPath, which could multiply the host's mounts.
    assert_eq!(spec["volumes"], Value::Null);

    cluster.node.mount("a", "", "--fusermount").assert_works();
    for pid in [cluster.node.pid("a"), cluster.node.keeper_pid()] {
        for kind in ["cgroup", "ipc", "mnt", "net", "pid", "uts"] {
            let [own, hosts] = [pid, 1].map(|pid| fs::read_link(format!("/proc/{pid}/ns/{kind}")).unwrap());
            assert_eq!(own, hosts);
        }
        assert!(!read(format!("/proc/{pid}/environ")).contains("KUBERNETES"));
    }
    let program = fs::read_link(format!("/proc/{}/exe", cluster.node.keeper_pid())).unwrap();
    assert!(program.starts_with("/run/mountwarden/binaries"), "{program:?}");
}

#[test]
fn deleting_upgrading_or_oom_killing_the_agents_pod_disturbs_no_writer() {
    let Cluster { node } = &Cluster::new();
    let volume = node.mount("a", "--memory 64Mi", "--fusermount --chatty");
    let writer = Pod::create("writer", Pod::spec_with(&volume.target, WRITER)).ready();
    let (daemon, keeper, mount_count) = (node.pid("a"), node.keeper_pid(), mounts().len());
    let assert_undisturbed = || {
        Pod::labelled(AGENT_LABEL);
        assert_records_grow(|| fs::read_to_string(format!("{}/records", volume.store)).unwrap_or_default());
        assert_eq!((node.pid("a"), node.keeper_pid(), writer.restarts()), (daemon, keeper, 0));
        await_that("the mount table to be as it was", || mounts().len() == mount_count);
    };

    set_taints(json!([{ "key": "example.com/anything", "effect": "NoSchedule" }]));
    for _ in 0..2 {
        Pod::labelled(AGENT_LABEL).delete();
        assert_undisturbed();
    }
    set_taints(json!([]));

    let agent = Pod::labelled(AGENT_LABEL);
    fs::write(format!("{}/memory.max", agent.container_cgroup()), "0").unwrap();
    await_that("the container's restart", || agent.restarts() == 1);
    assert_eq!(
        agent.object()["status"]["containerStatuses"][0]["lastState"]["terminated"]["reason"],
        "OOMKilled"
    );
    assert_undisturbed();

    let keepers_program = || fs::read_link(format!("/proc/{keeper}/exe")).unwrap();
    let (old_program, mut template) = (keepers_program(), get(AGENT_DAEMON_SET)["spec"]["template"].clone());
    template["spec"]["containers"][0]["image"] =
        format!("localhost/mountwarden-next:{}", env!("CARGO_PKG_VERSION")).into();
    api("PATCH", AGENT_DAEMON_SET, json!({ "spec": { "template": template } }));
    await_that("the old pod to go", || agent.object().is_null());
    assert_undisturbed();
    assert_ne!(keepers_program(), old_program);
    assert_eq!(names("/run/mountwarden/binaries").len(), 1);

    writer.delete();
    node.crash("a");
    volume.assert_works();
}

#[test]
fn a_crash_is_repaired_inside_real_containers() {
    let Cluster { node } = &Cluster::new();
    let volume = node.mount("a", "--memory 32Mi", "");
    sh(&format!("mkdir {0}/sub; echo below > {0}/sub/name; chmod -R a+rwX {0}", volume.store));
    let mut spec = Pod::spec_with(&volume.target, "sleep 100000");
    spec["securityContext"] = json!({ "runAsUser": 1000 });
    spec["containers"][0]["volumeMounts"] = json!([
        { "name": "data", "mountPath": "/private" },
        { "name": "data", "mountPath": "/slave", "mountPropagation": "HostToContainer" },
        { "name": "data", "mountPath": "/sub", "subPath": "sub", "readOnly": true },
    ]);
    let pod = Pod::create("reader", spec).ready();
    let mount_count = mounts().len();
    for run in [2, 3] {
        volume.tell("eat");
        let unit = node.wait_ready("a", run);
        assert_eq!(
            (unit.last_ending.unwrap().reason(), unit.last_repair.unwrap().failed),
            (v1::Reason::Oom, 0)
        );
        let script =
            "cat /private/name /slave/name /sub/name; echo x > /private/new; touch /sub/new 2>&1 || true";
        assert_eq!(pod.sh(script), "aabelow\ntouch: /sub/new: Read-only file system");
    }
    assert_eq!((pod.restarts(), mounts().len()), (0, mount_count));
    pod.delete();
    node.stop_cleanly("a");
}
