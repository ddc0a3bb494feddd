//! Starts services through D-Bus, in the same way for systemd and for the agent.

use super::*;
use std::io::{BufRead, BufReader};
use std::os::unix::net::UnixStream;
use zbus::{Message, Variant};

pub const AGENTS_BUS: &str = "/run/mountwarden/systemd/private";

/// A connection whose replies and signals are read and dropped.
pub fn connect(socket: &str) -> UnixStream {
    let mut bus = UnixStream::connect(socket).unwrap();
    let mut input = BufReader::new(bus.try_clone().unwrap());
    bus.write_all(b"\0AUTH EXTERNAL 30\r\n").unwrap();
    input.read_line(&mut String::new()).unwrap();
    bus.write_all(b"BEGIN\r\n").unwrap();
    std::thread::spawn(move || std::io::copy(&mut input, &mut std::io::sink()));
    bus
}

pub fn start_transient_unit(mut bus: &UnixStream, name: &str, target: &str) {
    let properties = vec![
        ("ExecStart", Variant::from(vec![(daemon(target)[0], daemon(target).to_vec(), false)])),
        ("MemoryMax", (64_u64 << 20).into()),
        ("CPUQuotaPerSecUSec", 2_000_000_u64.into()),
    ];
    let call = Message::method_call("/org/freedesktop/systemd1", "StartTransientUnit")
        .interface("org.freedesktop.systemd1.Manager");
    let others: Vec<(&str, Vec<(&str, Variant<'_>)>)> = Vec::new();
    bus.write_all(call.build(&(name, "fail", properties, others)).unwrap().data()).unwrap();
}

/// Starts 60 mounts, two a second. Returns their targets.
pub fn start_sixty(node: &Node, bus: &UnixStream, name: &str) -> Vec<String> {
    let targets: Vec<String> = (0..60).map(|index| node.directory(&format!("{name}{index}"))).collect();
    let began = Instant::now();
    for (count, target) in (1..).zip(&targets) {
        start_transient_unit(bus, &format!("{name}{count}.service"), target);
        await_mount(target);
        sleep_until(began + Duration::from_millis(500) * count);
    }
    targets
}
