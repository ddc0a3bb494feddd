//! The agent's own log. A reader that lags, as a container runtime that is down does, loses lines
//! and never holds up the supervisor.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::io::{self, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// A pipe that is writable at all takes this much without blocking.
const PIPE_BUF: usize = 4096;
/// How much of each second may go to waiting for the reader.
const PATIENCE: Duration = Duration::from_millis(250);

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
    fn offer_patiently(&mut self, bytes: &[u8]) -> bool {
        let began = Instant::now();
        if began - self.second_began >= Duration::from_secs(1) {
            (self.second_began, self.waited) = (began, Duration::ZERO);
        }
        let was_taken = offer(bytes, &PATIENCE.saturating_sub(self.waited).try_into().unwrap_or_default());
        self.waited += began.elapsed();
        was_taken
    }
}

impl Write for Console {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.lost_lines > 0 {
            let notice = format!("\n{} lines were lost, because no one read this log\n", self.lost_lines);
            if offer(notice.as_bytes(), &Timespec::default()) {
                self.lost_lines = 0;
            }
        }
        if self.lost_lines > 0 || !line.chunks(PIPE_BUF).all(|chunk| self.offer_patiently(chunk)) {
            self.lost_lines += 1;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The descriptor is shared with other processes, so it cannot be made non-blocking.
fn offer(bytes: &[u8], patience: &Timespec) -> bool {
    let mut stderr = io::stderr();
    poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], Some(patience)) == Ok(1)
        && stderr.write_all(bytes).is_ok()
}
