//! The long-running tests, which `make test-all` adds.

use crate::kill_points::{Victim, bind_and_unbind, restart, start, stop};
use crate::neighbours::{as_the_driver_does, look_up_each};
use crate::rig::*;

#[test]
fn a_start_survives_a_kill_of_the_supervisor_alone_at_every_step() {
    start(Victim::Supervisor);
}

#[test]
fn a_stop_survives_a_kill_of_the_supervisor_alone_at_every_step() {
    stop(Victim::Supervisor);
}

#[test]
fn a_stop_survives_a_kill_inside_every_helper() {
    stop(Victim::Helper);
}

#[test]
fn a_restart_survives_a_kill_of_the_supervisor_alone_at_every_step() {
    restart(Victim::Supervisor);
}

#[test]
fn a_bind_and_an_unbind_survive_a_kill_of_the_whole_agent_at_every_step() {
    bind_and_unbind(Victim::Everything);
}

#[test]
fn the_drivers_load_grows_as_its_volumes_do() {
    let mut node = Node::with("--probe-interval 24h --default-memory-request 1Mi");
    node.watch_for(PATIENCE * 15);
    for (first, count) in [(0, 30), (30, 300)] {
        (first..count).for_each(|index| _ = node.mount(&format!("v{index}"), "", ""));
        let (filtered, whole) = (
            look_up_each(&node, count, as_the_driver_does),
            look_up_each(&node, count, |_| v1::ListRequest::default()),
        );
        println!(
            "{count} volumes, each looked up once, in file reads and ticks: {filtered:?} by target, {whole:?} by whole lists"
        );
        assert_eq!(filtered.0, 0);
    }
}
