//! The error that a caller gets for a unit that failed: the cause, and the last lines of its log.

use super::file::last_lines;
use crate::supervisor::record::Record;
use crate::supervisor::unit::Unit;
use crate::unit::{Cause, Code, Refusal};

pub fn describe_failure(unit: &Unit, record: &Record) -> Refusal {
    let ending = record.status.ending.as_ref();
    let cause = ending.map_or(&Cause::Unknown, |ending| &ending.cause);
    let mut message = format!("{} {cause}", record.key.name);
    if matches!(cause, Cause::Exited(_))
        && record.spec.mounts()
        && ending.is_some_and(|ending| !ending.was_ready)
    {
        message += " before its mount answered";
    }
    if let Some(why) = &record.status.stuck {
        message += &format!(", and is stuck: {why}");
    }
    let lines = last_lines(&unit.log_path(), record.log_offset, &unit.mask());
    if !lines.is_empty() {
        message += &format!("; its last lines:\n{lines}");
    }
    let code = match cause {
        Cause::NotStarted(_) => Code::FailedPrecondition,
        Cause::StartTimeout => Code::DeadlineExceeded,
        _ => Code::Internal,
    };
    code.because(message)
}
