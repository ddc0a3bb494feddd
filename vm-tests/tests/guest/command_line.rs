//! The command line: tables, JSON, progress, hints and the doctor.

use crate::rig::*;

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

#[test]
fn tables_and_json_agree_with_the_kernel() {
    let node = Node::new();
    let volume = node.mount("a", "--memory 64Mi --cpu 0.5", "");
    volume.tell("hold=20");
    volume.tell("spin");
    let daemon = node.pid("a");

    let list = node.cli("list").succeeds();
    let [header, row] = list.lines().map(words).collect::<Vec<_>>().try_into().unwrap();
    assert_eq!(
        (&header[..4], row[0], &row[2..4], &row[5..]),
        (
            &["NAME", "AGE", "STATE", "RUN"][..],
            "a",
            &["ready", "1"][..],
            &["500m", "-", "-", &volume.target][..]
        )
    );
    assert!(row[4].starts_with('2') && row[4].ends_with("Mi/64Mi"), "{list}");

    let status = node.cli("status a -o json").json();
    assert_eq!(format!("/sys/fs/cgroup{}", status["cgroup"].as_str().unwrap()), cgroup_of(daemon));
    assert_eq!(
        (&status["usage"]["pids"][0], &status["resources"]["memory_limit_bytes"]),
        (&daemon.into(), &(64 << 20).into())
    );
    assert_eq!(node.cli("-o json list").json()[0]["target"], volume.target);
    assert_contains(node.cli("status a").succeeds(), volume.daemon("").trim_end());
    assert_eq!(node.cli("info -o json").json()["memory_requested_bytes"], 64 << 20);
    assert_contains(node.cli("top").succeeds(), "m/500m");
    assert!((1..700).contains(&node.cli("top -o json").json()[0]["usage"]["cpu_millis"].as_u64().unwrap()));
    assert_contains(node.cli("status b").fails(Code::NotFound), "NOT_FOUND: there is no unit b");
}

/// Where kubelet would have a pod's volume.
fn kubelet_target(node: &Node, pod: &str, volume: &str) -> String {
    node.directory(&format!("pods/{pod}/volumes/kubernetes.io~csi/{volume}/mount"))
}

/// Starts a unit as release 0.1.0 of the driver does, and returns the command. Its bind names no pod.
fn publish(node: &Node, name: &str, volume: &str, options: &str) -> String {
    let target = kubelet_target(node, "web-0", volume);
    let labels = format!("--label namespace=shop --label volume=id-of-{volume} --label pod=web-0");
    let words =
        node.volume(name).shared_words(&format!("--memory 64Mi --bind {target} {labels} {options}"), "");
    node.cli(&words).succeeds();
    words
}

#[test]
fn a_unit_is_shown_by_its_namespace_volume_and_pods() {
    let mut node = Node::new();
    publish(&node, "s3-1a", "photos", "--cache");
    for pod in ["web-0", "web-1"] {
        node.cli(&format!("bind s3-1a --target {} --pod-name {pod}", kubelet_target(&node, pod, "photos")))
            .succeeds();
    }
    let created = node.unit("s3-1a").created.unwrap();
    node.end_supervisor(Signal::KILL);
    node.serve();
    assert_eq!(node.crash("s3-1a").created, Some(created));

    for command in ["list", "top", "cache list"] {
        let table = node.cli(command).succeeds();
        let [header, row] = table.lines().map(words).collect::<Vec<_>>().try_into().unwrap();
        assert_eq!(header[..5], ["NAME", "NAMESPACE", "VOLUME", "PODS", "AGE"]);
        assert_eq!(row[..4], ["s3-1a", "shop", "photos", "web-0,web-1"]);
        assert!(row[4].ends_with('s'), "{table}");
    }
    let listed = &node.cli("list -o json").json()[0];
    assert_eq!(
        json!([listed["namespace"], listed["volumes"], listed["pods"], listed["binds"][1]["pod"]]),
        json!(["shop", ["photos"], ["web-0", "web-1"], "web-1"])
    );
    assert_contains(
        read(Node::LOG),
        r#"WARN Ended unit=s3-1a namespace="shop" volume="photos" pods="web-0,web-1" owner=root age="#,
    );
}

