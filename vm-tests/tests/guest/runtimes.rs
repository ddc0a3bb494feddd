//! Daemons that run from an imported file tree.

use crate::rig::*;
use v1::import_runtime_request::Part;

const RUNTIMES: &str = "/var/lib/mountwarden/runtimes";
const ARCHIVE: &str = "/var/scratch/runtime.tar";

/// Packs the test daemon and a shell, with a file /version. Returns the archive's SHA-256.
fn pack(version: u32) -> String {
    sh(&format!(
        "cd /var/scratch; pack /payload/testfs sh cat sleep > {ARCHIVE}; mkdir -p store; echo {version} > store/name; tar -rf {ARCHIVE} store"
    ));
    sh(&format!("sha256sum {ARCHIVE}"))[..64].to_owned()
}

fn import(node: &Node, version: u32) -> String {
    let digest = pack(version);
    node.cli(&format!("runtime import tools {ARCHIVE}")).succeeds();
    digest
}

/// Mounts a daemon that serves the runtime's own /store.
fn mount(node: &Node, name: &str, options: &str) -> String {
    let target = node.directory(name);
    node.cli(&format!("mount {name} --target {target} --runtime tools {options} -- /payload/testfs {target} /store --fusermount")).succeeds();
    target
}

fn send(node: &Node, digest: &str, data: &[u8]) -> Result<(), tonic::Status> {
    let header = Part::Header(v1::Runtime {
        name: "tools".into(),
        digest: format!("sha256:{digest}"),
        ..Default::default()
    });
    let parts: Vec<Part> =
        [header].into_iter().chain(data.chunks(1 << 16).map(|chunk| Part::Data(chunk.to_vec()))).collect();
    let messages = parts.into_iter().map(|part| v1::ImportRuntimeRequest { part: Some(part) });
    node.call(node.client().import_runtime(futures_util::stream::iter(messages))).map(drop)
}

#[test]
fn a_daemon_has_a_read_only_root_its_own_cgroup_and_no_other_volume() {
    let node = Node::new();
    import(&node, 1);
    let (other, sibling) = (node.mount("other", "", ""), mount(&node, "sibling", ""));
    let target = mount(&node, "a", "--memory 512Mi");
    assert_eq!(names(&target), ["name"]);

    let daemon = node.pid("a");
    let root = format!("/proc/{daemon}/root");
    assert_eq!(
        fs::write(format!("{root}/file"), "").unwrap_err().kind(),
        std::io::ErrorKind::ReadOnlyFilesystem
    );
    assert_eq!(
        fs::read_link(format!("/proc/{daemon}/ns/net")).unwrap(),
        fs::read_link("/proc/1/ns/net").unwrap()
    );
    mount(&node, "later", "");
    let fuse: Vec<_> =
        mounts_of(&daemon.to_string()).into_iter().filter(|mount| mount.kind.starts_with("fuse")).collect();
    assert_eq!(
        fuse.iter().map(|mount| mount.point.as_str()).collect::<Vec<_>>(),
        ["/run/mountwarden/mnt/target"]
    );
    assert!(!exists(&format!("{root}/var/lib/kubelet")) && exists(&other.target) && exists(&sibling));
    // The runtime's mount namespace must not keep other daemons from exiting.
    ["other", "sibling"].iter().for_each(|name| node.stop_cleanly(name));

    // A flush command runs in the runtime too, and sees the mount.
    let flushed = node.directory("flushed");
    let mut command = node.command(&format!("mount flushed --target {flushed} --runtime tools --flush"));
    command.args([
        "sh -c 'test -e /store && test -e /run/mountwarden/mnt/target/name'",
        "--",
        "/payload/testfs",
        &flushed,
        "/store",
    ]);
    Ran::of(&mut command).succeeds();
    node.stop_cleanly("flushed");

    let script =
        "cat /proc/self/cgroup /sys/fs/cgroup/memory.max; echo $(MOUNTWARDEN_MEMORY_LIMIT_MIB) $LIMIT";
    node.script(
        "run sizes --runtime tools --memory 256Mi --expand -e LIMIT=$(MOUNTWARDEN_MEMORY_LIMIT)",
        script,
    )
    .succeeds();
    node.wait_state("sizes", v1::State::Exited);
    assert_eq!(node.cli("logs sizes").succeeds(), "0::/\n268435456\n256 268435456\n");
}

