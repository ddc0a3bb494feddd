//! Reads a log file, whose beginning the keeper may punch out at any moment.

use crate::unit::Mask;
use rustix::fs::{SeekFrom, seek};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

const CHUNK_BYTES: u64 = 32 << 10;
/// An error travels in a gRPC header, and clients refuse large ones.
const ERROR_BYTES: u64 = 1500;
const ERROR_LINES: u32 = 10;

#[derive(Default)]
pub struct Chunk {
    pub start: u64,
    pub data: Vec<u8>,
    /// How many bytes before `start` were passed over.
    pub skipped: u64,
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
    let text = String::from_utf8_lossy(&read_end().unwrap_or_default().data).into_owned();
    text.trim_end().replace(|c: char| c.is_control() && c != '\n' && c != '\t', "")
}

/// The last `lines` after `from`, as far as they fit in one chunk.
pub fn newest(log: &File, from: u64, end: u64, lines: u32, mask: &Mask, grows: bool) -> io::Result<Chunk> {
    let from = if from > end { 0 } else { from };
    let start = start_of_last_lines(log, from.max(end.saturating_sub(CHUNK_BYTES)), end, lines)?;
    let chunk = read_masked(log, start, end, mask, grows)?;
    Ok(Chunk { skipped: chunk.start - from, ..chunk })
}

/// Like `read`, with secrets masked, even those that cross the chunk's edges. While the log `grows`, bytes that
/// may begin a secret are left for the next read.
pub fn read_masked(log: &File, from: u64, end: u64, mask: &Mask, grows: bool) -> io::Result<Chunk> {
    let Chunk { start, data, skipped } = read(log, from, end)?;
    let lead = mask.reach().min(usize::try_from(start).unwrap_or(usize::MAX));
    let (mut before, mut after) = (vec![0; lead], vec![0; mask.reach()]);
    log.read_at(&mut before, start - lead as u64)?;
    let trail = log.read_at(&mut after, start + data.len() as u64)?;
    let text = [&before, &data, &after[..trail]].concat();
    let decided = text.len() - if grows { mask.undecided(&text) } else { 0 };
    let mut masked = mask.apply(&text)[lead..decided.clamp(lead, lead + data.len())].to_vec();
    // What follows a trimmed part may be the rest of a secret.
    if skipped > 0 {
        masked.iter_mut().take(mask.reach()).for_each(|byte| *byte = b'*');
    }
    Ok(Chunk { start, data: masked, skipped })
}

/// Reads a chunk of `from..end`, beginning after whatever has been trimmed.
fn read(log: &File, from: u64, end: u64) -> io::Result<Chunk> {
    let mut start = first_kept(log, from);
    loop {
        let mut data = vec![0; usize::try_from(end.saturating_sub(start).min(CHUNK_BYTES)).unwrap_or(0)];
        let length = log.read_at(&mut data, start)?;
        data.truncate(length);
        // A hole reads as zeros, so what was trimmed meanwhile must be read again.
        match first_kept(log, start) {
            now if now == start => return Ok(Chunk { start, data, skipped: start - from }),
            now => start = now,
        }
    }
}

fn first_kept(log: &File, from: u64) -> u64 {
    seek(log, SeekFrom::Data(from)).or_else(|_| seek(log, SeekFrom::End(0))).unwrap_or(from).max(from)
}

/// Where the last `count` lines of `from..end` begin. A line that was trimmed in part is left out.
pub fn start_of_last_lines(log: &File, from: u64, end: u64, count: u32) -> io::Result<u64> {
    if count == 0 {
        return Ok(end);
    }
    let first = first_kept(log, from);
    let (mut lines, mut earliest) = (0, None);
    // The final newline ends the last line, and begins none.
    let mut until = end.saturating_sub(1);
    while until > first {
        let Chunk { start, data, .. } = read(log, until.saturating_sub(CHUNK_BYTES).max(first), until)?;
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
        String::from_utf8(read(file, start_of_last_lines(file, 0, end, count).unwrap(), end).unwrap().data)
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
            String::from_utf8(read_masked(file.as_file(), from, end, &mask, grows).unwrap().data).unwrap()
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
