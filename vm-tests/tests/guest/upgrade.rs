//! Upgrades keep two promises. Whatever the latest release started and stored keeps working, and so does whatever was
//! written against that release. `vm-tests/run upgrade` builds the release from git.

use crate::cluster::volumes::*;
use std::os::unix::process::CommandExt;

const OLD_AGENT: &str = "/payload/mountwarden-released";
const OLD: &str = "/var/released";
const SOURCES: &str = "/var/scratch/sources";

fn old_cli(words: &str) -> Ran {
    Ran::of(Command::new(OLD_AGENT).args(words.split_whitespace()))
}

/// Runs Helm with a value from each part of the released chart, and with that chart's example profiles.
fn helm_with_old_values(verb: &str, chart: &str, flags: &str) {
    let values = json!({
        "agent": {
            "memoryBudget": "4Gi", "sourceRoots": [SOURCES, "/dev/loop7"], "echoLines": 10,
            "env": { "MOUNTWARDEN_DEFAULT_MEMORY_REQUEST": "16Mi" },
            "policy": { "version": 1, "owners": [{ "name": "driver", "memoryBudget": "64Mi" }] },
        },
        "metrics": { "enabled": true },
        "csi": {
            "events": true, "sidecars": true, "memoryPerVolume": "64Mi",
            "profiles": { "rclone-s3": {
                "env": { "RCLONE_CHECKERS": "2" }, "attributes": { "prefix": { "pattern": "[a-z]+" } },
            } },
        },
    });
    fs::write("/var/scratch/values.json", values.to_string()).unwrap();
    let examples =
        ["web-identity", "mount-s3"].map(|name| format!("-f {OLD}/examples/values/{name}.yaml")).join(" ");
    sh(&format!(
        "helm {verb} mountwarden {chart} -n kube-system {examples} -f /var/scratch/values.json {flags}"
    ));
    sh("kubectl rollout status -n kube-system daemonset");
    [AGENT_LABEL, DRIVER_LABEL].iter().for_each(|label| _ = Pod::labelled(label));
}

