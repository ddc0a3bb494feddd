//! A caller gains no access through the stand-in, and the stand-in has limits.

use super::*;

#[test]
fn the_stand_in_acts_as_the_caller_and_follows_no_symbolic_link() {
    let node = Node::new();
    let volume = mount_bindfs(&node, KEEP, "");
    sh(&format!(
        "cd {}; chmod 777 .; mkdir -p closed/current; for name in secret group swapped linked closed/inner; do printf mine > $name; done
         printf root > ../secret; touch -r linked ../secret; chmod 600 secret ../secret; chown :77 group; chmod 640 group",
        volume.store
    ));
    let open = |name| Caller::through(AS_USER, &[&format!("open {}", volume.path(name))]);
    let mut holders = ["group", "closed/inner", "swapped", "linked"].map(open);
    let mut inside = Caller::through(AS_USER, &[&format!("cd {}", volume.target)]);
    let mut displaced = Caller::through(AS_USER, &[&format!("cd {}", volume.path("closed/current"))]);
    pause(&node, &volume);
    sh(&format!("cd {}/closed; mv current old; mkdir current; echo new > current/file", volume.store));
    sh(&format!(
        "cd {}; chmod 700 closed; printf root > new; touch -r swapped new; chmod 600 new; mv new swapped; ln -sf ../secret linked",
        volume.store
    ));
    resume(&node, &volume);
    assert_eq!(displaced.call("cat file"), "EACCES");
    assert_eq!(
        holders.each_mut().map(|holder| holder.call("read")),
        ["ok mine", "ok mine", "EACCES", "ESTALE"]
    );
    assert_eq!(
        ["cat group", "cat secret", "cat closed/inner", "put new text"].map(|call| inside.call(call)),
        ["ok mine", "EACCES", "EACCES", "ESTALE"]
    );
}

#[test]
fn a_folder_that_a_nested_mount_hid_stays_hidden_from_an_old_working_directory() {
    let node = Node::new();
    let volume = mount_bindfs(&node, KEEP, "");
    let mask = node.directory("mask");
    sh(&format!("cd {}; mkdir masked; echo secret > masked/file; echo mask > {mask}/file", volume.store));
    let (container, prefix) = container(&volume, &format!("mount --bind {mask} /mnt/masked;"));
    let mut inside = Caller::through(&prefix, &["cd /mnt"]);
    assert_eq!(inside.call("cat masked/file"), "ok mask");
    assert_eq!(counts(&node.crash("a")), (1, 0));
    assert_eq!(["cat name", "cat masked/file"].map(|call| inside.call(call)), ["ok a", "ESTALE"]);
    assert_eq!(container.read("/mnt/masked/file"), "mask");
}

#[test]
fn the_stand_in_is_limited_and_paid_from_the_budget_and_no_daemon_inherits_a_connection() {
    let node = Node::new();
    let volume = mount_bindfs(&node, &format!("{KEEP} --memory 32Mi --cpu 1"), "");
    let requested = || node.cli("info -o json").json()["memory_requested_bytes"].as_u64().unwrap() >> 20;
    let reader = reader(&volume);
    node.crash("a");
    let cgroup = cgroup_of(stand_ins(&node)[0]);
    assert!(cgroup.starts_with(Node::SUBTREE));
    let limits = ["memory.max", "cpu.max", "pids.max"].map(|file| read(format!("{cgroup}/{file}")));
    assert_eq!((limits, requested()), (["67108864", "100000 100000", "64"].map(String::from), 36));
    node.cli("run other -- sleep 1000").succeeds();
    assert!(!has_connection(node.pid("other")));
    node.stop_cleanly("other");
    drop(reader);
    wait_until("the budget to be given back", || requested() == 32);
    assert_nothing_is_left_of_pauses(&node, &volume);
}
