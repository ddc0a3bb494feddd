//! What cannot be kept fails, and says so.

use super::*;

#[test]
fn a_file_that_was_open_for_writing_fails_its_write_its_fsync_and_its_close() {
    let node = Node::new();
    let volume = mount_bindfs(&node, KEEP, "");
    let path = volume.path("log");
    let mut writer =
        Caller::after(&[&format!("put {path} old"), &format!("open-to-write {path}"), "write new"]);
    let (mut reader, container) = (reader(&volume), Container::with(&[format!("{path}:/log")]));
    assert_eq!(counts(&node.crash("a")), (1, 0));
    assert_eq!(["fsync", "write more", "close"].map(|call| writer.call(call)), ["EIO"; 3]);
    assert_eq!(["read", "close"].map(|call| reader.call(call)), ["ok a", "ok"]);
    assert_eq!(container.read("/log"), "new");
}

/// /proc no longer shows a file whose close has begun. Unlike bindfs, sshfs is asked at a close.
#[test]
fn a_close_that_was_under_way_fails_for_a_writer_and_succeeds_for_a_reader() {
    let node = Node::new();
    let (volume, sshd) = (node.volume("a"), Sshd::start());
    node.cli(&format!(
        "{} -- {}",
        volume.mount_words(KEEP),
        sshfs(&sshd, Sshd::KEY, &volume.store, &volume.target)
    ))
    .succeeds();
    let path = volume.path("log");
    let writer = Caller::after(&[&format!("put {path} old"), &format!("open-to-write {path}"), "write new"]);
    let (mut closers, _bystander) = ([writer, reader(&volume)], Caller::after(&[&format!("open {path}")]));
    let daemon = daemon_pid(&node);
    signal(daemon, Signal::STOP);
    wait_until("the daemon to stop", || sh(&format!("ps -L -o state= -p {daemon} | sort -u")) == "T\n");
    closers.iter_mut().for_each(|closer| closer.begin_to_wait("close"));
    signal(daemon, Signal::KILL);
    assert_eq!(closers.each_mut().map(Caller::result), ["EIO", "ok"]);
}

#[test]
fn a_file_that_has_changed_or_gone_is_stale_and_a_renamed_one_is_not() {
    let node = Node::new();
    let volume = mount_bindfs(&node, KEEP, "");
    fs::create_dir(volume.path("folder")).unwrap();
    let names = ["longer", "newer", "removed", "unlinked", "later", "folder/moved"];
    let mut callers = names.map(|name| {
        fs::write(format!("{}/{name}", volume.store), "old").unwrap();
        Caller::after(&[&format!("open {}", volume.path(name)), "read"])
    });
    sh(&format!("cd {}; rm unlinked; mv folder/moved folder/renamed; mv folder other", volume.target));
    pause(&node, &volume);
    sh(&format!(
        "cd {}; printf longer > longer; printf new > newer; rm removed; printf old > unlinked",
        volume.store
    ));
    assert_eq!(files(&resume(&node, &volume)), (2, 4));
    assert_eq!(
        callers.each_mut().map(|caller| caller.call("read")),
        ["ESTALE", "ESTALE", "ESTALE", "ESTALE", "ok old", "ok old"]
    );
    fs::write(volume.path("later"), "new").unwrap();
    assert_eq!(callers[4].call("read"), "ESTALE");
    assert_eq!(files(&node.crash("a")), (1, 0));
    assert_eq!(callers.each_mut().map(|caller| caller.call("close")), ["ok"; 6]);
}

#[test]
fn the_holder_of_a_lock_does_not_go_on() {
    let node = Node::new();
    // On a writable volume, a lock may guard any file.
    for (flags, lock, holders_result, bystanders_result) in [
        ("", "flock", "EIO", "ENOTCONN"),
        ("-r", "lockf", "EIO", "ok b"),
        ("--multithreaded --enable-lock-forwarding", "flock", "ENOTCONN", "ENOTCONN"),
    ] {
        let volume = mount_bindfs(&node, KEEP, flags);
        fs::write(format!("{}/other", volume.store), "b").unwrap();
        let (mut holder, mut bystander) =
            (reader(&volume), Caller::after(&[&format!("open {}", volume.path("other"))]));
        assert_eq!(holder.call(lock), "ok");
        let problem = node.crash("a").last_pause.unwrap().problem;
        assert_eq!(reader(&volume).call("flock"), "ok");
        assert_eq!(
            [holder.call("read"), bystander.call("read")],
            [holders_result, bystanders_result],
            "{flags}"
        );
        assert_eq!(problem.contains("lock"), flags != "-r", "{problem}");
        node.stop_cleanly("a");
    }
}

