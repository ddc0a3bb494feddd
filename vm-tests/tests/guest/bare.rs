//! The whole life of a mount on a read-only root with no shell, libc, `mount` or `fusermount`.

use crate::rig::*;

#[test]
fn a_static_daemon_lives_its_whole_life_on_a_host_that_has_nothing() {
    assert_eq!(names("/"), ["dev", "payload", "proc", "run", "sys", "var"]);
    assert_eq!(fs::write("/file", "").unwrap_err().kind(), std::io::ErrorKind::ReadOnlyFilesystem);
    // kubelet's folder is not the usual one.
    let mut node = Node::with("--mount-root /var/scratch/kubelet");
    node.cli("doctor --mount-root /var/scratch/kubelet").succeeds();
    let volume = Volume { target: "/var/scratch/kubelet/a".to_owned(), ..node.volume("a") };
    fs::create_dir_all(&volume.target).unwrap();

    node.cli(&volume.words("--memory 32Mi --cpu 500m", "--fork --fusermount")).succeeds();
    fs::write(volume.path("file"), noise(100_000)).unwrap();
    assert_eq!(read(format!("{}/cpu.max", cgroup_of(node.pid("a")))), "50000 100000");
    node.kill_agent();
    node.serve();
    volume.tell("eat");
    assert_eq!(node.wait_ready("a", 2).last_ending.unwrap().reason(), v1::Reason::Oom);
    assert_eq!(fs::read(volume.path("file")).unwrap(), noise(100_000));
    node.stop_cleanly("a");
    volume.assert_bare();
    node.assert_empty();
    assert_eq!([names("/run"), names("/var/lib")], [vec!["mountwarden"], vec!["kubelet", "mountwarden"]]);
}
