//! The two Talos extensions, and the DaemonSet on Talos.

use super::machined::{Machine, SERVICE_CGROUP, Service, unpack, yaml};
use super::workload::*;
use crate::rig::*;
use crate::shutdown::PodRuntime;

const SUBTREE: &str = "/kubepods/mountwarden";

/// The `Node` must be dropped before the `Machine`, which owns the node's disk.
fn boot(image: &str) -> (Machine, Node) {
    (Machine::boot(image), Node::stopped(""))
}

fn example_settings() -> Vec<String> {
    let config: Value = yaml("/payload/settings.yaml");
    assert_eq!((&config["name"], &config["configFiles"]), (&json!("mountwarden"), &Value::Null));
    serde_json::from_value(config["environment"].clone()).unwrap()
}

fn budget(node: &Node) -> Value {
    node.cli("info -o json").json()["memory_budget_bytes"].clone()
}

/// Mounts a unit with no daemon, and returns its bind. The target that the agent chooses keeps the disk busy.
fn mount_local_directory(node: &Node) -> String {
    let (source, bind) = ("/var/mnt/kubernetes-local", node.directory("local"));
    fs::create_dir_all(source).unwrap();
    node.cli(&format!("mount local --bind {bind} --type directory --source {source}")).succeeds();
    bind
}

/// Runs `doctor` as the docs tell an operator with no shell to run it.
fn doctor(node: &Node) -> String {
    node.cli("run doctor -- /proc/self/exe doctor").succeeds();
    node.cli("logs --follow doctor").succeeds()
}

#[test]
fn both_extensions_follow_talos_rules_on_both_architectures() {
    let _node = Node::stopped("");
    let modes = [
        ("host", ">= v1.14.0", ""),
        ("container", ">= v1.7.0 < v1.14.0", "/usr/local/lib/containers/mountwarden"),
    ];
    for ((mode, versions, root), (platform, elf_machine)) in
        modes.into_iter().flat_map(|mode| [("amd64", 62), ("arm64", 183)].map(|platform| (mode, platform)))
    {
        let image = format!("talos-{mode}-{platform}");
        let mut archive = tar::Archive::new(fs::File::open(format!("/payload/{image}.tar")).unwrap());
        for entry in archive.entries().unwrap().map(Result::unwrap) {
            let (path, header) = (entry.path().unwrap(), entry.header());
            let is_allowed = path.starts_with("rootfs/usr/local") || path.as_os_str() == "manifest.yaml";
            assert!(header.entry_type().is_dir() || header.entry_type().is_file() && is_allowed, "{path:?}");
            assert_eq!(header.mode().unwrap() & 0o002, 0, "{path:?}");
        }
        let folder = format!("{}/{image}", Node::SCRATCH);
        unpack(&image, &folder);
        assert_eq!(names(&folder), ["manifest.yaml", "rootfs"]);

        let manifest: Value = yaml(&format!("{folder}/manifest.yaml"));
        let [author, description] =
            ["author", "description"].map(|key| manifest["metadata"][key].as_str().unwrap());
        let metadata = json!({
            "name": "mountwarden",
            "version": concat!("v", env!("CARGO_PKG_VERSION")),
            "author": author,
            "description": description,
            "compatibility": { "talos": { "version": versions } },
        });
        assert_eq!(manifest, json!({ "version": "v1alpha1", "metadata": metadata }));

        let service: Service = yaml(&format!("{folder}/rootfs/usr/local/etc/containers/mountwarden.yaml"));
        assert_eq!((&*service.name, &*service.restart), ("mountwarden", "always"));
        // A service that waited for a configuration would keep a node without that configuration from booting.
        assert_eq!(service.depends, [json!({ "service": "cri" })]);
        let program = fs::read(format!("{folder}/rootfs{root}{}", service.container.entrypoint)).unwrap();
        assert_eq!(program[18], elf_machine);
        if let Some(hook) = service.pre_shutdown {
            assert_eq!(
                (service.runner_mode.as_deref(), hook.entrypoint),
                (Some(mode), service.container.entrypoint)
            );
            assert!(humantime::parse_duration(&hook.timeout).is_ok());
            assert!(service.container.mounts.is_none() && service.container.security.is_none());
        } else {
            assert_eq!((mode, service.runner_mode), ("container", None));
        }
    }
}

#[test]
fn in_host_mode_mounts_survive_the_service_and_the_hook_frees_var() {
    let (mut machine, node) = boot("talos-host");
    machine.start_service();
    let workload = Workload::mount(&node, SUBTREE);
    workload.assert_heals();
    assert_eq!(members(SERVICE_CGROUP).len(), 1);
    assert_ne!(budget(&node), 1 << 30);

    workload.assert_survives(|| {
        machine.stop_service();
        machine.environment = example_settings();
        machine.start_service();
    });
    assert_eq!(budget(&node), 1 << 30);
    workload.assert_survives(|| {
        machine.kill_service();
        machine.start_service();
    });
    assert!(!doctor(&node).contains("failed"));
    assert_eq!(assert_self_test_passes(node.cli("self-test -o json")), "");

    workload.assert_drained_by(|| machine.run_shutdown_hook());
    machine.stop_service();
    // The hook must succeed even when no agent is running.
    machine.run_shutdown_hook();
    machine.unmount_var();
}