#[test]
fn a_new_version_leaves_running_mounts_on_the_old_one_which_goes_once_unused() {
    let mut node = Node::new();
    let old = import(&node, 1);
    mount(&node, "old", "");
    let new = import(&node, 2);
    mount(&node, "new", "");
    // The same request finds the same unit, even though the runtime's name now refers to another tree.
    mount(&node, "old", "");
    node.kill_agent();
    node.serve();
    node.crash("old");
    for (name, digest, version) in [("old", &old, "1"), ("new", &new, "2")] {
        assert_eq!(read(format!("/proc/{}/root/store/name", node.pid(name))), version);
        assert_eq!(
            (node.unit(name).runtime_digest, names(&node.directory(name))),
            (format!("sha256:{digest}"), vec!["name".to_owned()])
        );
    }

    node.stop_cleanly("old");
    wait_until("the old version to go", || names(RUNTIMES) == [new.clone()]);
    node.reboot();
    mount(&node, "new", "");
    node.cli("runtime remove tools").succeeds();
    assert_contains(
        node.cli("run b --runtime tools -- sh").fails(Code::FailedPrecondition),
        "import it first",
    );
    node.crash("new");
    node.stop_cleanly("new");
    wait_until("the last version to go", || names(RUNTIMES).is_empty());
    node.assert_empty();
}

#[test]
fn a_runtime_is_sent_once_and_never_run_half_written() {
    let mut node = Node::new();
    let digest = pack(1);
    let archive = fs::read(ARCHIVE).unwrap();
    assert_eq!(send(&node, &digest, &[]).unwrap_err().code(), Code::NotFound);
    assert_eq!(
        send(&node, &digest, &archive[..archive.len() / 2]).unwrap_err().code(),
        Code::InvalidArgument
    );
    assert_contains(send(&node, &"0".repeat(64), &archive).unwrap_err().message(), &digest);
    assert_eq!(names(RUNTIMES), [""; 0]);

    // Kill the agent after the last file is written, but before the runtime gets its name.
    let tracer = trace(node.keeper_pid(), "-f -e trace=syncfs -e inject=syncfs:signal=STOP");
    let import = node.begin(&format!("runtime import tools {ARCHIVE}"));
    wait_until("the unpacking", || read(TRACE).contains("SIGSTOP"));
    node.cli("run a --runtime tools -- sh").fails(Code::FailedPrecondition);
    node.kill_agent();
    drop((tracer, import));
    node.serve();
    wait_until("the draft to go", || names(RUNTIMES).is_empty());
    node.cli("run a --runtime tools -- sh").fails(Code::FailedPrecondition);

    send(&node, &digest, &archive).unwrap();
    send(&node, &digest, &[]).unwrap();
    assert_eq!(node.cli("runtime list -o json").json()[0]["digest"], format!("sha256:{digest}"));
    node.cli("run a --runtime tools -- sh").succeeds();
}

#[test]
fn an_archive_that_reaches_outside_or_is_too_large_is_refused() {
    let node = Node::with("--max-runtime-size 1Mi");
    sh(
        "cd /var/scratch; mkdir outside; echo kept > outside/file; echo x > file; ln file twin; truncate -s 9M zeros; ln -s /var/scratch/outside link; ln -s ../../../../scratch/outside up",
    );
    let outside = "reaches outside its folder";
    let cases = [
        ("-P --transform s,^,../../../../scratch/outside/, file", Code::InvalidArgument, outside),
        ("-P --transform s,^,/var/scratch/outside/, file", Code::InvalidArgument, outside),
        ("link --transform s,^file,link/file, file", Code::InvalidArgument, outside),
        ("up --transform s,^file,up/file, file", Code::InvalidArgument, outside),
        ("-P --transform s,^file,/var/scratch/outside/file,RS file twin", Code::InvalidArgument, outside),
        ("--transform s,^link,etc, link", Code::InvalidArgument, "must be a folder"),
        ("-T /dev/null", Code::InvalidArgument, "it is empty"),
        ("-z zeros", Code::ResourceExhausted, "--max-runtime-size"),
        ("-C / payload/mountwarden", Code::ResourceExhausted, "--max-runtime-size"),
    ];
    for (arguments, code, cause) in cases {
        sh(&format!("cd /var/scratch; tar -cf {ARCHIVE} {arguments}"));
        assert_contains(node.cli(&format!("runtime import tools {ARCHIVE}")).fails(code), cause);
        assert_eq!(
            (names(RUNTIMES), names("/var/scratch/outside"), read("/var/scratch/outside/file")),
            (vec![], vec!["file".to_owned()], "kept".to_owned())
        );
    }
}

