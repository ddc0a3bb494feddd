//! The Flatcar sysext, under real systemd.

use super::machined::yaml;
use super::workload::*;
use crate::rig::*;

/// What Flatcar does at boot and after each change of its extensions.
const MERGE: &str =
    "systemctl restart systemd-sysext; systemctl daemon-reload; systemctl restart multi-user.target";

/// Writes the Butane example's files, links and units, as Ignition would.
fn provision() {
    let config: Value = yaml("/payload/butane.yaml");
    let path = |entry: &Value| {
        let path = std::path::PathBuf::from(entry["path"].as_str().unwrap());
        fs::create_dir_all(path.parent().unwrap()).map(|()| path).unwrap()
    };
    for file in config["storage"]["files"].as_array().unwrap() {
        let contents = match ["inline", "local"].map(|key| file["contents"][key].as_str()) {
            [Some(text), _] => text.into(),
            [_, local] => {
                fs::read(format!("/payload/{}", local.unwrap_or("mountwarden-x86-64.raw"))).unwrap()
            }
        };
        fs::write(path(file), contents).unwrap();
    }
    for link in config["storage"]["links"].as_array().unwrap() {
        std::os::unix::fs::symlink(link["target"].as_str().unwrap(), path(link)).unwrap();
    }
    for unit in config["systemd"]["units"].as_array().unwrap() {
        let [name, contents] = ["name", "contents"].map(|key| unit[key].as_str().unwrap());
        fs::write(format!("/etc/systemd/system/{name}"), contents).unwrap();
    }
}

fn supervisor() -> u32 {
    sh("systemctl show --value --property MainPID mountwarden").trim().parse().unwrap()
}

#[test]
fn the_sysext_starts_by_itself_outlasts_systemd_and_its_own_update_and_drains_at_shutdown() {
    let node = Node::of_host();
    // Keep the guest's other services and its login prompts from starting.
    sh("rm -r /etc/systemd/system/multi-user.target.wants; systemctl mask getty.target; modprobe -a loop overlay squashfs
        mkdir /sys/fs/cgroup/kubepods.slice /etc/extensions");
    sh(&format!(
        "cp /payload/mountwarden-arm64.raw /etc/extensions/mountwarden.raw; ({MERGE}) || true; rm /etc/extensions/*"
    ));
    assert!(!exists("/usr/bin/mountwarden"), "the image of another architecture was merged");
    provision();
    sh(MERGE);
    wait_until("the agent", || node.cli("health").code == Some(0));
    assert_eq!(node.cli("info -o json").json()["memory_budget_bytes"], 1 << 30);
    sh("systemd-analyze verify mountwarden.service mountwarden-drain.service");

    // Create the slice through systemd, which removes an empty slice that it does not know.
    sh("systemd-run --slice kubepods.slice sleep infinity");
    let workload = Workload::mount(&node, "/kubepods.slice/mountwarden");
    workload.assert_heals();
    for pid in [supervisor(), node.keeper_pid()] {
        assert!(!cgroup_of(pid).contains("system.slice"), "{}", cgroup_of(pid));
    }
    for change in ["restart mountwarden", "daemon-reexec", "daemon-reload"] {
        workload.assert_survives(|| _ = sh(&format!("systemctl {change}")));
    }
    workload.assert_survives(|| {
        let killed = supervisor();
        signal(killed, Signal::KILL);
        wait_until("its end", || !is_alive(killed));
    });

    for relation in ["Wants", "After"] {
        let units = sh(&format!("systemctl show --property {relation} mountwarden-update.service"));
        assert_contains(units, "network-online.target");
    }
    // Debian's systemd has no sysupdate, so do by hand what the example configures sysupdate to do.
    let transfer = read("/etc/sysupdate.mountwarden.d/mountwarden.conf");
    assert_eq!(read("/etc/sysupdate.mountwarden.d/mountwarden.transfer"), transfer);
    let target = |key: &str| transfer.lines().rev().find_map(|line| line.strip_prefix(key)).unwrap();
    let name = target("MatchPattern=").replace("@v", "99.0.0").replace("%a", "x86-64");
    let next = format!("{}/{name}", target("Path="));
    sh(&format!("cp /payload/next.raw {next}; ln -sf {next} {}", target("CurrentSymlink=")));
    workload.assert_survives(|| _ = sh(&format!("{MERGE}; systemctl restart mountwarden")));
    for pid in [supervisor(), node.keeper_pid()] {
        assert!(fs::read(format!("/proc/{pid}/exe")).unwrap().ends_with(b"next\n"));
    }
    workload.assert_heals();
    assert_eq!(assert_self_test_passes(node.cli("self-test -o json")), "");

    // This target stops services as a power-off does, but leaves the guest running.
    let target = "[Unit]\nDefaultDependencies=no\nRequires=shutdown.target\nAfter=shutdown.target\n";
    fs::write("/etc/systemd/system/almost-off.target", target).unwrap();
    let keeper = node.keeper_pid();
    workload
        .assert_drained_by(|| _ = sh("systemctl start --job-mode=replace-irreversibly almost-off.target"));
    wait_until("the keeper to end", || !is_alive(keeper));
}
