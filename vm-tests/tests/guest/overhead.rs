//! No test of speed: it prints how much time the agent adds to a bare start of squashfuse.

use crate::rig::*;
use rustix::event::{PollFd, PollFlags, poll};

#[test]
fn time_added_to_a_bare_start() {
    let node = Node::new();
    sh(
        "mkdir /var/scratch/tree; echo x > /var/scratch/tree/file; mksquashfs /var/scratch/tree /var/scratch/image -quiet -no-progress",
    );
    let (mut client, mut bare_daemons) = (node.client(), Vec::new());
    let (mut bare, mut supervised) = (Vec::new(), Vec::new());
    // The two take turns, because the emulator's speed drifts.
    for index in 0..60 {
        let [first, second] = ["bare", "supervised"].map(|kind| node.volume(&format!("{kind}{index}")));
        let (table, began) = (fs::File::open("/proc/self/mountinfo").unwrap(), Instant::now());
        bare_daemons.push(Process::spawn(Command::new("squashfuse").args([
            "-f",
            "/var/scratch/image",
            &first.target,
        ])));
        while rustix::fs::statfs(&first.target).unwrap().f_type != 0x6573_5546 {
            poll(&mut [PollFd::new(&table, PollFlags::PRI)], None).unwrap();
        }
        bare.push(began.elapsed().as_secs_f64() * 1000.0);
        std::thread::sleep(Duration::from_millis(300));

        let resources = Some(v1::Resources {
            memory_limit_bytes: Some(16 << 20),
            cpu_limit_millis: Some(1000),
            ..Default::default()
        });
        let spec = v1::Spec {
            resources,
            ..v1::Spec::program(["squashfuse", "-f", "/var/scratch/image", &second.target]).on(&second.target)
        };
        let began = Instant::now();
        node.call(client.start(v1::StartRequest::new(&second.name, spec))).unwrap();
        supervised.push(began.elapsed().as_secs_f64() * 1000.0);
        assert_eq!([read(first.path("file")), read(second.path("file"))], ["x", "x"]);
        std::thread::sleep(Duration::from_millis(300));
    }
    let added = supervised.iter().zip(&bare).map(|(supervised, bare)| supervised - bare).collect();
    for (what, mut times) in [("bare", bare), ("through gRPC", supervised), ("added", added)] {
        times.sort_by(f64::total_cmp);
        println!("{what}: median {:.1} ms, 90th percentile {:.1} ms", times[30], times[54]);
    }
    let sizes = [node.supervisor_pid(), node.keeper_pid()]
        .map(|pid| number(&format!("/proc/{pid}/smaps_rollup"), "Pss:"));
    println!("PSS of supervisor and keeper with 60 mounts: {sizes:?} KiB");
}
