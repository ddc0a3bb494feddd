//! The policy file: a separate socket for each driver, and the rules for each socket.

use crate::rig::*;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

const POLICY: &str = "\
version: 1
owners:
  - name: s3
    memoryBudget: 100Mi
    mountRoots: [/var/lib/kubelet/s3]
    programs:
      - path: /payload/testfs
        env: [REGION]
        forbiddenFlags: [--cache]
  - name: local
    uids: [1000]
    kernelMounts: [tmpfs]
    mountRoots: [/var/lib/kubelet/local]
  - name: other
";

fn node() -> Node {
    let mut node = Node::stopped("--policy /var/scratch/policy.yaml");
    fs::write("/var/scratch/policy.yaml", format!("\u{feff}{}", POLICY.replace('\n', "\r\n"))).unwrap();
    ["s3/a", "s3/b", "s3/pod", "local/a"].iter().for_each(|name| _ = node.directory(name));
    node.serve();
    node
}

fn daemon(name: &str, options: &str, flags: &str) -> String {
    format!(
        "mount {name} --target /var/lib/kubelet/s3/{name} {options} -- /payload/testfs /var/lib/kubelet/s3/{name} /var/scratch {flags}"
    )
}

#[test]
fn each_refusal_names_its_rule_and_starts_nothing() {
    let node = node();
    sh("ln -s ../local/a /var/lib/kubelet/s3/link");
    let on = |target: &str| format!("mount a --target /var/lib/kubelet/{target} -- /payload/testfs");
    let cases = [
        ("run a -- /bin/sleep 1".to_owned(), "programs"),
        ("run a -- testfs".to_owned(), "programs"),
        (daemon("a", "--flush /bin/true", ""), "programs"),
        (daemon("a", "", "--cache /etc"), "programs.forbiddenFlags"),
        (daemon("a", "", "--cache=/etc"), "programs.forbiddenFlags"),
        (daemon("a", "-e LD_PRELOAD=/x", ""), "programs.env"),
        (daemon("a", "--runtime any", ""), "runtimes"),
        ("runtime import any /etc/hosts".to_owned(), "runtimes"),
        (
            daemon("a", "--expand --create-target", "").replace("s3/a", "s3/a,cache=x"),
            "programs.forbiddenFlags",
        ),
        (on("local/a"), "mountRoots"),
        (on("s3/../local/a"), "mountRoots"),
        (on("s3/link"), "mountRoots"),
        (on("missing"), "mountRoots"),
        (daemon("a", "--bind /var/lib/kubelet/local/a", ""), "mountRoots"),
        ("mount a --target /var/lib/kubelet/s3/a --type tmpfs --source tmpfs".to_owned(), "kernelMounts"),
        ("mount a --target /var/lib/kubelet/s3/a --type directory --source /etc".to_owned(), "sourceRoots"),
    ];
    for (words, rule) in cases {
        assert_contains(
            node.cli_as("s3", &words).fails(Code::PermissionDenied),
            &format!("rule: {rule} of the owner s3"),
        );
    }
    node.cli_as("s3", "drain").fails(Code::PermissionDenied);
    node.assert_empty();

    node.cli_as("s3", &daemon("a", "--memory 64Mi -e REGION=here", "")).succeeds();
    for words in [daemon("b", "--memory 64Mi", ""), "set-limits a --memory 101Mi".to_owned()] {
        assert_contains(
            node.cli_as("s3", &words).fails(Code::ResourceExhausted),
            "memoryBudget of the owner s3",
        );
    }
    assert_eq!(node.cli_as("s3", "info -o json").json()["memory_budget_bytes"], 100 << 20);
}

