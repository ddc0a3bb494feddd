//! Readers that hash, decompress and limit an untrusted archive.

use flate2::bufread::GzDecoder;
use sha2::{Digest as _, Sha256};
use std::cell::Cell;
use std::io::{self, BufRead, Read};

const GZIP_MAGIC: u8 = 0x1f;

pub struct Hashing<R> {
    input: R,
    hasher: Sha256,
}

impl<R> Hashing<R> {
    pub fn new(input: R) -> Self {
        Self { input, hasher: Sha256::new() }
    }

    pub fn into_hasher(self) -> Sha256 {
        self.hasher
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.input.read(buffer).inspect(|length| self.hasher.update(&buffer[..*length]))
    }
}

pub fn decompress<'a>(mut input: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(if is_gzip(&mut input)? { Box::new(Gunzip(Some(GzDecoder::new(input)))) } else { Box::new(input) })
}

fn is_gzip(input: &mut impl BufRead) -> io::Result<bool> {
    Ok(input.fill_buf()?.first() == Some(&GZIP_MAGIC))
}

/// Reads every member. `MultiGzDecoder` would refuse the zeros with which bsdtar pads a pipe.
struct Gunzip<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for Gunzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let length = member.read(buffer)?;
            if length > 0 || buffer.is_empty() || !is_gzip(member.get_mut())? {
                return Ok(length);
            }
            self.0 = self.0.take().map(|member| GzDecoder::new(member.into_inner()));
        }
        Ok(0)
    }
}

/// Limits a reader that the tar library owns. The library keeps an entry's headers in memory, however large they are.
pub struct Meter {
    max_bytes: u64,
    read: Cell<u64>,
    limit: Cell<u64>,
    saw_end: Cell<bool>,
}

impl Meter {
    pub fn new(max_bytes: u64) -> Self {
        Self { max_bytes, read: Cell::new(0), limit: Cell::new(max_bytes), saw_end: Cell::new(false) }
    }

    pub fn wrap<'a>(&'a self, input: impl Read + 'a) -> impl Read + 'a {
        Metered { input, meter: self }
    }

    /// `None` if `work` tried to read more than `bytes`.
    pub fn within<T>(&self, bytes: u64, work: impl FnOnce() -> T) -> Option<T> {
        self.limit.set(self.read.get().saturating_add(bytes).min(self.max_bytes));
        let result = work();
        (self.read.get() <= self.limit.replace(self.max_bytes)).then_some(result)
    }

    pub fn is_exceeded(&self) -> bool {
        self.read.get() > self.max_bytes
    }

    pub fn saw_end(&self) -> bool {
        self.saw_end.get()
    }
}

struct Metered<'a, R> {
    input: R,
    meter: &'a Meter,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let meter = self.meter;
        let length = self.input.read(buffer)?;
        meter.read.update(|read| read + length as u64);
        meter.saw_end.update(|saw| saw || length == 0 && !buffer.is_empty());
        if meter.read.get() > meter.limit.get() {
            Err(io::Error::other("it is too large"))
        } else {
            Ok(length)
        }
    }
}
