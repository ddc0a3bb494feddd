//! Accepts gRPC clients that send a socket's path as `:authority`.
//!
//! gRPC's C core does so, as does grpc-go with a custom dialer, which CSI drivers use. The h2 crate resets such a
//! stream. So each request's headers are decoded here, and passed on without `:authority`.

use loona_hpack::Decoder;
use loona_hpack::encoder::encode_integer;

const PREFACE_BYTES: usize = 24;
const FRAME_HEADER_BYTES: usize = 9;
/// The server's limit on a frame, and on a request's headers.
const MAX_BLOCK_BYTES: usize = 16 << 10;
const HPACK_TABLE_BYTES: usize = 4096;

const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const PADDED: u8 = 8;
const PRIORITY: u8 = 0x20;

pub struct Rewriter {
    input: Vec<u8>,
    output: Vec<u8>,
    /// How many more bytes pass unchanged.
    verbatim: usize,
    /// An unfinished header block: its first frame's header, and its fragments so far.
    open_block: Option<([u8; FRAME_HEADER_BYTES], Vec<u8>)>,
    decoder: Decoder<'static>,
}

impl Rewriter {
    pub fn new() -> Self {
        let mut decoder = Decoder::new();
        decoder.set_max_allowed_table_size(HPACK_TABLE_BYTES);
        Self { input: Vec::new(), output: Vec::new(), verbatim: PREFACE_BYTES, open_block: None, decoder }
    }

    pub fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    /// Removes and returns up to `max_bytes` of the rewritten bytes.
    pub fn take_output(&mut self, max_bytes: usize) -> std::vec::Drain<'_, u8> {
        let length = self.output.len().min(max_bytes);
        self.output.drain(..length)
    }

    /// `None` if the bytes are not HTTP/2.
    pub fn feed(&mut self, bytes: &[u8]) -> Option<()> {
        self.input.extend_from_slice(bytes);
        loop {
            let passed = self.verbatim.min(self.input.len());
            self.output.extend(self.input.drain(..passed));
            self.verbatim -= passed;
            let Some(&header) = self.input.first_chunk::<FRAME_HEADER_BYTES>() else { return Some(()) };
            let [high, middle, low, kind, ..] = header;
            let length = usize::from_be_bytes([0, 0, 0, 0, 0, high, middle, low]);
            if (kind == CONTINUATION) != self.open_block.is_some() || length > MAX_BLOCK_BYTES {
                return None;
            }
            if kind != HEADERS && kind != CONTINUATION {
                self.verbatim = FRAME_HEADER_BYTES + length;
            } else if self.input.len() < FRAME_HEADER_BYTES + length {
                return Some(());
            } else {
                let payload: Vec<u8> =
                    self.input.drain(..FRAME_HEADER_BYTES + length).skip(FRAME_HEADER_BYTES).collect();
                self.add_fragment(header, &payload)?;
            }
        }
    }

    fn add_fragment(&mut self, header: [u8; FRAME_HEADER_BYTES], mut payload: &[u8]) -> Option<()> {
        let [_, _, _, kind, flags, ..] = header;
        if kind == HEADERS && flags & PADDED != 0 {
            let (padding, rest) = payload.split_first()?;
            payload = rest.get(..rest.len().checked_sub(usize::from(*padding))?)?;
        }
        if kind == HEADERS && flags & PRIORITY != 0 {
            payload = payload.get(5..)?;
        }
        let (mut first, mut block) = self.open_block.take().unwrap_or((header, Vec::new()));
        block.extend_from_slice(payload);
        if block.len() > MAX_BLOCK_BYTES {
            return None;
        }
        if flags & END_HEADERS == 0 {
            self.open_block = Some((first, block));
            return Some(());
        }
        let mut literals = Vec::new();
        let decoded = self.decoder.decode_with_cb(&block, |name, value| {
            if *name != *b":authority" && literals.len() <= MAX_BLOCK_BYTES {
                // A literal that is not indexed, so that the server's table stays empty.
                literals.push(0);
                for text in [name, value] {
                    literals.extend(encode_integer(text.len(), 7).into_iter().chain(text.iter().copied()));
                }
            }
        });
        decoded.ok().filter(|()| literals.len() <= MAX_BLOCK_BYTES)?;
        first[..3].copy_from_slice(&literals.len().to_be_bytes()[5..]);
        first[4] = first[4] & END_STREAM | END_HEADERS;
        self.output.extend(first.into_iter().chain(literals));
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        [&payload.len().to_be_bytes()[5..], &[kind, flags, 0, 0, 0, 1], payload].concat()
    }

    #[test]
    fn only_the_authority_is_dropped_however_the_bytes_arrive() {
        let headers = [(&b":authority"[..], &b"/run/a.sock"[..]), (b":path", b"/x")];
        let block = loona_hpack::Encoder::new().encode(headers);
        let (head, rest) = block.split_at(4);
        let padded = [&[2], head, &[0, 0]].concat();
        let (preface, data) = (vec![b'P'; PREFACE_BYTES], frame(0, 0, b"body"));
        let sent = [
            preface.clone(),
            frame(HEADERS, PADDED | END_STREAM, &padded),
            frame(CONTINUATION, END_HEADERS, rest),
            data.clone(),
        ];
        let expected =
            [preface, frame(HEADERS, END_HEADERS | END_STREAM, b"\0\x05:path\x02/x"), data].concat();
        for size in [1, 7, 1000] {
            let mut rewriter = Rewriter::new();
            sent.concat().chunks(size).for_each(|chunk| rewriter.feed(chunk).unwrap());
            assert_eq!(rewriter.output, expected);
        }
    }

    proptest! {
        #[test]
        fn no_frames_panic(frames in prop::collection::vec((prop::sample::select(&[0, HEADERS, CONTINUATION][..]), any::<u8>(), any::<Vec<u8>>()), 1..5)) {
            let mut rewriter = Rewriter::new();
            rewriter.feed(&[0; PREFACE_BYTES]);
            for (kind, flags, payload) in frames {
                rewriter.feed(&frame(kind, flags, &payload));
            }
        }
    }
}
