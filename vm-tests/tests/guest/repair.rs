//! After a crash the new mount is swapped into running containers, and the bare directory takes no write.

use crate::rig::*;
use std::io::{ErrorKind, Read};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

fn with_subdirectory(node: &Node, name: &str, flags: &str) -> Volume {
    let volume = node.mount(name, "", flags);
    sh(&format!("cd {}; mkdir -p sub/deep nested; echo inner > sub/deep/file", volume.store));
    volume
}

#[test]
fn every_kind_of_consumer_is_repaired_with_its_flags_and_subpath() {
    let node = Node::new();
    let volume = with_subdirectory(&node, "a", "");
    // kubelet binds a subPath on the host, and the container binds that.
    sh(&format!("mkdir {0}/subpath; mount --bind {1}/sub/deep {0}/subpath", Node::SCRATCH, volume.target));
    let target = &volume.target;
    let cases = [
        (format!("{target}:/data"), "/data/name", "a"),
        (format!("{target}:/data:ro,nosuid,noexec"), "/data/name", "a"),
        (format!("{target}:/data:slave"), "/data/name", "a"),
        (format!("{target}/name:/data"), "/data", "a"),
        (format!("{}/subpath:/data", Node::SCRATCH), "/data/file", "inner"),
        (format!("{}:/data", Node::ROOT), "/data/a/name", "a"),
        (format!("{}:/data:slave", Node::ROOT), "/data/a/name", "a"),
    ];
    let containers = cases.each_ref().map(|(volume, ..)| Container::with(std::slice::from_ref(volume)));
    let shape = |container: &Container| -> Vec<_> {
        let mut mounts: Vec<_> = container
            .mounts()
            .into_iter()
            .map(|mount| {
                (mount.point, mount.options, mount.tags.contains("master"), mount.tags.contains("shared"))
            })
            .collect();
        mounts.sort();
        mounts
    };
    let shapes = containers.each_ref().map(shape);
    let mut open_file = fs::File::open(containers[0].path("/data/name")).unwrap();

    let unit = node.crash("a");
    for ((container, (volume, path, contents)), before) in containers.iter().zip(&cases).zip(shapes) {
        assert_eq!(container.read(path), *contents, "{volume}");
        assert_eq!(shape(container), before, "{volume}");
    }
    assert_eq!(read(format!("{}/subpath/file", Node::SCRATCH)), "inner");
    assert_eq!(
        fs::write(containers[1].path("/data/new"), "").unwrap_err().kind(),
        ErrorKind::ReadOnlyFilesystem
    );
    assert_eq!(open_file.read(&mut [0]).unwrap_err().kind(), ErrorKind::NotConnected);
    // The host counts as one consumer. The last container was repaired by propagation alone.
    assert_eq!(counts(&unit), (7, 0));
    assert_contains(
        node.cli("status a").succeeds(),
        "7 repaired, 0 not; files that were open at the crash stay broken",
    );
    assert_eq!(Container::of(&volume.target).read("/data/name"), "a");
}

#[test]
fn a_consumer_can_open_files_within_a_second_of_the_new_mount() {
    let node = Node::new();
    let volume = node.mount("a", "", "");
    let container = Container::of(&volume.target);
    signal(node.pid("a"), Signal::KILL);
    wait_until("the crash", || is_dead(&container.path("/data")));
    wait_until("the new mount", || fs::read(volume.path("name")).is_ok());
    let mounted = Instant::now();
    wait_until("the repair", || fs::read(container.path("/data/name")).is_ok());
    assert!(mounted.elapsed() < Duration::from_secs(1));
}

