//! Reading a unit's log, whose beginning the keeper may punch out at any moment.

use super::changes::Subscription;
use super::supervised::Supervised;
use crate::unit::{Mask, UnitStatus};
use anyhow::{Context, Result};
use rustix::fs::{SeekFrom, seek};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

const CHUNK_BYTES: u64 = 32 << 10;
/// An error travels in a gRPC header, and clients refuse large ones.
const ERROR_BYTES: u64 = 1500;
const ERROR_LINES: u32 = 10;

pub struct Chunk {
    pub start: u64,
    pub data: Vec<u8>,
    /// How many bytes before it were trimmed unread.
    pub skipped: u64,
}

pub struct LogReader {
    unit: Arc<Supervised>,
    log: File,
    offset: u64,
    /// Where to stop, once that is known. Until then the reader follows.
    end: Option<u64>,
    writes: Option<Subscription>,
}

impl LogReader {
    pub(super) fn open(unit: Arc<Supervised>, tail: Option<u32>, follow: bool) -> Result<Self> {
        let path = unit.node().run_dir.log(unit.read(|record| record.id));
        let writes = follow.then(|| unit.node().file_changes.subscribe(std::slice::from_ref(&path)));
        let log = File::open(&path).with_context(|| format!("cannot open {path:?}"))?;
        let end = log.metadata()?.len();
        let offset = start_of_last_lines(&log, 0, end, tail.unwrap_or(u32::MAX))?;
        Ok(Self { unit, log, offset, end: (!follow).then_some(end), writes })
    }

    /// `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Chunk>> {
        loop {
            let length = self.log.metadata()?.len();
            // `echo > /dev/stderr` in a script opens the log anew, and so empties it.
            if length < self.offset {
                self.offset = 0;
            }
            let end = self.end.unwrap_or(length).min(length);
            let (start, data) =
                read_masked(&self.log, self.offset, end, &self.unit.mask(), self.end.is_none())?;
            if !data.is_empty() {
                let skipped = start - std::mem::replace(&mut self.offset, start + data.len() as u64);
                return Ok(Some(Chunk { start, data, skipped }));
            }
            let Some(writes) = self.writes.as_mut().filter(|_| self.end.is_none()) else { return Ok(None) };
            tokio::select! {
                () = writes.changed() => {}
                _ = self.unit.wait_until(UnitStatus::is_at_rest) => self.end = Some(self.log.metadata()?.len()),
            }
        }
    }
}

/// The last lines after `from`, fit to go in an error message.
pub fn last_lines(path: &Path, from: u64, mask: &Mask) -> String {
    let read_end = || {
        let log = File::open(path)?;
        let end = log.metadata()?.len();
        let from = if from > end { 0 } else { from };
        let start = start_of_last_lines(&log, from.max(end.saturating_sub(ERROR_BYTES)), end, ERROR_LINES)?;
        read_masked(&log, start, end, mask, false)
    };
    let text = String::from_utf8_lossy(&read_end().unwrap_or_default().1).into_owned();
    text.trim_end().replace(|c: char| c.is_control() && c != '\n' && c != '\t', "")
}

/// The last `lines` after `from`, as far as they fit in one chunk.
pub(super) fn newest(
    log: &File,
    from: u64,
    end: u64,
    lines: u32,
    mask: &Mask,
    grows: bool,
) -> io::Result<Chunk> {
    let from = if from > end { 0 } else { from };
    let start = start_of_last_lines(log, from.max(end.saturating_sub(CHUNK_BYTES)), end, lines)?;
    let (start, data) = read_masked(log, start, end, mask, grows)?;
    Ok(Chunk { start, data, skipped: start - from })
}

/// The same as `read`, with secrets starred out, even those that reach past the chunk's edges. While
/// the log `grows`, what may be the start of one is left for the next read.
fn read_masked(log: &File, from: u64, end: u64, mask: &Mask, grows: bool) -> io::Result<(u64, Vec<u8>)> {
    let (start, data) = read(log, from, end)?;
    let lead = mask.reach().min(usize::try_from(start).unwrap_or(usize::MAX));
    let (mut before, mut after) = (vec![0; lead], vec![0; mask.reach()]);
    log.read_at(&mut before, start - lead as u64)?;
    let trail = log.read_at(&mut after, start + data.len() as u64)?;
    let text = [&before, &data, &after[..trail]].concat();
    let decided = text.len() - if grows { mask.undecided(&text) } else { 0 };
    let mut masked = mask.apply(&text)[lead..decided.clamp(lead, lead + data.len())].to_vec();
    // What follows a trimmed part may be the rest of a secret.
    masked.iter_mut().take(if start > from { mask.reach() } else { 0 }).for_each(|byte| *byte = b'*');
    Ok((start, masked))
}