#[test]
fn status_and_logs_take_a_volume_or_a_prefix_and_a_stop_does_not() {
    let node = Node::new();
    publish(&node, "s3-1a", "photos", "");
    publish(&node, "s3-1ab", "s3-1a", "");
    for (wanted, name) in
        [("s3-1a", "s3-1a"), ("photos", "s3-1a"), ("ph", "s3-1a"), ("id-of-s3-1a", "s3-1ab")]
    {
        assert_eq!(node.cli(&format!("status {wanted} -o json")).json()["name"], name, "{wanted}");
    }
    assert_eq!(node.cli("logs photos").succeeds(), "starting\n");
    let error = node.cli("logs s3").fails(Code::InvalidArgument);
    assert_contains(&error, "s3-1a namespace=\"shop\" volume=\"photos\"");
    assert_contains(&error, "s3-1ab ");
    node.cli("stop photos").succeeds();
    node.cli("restart photos").fails(Code::NotFound);
    assert_eq!(node.unit("s3-1a").state(), v1::State::Ready);

    node.script("run counter", "seq 12").succeeds();
    node.wait_state("counter", v1::State::Exited);
    let status = node.cli("status count").succeeds();
    assert_eq!(words(status.split_once("\n\n").unwrap().1).join(" "), "3 4 5 6 7 8 9 10 11 12");
    assert!(!node.cli("status counter --tail 0").succeeds().contains("\n\n"));
}

#[test]
fn the_log_has_changes_and_warns_of_an_oom_kill_but_has_no_repeats() {
    let node = Node::new();
    fs::write("/run/key", "first").unwrap();
    let start = publish(&node, "a", "photos", "--secret key=@/run/key");
    let target = kubelet_target(&node, "web-0", "photos");
    let (bind, rotate) =
        (format!("bind a --target {target} --pod-name web-0"), "set-secrets a --secret key=@/run/key");
    let before = read(Node::LOG);
    for repeat in [&start, &bind, rotate] {
        node.cli(repeat).succeeds();
    }
    assert_eq!(read(Node::LOG), before);

    fs::write("/run/key", "other").unwrap();
    node.cli(rotate).succeeds();
    assert_contains(read(Node::LOG), "SetSecrets \"a\"");
    let header =
        v1::Runtime { name: "new".into(), digest: format!("sha256:{:064}", 0), ..Default::default() };
    let probe = v1::ImportRuntimeRequest { part: Some(v1::import_runtime_request::Part::Header(header)) };
    let answer = node.call(node.client().import_runtime(futures_util::stream::iter([probe])));
    assert_eq!(answer.unwrap_err().code(), Code::NotFound);
    assert!(!read(Node::LOG).contains("WARN"), "{}", read(Node::LOG));

    fs::metadata(format!("{target}/!eat")).unwrap_err();
    node.wait_ready("a", 2);
    let log = read(Node::LOG);
    assert!(log.lines().any(|line| line.contains("WARN Ended unit=a ") && line.contains("(OOM)")), "{log}");
}

#[test]
fn mistakes_get_a_hint_and_start_nothing() {
    let mut node = Node::new();
    for (options, hint) in
        [("--memory 64m", "64Mi"), ("--memory 1GB", "1Gi"), ("--cpu 50%", "500m"), ("--grace 20", "20s")]
    {
        let ran = node.cli(&format!("run a {options} -- true"));
        assert_eq!(ran.code, Some(2));
        assert_contains(ran.stderr, hint);
    }
    assert_contains(node.cli("run a --memory 64 -- true").fails(Code::InvalidArgument), "at least 4Mi");
    node.assert_empty();
    node.end_supervisor(Signal::TERM);
    assert_contains(node.cli("list").fails(Code::Unavailable), "mountwarden serve");
}

