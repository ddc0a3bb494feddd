//! With `--keep-open-files`, a crash is a pause for readers.

mod agent_death;
mod honesty;
mod planned;
mod readers;
mod rights;
mod waiting;

use crate::rig::*;

const KEEP: &str = "--keep-open-files";
const AS_USER: &str = "setpriv --reuid 1000 --regid 1000 --groups 77";

/// Mounts bindfs. Each run waits until the gate is open, which it is at first.
pub fn mount_bindfs(node: &Node, options: &str, flags: &str) -> Volume {
    let volume = node.volume("a");
    volume.open_gate();
    let Volume { gate, store, target, .. } = &volume;
    let script = format!("until [ -e {gate} ]; do sleep 0.05; done; exec bindfs -f {flags} {store} {target}");
    node.script(&volume.mount_words(options), &script).succeeds();
    volume
}

fn sshfs(sshd: &Sshd, key: &str, store: &str, target: &str) -> String {
    let (host, port) = sshd.address.split_once(':').unwrap();
    let options = "StrictHostKeyChecking=no,UserKnownHostsFile=/dev/null,allow_other";
    format!("sshfs root@{host}:{store} {target} -p {port} -o IdentityFile={key},{options}")
}

fn daemon_pid(node: &Node) -> u32 {
    let cgroup = format!("/sys/fs/cgroup{}", node.unit("a").cgroup);
    members(&cgroup).into_iter().find(|pid| has_connection(*pid)).unwrap()
}

/// Kills the daemon, and returns while the next one waits at the gate.
fn pause(node: &Node, volume: &Volume) {
    volume.close_gate();
    let run = node.unit("a").run;
    signal(node.pid("a"), Signal::KILL);
    node.wait("a", "to start again", |unit| {
        unit.run > run && unit.usage.as_ref().is_some_and(|usage| usage.tasks > 0)
    });
}

fn resume(node: &Node, volume: &Volume) -> v1::Unit {
    volume.open_gate();
    node.wait_state("a", v1::State::Ready)
}

/// How many files the last pause kept, and how many it broke.
#[track_caller]
fn files(unit: &v1::Unit) -> (u32, u32) {
    let pause = unit.last_pause.as_ref().unwrap();
    (pause.kept_files, pause.broken_files)
}

/// The processes of the stand-ins.
fn stand_ins(node: &Node) -> Vec<u32> {
    let cgroups = node.run_cgroups().into_iter().filter(|cgroup| cgroup.ends_with("-stand-in"));
    cgroups.flat_map(|cgroup| members(&cgroup)).collect()
}

/// A shell that has the volume at /mnt and nowhere else, and the prefix that runs a command beside it.
fn container(volume: &Volume, script: &str) -> (Container, String) {
    let container =
        Container::after("", &format!("mount --bind {0} /mnt; umount {0}; {script} :", volume.target));
    let prefix = format!("nsenter --mount --target {}", container.pid());
    (container, prefix)
}

/// Waits until only the daemon, its connection and its mount are left, and then stops the unit.
#[track_caller]
fn assert_nothing_is_left_of_pauses(node: &Node, volume: &Volume) {
    node.wait("a", "to have no stand-in", |unit| unit.stand_ins == 0);
    if !exists("/var/scratch/fusectl") {
        mount_fusectl();
    }
    assert_eq!((node.run_cgroups().len(), names("/var/scratch/fusectl").len()), (1, 1));
    assert_eq!(
        mounts().iter().filter(|mount| mount.kind.starts_with("fuse") && mount.kind != "fusectl").count(),
        1
    );
    node.stop_cleanly("a");
    node.assert_empty();
    assert!(!has_connection(node.keeper_pid()));
    volume.assert_bare();
}

/// A reader of the file `name`, which has `a` in it.
fn reader(volume: &Volume) -> Caller {
    Caller::after(&[&format!("open {}", volume.path("name")), "read"])
}
