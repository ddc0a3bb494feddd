//! Cache folders, which may hold the only copy of a file.

use crate::rig::*;

const CACHES: &str = "/var/lib/mountwarden/caches";

/// Mounts a unit, and returns the cache folder that its daemon was given, with a file in it.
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
    let since = listed[0]["since"].as_str().unwrap();
    let expected = serde_json::json!({ "since": since, "name": "failed", "owner": "root", "path": folders[2], "used_bytes": 1 << 20, "left_over": true, "set_aside_files": 0, "labels": {}, "problem": null });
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

#[test]
fn a_new_unit_takes_over_the_left_over_cache_that_has_its_id_or_a_former_name() {
    let mut node = Node::new();
    let write = |folder: &str, text: &str| fs::write(format!("{folder}/file"), text).unwrap();
    write(&mount(&node, "first", "--cache-id photos"), "the only copy");
    write(&mount(&node, "beside", "--cache-id photos"), "beside");
    assert_eq!(names(CACHES).len(), 2, "a cache that is in use was taken");
    write(&mount(&node, "unnamed", ""), "of no ID");
    node.stop("beside");
    node.cli("cache prune beside").succeeds();
    node.reboot();

    mount(&node, "stranger", "--cache-id videos --flush true");
    node.stop_cleanly("stranger");
    assert_eq!(read(format!("{}/file", mount(&node, "second", "--cache-id photos"))), "the only copy");
    let mut request = node.volume("heir").request("");
    let Some(v1::spec::Source::Program(program)) = &mut request.spec.as_mut().unwrap().source else {
        panic!()
    };
    program.cache = Some(v1::Cache { former_units: vec!["unnamed".into()], ..Default::default() });
    node.start(request).unwrap();
    let listed = node.cli("cache list -o json").json();
    let listed: Vec<_> = listed
        .as_array()
        .unwrap()
        .iter()
        .map(|cache| {
            format!(
                "{} {}: {}",
                cache["name"],
                cache["left_over"],
                read(format!("{}/file", cache["path"].as_str().unwrap()))
            )
        })
        .collect();
    assert_eq!(listed, [r#""heir" false: of no ID"#, r#""second" false: the only copy"#]);
}

#[test]
fn set_aside_files_keep_no_unit_from_a_left_over_cache() {
    let node = Node::new();
    let folder = mount(&node, "a", "--cache-id photos --flush true");
    sh(&format!("cd {folder}; mkdir set-aside; mv file set-aside"));
    fs::write(format!("{}/file", mount(&node, "b", "--cache-id photos")), "the only copy").unwrap();
    node.stop_cleanly("a");
    node.stop("b");

    assert_eq!(read(format!("{}/file", mount(&node, "a", "--cache-id photos"))), "the only copy");
    let listed = json!([{ "name": "b", "owner": "root", "path": "file", "size_bytes": 1 << 20 }]);
    assert_eq!(node.cli("set-aside list -o json").json(), listed);
}

#[test]
fn set_aside_files_outlast_a_flush_and_are_listed_exported_and_removed_only_on_request() {
    let node = Node::with("--probe-interval 200ms");
    let folder = mount(&node, "a", "--flush true");
    let long = "d".repeat(200);
    sh(&format!(
        "cd {folder}; mkdir -p set-aside/{long}; cp file 'set-aside/{long}/été 1'; echo two > set-aside/two
         ln -s /etc/passwd set-aside/link; ln -s /etc set-aside/folder"
    ));
    node.wait("a", "to count them", |unit| unit.cache.is_some_and(|cache| cache.set_aside_files == 2));
    assert_contains(node.cli("status a").succeeds(), "2 files; see `mountwarden set-aside list`");
    node.stop_cleanly("a");
    assert_eq!(names(&folder), ["set-aside"]);

    let file =
        |path: &str, size: u64| json!({ "name": "a", "owner": "root", "path": path, "size_bytes": size });
    let listed = json!([file(&format!("{long}/été 1"), 1 << 20), file("two", 4)]);
    assert_eq!(node.cli("set-aside list -o json").json(), listed);
    sh("cd /var/scratch; mkdir out; mountwarden set-aside export a | tar -x -C out");
    let exported = "/var/scratch/out/root/a/set-aside";
    assert_eq!(
        (names(exported), read(format!("{exported}/two"))),
        (vec![long.clone(), "two".into()], "two".into())
    );
    assert!(fs::read(format!("{exported}/{long}/été 1")).unwrap() == noise(1 << 20));
    node.cli("set-aside export other").fails(Code::NotFound);

    // The next unit gets the files back. A reader that closes the export early leaks no helper.
    mount(&node, "a", "--flush true");
    assert_contains(sh("mountwarden set-aside export --whole-cache | tar -t"), "root/a/file\n");
    sh("mountwarden set-aside export | head -c 1");
    node.stop_cleanly("a");
    assert_eq!(node.cli("set-aside list a -o json").json(), listed);
    node.cli("set-aside remove a").succeeds();
    assert_eq!(names(CACHES), [""; 0]);
    node.assert_empty();
}

#[test]
fn a_cache_that_root_wrote_goes_whole_to_a_daemon_that_is_a_user() {
    let node = Node::new();
    let folder = mount(&node, "a", "");
    sh(&format!(
        "cd {folder}; mkdir -m 700 deep; touch deep/file /var/scratch/roots; ln -s /var/scratch/roots link"
    ));
    node.stop("a");
    node.script("run a --cache --user 1000", "sleep 1000").succeeds();
    assert_eq!(
        sh(&format!("find {folder} -printf '%U:%G\\n' | sort -u; stat -c %u /var/scratch/roots")),
        "1000:1000\n0\n"
    );
}