#[test]
fn with_the_daemon_set_live_mounts_do_not_keep_var_busy() {
    let (mut machine, node) = boot("image");
    machine.environment = example_settings();
    machine.start_pod();
    let mut workload = Workload::mount(&node, SUBTREE);
    workload.assert_heals();
    let daemon = workload.daemon();
    machine.stop_service();

    // Unrelated mounts and unmounts while the agent is down must not stop any unit.
    mount_tmpfs("/var/scratch/other", c"");
    unmount("/var/scratch/other");
    machine.start_pod();
    assert_eq!(workload.daemon(), daemon);
    workload.assert_works();

    workload.consumer = None;
    mount_local_directory(&node);
    machine.stop_service();
    assert!(is_alive(daemon));
    machine.unmount_var();
}

#[test]
fn with_the_daemon_set_a_hung_daemon_does_not_hang_the_shutdown() {
    let ((mut machine, node), mut runtime) = (boot("image"), PodRuntime::start());
    machine.start_pod();
    let mut workload = Workload::mount(&node, SUBTREE);
    signal(workload.daemon(), Signal::STOP);
    workload.consumer = None;
    machine.stop_service();
    runtime.stop();
    machine.unmount_var();
}

#[test]
fn in_container_mode_mounts_survive_the_supervisor_and_the_agent_says_what_it_cannot_do() {
    let (mut machine, node) = boot("talos-container");
    machine.start_service();
    let mut workload = Workload::mount(&node, SUBTREE);
    let supervisor = || {
        let is_first = |pid: &u32| field(&format!("/proc/{pid}/status"), "NSpid:").ends_with("\t1");
        wait_for("the supervisor", || members(SERVICE_CGROUP).into_iter().find(|pid| !is_first(pid)))
    };
    for pid in [supervisor(), workload.daemon()] {
        assert_eq!(number(&format!("/proc/{pid}/limits"), "Max open files"), 65536);
    }
    for victim in [supervisor(), node.keeper_pid()] {
        workload.assert_survives(|| {
            signal(victim, Signal::KILL);
            wait_until("its end", || !is_alive(victim));
        });
    }

    assert_contains(workload.overrun().message, "lacks the host's PID namespace");
    assert!(is_dead(&workload.consumer.take().unwrap().path("/data")));
    workload.consumer = Some(Container::of(&workload.bind));
    workload.assert_works();
    let self_test = assert_self_test_passes(node.cli("self-test -o json"));
    for said in [doctor(&node), node.cli("info").succeeds(), self_test] {
        ["pid 0", "cannot be repaired", "DaemonSet"].iter().for_each(|part| assert_contains(&said, part));
    }

    workload.assert_drained_by(|| machine.stop_service());
    machine.unmount_var();
}

#[test]
fn in_container_mode_a_local_volume_frees_var_and_host_mode_lifts_the_guards_after_an_upgrade() {
    let (mut machine, mut node) = boot("talos-container");
    machine.environment = example_settings();
    machine.start_service();
    let bind = mount_local_directory(&node);
    machine.stop_service();
    machine.unmount_var();

    machine.mount_var();
    assert!(is_immutable(&bind));
    unmount_all_under(&["/run/mountwarden"]);
    fs::remove_dir_all("/run/mountwarden").unwrap();

    node.serve();
    fs::remove_dir(&bind).unwrap();
}

#[test]
fn in_container_mode_a_restart_of_the_service_restores_every_unit_and_bind() {
    let (mut machine, node) = boot("talos-container");
    machine.start_service();
    let mut workload = Workload::mount(&node, SUBTREE);
    let [shared, gone] = ["shared", "gone"].map(|name| node.directory(name));
    node.cli(&format!("bind workload --target {gone}")).succeeds();
    node.cli(&format!("mount shared --bind {shared} --type tmpfs --source tmpfs --options size=1m"))
        .succeeds();
    fs::write(format!("{shared}/file"), "kept").unwrap();
    let assert_restored = |workload: &Workload, run| {
        let run = node.wait_ready("workload", run).run;
        workload.assert_works();
        assert_eq!([&gone, &shared].map(|bind| read(format!("{bind}/file"))), ["contents", "kept"]);
        wait_until("the guards to go", || names("/var/lib/mountwarden/guards").is_empty());
        run
    };

    // The consumer holds the mount, so the daemon must be signalled before Talos' stop timeout.
    machine.stop_service();
    workload.consumer = None;
    assert_eq!((mounts_at(&workload.bind), node.run_cgroups()), (vec![], vec![]));
    assert!(is_immutable(&workload.bind) && is_immutable(&gone));
    machine.environment = example_settings();
    // Make the daemon's first starts fail, as they would while its store is unreachable.
    let program =
        format!("/var/lib/mountwarden/runtimes/{}/testfs", names("/var/lib/mountwarden/runtimes")[0]);
    fs::rename(&program, "/var/scratch/away").unwrap();
    machine.start_service();
    node.wait("workload", "to be tried again", |unit| unit.run > 2);
    assert!(is_immutable(&workload.bind));
    fs::rename("/var/scratch/away", &program).unwrap();
    let run = assert_restored(&workload, 3);
    assert_eq!(budget(&node), 1 << 30);

    machine.kill_service();
    wait_until("the daemon's end", || is_dead(&workload.bind));
    machine.start_service();
    assert_restored(&workload, run + 1);

    node.cli(&format!("unbind --target {gone}")).succeeds();
    fs::remove_dir(&gone).unwrap();
    // An operator's drain is not undone by a restart.
    node.cli("drain").succeeds();
    machine.stop_service();
    machine.start_service();
    assert_eq!(node.unit("workload").state(), v1::State::Drained);
    ["workload", "shared"].iter().for_each(|name| _ = node.stop(name));
    node.assert_nothing_runs();
}
