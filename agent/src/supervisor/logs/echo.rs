//! Copies what daemons write into the agent's own log, where `kubectl logs` finds it.
//!
//! Once a second it takes a unit's newest lines and skips the rest. So a flood costs no more than a trickle, and
//! a daemon's last lines are always copied.

use super::file::{self, Chunk};
use crate::supervisor::unit::Unit;
use crate::unit::Phase;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

const TICK: Duration = Duration::from_secs(1);

/// Begins at the present end of the log, and goes on until the unit is gone.
pub fn start_echo(unit: &Arc<Unit>) {
    if unit.env().settings().echo_lines == 0 || unit.read(|record| record.spec.program().is_none()) {
        return;
    }
    let path = unit.log_path();
    match File::open(&path).and_then(|log| Ok((log.metadata()?.len(), log))) {
        Ok((offset, log)) => _ = tokio::spawn(echo(Arc::clone(unit), log, offset)),
        Err(error) => tracing::error!("cannot open {path:?}: {error}"),
    }
}

async fn echo(unit: Arc<Unit>, log: File, mut offset: u64) -> io::Result<()> {
    let mut last_end = offset;
    loop {
        let end = log.metadata()?.len();
        let is_gone = unit.read(|record| record.status.phase == Phase::Gone);
        let is_quiet = std::mem::replace(&mut last_end, end) == end;
        let lines = unit.env().settings().echo_lines;
        let mut chunk = file::newest(&log, offset, end, lines, &unit.mask(), !is_gone)?;
        if !is_quiet && !is_gone {
            // The rest of the last line is probably still to come.
            chunk.data.truncate(memchr::memrchr(b'\n', &chunk.data).map_or(0, |index| index + 1));
        }
        offset = chunk.start + chunk.data.len() as u64;
        print(&unit, &chunk);
        if is_gone {
            return Ok(());
        }
        if !is_quiet || !chunk.data.is_empty() {
            tokio::time::sleep(TICK).await;
            continue;
        }
        let mut writes = unit.env().file_watcher().subscribe(&[unit.log_path()]);
        if log.metadata()?.len() == end {
            tokio::select! {
                () = writes.changed() => {}
                _ = unit.wait_until(|status| status.phase == Phase::Gone) => {}
            }
        }
    }
}

fn print(unit: &Unit, chunk: &Chunk) {
    let (name, owner) = unit.read(|record| (record.log_name(), record.key.owner.clone()));
    if chunk.skipped > 0 {
        tracing::info!(unit = %name, %owner, bytes = chunk.skipped, "Output skipped");
    }
    for line in String::from_utf8_lossy(&chunk.data).lines() {
        tracing::info!(unit = %name, %owner, ?line, "Output");
    }
}
