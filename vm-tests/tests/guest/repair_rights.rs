//! A repair never gives a consumer more access than it had, and counts only the consumers that it reached.

use crate::rig::*;

const OWN: &str = "/var/scratch/own";

#[test]
fn a_consumer_in_a_user_namespace_cannot_clear_a_flag_after_a_repair_either() {
    let node = Node::new();
    let (volume, bind) = (node.mount("a", "", ""), node.directory("bind"));
    node.cli(&format!("bind a --target {bind} --read-only")).succeeds();
    let consumer =
        Container::after("--user --map-root-user", &format!("mkdir {OWN}; mount --bind {bind} {OWN}"));
    let as_its_root = |script: &str| {
        Ran::of(Command::new("nsenter").args([
            "-U",
            "-m",
            "-t",
            &consumer.pid().to_string(),
            "sh",
            "-c",
            script,
        ]))
    };
    let mut sizes = Vec::new();
    for _ in 0..3 {
        for point in [OWN, &bind] {
            assert_eq!(consumer.read(&format!("{point}/name")), "a");
            as_its_root(&format!("mount -o remount,bind,ro,nosuid,nodev {point}")).succeeds();
            for flags in ["rw,nosuid,nodev", "ro,suid,nodev", "ro,nosuid,dev"] {
                assert_contains(
                    as_its_root(&format!("mount -o remount,bind,{flags} {point}")).stderr,
                    "permission denied",
                );
            }
            assert_contains(as_its_root(&format!("echo > {point}/written")).stderr, "Read-only");
        }
        assert_eq!(counts(&node.crash("a")), (2, 0));
        sizes.push(consumer.mounts().len());
    }
    assert_eq!((names(&volume.store), sizes[0]), (vec!["name".to_owned()], sizes[2]));
    drop(consumer);
    node.stop_cleanly("a");
    node.assert_empty();
}

#[test]
fn a_mount_that_hides_files_from_a_user_namespace_stays_on_them() {
    let node = Node::new();
    let volume = node.mount("a", "", "");
    sh(&format!("mkdir {0}/private /var/scratch/blank {OWN}; echo hidden > {0}/private/file", volume.store));
    let script = format!(
        "mount --bind {0} {OWN}; umount {0}; mount --bind /var/scratch/blank {OWN}/private; exec unshare -Urm sh -c 'echo ready; read line'",
        volume.target
    );
    let consumer = Container::after("", &script);
    assert_eq!(counts(&node.crash("a")), (1, 0));
    let script = format!(
        "cat {OWN}/name; umount {OWN}/private; mount --bind {OWN} /mnt; cat {OWN}/private/file /mnt/private/file"
    );
    let ran = Ran::of(Command::new("nsenter").args([
        "-U",
        "-m",
        "-t",
        &consumer.pid().to_string(),
        "sh",
        "-c",
        &script,
    ]));
    assert_eq!(ran.stdout, "a");
}

#[test]
fn a_consumer_with_an_id_map_is_left_and_counted() {
    let node = Node::new();
    let volume = node.mount_gated("a");
    let owner = Container::after("--user --map-user 1000 --map-group 1000", "true");
    node.hold_in_restart(&volume);
    // open_tree, mount_setattr with MOUNT_ATTR_IDMAP, and move_mount. This guest's `mount` lacks the option.
    let perl = r#"open(my $users, "<", shift) or die; my ($source, $point, $none) = (@ARGV, "");
        my $tree = syscall(428, -100, $source, 1); my $attributes = pack("Q4", 0x100000, 0, 0, fileno($users));
        syscall(442, $tree, $none, 0x1000, $attributes, 32) == 0 && syscall(429, $tree, $none, -100, $point, 4) == 0 or die $!"#;
    let consumer = Container::after(
        "",
        &format!("mkdir {OWN}; perl -e '{perl}' /proc/{}/ns/user {} {OWN}", owner.pid(), volume.target),
    );
    drop(owner);
    let before = consumer.mount_at(OWN);
    assert_contains(&before.options, "idmapped");
    volume.open_gate();
    let unit = node.wait_ready("a", 2);
    assert_eq!((counts(&unit), consumer.mount_at(OWN)), ((0, 1), before));
    assert_contains(unit.last_repair.unwrap().message, "ID map");
}

#[test]
fn what_is_mounted_in_one_repaired_bind_shows_in_no_other() {
    let node = Node::new();
    let [one, other] = ["one", "other"].map(|name| node.directory(name));
    let volume = node.mount("a", &format!("--bind {one} --bind {other}"), "");
    fs::create_dir(format!("{}/inner", volume.store)).unwrap();
    node.crash("a");
    mount_tmpfs(&format!("{one}/inner"), c"");
    assert_eq!([format!("{other}/inner"), volume.path("inner")].map(|point| mounts_at(&point).len()), [0, 0]);
    node.stop_cleanly("a");
}

/// A stand-in for the file server of gVisor or Kata, which serves its sandbox from a descriptor.
#[test]
fn a_consumer_that_uses_the_volume_through_a_descriptor_is_not_counted_as_repaired() {
    let node = Node::new();
    let volume = node.mount("a", "", "");
    let (sandbox, _plain) =
        (Container::after("", &format!("exec 7< {}", volume.target)), Container::of(&volume.target));
    for _ in 0..2 {
        let unit = node.crash("a");
        assert!(is_dead(&format!("/proc/{}/fd/7", sandbox.pid())));
        assert_eq!(counts(&unit), (1, 1));
        assert_contains(
            unit.last_repair.unwrap().message,
            &format!("pid {} (sh): it keeps the dead mount open", sandbox.pid()),
        );
    }
}

#[test]
fn a_flag_that_was_set_after_the_crash_is_kept() {
    let node = Node::new();
    let volume = node.mount_gated("a");
    let consumer = Container::after(
        "--propagation slave",
        &format!("mkdir {OWN}; mount --bind {} {OWN}", volume.target),
    );
    node.hold_in_restart(&volume);
    // Remount read-only with the raw system call, because `mount` would not try on a dead mount.
    let perl = format!(r#"my $point = "{OWN}"; syscall(165, 0, $point, 0, 0x1027, 0) == 0 or die $!"#);
    sh(&format!("nsenter -m -t {} perl -e '{perl}'", consumer.pid()));
    volume.open_gate();
    node.wait_ready("a", 2);
    assert_eq!(
        (consumer.read(&format!("{OWN}/name")).as_str(), &consumer.mount_at(OWN).options[..3]),
        ("a", "ro,")
    );
}
