//! Nine kinds of reader meet no error, with unmodified daemons.

use super::*;

/// Linux 6.1 fails the calls that the daemon had read, so there the daemon is ended between two calls.
pub fn end_daemon(node: &Node, readers: &mut Readers, end: impl FnOnce(u32)) -> v1::Unit {
    let run = node.unit("a").run;
    readers.evict();
    let idle = is_old_kernel().then(|| readers.freeze());
    let daemon = daemon_pid(node);
    end(daemon);
    if idle.is_some() {
        await_reaped(daemon);
    }
    drop(idle);
    let unit = node.wait_ready("a", run + 1);
    readers.assert_advance();
    unit
}

fn kill(pid: u32) {
    signal(pid, Signal::KILL);
}

fn starve(pid: u32) {
    let _ = fs::write(format!("{}/memory.max", cgroup_of(pid)), "0");
}

/// Readers in a container go through a kill and an OOM kill.
fn outlast_crashes(node: &Node, volume: &Volume, store: &str, user: &str) {
    let (container, prefix) = container(volume, "");
    let mut readers = Readers::begin(&format!("{prefix} {user}"), "/mnt", store);
    for (end, reason) in [(kill as fn(u32), v1::Reason::Signalled), (starve, v1::Reason::Oom)] {
        let unit = end_daemon(node, &mut readers, end);
        let (kept, broken) = files(&unit);
        assert!((Readers::FILES..=Readers::FILES + 2).contains(&kept) && broken == 0, "{unit:?}");
        assert_eq!((unit.last_ending.as_ref().unwrap().reason(), counts(&unit)), (reason, (1, 0)));
    }
    drop((readers, container));
    node.wait("a", "to have no stand-in", |unit| unit.stand_ins == 0);
    node.stop_cleanly("a");
    node.assert_empty();
}

#[test]
fn readers_who_are_not_root_outlast_a_kill_and_an_oom_kill_in_a_container() {
    let node = Node::new();
    let volume = mount_bindfs(&node, KEEP, "");
    fill_for_readers(&volume.store);
    outlast_crashes(&node, &volume, &volume.store, AS_USER);
}

#[test]
fn readers_on_the_target_itself_outlast_fifty_crashes_which_leave_nothing() {
    let node = Node::new();
    let volume = node.volume("a");
    fill_for_readers(&volume.store);
    node.cli(&format!("{} -- bindfs {} {}", volume.mount_words(KEEP), volume.store, volume.target))
        .succeeds();
    // On Linux 6.1 each swap leaves the target bare for an instant.
    let mut readers = Readers::begin("", &volume.target, &volume.store);
    for _ in 0..if is_old_kernel() { 1 } else { 50 } {
        end_daemon(&node, &mut readers, kill);
    }
    node.wait("a", "to have one stand-in", |unit| unit.stand_ins == 1);
    drop(readers);
    assert_nothing_is_left_of_pauses(&node, &volume);
}

/// Runs `daemon` as root and as a user. It mounts on `TARGET`.
fn as_root_and_as_a_user(node: &Node, store: &str, options: &str, daemon: &str) {
    // libfuse 2 opens the device before it turns to `fusermount`.
    sh("chmod 666 /dev/fuse");
    for (owner, caller) in [("", AS_USER), ("--user 1000", "")] {
        let volume = node.volume("a");
        sh(&format!("chown 1000 {}", volume.target));
        let daemon = daemon.replace("TARGET", &volume.target);
        node.cli(&format!("{} -- {daemon}", volume.mount_words(&format!("{KEEP}=80s {owner} {options}"))))
            .succeeds();
        outlast_crashes(node, &volume, store, caller);
    }
    sh("chmod 600 /dev/fuse");
}

fn filled_store() -> &'static str {
    fill_for_readers("/var/scratch/store");
    "/var/scratch/store"
}

#[test]
fn readers_outlast_bindfs_with_auto_unmount() {
    let node = Node::new();
    let daemon = format!("bindfs --multithreaded -o auto_unmount {} TARGET", filled_store());
    as_root_and_as_a_user(&node, filled_store(), "", &daemon);
}

