//! Masks exact copies of secrets, and of their lines, with stars. Offsets stay as they are.
//!
//! A secret is searched for in short pieces, so the work for each byte of a log does not grow with the secret.
//! The pieces are in a sorted list. For the 4 MiB of secrets that a unit may have, an Aho-Corasick automaton
//! takes over 100 MiB, and stalls the supervisor for more than a second.

use std::collections::HashSet;

const PIECE_BYTES: usize = 64;
/// A shorter secret occurs in ordinary words, where the stars would give it away.
const MIN_BYTES: usize = 4;
/// A shorter secret counts only as a whole word. A shorter line of one, such as a lone brace, does not count.
const MIN_BYTES_ANYWHERE: usize = 8;

/// It has no `Debug`, so that no secret can be printed.
#[derive(Default)]
pub struct Mask {
    /// Sorted.
    pieces: Vec<Box<[u8]>>,
    /// The first bytes of each piece. They rule out most positions in a text at once.
    beginnings: HashSet<[u8; MIN_BYTES]>,
    reach: usize,
}

impl Mask {
    pub fn of(values: &[Vec<u8>]) -> Self {
        let lines =
            values.iter().flat_map(|value| value.split(|byte| *byte == b'\n')).map(<[u8]>::trim_ascii);
        let wholes = values.iter().map(|value| value.trim_ascii());
        let needles = wholes.chain(lines.filter(|line| line.len() >= MIN_BYTES_ANYWHERE));
        let mut pieces: Vec<Box<[u8]>> =
            needles.flat_map(pieces_of).filter(|piece| piece.len() >= MIN_BYTES).map(Box::from).collect();
        pieces.sort_unstable();
        pieces.dedup();
        Self {
            beginnings: pieces.iter().filter_map(|piece| piece.first_chunk().copied()).collect(),
            reach: pieces.iter().map(|piece| piece.len()).max().unwrap_or(0),
            pieces,
        }
    }

    /// How much of the text on each side of a chunk decides what is starred out in it.
    pub fn reach(&self) -> usize {
        self.reach
    }

    pub fn apply(&self, text: &[u8]) -> Vec<u8> {
        let mut masked = text.to_vec();
        for (start, beginning) in text.windows(MIN_BYTES).enumerate() {
            if self.beginnings.contains(beginning) {
                masked[start..][..self.longest_copy(text, start)].fill(b'*');
            }
        }
        masked
    }

    /// How many bytes at the end may be the start of a copy that is still being written.
    pub fn undecided(&self, text: &[u8]) -> usize {
        let is_unfinished = |length: &usize| {
            let end = &text[text.len() - length..];
            self.pieces.get(self.count_up_to(end)).is_some_and(|next| next.starts_with(end))
        };
        (1..=self.reach.min(text.len())).rev().find(is_unfinished).unwrap_or(0)
    }

    /// The length of the longest piece that begins at `start`, or 0.
    fn longest_copy(&self, text: &[u8], start: usize) -> usize {
        let is_letter = |index: usize| text.get(index).is_some_and(u8::is_ascii_alphanumeric);
        let splits_word = |index: usize| index > 0 && is_letter(index - 1) && is_letter(index);
        let mut rest = &text[start..text.len().min(start + self.reach)];
        // Of the pieces that begin `rest`, the longest is the last in their order.
        while let Some(piece) = self.pieces[..self.count_up_to(rest)].last() {
            let shared = piece.iter().zip(rest).take_while(|(one, other)| one == other).count();
            let is_word = !splits_word(start) && !splits_word(start + shared);
            if shared == piece.len() && (shared >= MIN_BYTES_ANYWHERE || is_word) {
                return shared;
            }
            rest = &rest[..shared.min(piece.len() - 1)];
        }
        0
    }

    fn count_up_to(&self, text: &[u8]) -> usize {
        self.pieces.partition_point(|piece| **piece <= *text)
    }
}

/// The last piece overlaps the one before it, so that it is as long as the others.
fn pieces_of(needle: &[u8]) -> impl Iterator<Item = &[u8]> {
    let last = &needle[needle.len().saturating_sub(PIECE_BYTES)..];
    needle.chunks_exact(PIECE_BYTES).chain([last]).map(<[u8]>::trim_ascii)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masked(secrets: &[&str], text: &str) -> String {
        let mask = Mask::of(&Vec::from_iter(secrets.iter().map(|secret| secret.as_bytes().to_vec())));
        String::from_utf8(mask.apply(text.as_bytes())).unwrap()
    }

    #[test]
    fn copies_and_their_lines_are_starred_out_even_where_they_overlap() {
        let secrets = ["abcdefgh\n", "cdefghij", "{\n  \"key\": 123456\n}", ""];
        assert_eq!(masked(&secrets, "xabcdefghijx {} \"key\": 123456."), "x**********x {} *************.");
    }

    #[test]
    fn a_short_secret_spoils_no_word() {
        assert_eq!(masked(&["u", "not"], "directory not found"), "directory not found");
        assert_eq!(
            masked(&["direct", "dire"], "directory direct, dire=direct"),
            "directory ******, ****=******"
        );
    }

    #[test]
    fn what_may_be_the_start_of_a_copy_is_undecided() {
        let mask = Mask::of(&[b"abcd".to_vec(), b"cdef".to_vec()]);
        assert_eq!([&b"x abc"[..], b"x", b"x cdef", b""].map(|text| mask.undecided(text)), [3, 0, 0, 0]);
    }

    #[test]
    fn the_reach_does_not_grow_with_the_secret() {
        let secret: String = (0..7281).map(|line| format!("{line:08}\n")).collect();
        assert_eq!(Mask::of(&[secret.into()]).reach(), PIECE_BYTES);
    }

    proptest::proptest! {
        #[test]
        fn every_copy_is_starred_out_whole(secrets in proptest::collection::vec("[ab]{8,200}", 1..6)) {
            let (secrets, stars) = (Vec::from_iter(secrets.iter().map(String::as_str)), |text: &&str| "*".repeat(text.len()));
            assert_eq!(masked(&secrets, &secrets.join("x")), Vec::from_iter(secrets.iter().map(stars)).join("x"));
        }
    }
}
