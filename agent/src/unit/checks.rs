//! Validation of single fields, shared by several parts of a request.

use super::Refusal;
use std::path::Path;
use std::time::Duration;

const MAX_ARGUMENTS: usize = 4096;
/// The kernel's `MAX_ARG_STRLEN`, less the NUL.
pub const MAX_STRING_BYTES: usize = (128 << 10) - 1;
pub const MAX_PATH_BYTES: usize = 4095;
pub const MAX_DURATION: Duration = Duration::from_secs(24 * 60 * 60);

pub fn check_duration(field: &str, duration: Option<Duration>) -> Result<(), Refusal> {
    match duration {
        Some(duration) if duration > MAX_DURATION => {
            Err(Refusal::invalid(field, "is too long; give at most 24h"))
        }
        _ => Ok(()),
    }
}

pub fn check_argv(field: &str, argv: &[String]) -> Result<(), Refusal> {
    check_count(field, argv.len(), MAX_ARGUMENTS)?;
    for (index, argument) in argv.iter().enumerate() {
        check_text(&format!("{field}[{index}]"), argument, MAX_STRING_BYTES)?;
    }
    match argv.first().filter(|program| !program.is_empty()) {
        None => Err(Refusal::invalid(field, "names no program")),
        Some(program) if program.contains('/') && !program.starts_with('/') => Err(Refusal::invalid(
            field,
            format!("{program:?} is relative; give an absolute path, or a bare name to look up in PATH"),
        )),
        Some(_) => Ok(()),
    }
}

pub fn check_path(field: &str, path: &Path) -> Result<(), Refusal> {
    check_text(field, &path.to_string_lossy(), MAX_PATH_BYTES)?;
    if !path.is_absolute() {
        return Err(Refusal::invalid(field, format!("{path:?} is not absolute; start it with /")));
    }
    Ok(())
}

pub fn check_text(field: &str, text: &str, max_bytes: usize) -> Result<(), Refusal> {
    if text.contains('\0') {
        return Err(Refusal::invalid(field, "contains a NUL byte; remove it"));
    }
    if text.len() > max_bytes {
        return Err(Refusal::invalid(field, format!("has {} bytes; the most is {max_bytes}", text.len())));
    }
    Ok(())
}

pub fn check_count(field: &str, count: usize, max: usize) -> Result<(), Refusal> {
    if count > max {
        return Err(Refusal::invalid(field, format!("has {count} entries; the most is {max}")));
    }
    Ok(())
}

/// Refuses the first field whose condition holds. An option that cannot be honoured is never ignored.
pub fn refuse_any<const N: usize>(cases: [(bool, &str, &str); N]) -> Result<(), Refusal> {
    cases
        .into_iter()
        .find(|(holds, ..)| *holds)
        .map_or(Ok(()), |(_, field, why)| Err(Refusal::invalid(field, why)))
}