#[test]
fn fifty_crashes_leave_the_mount_tables_as_they_were_and_no_write_on_the_bare_directory() {
    let node = Node::new();
    let volume = node.mount("a", "", "");
    let steady =
        [":/data", ":/data:slave"].map(|rest| Container::with(&[format!("{}{rest}", volume.target)]));
    let sizes = || (mounts().len(), steady.each_ref().map(|container| container.mounts().len()));
    let (before, done) = (sizes(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let attempts = std::iter::repeat_with(|| fs::write(volume.path("file"), "x"))
                .take_while(|_| !done.load(SeqCst));
            attempts
                .filter(|result| {
                    result.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
                })
                .count()
        });
        let rounds = scope.spawn(|| {
            for _ in 0..50 {
                let restarted = Container::of(&volume.target);
                assert_eq!(counts(&node.crash("a")), (3, 0));
                assert!(
                    steady.iter().chain([&restarted]).all(|container| container.read("/data/name") == "a")
                );
            }
        });
        let outcome = rounds.join();
        done.store(true, SeqCst);
        outcome.unwrap();
        assert!(writer.join().unwrap() > 0, "the writer never met the bare directory");
    });
    assert_eq!(sizes(), before);
    drop(steady);
    node.stop_cleanly("a");
    volume.assert_bare();
}

#[test]
fn nested_volumes_are_kept_even_after_the_kernel_has_dropped_them() {
    let node = Node::new();
    let volume = with_subdirectory(&node, "a", "--fail-while GATE");
    let other = node.mount("other", "", "");
    sh("mkdir -p /var/scratch/config/inner; echo kept > /var/scratch/config/file");
    let container = Container::with(&[
        format!("{}:/data", volume.target),
        "/var/scratch/config:/data/nested:ro".to_owned(),
        format!("{}:/data/nested/inner", other.target),
        format!("{}:/data/sub/deep", volume.target),
    ]);
    let check = || {
        assert_eq!(
            ["/data/nested/file", "/data/nested/inner/name", "/data/sub/deep/name"]
                .map(|path| container.read(path)),
            ["kept", "other", "a"]
        );
        assert!(container.mount_at("/data/nested").options.starts_with("ro"));
        assert_eq!(container.mounts().len(), 5);
    };
    assert_eq!(counts(&node.crash("a")), (1, 0));
    check();

    volume.open_gate();
    volume.tell("exit=1");
    node.wait("a", "a failed restart", |unit| unit.run >= 3);
    fs::read(container.path("/data/nested/file")).unwrap_err();
    assert!(container.mounts().iter().all(|mount| mount.point != "/data/nested"), "the kernel kept it");
    volume.close_gate();
    assert_eq!(counts(&node.wait_ready("a", 3)), (1, 0));
    check();
    assert_eq!(
        mounts()
            .iter()
            .filter(|mount| mount.point.starts_with(Node::ROOT) || mount.point.contains("/pins/"))
            .count(),
        2
    );
}

#[test]
fn a_consumer_whose_nested_volume_is_out_of_reach_is_left_and_counted() {
    let node = Node::new();
    let volume = with_subdirectory(&node, "a", "");
    let container = Container::with(&[format!("{}:/data", volume.target), "tmpfs:/data/nested".to_owned()]);
    let (before, unit) = (container.mounts(), node.crash("a"));
    assert_eq!((counts(&unit), container.mounts()), ((0, 1), before));
    assert_contains(
        unit.last_repair.unwrap().message,
        &format!("pid {} (container) at \"/data\"", container.pid()),
    );
    node.stop_cleanly("a");
    node.assert_empty();
}

#[test]
fn repair_never_follows_a_tenants_symlink() {
    let node = Node::new();
    let volume = with_subdirectory(&node, "a", "");
    fs::create_dir("/var/scratch/config").unwrap();
    let subpath = Container::of(&volume.path("sub/deep"));
    let nesting =
        Container::with(&[format!("{}:/data", volume.target), "/var/scratch/config:/data/nested".to_owned()]);
    fs::create_dir("/var/scratch/deep").unwrap();
    sh(&format!("cd {}; rm -r sub nested; ln -s /var/scratch sub; ln -s /etc nested", volume.store));
    let (before, host_before) = ([subpath.mounts(), nesting.mounts()], mounts().len());

    let unit = node.crash("a");
    assert_eq!(counts(&unit), (0, 2));
    assert_contains(unit.last_repair.unwrap().message, "symbolic link");
    assert_eq!([subpath.mounts(), nesting.mounts()], before);
    assert_eq!(mounts().len(), host_before + 1, "only the pin is added");

    // The pin lets the next restart try again.
    sh(&format!("cd {}; rm sub nested; mkdir -p sub/deep nested; echo back > sub/deep/file", volume.store));
    assert_eq!(counts(&node.crash("a")), (2, 0));
    assert_eq!((subpath.read("/data/file").as_str(), mounts().len()), ("back", host_before));
}

