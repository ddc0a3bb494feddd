//! Which cgroup is charged for a daemon, as the kernel and kubelet report it.

use super::rig::*;

const MIB: u64 = 1 << 20;

fn summary() -> Value {
    get("/api/v1/nodes/guest/proxy/stats/summary?only_cpu_and_memory=true")
}

/// The working set that kubelet reports for the entry of `list` that matches `is_it`.
fn working_set(list: &Value, is_it: impl Fn(&Value) -> bool) -> Option<u64> {
    list.as_array()?.iter().find(|entry| is_it(entry))?["memory"]["workingSetBytes"].as_u64()
}

fn assert_limited(node: &Node, name: &str) {
    let cgroup = cgroup_of(node.pid(name));
    let limits = ["memory.max", "cpu.max", "pids.max"].map(|file| read(format!("{cgroup}/{file}")));
    assert_eq!(limits, ["134217728", "50000 100000", "4096"], "{name}");
}

fn reload_systemd() {
    if has_systemd() {
        sh("systemctl daemon-reload");
    }
}

#[test]
fn daemons_are_paid_from_what_the_scheduler_set_aside_and_never_by_the_system() {
    let Cluster { node } = &Cluster::new();
    let subtree = format!("{}/mountwarden", kubepods());
    assert_eq!(read(format!("{subtree}/memory.max")), (8192 * MIB).to_string());
    let volume = node.mount("a", "--memory 640Mi", "");
    // A start waits only for its own memory, which an earlier test may have left reserved.
    assert!(agents_request().trim_end_matches("Mi").parse::<u64>().unwrap() >= 640);
    await_that("the headroom", || agents_request() == "768Mi");
    volume.tell("hold=600");
    await_that("the charge", || number(&format!("{subtree}/memory.stat"), "anon ") >= 600 * MIB);
    for pid in [node.pid("a"), node.keeper_pid()] {
        assert!(cgroup_of(pid).starts_with(&format!("{subtree}/")), "{}", cgroup_of(pid));
    }
    await_that("kubelet to count it among the pods", || {
        working_set(&summary()["node"]["systemContainers"], |entry| entry["name"] == "pods") > Some(600 * MIB)
    });
    assert!(!exists("/sys/fs/cgroup/mountwarden"));
}

#[test]
fn a_unit_shows_in_its_pods_usage_in_every_class_and_limits_hold_as_pods_come_and_go() {
    let Cluster { node } = &Cluster::new();
    node.mount("shared", "--memory 128Mi --cpu 500m", "");
    let amounts = json!({ "memory": "256Mi", "cpu": "500m" });
    let classes = [
        ("Guaranteed", json!({ "limits": amounts })),
        ("Burstable", json!({ "requests": { "memory": "32Mi" } })),
        ("BestEffort", json!({})),
    ];
    let pods = classes.map(|(class, resources)| {
        let mut spec = Pod::spec("sleep 100000");
        spec["containers"][0]["resources"] = resources;
        (class, Pod::create(&class.to_lowercase(), spec))
    });
    let pods = pods.map(|(class, pod)| {
        let pod = pod.ready();
        assert_eq!(pod.object()["status"]["qosClass"], class);
        let volume = node.mount(&pod.name, &format!("--pod {} --memory 128Mi --cpu 500m", pod.uid), "");
        volume.tell("hold=96");
        assert!(cgroup_of(node.pid(&pod.name)).starts_with(&format!("{}/mountwarden/", pod.cgroup())));
        (pod.cgroup(), pod, volume)
    });
    await_that("each pod's usage to have its daemon", || {
        let usage = &summary()["pods"];
        pods.iter().all(|(_, pod, _)| {
            working_set(usage, |entry| entry["podRef"]["uid"] == *pod.uid) > Some(96 * MIB)
        })
    });
    reload_systemd();
    node.cli("list -o json")
        .json()
        .as_array()
        .unwrap()
        .iter()
        .for_each(|unit| assert_limited(node, &text(&unit["name"])));

    // No driver stops these units, so kubelet kills the daemons with their pods.
    pods.iter().for_each(|(_, pod, _)| pod.begin_deleting());
    for (cgroup, pod, volume) in pods {
        pod.delete();
        await_that("the unit and the pod's cgroup to go", || {
            node.find(&pod.name).is_none() && !exists(&cgroup)
        });
        volume.assert_bare();
    }
    reload_systemd();
    assert_limited(node, "shared");
    assert_eq!(node.unit("shared").run, 1);
}

/// kubelet waits for every mount in a pod's volumes folder. The test stops the unit, as a driver would.
#[test]
fn deleting_a_pod_lets_its_units_flush_finish_and_leaves_no_cgroup() {
    let Cluster { node } = &Cluster::new();
    let pod = Pod::create("owner", Pod::spec("sleep 100000")).ready();
    let (cgroup, container, pending) = (pod.cgroup(), pod.container_cgroup(), "/var/scratch/pending");
    let target = node.directory(&format!("pods/{}/volumes/example.com~fuse/data", pod.uid));
    let volume = Volume { target, ..node.volume("a") };
    fs::create_dir(pending).unwrap();
    let flush = format!("sh -c 'until [ -e {} ]; do sleep 0.5; done'", volume.gate);
    let options = format!("--pod {} --memory 128Mi --cpu 500m --grace 10m --create-target", pod.uid);
    let mut start = node.command(&volume.mount_words(&options));
    start
        .args(["--flush", &flush, "--"])
        .args(volume.daemon(&format!("--cache {pending}")).split_whitespace());
    Ran::of(&mut start).succeeds();
    fs::write(volume.path("late"), "data").unwrap();
    let daemon = node.pid("a");

    pod.begin_deleting();
    await_that("the pod's containers to go", || {
        !exists(&container) && sh(&format!("cat {cgroup}/*/cgroup.procs")).is_empty()
    });
    let stop = node.begin("stop a -o json");
    node.wait_state("a", v1::State::Stopping);
    // Creating and deleting another pod gives kubelet and systemd every chance to interfere.
    Pod::create("passer-by", Pod::spec("sleep 100000")).ready().delete();
    reload_systemd();
    assert_eq!(node.pid("a"), daemon);
    assert_limited(node, "a");

    volume.open_gate();
    assert_eq!(stop.finish().json()["outcome"], "clean");
    assert_eq!(read(format!("{}/late", volume.store)), "data");
    pod.delete();
    await_that("the pod's cgroup to go", || !exists(&cgroup));
}
