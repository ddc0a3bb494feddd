//! A mount's whole life cycle on a read-only root with no shell, libc, `mount` or `fusermount`.

use crate::rig::*;

#[test]
fn a_static_daemon_lives_its_whole_life_on_a_host_that_has_nothing() {
    assert_eq!(names("/"), ["dev", "mnt", "payload", "proc", "run", "sys", "var"]);
    assert_eq!(fs::write("/file", "").unwrap_err().kind(), std::io::ErrorKind::ReadOnlyFilesystem);
    // kubelet's folder is not at its default path.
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

/// The S3 server and `ip` come from the runtime too, since nothing else here could run them.
#[test]
fn glibc_s3fs_runs_from_a_runtime_on_a_host_with_no_libc() {
    let node = Node::new();
    assert!(!exists("/lib") && !exists("/lib64") && !exists("/usr"));
    node.cli("runtime import tools /payload/runtime.tar").succeeds();
    node.cli("run loopback --runtime tools -- ip link set lo up").succeeds();
    node.wait_state("loopback", v1::State::Exited);
    let (address, keys) = (free_address(), format!("{},{}", S3::KEY_ID, S3::KEY));
    let server = format!(
        "rclone serve s3 $(MOUNTWARDEN_CACHE) --config= --addr {address} --auth-key {keys} {}",
        S3::FRESH_LISTINGS
    );
    node.cli(&format!("run s3 --runtime tools --cache --expand -- {server}")).succeeds();
    let bucket = format!("{}/bucket", node.cli("cache list -o json").json()[0]["path"].as_str().unwrap());
    fs::create_dir(&bucket).unwrap();
    wait_until("the server", || std::net::TcpStream::connect(&address).is_ok());

    fs::write("/var/scratch/keys", keys.replace(',', ":")).unwrap();
    let target = node.directory("a");
    let flags = format!(
        "passwd_file=$(MOUNTWARDEN_SECRETS)/keys,url=http://{address},use_path_request_style,nocopyapi"
    );
    let options =
        format!("--target {target} --runtime tools --memory 128Mi --secret keys=@/var/scratch/keys --expand");
    node.cli(&format!("mount a {options} -- s3fs bucket {target} -o {flags}")).succeeds();
    assert_contains(read(format!("/proc/{}/maps", node.pid("a"))), "libc.so.6");
    fs::write(format!("{target}/file"), noise(500_000)).unwrap();
    assert!(fs::read(format!("{bucket}/file")).unwrap() == noise(500_000));
    node.crash("a");
    assert!(fs::read(format!("{target}/file")).unwrap() == noise(500_000));
    node.stop_cleanly("a");
    assert_eq!(mounts_at(&target), []);
}

#[test]
fn a_service_has_umount_on_a_host_that_has_none() {
    let _node = Node::new();
    mount_tmpfs("/var/scratch/mounted", c"");
    let after = "ExecStopPost=/bin/umount -f -l /var/scratch/mounted";
    Ran::of(systemd_run("--wait -p").args([after, "/payload/testfs", "--help"])).succeeds();
    assert_eq!(mounts_at("/var/scratch/mounted"), []);
}