/// /proc/locks may skip a lock when another one is released. Here it skips them all.
#[test]
fn a_lock_is_found_though_the_kernels_list_lacks_it() {
    let node = Node::new();
    let volume = mount_bindfs(&node, KEEP, "");
    let mut holder = reader(&volume);
    assert_eq!(holder.call("flock"), "ok");
    sh("mount --bind /dev/null /proc/locks");
    let problem = node.crash("a").last_pause.unwrap().problem;
    sh("umount /proc/locks");
    assert_contains(problem, &format!("pid {} (caller) had a lock", holder.pid()));
}

#[test]
fn a_lock_that_is_taken_on_an_old_file_after_the_crash_breaks_that_file() {
    let node = Node::new();
    let volume = mount_bindfs(&node, KEEP, "");
    let mut old = reader(&volume);
    node.crash("a");
    let mut new = reader(&volume);
    assert_eq!([old.call("read"), new.call("flock"), old.call("flock")], ["ok a", "ok", "ok"]);
    super::waiting::assert_dead_mounts_error(&old.call("read"));
    let unit = node.wait("a", "to say so", |unit| files(unit) == (0, 1));
    assert_contains(unit.last_pause.unwrap().problem, &format!("pid {} (caller) had a lock", old.pid()));
}

#[test]
fn a_change_that_the_daemon_had_read_is_not_made_twice_and_a_read_is_made_again() {
    let node = Node::new();
    let volume = node.mount("a", KEEP, "--clone-fd");
    let file = format!("{}/swallowed", volume.store);
    fs::write(&file, "first").unwrap();
    let mut remover = Caller::after(&[]);
    remover.begin(&format!("remove {}", volume.path("swallowed")));
    wait_until("the removal", || !exists(&file));
    fs::write(&file, "second").unwrap();
    node.crash("a");
    // Linux 6.1 cannot resend a request.
    assert_eq!(remover.result(), if is_old_kernel() { "ECONNABORTED" } else { "EIO" });
    assert_eq!(read(&file), "second");

    let mut reader = Caller::after(&[&format!("open {}", volume.path("swallowed"))]);
    let once = format!("{}/swallow-read", volume.store);
    fs::write(&once, "").unwrap();
    reader.begin("read");
    wait_until("the read", || !exists(&once));
    node.crash("a");
    assert_eq!(reader.result(), if is_old_kernel() { "ECONNABORTED" } else { "ok second" });
    assert_eq!(reader.call("read"), "ok second");
}

#[test]
fn a_listing_of_a_folder_that_has_changed_fails_and_misses_nothing() {
    let node = Node::new();
    let volume = mount_bindfs(&node, KEEP, "");
    sh(&format!(
        "cd {}; mkdir same changed; for n in $(seq 100); do : > same/$n; : > changed/$n; done",
        volume.store
    ));
    let [mut same, mut changed] =
        ["same", "changed"].map(|name| Caller::after(&[&format!("open {}", volume.path(name))]));
    let mut listed = vec![same.call("list")];
    for name in changed.call("list").split(' ').skip(1).filter(|name| !name.starts_with('.')) {
        fs::remove_file(volume.path(&format!("changed/{name}"))).unwrap();
    }
    fs::metadata(volume.path("changed")).unwrap();
    node.crash("a");
    assert_eq!(changed.call("list"), "ESTALE");
    listed.extend(std::iter::repeat_with(|| same.call("list")).take(100).take_while(|batch| batch != "ok"));
    let mut numbers: Vec<u32> = listed.join(" ").split(' ').filter_map(|name| name.parse().ok()).collect();
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(1..=100));
}
