//! The agent's stored state: records that are stale, damaged or too new, a full /run, and a power cut.

use crate::rig::*;

fn record_of(name: &str) -> (String, Value) {
    let folder = format!("{}/units", Node::STATE);
    let records = names(&folder).into_iter().map(|file| format!("{folder}/{file}"));
    let mut records =
        records.filter_map(|path| Some((serde_json::from_str::<Value>(&read(&path)).ok()?, path)));
    records.find(|(record, _)| record["key"]["name"] == name).map(|(record, path)| (path, record)).unwrap()
}

fn edit_record(name: &str, edit: impl FnOnce(&mut Value)) -> String {
    let (path, mut record) = record_of(name);
    edit(&mut record);
    fs::write(&path, record.to_string()).unwrap();
    path
}

#[test]
fn a_damaged_or_newer_record_is_set_aside_and_its_daemon_left_running() {
    let mut node = Node::new();
    let volumes = ["cut", "newer", "sound"].map(|name| node.mount(name, "", ""));
    let newer = node.pid("newer");
    node.kill_agent();
    let (cut, record) = record_of("cut");
    assert_eq!(
        (&record["format"], &record["boot_id"]),
        (&1.into(), &read("/proc/sys/kernel/random/boot_id").into())
    );
    fs::write(&cut, &record.to_string()[..100]).unwrap();
    let too_new = edit_record("newer", |record| record["format"] = 99.into());

    node.serve();
    let info = node.cli("info").succeeds();
    assert_contains(&info, &format!("{cut:?} is set aside, because it is damaged"));
    assert_contains(
        &info,
        &format!("{too_new:?} is set aside, because it has format 99, from a newer version"),
    );
    node.stop_cleanly("newer");
    node.crash("sound");
    volumes.iter().for_each(Volume::assert_works);

    // The version that wrote the record adopts the unit again, with its log.
    node.end_supervisor(Signal::TERM);
    edit_record("newer", |record| record["format"] = 1.into());
    node.serve();
    assert_eq!((node.pid("newer"), node.cli("logs newer").succeeds().as_str()), (newer, "starting\n"));
}

#[test]
fn a_record_of_an_earlier_boot_is_dropped_and_acts_on_nothing() {
    let mut node = Node::new();
    let volume = node.mount("a", "", "");
    node.kill_agent();
    // After a reboot, whatever the record names may belong to something unrelated.
    edit_record("a", |record| record["boot_id"] = "an earlier boot".into());
    node.serve();
    node.stop_cleanly("a");
    node.stop_cleanly("a");
    assert_eq!(names(&format!("{}/units", Node::STATE)), [""; 0]);
    volume.assert_works();
}

#[test]
fn a_stranger_that_has_a_dead_daemons_pid_is_never_signalled() {
    let mut node = Node::new();
    node.cli("run a --grace 1s -- sleep 1000").succeeds();
    let daemon = node.pid("a");
    node.kill_agent();
    signal(daemon, Signal::KILL);
    await_reaped(daemon);
    let mut stranger = wait_for("a process with that pid", || {
        fs::write("/proc/sys/kernel/ns_last_pid", (daemon - 1).to_string()).unwrap();
        Some(Process::spawn(Command::new("sleep").arg("1000"))).filter(|process| process.pid() == daemon)
    });
    node.serve();
    node.stop_cleanly("a");
    assert!(stranger.is_running());
    node.assert_empty();
}

#[test]
fn with_a_full_run_folder_starts_are_refused_and_stops_still_work() {
    let mut node = Node::stopped("");
    mount_tmpfs("/run/mountwarden", c"size=256k");
    node.serve();
    let (volume, next) = (node.mount("a", "", ""), node.volume("b"));
    fs::write("/run/mountwarden/filler", noise(1 << 20)).unwrap_err();
    assert_contains(node.cli(&next.words("", "")).fails(Code::Internal), "No space left");
    volume.assert_works();
    node.stop_cleanly("a");
    node.assert_empty();
}

/// Simulates the power cut by copying the disk without the data that the kernel has yet to write.
#[test]
fn after_a_power_cut_at_any_step_of_a_restart_the_target_can_be_removed() {
    sh("modprobe loop");
    let (mut flagged, flags) = (0, "--data-dir /var/lib/kubelet/data --probe-interval 24h");
    for (call, count) in [
        ("rename", 1),
        ("ioctl", 2),
        ("umount2", 1),
        ("setns", 1),
        ("fsync", 1),
        ("unlink", 1),
        ("unlink", 2),
        ("rmdir", 1),
    ] {
        let mut node = Node::stopped(flags);
        sh(
            "cd /var/scratch; truncate -s 16M disk; mke2fs -qt ext4 disk; mount -o loop disk /var/lib/kubelet",
        );
        node.serve();
        let volume = node.mount("a", "", "");
        let container = Container::of(&volume.target);
        sh("sync -f /var/lib/kubelet");
        let tracer = trace(
            node.keeper_pid(),
            &format!("-f -e trace={call} -e inject={call}:signal=STOP:when={count}"),
        );
        volume.tell("exit=1");
        wait_until(call, || {
            read(TRACE).contains("stopped by SIGSTOP") || node.unit("a").last_repair.is_some()
        });
        // Test both extremes: none of the agent's unsynced writes reached the disk, or all of them did.
        sh("cd /var/scratch; cp disk early; sync -f /var/lib/kubelet; cp disk late");
        drop((tracer, container));

        for image in ["early", "late"] {
            node.kill_agent();
            unmount_all_under(&[Node::ROOT]);
            sh(&format!("mount -o loop /var/scratch/{image} /var/lib/kubelet"));
            flagged += u32::from(is_immutable(&volume.target));
            node.reboot();
            fs::remove_dir(&volume.target).unwrap_or_else(|error| panic!("{call} {count} {image}: {error}"));
            assert_eq!(names_if_any("/var/lib/kubelet/data/guards"), [""; 0]);
        }
    }
    assert!(flagged > 0, "no cut found the flag set");
}

#[test]
fn a_guard_on_a_disk_that_is_mounted_after_the_agent_starts_is_still_cleared() {
    let mut node = Node::stopped("");
    let mount_disk = || sh("mount -o loop /var/scratch/disk /var/lib/kubelet");
    sh("modprobe loop; truncate -s 16M /var/scratch/disk; mke2fs -qt ext4 /var/scratch/disk");
    mount_disk();
    node.serve();
    let volume = node.mount_gated("a");
    node.hold_in_restart(&volume);
    node.kill_agent();
    unmount_all_under(&[Node::ROOT]);
    node.reboot();
    mount_disk();
    wait_until("the flag to be cleared", || fs::remove_dir(&volume.target).is_ok());
}

#[test]
fn an_operators_own_immutable_flag_is_kept() {
    let node = Node::new();
    let volume = node.volume("a");
    sh(&format!("chattr +i {}", volume.target));
    node.cli(&volume.words("", "")).succeeds();
    node.crash("a");
    node.stop_cleanly("a");
    assert!(is_immutable(&volume.target));
    node.assert_empty();
}