#[test]
fn one_owner_can_neither_see_nor_stop_anothers_units_and_the_operator_can() {
    let mut node = node();
    node.cli_as("s3", &daemon("a", "--cache --bind /var/lib/kubelet/s3/pod", "")).succeeds();
    node.kill_agent();
    node.serve();
    let before = mounts();
    for words in ["list -o json", "cache list -o json"] {
        assert_eq!(node.cli_as("other", words).json(), serde_json::json!([]));
    }
    for words in
        ["status a", "logs a", "stats a", "set-limits a --pids 1", "bind a --target /var/lib/kubelet/s3/b"]
    {
        node.cli_as("other", words).fails(Code::NotFound);
    }
    for words in ["stop a", "unbind --target /var/lib/kubelet/s3/pod", "cache prune a"] {
        node.cli_as("other", words).succeeds();
    }
    node.cli_as("other", "stop s3/a").fails(Code::InvalidArgument);
    let mut watcher = node.begin("--socket /run/mountwarden/owners/other/v1.sock watch");
    assert_contains(
        std::io::BufRead::lines(std::io::BufReader::new(watcher.0.stdout.take().unwrap()))
            .next()
            .unwrap()
            .unwrap(),
        "synced",
    );
    assert_eq!((mounts(), names("/var/lib/mountwarden/caches").len()), (before, 1));

    // Names are per owner.
    node.cli("run a -- sleep 1000").succeeds();
    assert_contains(node.cli("list").succeeds(), "\ns3/a ");
    node.stop_cleanly("s3/a");
    assert_eq!((mounts_at("/var/lib/kubelet/s3/a"), node.run_cgroups().len()), (vec![], 1));
}

#[test]
fn an_unprivileged_caller_with_only_its_socket_can_mount_and_is_logged_with_its_labels() {
    let node = node();
    let as_user = |uid: &str, label: &str| {
        let mut command = Command::new("setpriv");
        command.args([
            "--reuid",
            uid,
            "--regid",
            uid,
            "--clear-groups",
            "--bounding-set=-all",
            AGENT,
            "--socket",
            "/run/mountwarden/owners/local/v1.sock",
        ]);
        Process::capture(
            command
                .args("mount a --target /var/lib/kubelet/local/a --type tmpfs --source tmpfs -l".split(' '))
                .arg(label),
        )
    };
    assert_contains(as_user("1001", "a=b").finish().fails(Code::PermissionDenied), "rule: uids");
    let caller = as_user("1000", "pod=web\nforged line");
    let pid = caller.pid();
    caller.finish().succeeds();
    assert_eq!(the_mount_at("/var/lib/kubelet/local/a").kind, "tmpfs");
    node.stop_cleanly("local/a");
    let labels = r#"labels={"pod": "web\nforged line"}"#;
    assert_contains(read(Node::LOG), &format!("Start \"a\" {labels} owner=local uid=1000 pid={pid}"));
    assert_contains(read(Node::LOG), &format!("Stop \"local/a\" {labels} owner=root uid=0"));
}

#[test]
fn a_bad_policy_keeps_the_agent_from_starting_and_names_the_line() {
    let node = Node::stopped("");
    fs::write("/var/scratch/policy.yaml", POLICY.replace("kernelMounts", "kernelMount")).unwrap();
    let error = node.cli("serve --policy /var/scratch/policy.yaml").stderr;
    assert_contains(&error, "unknown field `kernelMount`");
    assert_contains(&error, "line 12");
    assert!(!exists("/run/mountwarden"));
}

#[test]
fn a_directory_that_is_swapped_for_a_link_in_mid_call_cannot_lead_outside() {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    let node = Node::new();
    node.mount("a", "", "");
    sh(
        "mkdir -p /var/lib/kubelet/pod /var/scratch/outside; ln -s /var/scratch/outside /var/lib/kubelet/link",
    );
    let (done, mut client) = (AtomicBool::new(false), node.client());
    let (bound, escaped) = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                renameat_with(
                    CWD,
                    "/var/lib/kubelet/pod",
                    CWD,
                    "/var/lib/kubelet/link",
                    RenameFlags::EXCHANGE,
                )
                .unwrap();
                std::thread::sleep(Duration::from_millis(2));
            }
        });
        let bound = (0..150).filter(|index| {
            let bind = v1::Bind {
                target: format!("/var/lib/kubelet/pod/{index}"),
                create: true,
                ..Default::default()
            };
            node.call(client.bind(v1::BindRequest { name: "a".into(), bind: Some(bind) })).is_ok()
        });
        let outcome = (bound.count(), names("/var/scratch/outside"));
        done.store(true, SeqCst);
        outcome
    });
    assert_eq!(escaped, [""; 0]);
    assert!((1..150).contains(&bound), "{bound} of the binds won the race");
}
