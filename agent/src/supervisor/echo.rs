//! Copies what daemons write into the agent's own log, where `kubectl logs` finds it.
//!
//! Once a second it takes a unit's newest lines and skips the rest. So a flood costs no more than a
//! trickle, and a daemon's last words are never the ones left out.

use super::logs;
use super::supervised::Supervised;
use crate::unit::Phase;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

const TICK: Duration = Duration::from_secs(1);

impl Supervised {
    /// Begins at the present end of the log, and goes on until the unit is gone.
    pub(super) fn begin_echo(self: &Arc<Self>) {
        if self.node().settings.echo_lines == 0 || self.read(|record| record.spec.program().is_none()) {
            return;
        }
        let path = self.node().run_dir.log(self.read(|record| record.id));
        match File::open(&path).and_then(|log| Ok((log.metadata()?.len(), log))) {
            Ok((offset, log)) => _ = tokio::spawn(Arc::clone(self).echo(path, log, offset)),
            Err(error) => tracing::error!("cannot open {path:?}: {error}"),
        }
    }

    async fn echo(self: Arc<Self>, path: PathBuf, log: File, mut offset: u64) -> io::Result<()> {
        let mut seen = offset;
        loop {
            let (end, is_gone) =
                (log.metadata()?.len(), self.read(|record| record.status.phase == Phase::Gone));
            let is_quiet = std::mem::replace(&mut seen, end) == end;
            let lines = self.node().settings.echo_lines;
            let mut chunk = logs::newest(&log, offset, end, lines, &self.mask(), !is_gone)?;
            if !is_quiet && !is_gone {
                // The rest of the last line is probably on its way.
                chunk.data.truncate(memchr::memrchr(b'\n', &chunk.data).map_or(0, |index| index + 1));
            }
            offset = chunk.start + chunk.data.len() as u64;
            self.print(&chunk);
            if is_gone {
                return Ok(());
            }
            if !is_quiet || !chunk.data.is_empty() {
                tokio::time::sleep(TICK).await;
                continue;
            }
            let mut writes = self.node().file_changes.subscribe(std::slice::from_ref(&path));
            if log.metadata()?.len() == end {
                tokio::select! {
                    () = writes.changed() => {}
                    _ = self.wait_until(|status| status.phase == Phase::Gone) => {}
                }
            }
        }
    }

    fn print(&self, chunk: &logs::Chunk) {
        let key = self.read(|record| record.key.clone());
        let (unit, owner) = (&key.name, &key.owner);
        if chunk.skipped > 0 {
            tracing::info!(%unit, %owner, bytes = chunk.skipped, "Output skipped");
        }
        for line in String::from_utf8_lossy(&chunk.data).lines() {
            tracing::info!(%unit, %owner, ?line, "Output");
        }
    }
}
