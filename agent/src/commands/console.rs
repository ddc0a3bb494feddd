//! The agent's own log. If its reader lags, as when the container runtime is down, lines are dropped so that the
//! supervisor is not blocked.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::io::{self, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// A writable pipe accepts this many bytes without blocking.
const PIPE_BUF: usize = 4096;
/// The longest time in each second that is spent waiting for the reader.
const MAX_WAIT_PER_SECOND: Duration = Duration::from_millis(250);

pub fn open() {
    tracing_subscriber::fmt()
        .with_writer(Mutex::new(Console {
            lost_lines: 0,
            second_began: Instant::now(),
            waited: Duration::ZERO,
        }))
        .with_target(false)
        .log_internal_errors(false)
        .init();
}

struct Console {
    lost_lines: u64,
    second_began: Instant,
    waited: Duration,
}

impl Console {
    fn write_within_budget(&mut self, bytes: &[u8]) -> bool {
        let began = Instant::now();
        if began - self.second_began >= Duration::from_secs(1) {
            (self.second_began, self.waited) = (began, Duration::ZERO);
        }
        let was_written =
            try_write(bytes, &MAX_WAIT_PER_SECOND.saturating_sub(self.waited).try_into().unwrap_or_default());
        self.waited += began.elapsed();
        was_written
    }
}

impl Write for Console {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.lost_lines > 0 {
            let notice = format!("\n{} lines were lost, because no one read this log\n", self.lost_lines);
            if try_write(notice.as_bytes(), &Timespec::default()) {
                self.lost_lines = 0;
            }
        }
        if self.lost_lines > 0 || !line.chunks(PIPE_BUF).all(|chunk| self.write_within_budget(chunk)) {
            self.lost_lines += 1;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Polls first, because the descriptor is shared with other processes and cannot be made non-blocking.
fn try_write(bytes: &[u8], timeout: &Timespec) -> bool {
    let mut stderr = io::stderr();
    poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], Some(timeout)) == Ok(1)
        && stderr.write_all(bytes).is_ok()
}
