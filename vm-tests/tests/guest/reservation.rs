//! The elastic budget, with the test in the sizer's place.

use crate::rig::*;

const MIB: u64 = 1 << 20;

struct Sizer<'a> {
    node: &'a Node,
    demands: tonic::Streaming<v1::WatchDemandResponse>,
}

impl<'a> Sizer<'a> {
    fn new(node: &'a Node) -> Self {
        Self { node, demands: node.call(node.client().watch_demand(v1::WatchDemandRequest {})).unwrap() }
    }

    /// Waits for a demand, in mebibytes, and returns its serial.
    fn await_demand(&mut self, requested: u64, waiting: &[u64]) -> u64 {
        let waiting: Vec<u64> = waiting.iter().map(|amount| amount * MIB).collect();
        wait_for("the demand", || {
            let next = async { tokio::time::timeout(PATIENCE, self.demands.message()).await };
            let demand = self.node.runtime.block_on(next).unwrap().unwrap().unwrap();
            (demand.requested_bytes == requested * MIB && demand.waiting_bytes == waiting)
                .then_some(demand.serial)
        })
    }

    /// Returns what the units request.
    fn reserve(&self, serial: u64, mebibytes: u64, problem: &str) -> u64 {
        let request = v1::ReserveRequest { serial, reserved_bytes: mebibytes * MIB, problem: problem.into() };
        self.node.call(self.node.client().reserve(request)).unwrap().requested_bytes / MIB
    }
}

#[test]
fn a_start_or_a_resize_waits_until_its_memory_is_set_aside_or_is_refused_with_the_sizers_cause() {
    let node = Node::with("--memory-budget 1Gi --memory-reservation 64Mi");
    node.cli("run small --memory 48Mi -- sleep 1000").succeeds();
    let mut sizer = Sizer::new(&node);
    let earlier = sizer.await_demand(48, &[]);

    let start = node.begin("run large --memory 128Mi -- sleep 1000");
    let serial = sizer.await_demand(48, &[128]);
    sizer.reserve(earlier, 64, "this answers no waiting start");
    assert!(node.find("large").is_none());
    sizer.reserve(serial, 176, "");
    start.finish().succeeds();
    sizer.await_demand(176, &[]);

    let resize = node.begin("set-limits small --memory 80Mi");
    let serial = sizer.await_demand(176, &[32]);
    sizer.reserve(serial, 176, "the node is full");
    assert_contains(resize.finish().fails(Code::ResourceExhausted), "the node is full");
    assert_eq!(read(format!("{}/memory.max", cgroup_of(node.pid("small")))), (48 * MIB).to_string());
    assert_contains(
        node.cli("run huge --memory 1Gi -- true").fails(Code::ResourceExhausted),
        "memoryCeiling",
    );

    node.stop_cleanly("large");
    let serial = sizer.await_demand(48, &[]);
    assert_eq!(sizer.reserve(serial, 64, ""), 48);
    let info = node.cli("info -o json").json();
    assert_eq!((&info["memory_reserved_bytes"], &info["warnings"]), (&json!(64 * MIB), &json!([])));
}

#[test]
fn a_new_agent_keeps_units_that_exceed_its_reservation_and_asks_for_their_memory() {
    let mut node = Node::with("--memory-budget 1Gi");
    let volume = node.mount("a", "--memory 256Mi", "");
    let fixed = node.call(node.client().reserve(v1::ReserveRequest::default()));
    assert_eq!(fixed.unwrap_err().code(), Code::FailedPrecondition);

    node.end_supervisor(Signal::KILL);
    node.flags.extend(["--memory-reservation", "64Mi"].map(String::from));
    node.serve();
    Sizer::new(&node).await_demand(256, &[]);
    assert_contains(node.cli("info").succeeds(), "the units request 256Mi of memory, and 64Mi is set aside");
    node.crash("a");
    volume.assert_works();
    assert_contains(node.cli("run b -- true").fails(Code::ResourceExhausted), "no sizer answers");
}
