//! The life cycle that must work on every host: a daemon from a runtime, under limits, with a consumer.

use crate::rig::*;

pub struct Workload<'a> {
    node: &'a Node,
    pub bind: String,
    pub consumer: Option<Container>,
}

impl<'a> Workload<'a> {
    const NAME: &'static str = "workload";

    /// The daemon's files are in its cache, so it keeps the disk busy in every way that a real daemon does.
    pub fn mount(node: &'a Node, subtree: &str) -> Self {
        let mut runtime = tar::Builder::new(fs::File::create("/var/scratch/testfs.tar").unwrap());
        runtime.append_path_with_name("/payload/testfs", "testfs").unwrap();
        drop(runtime);
        node.cli("runtime import testfs /var/scratch/testfs.tar").succeeds();
        fs::write("/var/scratch/key", "made-up-key").unwrap();
        let bind = format!("{}/{}", Node::ROOT, Self::NAME);
        node.cli(&format!(
            "mount {} --bind {bind} --create-target --runtime testfs --cache --secret key=@/var/scratch/key \
             --memory 32Mi --cpu 500m --expand -- /testfs $(MOUNTWARDEN_TARGET) $(MOUNTWARDEN_CACHE) --fusermount",
            Self::NAME
        ))
        .succeeds();
        fs::write(format!("{bind}/file"), "contents").unwrap();
        let workload = Self { node, consumer: Some(Container::of(&bind)), bind };
        let cgroup = cgroup_of(workload.daemon());
        assert!(cgroup.starts_with(&format!("/sys/fs/cgroup{subtree}/")), "{cgroup}");
        workload.assert_works();
        workload
    }

    pub fn daemon(&self) -> u32 {
        self.node.pid(Self::NAME)
    }

    #[track_caller]
    pub fn assert_works(&self) {
        assert_eq!(the_mount_at(&self.bind).kind, "fuse.testfs");
        assert_eq!(read(format!("{}/file", self.bind)), "contents");
        self.consumer.iter().for_each(|consumer| assert_eq!(consumer.read("/data/file"), "contents"));
        let daemon = self.daemon();
        let limit = |file| read(format!("{}/{file}", cgroup_of(daemon)));
        assert_eq!(["memory.max", "cpu.max"].map(limit), ["33554432", "50000 100000"]);
        assert_eq!(read(format!("/proc/{daemon}/root/run/mountwarden/secrets/current/key")), "made-up-key");
        let volumes =
            mounts_of(&daemon.to_string()).into_iter().filter(|mount| mount.point.starts_with("/var"));
        assert_eq!(volumes.collect::<Vec<_>>(), []);
    }

    /// Makes the daemon exceed its limit, and returns what the next run repaired.
    pub fn overrun(&self) -> v1::Repair {
        let run = self.node.unit(Self::NAME).run;
        fs::metadata(format!("{}/!eat", self.bind)).unwrap_err();
        let unit = self.node.wait_ready(Self::NAME, run + 1);
        assert_eq!(unit.last_ending.unwrap().reason(), v1::Reason::Oom);
        unit.last_repair.unwrap()
    }

    pub fn assert_heals(&self) {
        assert_eq!(self.overrun().failed, 0);
        self.assert_works();
    }

    /// Checks that no write fails and that the daemon is not restarted.
    pub fn assert_survives(&self, disturbance: impl FnOnce()) {
        let (daemon, records) = (self.daemon(), format!("{}/records", self.bind));
        let writer = Writer::begin(&records);
        disturbance();
        wait_until("the agent", || self.node.cli("health").code == Some(0));
        writer.assert_advances();
        writer.finish(&records);
        assert_eq!(self.daemon(), daemon);
        self.assert_works();
    }

    /// The consumer exits before the drain, as a pod would.
    pub fn assert_drained_by(mut self, drain: impl FnOnce()) {
        let (daemon, cgroup) = (self.daemon(), cgroup_of(self.daemon()));
        self.consumer = None;
        drain();
        assert_eq!((mounts_at(&self.bind), is_alive(daemon), exists(&cgroup)), (vec![], false, false));
    }
}

/// Returns the warnings.
#[track_caller]
pub fn assert_self_test_passes(ran: Ran) -> String {
    let steps = ran.json();
    let with = |result: &str, key: &str| -> Vec<&str> {
        let steps = steps.as_array().unwrap().iter();
        steps.filter(|step| step["result"] == result).map(|step| step[key].as_str().unwrap()).collect()
    };
    assert_eq!(with("ok", "check"), ["mount", "memory limit", "repair", "stop"]);
    assert!(!names(Node::ROOT).iter().any(|name| name.contains("self-test")));
    with("warning", "message").join("\n")
}