#[test]
fn a_daemon_uses_its_own_resolver_and_ca_and_outlives_the_networks_of_driver_and_agent() {
    let mut node = Node::stopped("");
    node.serve_by(Command::new("unshare").args(["--net", AGENT]));
    sh(&format!("echo 'nameserver 127.0.0.53' > /var/scratch/resolv.conf; pack rclone cat > {ARCHIVE}"));
    let (s3, _resolver) = (S3::start_with_tls("s3.cluster.test"), resolver("127.0.0.53", "s3.cluster.test"));
    node.cli(&format!("runtime import tools {ARCHIVE}")).succeeds();

    let (target, remote) = (node.directory("a"), s3.rclone_options());
    let options = format!(
        "--runtime tools --resolv-conf /var/scratch/resolv.conf --secret ca=@/var/scratch/ca.pem --expand {remote}"
    );
    let rclone = format!(
        "rclone mount store:bucket {target} --ca-cert $(MOUNTWARDEN_SECRETS)/ca --disable-http-keep-alives"
    );
    Ran::of(
        Command::new("unshare")
            .args(["--net", AGENT])
            .args(format!("mount a --target {target} {options} -- {rclone}").split_whitespace()),
    )
    .succeeds();
    node.kill_agent();
    fs::write(format!("{target}/file"), "over TLS").unwrap();
    wait_until("the upload", || {
        fs::read(format!("{}/file", s3.bucket)).is_ok_and(|stored| stored == b"over TLS")
    });

    node.serve();
    fs::write("/etc/resolv.conf", "# the host's\n").unwrap();
    node.cli("run b --runtime tools -- cat /etc/resolv.conf").succeeds();
    node.wait_state("b", v1::State::Exited);
    assert_eq!(node.cli("logs b").succeeds(), "# the host's\n");
}

#[test]
fn ordinary_archives_load_and_a_damaged_one_never_replaces_a_good_one() {
    let node = Node::new();
    pack(1);
    sh(&format!("tar -rf {ARCHIVE} -C / dev/null; gzip -1k {ARCHIVE}"));
    let import =
        |source: &str, file: &str| {
            Ran::of(Command::new("sh").args([
                "-c",
                &format!("cd /var/scratch; {source} | mountwarden runtime import tools {file}"),
            ]))
        };
    let ordinary = [
        ("true", "runtime.tar.gz"),
        ("cat runtime.tar", "-"),
        ("cat runtime.tar.gz", "/proc/self/fd/0"),
        (
            "(head -c 4096 runtime.tar | gzip; tail -c +4097 runtime.tar | gzip -1; head -c 999 /dev/zero)",
            "-",
        ),
    ];
    for (source, file) in ordinary {
        node.cli("runtime remove tools").succeeds();
        assert_contains(import(source, file).succeeds(), "tools is sha256:");
        node.script("run a --runtime tools", "cat /store/name /dev/null").succeeds();
        node.wait_state("a", v1::State::Exited);
        assert_eq!(node.cli("logs a").succeeds(), "1\n", "{source}");
    }

    let good = node.cli("runtime list").succeeds();
    sh("cd /var/scratch; echo x > one; tar -cf small.tar one one; head -c 1024 small.tar > cut.tar");
    let damaged = [
        ("true", "cut.tar", "cut short"),
        ("head -c 700 small.tar", "-", "damaged"),
        ("true", "-", "empty"),
        ("head -c -8 runtime.tar.gz", "-", "damaged"),
        ("(head -c 1024 small.tar; head -c 512 /dev/zero; cat small.tar)", "-", "data follows"),
    ];
    for (source, file, cause) in damaged {
        assert_contains(import(source, file).fails(Code::InvalidArgument), cause);
        assert_eq!(node.cli("runtime list").succeeds(), good);
    }
}