/// Reads a chunk of `from..end`, past whatever has been trimmed, and says where it starts.
fn read(log: &File, from: u64, end: u64) -> io::Result<(u64, Vec<u8>)> {
    let mut start = first_kept(log, from);
    loop {
        let mut data = vec![0; usize::try_from(end.saturating_sub(start).min(CHUNK_BYTES)).unwrap_or(0)];
        let length = log.read_at(&mut data, start)?;
        data.truncate(length);
        // A hole reads as zeros, so what was trimmed meanwhile must be read again.
        match first_kept(log, start) {
            now if now == start => return Ok((start, data)),
            now => start = now,
        }
    }
}

fn first_kept(log: &File, from: u64) -> u64 {
    seek(log, SeekFrom::Data(from)).or_else(|_| seek(log, SeekFrom::End(0))).unwrap_or(from).max(from)
}

/// Where the last `count` lines of `from..end` begin. A line that was trimmed in part is left out.
fn start_of_last_lines(log: &File, from: u64, end: u64, count: u32) -> io::Result<u64> {
    if count == 0 {
        return Ok(end);
    }
    let first = first_kept(log, from);
    let (mut lines, mut earliest) = (0, None);
    // The final newline ends the last line, and begins none.
    let mut until = end.saturating_sub(1);
    while until > first {
        let (start, data) = read(log, until.saturating_sub(CHUNK_BYTES).max(first), until)?;
        for (index, _) in data.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
            earliest = Some(start + index as u64 + 1);
            lines += 1;
            if lines == count {
                return Ok(start + index as u64 + 1);
            }
        }
        until = until.saturating_sub(CHUNK_BYTES);
    }
    Ok(earliest.filter(|_| first > from).unwrap_or(first))
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::fs::{FallocateFlags, fallocate};
    use std::io::Write;

    fn log(text: &[u8]) -> tempfile::NamedTempFile {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(text).unwrap();
        file
    }

    fn tail(file: &File, count: u32) -> String {
        let end = file.metadata().unwrap().len();
        String::from_utf8(read(file, start_of_last_lines(file, 0, end, count).unwrap(), end).unwrap().1)
            .unwrap()
    }

    #[test]
    fn a_tail_counts_lines_with_or_without_a_final_newline() {
        assert_eq!(
            [0, 1, 2, 9].map(|n| tail(log(b"a\nb\nc\n").as_file(), n)),
            ["", "c\n", "b\nc\n", "a\nb\nc\n"]
        );
        assert_eq!(tail(log(b"a\nb").as_file(), 1), "b");
        assert_eq!(tail(log(b"").as_file(), 1), "");
    }

    #[test]
    fn a_trimmed_log_starts_at_its_first_whole_line() {
        let file = log(&[&[b'x'; 65540][..], b"\nkept\n"].concat());
        fallocate(file.as_file(), FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 65536).unwrap();
        assert_eq!(tail(file.as_file(), u32::MAX), "kept\n");
    }

    #[test]
    fn a_secret_is_starred_out_across_chunks_and_held_back_while_it_is_written() {
        let (mask, file) = (Mask::of(&[b"secret".to_vec()]), log(b"a secret b sec"));
        let chunk = |from, end, grows| {
            String::from_utf8(read_masked(file.as_file(), from, end, &mask, grows).unwrap().1).unwrap()
        };
        assert_eq!(
            [chunk(0, 5, true), chunk(5, 14, true), chunk(11, 14, true), chunk(11, 14, false)],
            ["a ***", "*** b ", "", "sec"]
        );
    }

    #[test]
    fn an_error_gets_this_runs_lines_without_control_characters() {
        assert_eq!(
            last_lines(log(b"old run\n\x1b[31mbad \xff key\r\n").path(), 8, &Mask::default()),
            "[31mbad \u{fffd} key"
        );
        assert_eq!(last_lines(log(&[b'x'; 9000]).path(), 0, &Mask::default()).len(), 1500);
    }
}