#[test]
fn readers_outlast_squashfuse() {
    let node = Node::new();
    sh(&format!("mksquashfs {} /var/scratch/image -quiet -no-progress -noD", filled_store()));
    for daemon in ["squashfuse", "squashfuse_ll"] {
        as_root_and_as_a_user(
            &node,
            "/var/scratch/store",
            "",
            &format!("{daemon} -o allow_other /var/scratch/image TARGET"),
        );
    }
}

#[test]
fn readers_outlast_sshfs() {
    let node = Node::new();
    let (store, sshd) = (filled_store(), Sshd::start());
    sh(&format!(
        "install -o 1000 -m 600 {} /var/scratch/user-key; id 1000 || useradd -u 1000 reader",
        Sshd::KEY
    ));
    as_root_and_as_a_user(&node, store, "", &sshfs(&sshd, "/var/scratch/user-key", store, "TARGET"));
}

#[test]
fn readers_outlast_s3fs() {
    let mut node = Node::new();
    node.watch_for(PATIENCE * 10);
    let s3 = S3::start();
    fill_for_readers(&s3.bucket);
    sh("mkdir -m 777 /var/scratch/tmp");
    let keys = format!("--env AWSACCESSKEYID={} --env AWSSECRETACCESSKEY={}", S3::KEY_ID, S3::KEY);
    let daemon =
        format!("s3fs bucket TARGET -f {},allow_other,umask=0022,tmpdir=/var/scratch/tmp", s3.s3fs_flags());
    as_root_and_as_a_user(&node, &s3.bucket, &keys, &daemon);
}

/// `rclone mount` is built on bazil.org/fuse, and `rclone mount2` on go-fuse.
fn with_rclone(command: &str) {
    let mut node = Node::new();
    node.watch_for(PATIENCE * 10);
    let daemon =
        format!("rclone {command} {} TARGET --config= --allow-other --file-perms 0755", filled_store());
    as_root_and_as_a_user(&node, "/var/scratch/store", "--env HOME=/tmp", &daemon);
}

#[test]
fn readers_outlast_rclone() {
    with_rclone("mount");
}

#[test]
fn readers_outlast_a_go_fuse_daemon() {
    with_rclone("mount2");
}

#[test]
fn a_mount_for_one_user_alone_is_kept_for_that_user() {
    let node = Node::new();
    let volume = node.mount("a", KEEP, "--user 1000");
    sh(&format!("chmod 666 {}/name", volume.store));
    let mut owner = Caller::through(AS_USER, &[&format!("open {}", volume.path("name"))]);
    node.crash("a");
    assert_eq!(owner.call("read"), "ok a");
}

#[test]
fn a_daemon_under_a_wrapper_that_lives_on_or_that_unmounts_itself_is_stood_in_for() {
    let node = Node::with("--probe-interval 24h");
    let (volume, bind) = (node.volume("a"), node.directory("bind"));
    let script = format!("{} || sleep 1000", volume.daemon(""));
    node.script(&volume.mount_words(&format!("{KEEP} --bind {bind}")), &script).succeeds();
    let mut reader = Caller::after(&[&format!("open {bind}/name")]);
    kill(daemon_pid(&node));
    assert_eq!(node.wait_ready("a", 2).last_ending.unwrap().reason(), v1::Reason::DeadMount);
    assert_eq!(reader.call("read"), "ok a");
    drop(reader);
    node.stop_cleanly("a");

    for code in [0, 1] {
        node.cli(&volume.words(&format!("{KEEP} --bind {bind}"), "")).succeeds();
        let mut reader = Caller::after(&[&format!("open {bind}/name")]);
        volume.tell(&format!("unmount-and-exit={code}"));
        assert_eq!((reader.call("read").as_str(), files(&node.wait_ready("a", 2))), ("ok a", (1, 0)));
        node.stop_cleanly("a");
    }
}