#[test]
fn a_waiting_start_or_stop_shows_progress_only_on_a_terminal() {
    use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
    let node = Node::new();
    let volume = node.volume("a");
    let mount = volume.words("", "--mount-after GATE --leave-after GATE");
    for (words, progress) in [(mount.as_str(), "starting a ("), ("stop a", "stopping a (")] {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let screen = openpt(flags).unwrap();
        unlockpt(&screen).unwrap();
        let piped = node.begin(words);
        let mut shown = Process::spawn(
            node.command(words).stdout(Stdio::null()).stderr(ioctl_tiocgptpeer(&screen, flags).unwrap()),
        );
        let mut seen = String::new();
        while !seen.contains(progress) {
            let mut buffer = [0; 256];
            let length = rustix::io::read(&screen, &mut buffer).unwrap();
            seen += &String::from_utf8_lossy(&buffer[..length]);
        }
        volume.open_gate();
        assert!(shown.0.wait().unwrap().success());
        let piped = piped.finish();
        assert_eq!((piped.code, piped.stderr.as_str()), (Some(0), ""));
        volume.close_gate();
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = r#"source <(mountwarden completions bash); COMP_WORDS=(mountwarden run --mem); COMP_CWORD=2; _mountwarden mountwarden --mem run; echo "${COMPREPLY[@]}""#;
    assert_eq!(Ran::of(Command::new("bash").args(["-c", script])).succeeds(), "--memory --memory-request\n");
}

#[test]
fn the_doctor_names_each_miss_with_its_remedy() {
    let node = Node::stopped("");
    let mut misses: Vec<Value> = serde_json::from_value(node.cli("doctor -o json").json()).unwrap();
    misses.retain(|check| check["result"] != "ok");
    let lacking: &[&str] =
        if is_old_kernel() { &["kernel: mounting beneath", "kernel: unique mount IDs"] } else { &[] };
    assert_eq!(misses.iter().map(|miss| &miss["check"]).collect::<Vec<_>>(), lacking);
    let cases = [
        (
            "--mount --propagation unchanged",
            "mount --make-slave /dev; mount -t tmpfs none /dev",
            "/dev/fuse",
            "Load the fuse module",
        ),
        ("--mount", "true", "mount propagation of /var/lib/kubelet", "mount --make-rshared /"),
        ("--pid --fork", "true", "PID namespace", "hostPID"),
        ("--mount", "mount -t tmpfs none /sys/fs/cgroup", "cgroup v2", "unified"),
        ("--mount", "mount -o remount,bind,ro /sys/fs/cgroup", "cgroup v2", "read-write"),
        ("setarch --uname-2.6", "true", "kernel", "Linux 5.14"),
        ("strace -fo /dev/null -e inject=open_tree:error=EPERM", "true", "kernel: system calls", "seccomp"),
    ];
    for (namespaces, change, check, remedy) in cases {
        let ran = Ran::of(Command::new("unshare").args(words(namespaces)).args([
            "sh",
            "-ec",
            &format!("{change}; exec {AGENT} doctor -o json"),
        ]));
        assert_eq!(ran.code, Some(1), "{ran:?}");
        let findings: Vec<Value> = serde_json::from_str(&ran.stdout).unwrap();
        let finding = findings.iter().find(|finding| finding["check"] == check).unwrap();
        assert_eq!(finding["result"], "failed", "{check}");
        assert_contains(&finding["message"], remedy);
    }
}

/// The label and the denial are simulated, since the guest has no policy.
#[test]
fn selinux_is_blamed_only_for_denying_a_privileged_agent() {
    let _node = Node::stopped("");
    let run = |label: &str, privileges: &str, words: &str| {
        let script = format!(
            "echo {label} > /var/scratch/label; mount --bind /var/scratch/label /proc/$$/attr/current
             exec strace -Dfo /dev/null -P /proc/1/ns/mnt -e inject=open,openat:error=EACCES {privileges} {AGENT} {words}"
        );
        let ran = Ran::of(Command::new("unshare").args(["--mount", "sh", "-ec", &script]));
        assert_eq!(ran.code, Some(1), "{ran:?}");
        ran.stdout + &ran.stderr
    };
    let confined = "system_u:system_r:pod_t:s0";
    for words in ["doctor", "serve --enter-host"] {
        assert_contains(run(confined, "", words), "to the domain pod_t");
    }
    for (label, privileges) in [("unconfined", ""), (confined, "setpriv --bounding-set -sys_ptrace")] {
        assert_contains(run(label, privileges, "serve --enter-host"), "run the container privileged");
    }
}

#[test]
fn the_self_test_passes_or_says_why_not_and_leaves_nothing() {
    let node = Node::with("--memory-budget 80Mi");
    assert_eq!(crate::hosts::workload::assert_self_test_passes(node.cli("self-test -o json")), "");
    node.assert_empty();

    // This leaves room in the budget for the self-test's daemon, but not for its consumer.
    node.cli("run hog --memory 32Mi -- sleep 1000").succeeds();
    let failed = node.cli("self-test");
    assert_contains(&failed.stdout, "mount");
    assert_contains(failed.fails(Code::ResourceExhausted), "--memory-budget");
    node.stop("hog");
    node.assert_empty();
}
