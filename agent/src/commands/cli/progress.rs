//! A progress line on a terminal, while a call is waiting.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(200);
const CLEAR_LINE: &str = "\r\x1b[K";

pub async fn with_progress<T>(what: &str, call: impl Future<Output = T>) -> T {
    if !stderr().is_terminal() {
        return call.await;
    }
    let began = Instant::now();
    let mut call = std::pin::pin!(call);
    let mut spinner = ['|', '/', '-', '\\'].into_iter().cycle();
    loop {
        let finished = tokio::time::timeout(TICK, &mut call).await;
        let _ = write!(stderr(), "{CLEAR_LINE}");
        if let Ok(result) = finished {
            return result;
        }
        let _ = write!(
            stderr(),
            "{} {} ({}s)",
            spinner.next().unwrap_or(' '),
            what.escape_debug(),
            began.elapsed().as_secs()
        );
    }
}