/// Both releases use the same image names, so the current images get the tag `next`.
fn install_release() {
    sh(&format!(
        "mkdir {OLD}; tar -xf /payload/released.tar -C {OLD}
         for image in $(ctr -n k8s.io images list -q | grep -E '/mountwarden(-csi)?:'); do
             ctr -n k8s.io images tag $image ${{image%:*}}:next
         done
         for archive in {OLD}/*-image.tar; do ctr -n k8s.io images import $archive; rm $archive; done"
    ));
    helm_with_old_values("install", &format!("{OLD}/images/chart"), "");
    let agent = Pod::labelled(AGENT_LABEL).exec(&["mountwarden", "completions", "bash"]).succeeds();
    assert_eq!(agent, old_cli("completions bash").succeeds(), "the release is not what runs");
}

/// Returns the start commands, which must also succeed when they are repeated.
fn start_units_of_every_kind(node: &Node) -> Vec<String> {
    sh(&format!(
        "mkdir -p {SOURCES}/directory; cd /var/scratch; echo made-up > key; tar -cf testfs.tar -C /payload testfs
         modprobe loop; truncate -s 16M disk; mke2fs -qt ext4 disk; losetup /dev/loop7 disk"
    ));
    old_cli("runtime import testfs /var/scratch/testfs.tar").succeeds();
    let at = |name: &str| format!("mount {name} --target {}", node.directory(name));
    let starts = vec![
        node.volume("daemon")
            .words(&format!("--bind {} --secret key=@/var/scratch/key", node.directory("bind")), ""),
        node.volume("user")
            .shared_words(&format!("--user 1000 --bind {}", node.directory("user")), "--fusermount"),
        format!(
            "{} --runtime testfs --cache --cache-size 1Gi --expand -- /testfs $(MOUNTWARDEN_TARGET) $(MOUNTWARDEN_CACHE)",
            at("runtime")
        ),
        format!("{} --helper -- mount -t tmpfs none {}", at("helper"), node.directory("helper")),
        format!("{} --type tmpfs --source tmpfs --options size=1m", at("tmpfs")),
        format!("{} --type ext4 --source /dev/loop7", at("disk")),
        format!("{} --type directory --source {SOURCES}/directory", at("directory")),
        format!("{} --type sidecar --source {}", at("sidecar"), node.directory("empty-dir")),
        "run process -- sleep 100000".to_owned(),
    ];
    starts.iter().for_each(|words| _ = old_cli(words).succeeds());
    let service = node.volume("service");
    let words = format!("--quiet --unit service.service -p MemoryMax=32M -- {}", service.daemon(""));
    Ran::of(Command::new(OLD_AGENT).arg0("systemd-run").args(words.split_whitespace())).succeeds();
    node.wait("service.service", "its target", |unit| unit.target == service.target);
    starts
}

fn start_sidecar(node: &Node) -> Process {
    let Volume { store, target, .. } = node.volume("served");
    let path = format!("{}:/usr/local/bin:/usr/bin:/bin", node.directory("empty-dir"));
    // With capabilities, rclone would mount by itself.
    let words = format!("--bounding-set=-all rclone mount {store} {target} --config=");
    Process::spawn(Command::new("setpriv").args(words.split_whitespace()).env("PATH", path))
}

fn apply_with_prefix(name: &str, s3: &S3) -> Pod {
    let (names, prefix) = (renamed(name), format!("memory: 128Mi\n      prefix: {name}"));
    let renames = names.iter().map(|(old, new)| (*old, new.as_str()));
    apply_released_bucket(&s3.url(), &renames.chain([("memory: 128Mi", prefix.as_str())]).collect::<Vec<_>>())
}

/// Whether `now` has each field of `then`.
fn has_fields(now: &Value, then: &Value) -> bool {
    then.as_object()
        .into_iter()
        .flatten()
        .all(|(name, old)| now.get(name).is_some_and(|new| has_fields(new, old)))
}

#[test]
fn all_that_the_release_started_is_adopted_and_its_pending_upload_arrives() {
    let mut s3 = S3::start();
    let uploads = s3.slow_down(10_000_000);
    let Cluster { node } = &Cluster::empty();
    install_release();
    let starts = start_units_of_every_kind(node);
    let sidecar = start_sidecar(node);
    let served = || read(format!("{}/sidecar/name", Node::ROOT));
    assert_eq!(served(), "served");
    let pods = [
        apply_with_prefix("live", &s3),
        apply_with_prefix("pending", &s3),
        apply_example("node-directory", &[]),
    ];
    let [live, pending, directory] = pods.map(Pod::ready);
    directory.sh("echo before > /data/note");

    let held = uploads.write().unwrap();
    fs::write(format!("{}/late", pending.target()), noise(1 << 20)).unwrap();
    let unit = pending.unit(node).name;
    pending.begin_deleting();
    await_that("the flush", || node.unit(&unit).state() == v1::State::Stopping);
    assert_contains(old_cli(&format!("stop {unit} --grace 3s")).succeeds(), "forced");
    pending.delete();
    drop(held);
    let stored = format!("{}/pending/late", s3.bucket);
    assert!(fs::read(&stored).ok() != Some(noise(1 << 20)), "nothing was pending");

    let running = || -> Vec<_> {
        let describe = |unit: v1::Unit| {
            // The release has no field for a bind's pod. The new driver fills it in at the next republish.
            let binds: Vec<_> =
                unit.binds.iter().map(|bind| v1::Bind { pod: String::new(), ..bind.clone() }).collect();
            (unit.state(), unit.name, unit.run, binds, unit.usage.map(|usage| usage.pids))
        };
        units(node).into_iter().map(describe).collect()
    };
    let (before, status) = (running(), old_cli("status daemon -o json").json());
    let series = || Metrics::scrape(&format!("{NODE_ADDRESS}:9746")).text;
    let families: Vec<String> =
        series().lines().filter(|line| line.starts_with("# TYPE")).map(str::to_owned).collect();
    let records = format!("{}/records", node.directory("bind"));
    let writer = Writer::begin(&records);
    helm_with_old_values("upgrade", "/payload/images/chart", "--set agent.image.tag=next,csi.image.tag=next");

    node.cli("set-aside list").succeeds();
    writer.assert_advances();
    writer.finish(&records);
    assert_eq!(served(), "served");
    assert_eq!((running(), &old_cli("info -o json").json()["warnings"]), (before, &json!([])));
    assert!(has_fields(&node.cli("status daemon -o json").json(), &status));
    let now = series();
    families
        .iter()
        .filter(|family| !family.contains("call_errors"))
        .for_each(|family| assert_contains(&now, family));
    starts.iter().for_each(|words| _ = old_cli(words).succeeds());
    for words in
        ["list", "logs daemon", "stats runtime", "cache list", "runtime list", "top --once", "self-test"]
    {
        old_cli(words).succeeds();
    }
    for name in ["daemon", "runtime", "service.service", &live.unit(node).name] {
        assert_eq!(node.crash(name).last_repair.unwrap().failed, 0, "{name}");
    }
    assert_eq!(live.sh("echo after > /data/file; cat /data/file"), "after");

    assert_eq!(agents_request(), "4Gi");
    let elastic = "--set agent.image.tag=next,csi.image.tag=next,agent.memoryBudget=";
    helm_with_old_values("upgrade", "/payload/images/chart", elastic);
    await_that("the request to follow the adopted units", || {
        let requested = node.cli("info -o json").json()["memory_requested_bytes"].as_u64().unwrap();
        agents_request() == format!("{}Mi", requested.div_ceil(1 << 20) + 128)
    });

    let pending = apply_with_prefix("pending", &s3).ready();
    await_that("the pending upload", || fs::read(&stored).ok() == Some(noise(1 << 20)));
    let joiner =
        Pod::create("joiner", with_inline(json!({ "nodeDirectory": "sockets", "size": "16Mi" }))).ready();
    assert_eq!(joiner.sh("cat /data/note"), "before");
    Pod::delete_all(&[live, pending, directory, joiner]);
    assert_eq!(read(format!("{}/live/file", s3.bucket)), "after");
    for unit in units(node) {
        assert_contains(old_cli(&format!("stop {}", unit.name)).succeeds(), "clean");
    }
    drop(sidecar);
    assert_no_volume_is_left(node);
}
