//! Reads a unit's log for a caller, and follows it if asked.

use super::file::{Chunk, read_masked, start_of_last_lines};
use crate::supervisor::env::Subscription;
use crate::supervisor::unit::Unit;
use crate::unit::UnitStatus;
use anyhow::{Context, Result};
use std::fs::File;
use std::sync::Arc;

pub struct LogReader {
    unit: Arc<Unit>,
    log: File,
    offset: u64,
    /// Where to stop. `None` while the reader follows a unit that may still write.
    end: Option<u64>,
    writes: Option<Subscription>,
}

impl LogReader {
    pub(in crate::supervisor) fn open(unit: Arc<Unit>, tail: Option<u32>, follow: bool) -> Result<Self> {
        let path = unit.log_path();
        let writes = follow.then(|| unit.env().file_watcher().subscribe(std::slice::from_ref(&path)));
        let log = File::open(&path).with_context(|| format!("cannot open {path:?}"))?;
        let end = log.metadata()?.len();
        let offset = start_of_last_lines(&log, 0, end, tail.unwrap_or(u32::MAX))?;
        Ok(Self { unit, log, offset, end: (!follow).then_some(end), writes })
    }

    /// `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Chunk>> {
        loop {
            let length = self.log.metadata()?.len();
            // `echo > /dev/stderr` in a script reopens the log, and so empties it.
            if length < self.offset {
                self.offset = 0;
            }
            let end = self.end.unwrap_or(length).min(length);
            let chunk = read_masked(&self.log, self.offset, end, &self.unit.mask(), self.end.is_none())?;
            if !chunk.data.is_empty() {
                self.offset = chunk.start + chunk.data.len() as u64;
                return Ok(Some(chunk));
            }
            let (Some(writes), None) = (&mut self.writes, self.end) else { return Ok(None) };
            tokio::select! {
                () = writes.changed() => {}
                _ = self.unit.wait_until(UnitStatus::is_at_rest) => self.end = Some(self.log.metadata()?.len()),
            }
        }
    }
}