#[test]
fn repair_never_touches_another_volume_that_could_have_the_dead_mounts_number() {
    let node = Node::new();
    for (order, is_pinned) in [("exit=1", true), ("unmount-and-exit=1", false)] {
        let volume = node.mount_gated("a");
        let dead = the_mount_at(&volume.target).device;
        volume.tell(order);
        wait_until("the bare moment", || node.unit("a").run == 2 && mounts_at(&volume.target).is_empty());

        // Only a pin keeps the dead mount's device number from being reused now.
        let other = node.mount("other", "", "");
        let container = Container::of(&other.target);
        assert!(!is_pinned || the_mount_at(&other.target).device != dead);
        let before = container.mounts();
        volume.open_gate();
        assert_eq!(counts(&node.wait_ready("a", 2)), (0, 0));
        assert_eq!((container.mounts(), container.read("/data/name").as_str()), (before, "other"));
        drop(container);
        ["a", "other"].iter().for_each(|name| node.stop_cleanly(name));
    }
}

#[test]
fn without_a_pin_consumers_are_counted_and_not_repaired() {
    let node = Node::new();
    let volume = node.mount("a", "", "");
    let container = Container::of(&volume.target);
    volume.tell("unmount-and-exit=1");
    assert_eq!(counts(&node.wait_ready("a", 2)), (0, 1));
    assert!(is_dead(&container.path("/data")));
    volume.assert_works();
}

#[test]
fn a_container_that_starts_on_the_bare_directory_cannot_write_and_is_repaired() {
    let node = Node::new();
    let volume = node.mount_gated("a");
    node.hold_in_restart(&volume);
    let [private, slave] =
        [":/data", ":/data:slave"].map(|rest| Container::with(&[format!("{}{rest}", volume.target)]));
    let unrelated = Container::of(Node::SCRATCH);
    assert_eq!(fs::write(private.path("/data/stray"), "").unwrap_err().kind(), ErrorKind::PermissionDenied);

    volume.open_gate();
    assert_eq!(counts(&node.wait_ready("a", 2)), (1, 0));
    assert_eq!(
        [private.read("/data/name"), slave.read("/data/name"), unrelated.read("/data/a/name")],
        ["a"; 3]
    );
    // The slave now has the new mount on top of the bare directory. The next restart must repair that too.
    node.crash("a");
    assert_eq!([private.read("/data/name"), slave.read("/data/name")], ["a"; 2]);
    drop((private, slave));
    node.stop_cleanly("a");
    volume.assert_bare();
}

#[test]
fn a_live_mount_is_never_pinned() {
    let node = Node::with("--probe-interval 24h");
    let volume = node.mount("a", "", "");
    node.crash("a");
    let daemon = node.pid("a");
    rustix::mount::unmount(&volume.target, rustix::mount::UnmountFlags::empty()).unwrap();
    wait_until("the daemon to leave", || !is_alive(daemon));
    assert_eq!(node.cli("logs a --tail 1").succeeds(), "unmounted\n");
}

#[test]
fn a_kernel_that_cannot_mount_beneath_gets_the_fallback() {
    let node = Node::new();
    let volume = node.mount_gated("a");
    let container = Container::with(&[format!("{}:/data:ro", volume.target)]);
    node.hold_in_restart(&volume);
    // A repair's first move_mount is the call that asks to mount beneath.
    let _trace = trace(node.keeper_pid(), "-f -e trace=move_mount -e inject=move_mount:error=EINVAL:when=1");
    volume.open_gate();
    assert_eq!(counts(&node.wait_ready("a", 2)), (1, 0));
    assert_contains(read(TRACE), "0x200) = -1 EINVAL");
    assert_eq!(container.read("/data/name"), "a");
    assert!(container.mount_at("/data").options.starts_with("ro"));
}
