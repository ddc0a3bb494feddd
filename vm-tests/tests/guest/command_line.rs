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
        (&header[..3], &row[..3], &row[4..]),
        (&["NAME", "STATE", "RUN"][..], &["a", "ready", "1"][..], &["500m", "-", "-", &volume.target][..])
    );
    assert!(row[3].starts_with('2') && row[3].ends_with("Mi/64Mi"), "{list}");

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
