//! A cache folder may hold the only copy of a file.

use crate::rig::*;

const CACHES: &str = "/var/lib/mountwarden/caches";

/// Returns the cache folder that the daemon was told of, with a file in it.
fn mount(node: &Node, name: &str, options: &str) -> String {
    let told = "--expand -e FOLDER=$(MOUNTWARDEN_CACHE) -e MIB=$(MOUNTWARDEN_CACHE_SIZE_MIB)";
    node.mount(name, &format!("--cache --cache-size 1Gi {told} {options}"), "");
    assert_eq!(variable(node.pid(name), "MIB"), "1024");
    let folder = variable(node.pid(name), "FOLDER");
    if !exists(&format!("{folder}/file")) {
        fs::write(format!("{folder}/file"), noise(1 << 20)).unwrap();
    }
    folder
}

#[test]
fn a_cache_is_private_measured_and_removed_only_after_a_flush_or_if_disposable() {
    let node = Node::new();
    let cases = [
        ("flushed", "--flush true", false),
        ("disposable", "--cache-disposable", false),
        ("failed", "--flush false", true),
        ("unflushed", "", true),
    ];
    let folders = cases.map(|(name, options, _)| mount(&node, name, options));
    assert_eq!(names(CACHES).len(), 4);
    assert_eq!(sh(&format!("stat -c %a {}", folders[0])), "700\n");
    assert_eq!(node.cli("stats flushed -o json").json()["cache_bytes"], 1 << 20);
    node.cli("cache prune flushed").fails(Code::FailedPrecondition);
    for ((name, _, is_kept), folder) in cases.iter().zip(&folders) {
        node.stop(name);
        assert_eq!(exists(&format!("{folder}/file")), *is_kept, "{name}");
    }

    let listed = node.cli("cache list -o json").json();
    let expected = serde_json::json!({ "name": "failed", "owner": "root", "path": folders[2], "used_bytes": 1 << 20, "left_over": true });
    assert_eq!((listed.as_array().unwrap().len(), &listed[0]), (2, &expected));
    for name in ["failed", "unflushed", "unflushed"] {
        node.cli(&format!("cache prune {name}")).succeeds();
    }
    assert_eq!(names(CACHES), [""; 0]);
}

#[test]
fn the_same_unit_gets_its_cache_back_after_a_crash_and_a_reboot() {
    let mut node = Node::new();
    let folder = mount(&node, "a", "--flush true");
    fs::write(format!("{folder}/file"), "the only copy").unwrap();
    node.crash("a");
    assert_eq!(variable(node.pid("a"), "FOLDER"), folder);
    node.reboot();
    assert_eq!(read(format!("{}/file", mount(&node, "a", "--flush true"))), "the only copy");
}

#[test]
fn deleting_a_cache_stops_at_mounts_and_symlinks() {
    let node = Node::new();
    let (folder, other) = (mount(&node, "a", "--cache-disposable"), node.mount("other", "", ""));
    sh(&format!("cd {folder}; ln -s {0} link; mkdir mounted; mount --bind {0} mounted", other.target));
    assert!(node.cli("stats a -o json").json()["cache_bytes"].as_u64().unwrap() <= (1 << 20) + 4096);
    node.stop_cleanly("a");
    wait_until("the deletion to give up", || read(Node::LOG).contains("cannot delete"));
    assert_eq!(names(&other.store), ["name"]);
}

#[test]
fn with_the_disk_full_a_stop_still_works_and_frees_it() {
    let mut node = Node::stopped("");
    sh(
        "modprobe loop; truncate -s 16M /var/scratch/disk; mke2fs -qt ext4 /var/scratch/disk; mkdir /var/lib/mountwarden; mount -o loop /var/scratch/disk /var/lib/mountwarden",
    );
    node.serve();
    let folder = mount(&node, "a", "--flush true");
    fs::write(format!("{folder}/filler"), vec![1; 20 << 20]).unwrap_err();
    node.stop_cleanly("a");
    wait_until("the cache to go", || names(CACHES).is_empty());
}

#[test]
fn a_cache_is_kept_if_a_container_could_still_write_after_the_flush() {
    let node = Node::new();
    let folder = mount(&node, "a", "--flush true");
    let container = Container::of(&node.directory("a"));
    let stop = node.begin("stop a");
    let record = format!("{0}/units/{1}", Node::STATE, names(&format!("{}/units", Node::STATE))[0]);
    wait_until("the wait for the daemon", || read(&record).contains(r#""phase":"Leaving""#));
    drop(container);
    assert_contains(stop.finish().succeeds(), "could write after the flush");
    assert!(exists(&format!("{folder}/file")));
}

#[test]
fn a_failed_start_leaves_its_cache_only_if_that_has_a_file() {
    let node = Node::new();
    for (name, kept) in [("folders", ""), ("file", "touch a/b/empty;")] {
        let words = node.volume(name).mount_words("--cache --expand");
        node.script(&words, &format!("cd $(MOUNTWARDEN_CACHE); mkdir -p a/b; {kept} exit 1"))
            .fails(Code::Internal);
    }
    let listed = node.cli("cache list -o json").json();
    assert_eq!((listed.as_array().unwrap().len(), &listed[0]["name"]), (1, &json!("file")));
}
