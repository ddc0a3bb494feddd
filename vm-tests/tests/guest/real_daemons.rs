//! Unmodified daemons against real servers. The guest has no `fusermount` but the agent's.

use crate::rig::*;

/// Checks the bytes in both directions, the limits, a crash with a consumer, and a clean stop.
fn live_a_life(node: &Node, volume: &Volume, store: &str, is_writable: bool) {
    let name = &volume.name;
    let cgroup = format!("/sys/fs/cgroup{}", node.unit(name).cgroup);
    assert!(the_mount_at(&volume.target).kind.starts_with("fuse"));
    assert_eq!(
        [read(format!("{cgroup}/memory.max")), read(format!("{cgroup}/cpu.max"))],
        ["268435456", "150000 100000"]
    );
    assert!(fs::read(volume.path("given")).unwrap() == noise(300_000));
    if is_writable {
        fs::write(volume.path("written"), noise(1_000_001)).unwrap();
        wait_until("the upload", || {
            fs::read(format!("{store}/written")).is_ok_and(|stored| stored == noise(1_000_001))
        });
    }

    let container = Container::of(&volume.target);
    let holds_connection = |pid: &u32| has_connection(*pid);
    signal(members(&cgroup).into_iter().find(holds_connection).unwrap(), Signal::KILL);
    assert_eq!(node.wait_ready(name, 2).last_ending.unwrap().signal, Some(9));
    assert!(fs::read(container.path("/data/given")).unwrap() == noise(300_000));
    drop(container);
    node.stop_cleanly(name);
    node.assert_empty();
    volume.assert_bare();
    let _ = fs::remove_file(format!("{store}/written"));
}

const LIMITS: &str = "--memory 256Mi --cpu 1.5";

fn give(store: &str) {
    fs::write(format!("{store}/given"), noise(300_000)).unwrap();
}

fn s3fs(s3: &S3, volume: &Volume, key: &str, flags: &str) -> String {
    let options = format!("{LIMITS} --env AWSACCESSKEYID={} --env AWSSECRETACCESSKEY={key}", S3::KEY_ID);
    format!("{} -- s3fs bucket {} {} {flags}", volume.mount_words(&options), volume.target, s3.s3fs_flags())
}

#[test]
fn rclone_mounts_a_bucket() {
    let node = Node::new();
    let (s3, volume) = (S3::start(), node.volume("rclone"));
    give(&s3.bucket);
    let options = format!("{LIMITS} {}", s3.rclone_options());
    node.cli(&format!("{} -- rclone mount store:bucket {}", volume.mount_words(&options), volume.target))
        .succeeds();
    live_a_life(&node, &volume, &s3.bucket, true);
}

#[test]
fn s3fs_mounts_a_bucket_in_the_foreground_and_forking() {
    let node = Node::new();
    let (s3, volume) = (S3::start(), node.volume("s3fs"));
    give(&s3.bucket);
    for flags in ["-f", ""] {
        node.cli(&s3fs(&s3, &volume, S3::KEY, flags)).succeeds();
        live_a_life(&node, &volume, &s3.bucket, true);
    }
}

/// s3fs mounts first, then finds that the server refuses it, and unmounts.
#[test]
fn s3fs_with_a_wrong_key_fails_to_start() {
    let node = Node::new();
    let (s3, volume) = (S3::start(), node.volume("s3fs"));
    assert_contains(
        node.cli(&s3fs(&s3, &volume, "wrong", "-f")).fails(Code::Internal),
        "result of checking service",
    );
    node.cli(&s3fs(&s3, &volume, "wrong", "")).fails(Code::Internal);
    node.assert_nothing_runs();
}