#[test]
fn a_crash_beside_a_second_connection_of_the_run_is_noticed_and_no_caller_hangs() {
    let node = Node::with("--probe-interval 200ms --probe-timeout 1s");
    let (volume, lower) = (node.volume("a"), node.volume("lower"));
    let script = format!("umount -l {}; {} & {}; wait", lower.target, lower.daemon(""), volume.daemon(""));
    node.script(&volume.mount_words(KEEP), &script).succeeds();
    let mut old = reader(&volume);
    wait_until("the second mount", || !mounts_at(&lower.target).is_empty());
    kill(sh(&format!("pgrep -f '^/payload/testfs {} '", volume.target)).trim().parse().unwrap());
    super::waiting::assert_dead_mounts_error(&old.call("read"));
    node.wait_ready("a", 2);
}

#[test]
fn a_rule_keeps_a_services_open_files() {
    let mut node = Node::stopped("--policy /var/scratch/policy.yaml");
    fs::write("/var/scratch/policy.yaml", "version: 1\nrules: [{name: '*', keepOpenFiles: true}]").unwrap();
    node.serve();
    Ran::of(&mut systemd_run("--wait true")).succeeds();
    let volume = node.volume("a.service");
    Ran::of(&mut systemd_run(&format!("--unit a -- {}", volume.daemon("")))).succeeds();
    node.wait("a.service", "to be kept", |unit| {
        unit.target == volume.target && has_connection(node.keeper_pid())
    });
    let mut reader = reader(&volume);
    assert_eq!(files(&node.crash("a.service")), (1, 0));
    assert_eq!(reader.call("read"), "ok a.service");
}

#[test]
fn status_events_and_metrics_tell_of_a_pause() {
    let address = free_address();
    let node = Node::with(&format!("--metrics-address {address}"));
    let volume = mount_bindfs(&node, KEEP, "");
    fs::write(volume.path("log"), "").unwrap();
    let _callers = [reader(&volume), Caller::after(&[&format!("open-to-write {}", volume.path("log"))])];
    let _watcher =
        Process::spawn(node.command("watch").stdout(fs::File::create("/var/scratch/events").unwrap()));
    wait_until("the watcher", || read("/var/scratch/events").contains("synced"));
    let began = Instant::now();
    pause(&node, &volume);
    resume(&node, &volume);

    let pause = &node.cli("status a -o json").json()["last_pause"];
    let length = pause["length_seconds"].as_f64().unwrap();
    assert!(0.0 < length && length < began.elapsed().as_secs_f64());
    assert_eq!((&pause["kept_files"], &pause["broken_files"]), (&json!(1), &json!(1)));
    let message = format!("paused for {length:.2} s; open files: 1 kept, 1 broken");
    assert_contains(node.cli("status a").succeeds(), &message);
    wait_until("the event", || {
        read("/var/scratch/events")
            .lines()
            .any(|line| line.contains("pause-ended") && line.contains(&message))
    });
    let metrics = Metrics::scrape(&address);
    let names =
        ["pauses_total", "kept_files_total", "broken_files_total", "stand_ins", "pause_seconds_total"];
    assert_eq!(names.map(|name| metrics.of_unit("a", name).unwrap()), [1.0, 1.0, 1.0, 1.0, length]);
}

#[test]
fn units_whose_files_cannot_be_kept_are_refused_by_name() {
    let node = Node::new();
    let (volume, folder) = (node.volume("a"), node.directory("socket"));
    for (options, why) in [
        (format!("{KEEP} --type sidecar --source {folder}"), "a sidecar's daemon"),
        (format!("{KEEP} --type tmpfs --source tmpfs"), "needs a FUSE daemon"),
        (format!("{KEEP} --restart no -- true"), "needs a unit that restarts"),
        (format!("{KEEP}=0s -- true"), "is zero"),
    ] {
        assert_contains(node.cli(&volume.mount_words(&options)).fails(Code::InvalidArgument), why);
    }
}
