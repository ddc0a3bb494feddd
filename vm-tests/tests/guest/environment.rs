//! A daemon inherits nothing from the agent.

use crate::rig::*;

#[test]
fn a_daemon_gets_a_clean_start_whatever_the_agent_had() {
    let mut node = Node::stopped("");
    let odd = "ulimit -n 1024; umask 027; trap '' HUP TERM USR1; exec 7</etc/passwd; cd /var; MARKER=1 exec nice -n 5 \"$@\"";
    node.serve_by(Command::new("sh").args(["-c", odd, "sh", AGENT]));
    let volume = node.mount("mounted", "", "");
    node.cli("run a --env GIVEN=a=b -- sleep 1000").succeeds();

    let proc = format!("/proc/{}", node.pid("a"));
    let path = "PATH=/run/mountwarden/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    let secrets = variable(node.pid("a"), "MOUNTWARDEN_SECRETS");
    assert_eq!(
        read(format!("{proc}/environ")),
        format!("GIVEN=a=b\0MOUNTWARDEN_SECRETS={secrets}\0{path}\0")
    );
    wait_until("sleep to have loaded", || names(&format!("{proc}/fd")) == ["0", "1", "2"]);
    assert_eq!(
        ["fd/0", "cwd"].map(|link| fs::read_link(format!("{proc}/{link}")).unwrap()),
        ["/dev/null", "/"].map(std::path::PathBuf::from)
    );
    let status = ["Umask:", "SigBlk:", "SigIgn:"].map(|name| field(&format!("{proc}/status"), name));
    assert_eq!(status, ["0022", "0000000000000000", "0000000000000000"]);
    assert_eq!(read(format!("{proc}/stat")).split(' ').nth(18), Some("0"), "the nice value");
    assert!(!node.cli("status a -o json").succeeds().contains("a=b"));

    let limit = rustix::process::Rlimit { current: Some(20_000), maximum: Some(20_000) };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
    let _files: Vec<_> = (0..10_000).map(|_| fs::File::open(volume.path("name")).unwrap()).collect();
    assert!(names(&format!("/proc/{}/fd", node.pid("mounted"))).len() > 10_000);
}

#[test]
fn a_daemon_can_be_given_fewer_capabilities() {
    let node = Node::new();
    node.mount("some", "--capabilities sys_admin,CAP_DAC_OVERRIDE", "--fusermount").assert_works();
    node.cli("run none --capabilities none -- sleep 1000").succeeds();
    for (name, set) in [("some", "0000000000200002"), ("none", "0000000000000000")] {
        let status = format!("/proc/{}/status", node.pid(name));
        assert_eq!(["CapEff:", "CapPrm:", "CapBnd:"].map(|name| field(&status, name)), [set; 3]);
    }
    let words = node.volume("unable").words("--capabilities none", "--fusermount");
    assert_contains(node.cli(&words).fails(Code::Internal), "CAP_SYS_ADMIN");
}

#[test]
fn the_agent_keeps_no_copy_of_a_connection() {
    let node = Node::new();
    let image = squash_image();
    node.mount("root", "", "--fusermount");
    sh("chmod -R a+rX /var/scratch");
    node.mount("user", "--user 1000", "--fusermount");
    let passed = node.directory("passed");
    node.cli(&format!(
        "mount passed --target {passed} --user 1000 --fuse-fd -- squashfuse -f {image} /dev/fd/3"
    ))
    .succeeds();
    for name in ["root", "user", "passed"] {
        node.crash(name);
        assert!(has_connection(node.pid(name)));
    }
    let (folder, target) = (node.directory("empty-dir"), node.directory("sidecar"));
    node.cli(&format!("mount sidecar --type sidecar --source {folder} --target {target}")).succeeds();
    assert!(has_connection(node.supervisor_pid()), "it holds the connection until the sidecar comes");
    let words = format!("sidecar -- squashfuse -f {image} /dev/fd/3");
    let _sidecar = Process::spawn(Command::new(format!("{folder}/mountwarden")).args(words.split(' ')));
    assert_eq!(read(format!("{target}/file")), "squashed");

    wait_until("the agent to let go", || {
        !node.keeper_family().into_iter().chain([node.supervisor_pid()]).any(has_connection)
    });
}

#[test]
fn the_agent_executes_only_itself_and_what_it_is_asked_to() {
    let mut node = Node::stopped("");
    node.serve_by(Command::new("strace").args([
        "-Dfqqe",
        "trace=execve,execveat",
        "-e",
        "signal=none",
        "-o",
        TRACE,
        AGENT,
    ]));
    node.mount("a", "", "--fusermount");
    node.crash("a");
    node.stop_cleanly("a");
    let trace = read(TRACE);
    let programs: std::collections::BTreeSet<_> = trace
        .lines()
        .filter(|line| line.contains("execve("))
        .filter_map(|line| line.split('"').nth(1))
        .collect();
    assert_eq!(
        Vec::from_iter(programs),
        [AGENT, "/payload/testfs", "/proc/self/exe", "/run/mountwarden/bin/fusermount3"]
    );
}

#[test]
fn fusermount_unmounts_fuse_and_nothing_else() {
    let node = Node::new();
    let (volume, other) = (node.mount("a", "", ""), node.volume("other"));
    mount_tmpfs(&other.target, c"");
    let fusermount =
        |target: &str| Ran::of(Command::new("/run/mountwarden/bin/fusermount").args(["-uz", target]));
    assert_contains(fusermount(&other.target).stderr, "not a FUSE mount");
    assert_eq!(the_mount_at(&other.target).kind, "tmpfs");
    fusermount(&volume.target).succeeds();
    volume.assert_bare();
}

#[test]
fn a_daemon_sees_its_callers_pids_from_other_namespaces() {
    let node = Node::new();
    let volume = node.mount("a", "", "");
    sh(&format!("unshare --pid --fork sh -c 'test ! -e {0}; (test ! -e {0})'", volume.path("!who")));
    let log = node.cli("logs a").succeeds();
    let callers: Vec<_> = log.lines().filter_map(|line| line.strip_prefix("caller ")).collect();
    assert!(callers.len() == 2 && callers[0] != callers[1] && !callers.contains(&"0"), "{callers:?}");
}

#[test]
fn an_agent_outside_the_hosts_pid_namespace_says_so() {
    let mut node = Node::stopped("");
    node.serve_by(Command::new("unshare").args(["--pid", "--kill-child", "--mount-proc", AGENT]));
    assert_contains(node.cli("info").succeeds(), "hostPID");
}