#[test]
fn sshfs_mounts_from_sshd() {
    let node = Node::new();
    let (volume, sshd) = (node.volume("sshfs"), Sshd::start());
    give(&volume.store);
    let (host, port) = sshd.address.split_once(':').unwrap();
    let flags = format!(
        "-p {port} -o IdentityFile=/var/scratch/key,StrictHostKeyChecking=no,UserKnownHostsFile=/dev/null"
    );
    node.cli(&format!(
        "{} -- sshfs root@{host}:{} {} {flags}",
        volume.mount_words(LIMITS),
        volume.store,
        volume.target
    ))
    .succeeds();
    live_a_life(&node, &volume, &volume.store, true);
}

#[test]
fn squashfuse_mounts_an_image() {
    let node = Node::new();
    let volume = node.volume("squashfuse");
    give(&volume.store);
    sh(&format!("mksquashfs {} /var/scratch/image -quiet -no-progress", volume.store));
    node.cli(&format!("{} -- squashfuse /var/scratch/image {}", volume.mount_words(LIMITS), volume.target))
        .succeeds();
    live_a_life(&node, &volume, &volume.store, false);
}

/// With `auto_unmount`, libfuse mounts through `fusermount`.
#[test]
fn bindfs_mounts_a_folder_with_and_without_auto_unmount() {
    let node = Node::new();
    let volume = node.volume("bindfs");
    give(&volume.store);
    for flags in ["", "-o auto_unmount"] {
        node.cli(&format!(
            "{} -- bindfs {flags} {} {}",
            volume.mount_words(LIMITS),
            volume.store,
            volume.target
        ))
        .succeeds();
        live_a_life(&node, &volume, &volume.store, true);
    }
}

#[test]
fn a_busy_real_daemon_stays_within_its_quota() {
    let node = Node::new();
    let volume = node.volume("bindfs");
    node.cli(&format!("{} -- bindfs {} {}", volume.mount_words("--cpu 100m"), volume.store, volume.target))
        .succeeds();
    let stat = format!("{}/cpu.stat", cgroup_of(node.pid("bindfs")));
    let (used, began) = (number(&stat, "usage_usec "), Instant::now());
    while number(&stat, "nr_throttled ") < 40 {
        assert!(began.elapsed() < PATIENCE, "it is never throttled");
        (0..10).for_each(|_| fs::write(volume.path("file"), "x").unwrap());
    }
    let share = Duration::from_micros(number(&stat, "usage_usec ") - used).div_duration_f64(began.elapsed());
    assert!(share < 0.115, "{share}");
}

/// At unmount rclone exits 0 with uploads still queued, so only a flush command saves them.
#[test]
fn rclones_queued_uploads_reach_a_slow_server_before_the_stop_returns() {
    let node = Node::new();
    let (mut s3, volume) = (S3::start(), node.volume("rclone"));
    s3.slow_down(300_000);
    let rc = "/var/scratch/rc.sock";
    let idle = format!(
        "rclone rc --config= --unix-socket {rc} vfs/stats | tr -d ' \\t\\n' | grep -q 'uploadsInProgress.:0,.uploadsQueued.:0'"
    );
    fs::write("/var/scratch/flush", format!("until {idle}; do sleep 1; done")).unwrap();
    let rclone = format!(
        "rclone mount store:bucket {} --vfs-cache-mode writes --cache-dir /var/scratch/cache --rc --rc-no-auth --rc-addr unix://{rc}",
        volume.target
    );
    let mut command =
        node.command(&volume.mount_words(&format!("--grace 80s {} --flush", s3.rclone_options())));
    Ran::of(command.args(["sh /var/scratch/flush", "--"]).args(rclone.split(' '))).succeeds();

    let sizes = [1_000_000, 1_000_001, 1_000_002];
    sizes.iter().for_each(|size| fs::write(volume.path(&size.to_string()), noise(*size)).unwrap());
    let is_stored =
        |size: &usize| fs::read(format!("{}/{size}", s3.bucket)).is_ok_and(|stored| stored == noise(*size));
    assert!(!sizes.iter().any(is_stored));
    node.stop_cleanly("rclone");
    assert!(sizes.iter().all(is_stored));
}
