//! The long runs, which `make test-all` adds.

use crate::kill_points::{Victim, bind_and_unbind, restart, start, stop};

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
