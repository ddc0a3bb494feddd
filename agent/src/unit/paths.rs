//! Compares paths by their text alone.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// This proves nothing about a path that may hold symbolic links.
pub fn is_plainly_inside(roots: &[PathBuf], path: &Path) -> bool {
    roots.iter().any(|root| path.starts_with(root)) && path.components().all(|part| part.as_os_str() != "..")
}

/// Whether one path is the other, or is below it. Each start calls this for every unit, so it compares bytes.
/// Neither path may have a redundant slash or dot.
pub fn overlaps(one: &Path, other: &Path) -> bool {
    let [one, other] = [one, other].map(|path| path.as_os_str().as_bytes());
    let (short, long) = if one.len() < other.len() { (one, other) } else { (other, one) };
    matches!(long.get(short.len()), None | Some(b'/'))
        && short.last() == long.get(short.len().wrapping_sub(1))
        && long.starts_with(short)
}

/// Puts `new` in the place of the one mention of a path in a command line, which may be inside a shell's script.
/// `None` unless the path is named exactly once: a second mention may be the daemon's source.
pub fn replace_mention(argv: &[String], spellings: &[&str], new: &str) -> Option<Vec<String>> {
    let is_separator = |c: char| c.is_whitespace() || "'\"=;&|()".contains(c);
    let mut mentions = BTreeSet::new();
    for (index, word) in argv.iter().enumerate() {
        for (start, spelling) in spellings.iter().flat_map(|spelling| word.match_indices(spelling)) {
            let after = &word[start + spelling.len()..];
            if after.starts_with('/')
                || after.chars().next().is_none_or(|c| is_separator(c) || ",:".contains(c))
            {
                mentions.insert((index, start, start + spelling.len()));
            }
        }
    }
    let &(index, start, end) = mentions.first().filter(|_| mentions.len() == 1)?;
    let mut argv = argv.to_vec();
    let neighbours =
        [argv[index][..start].chars().next_back(), argv[index][end..].trim_start_matches('/').chars().next()];
    argv[index].replace_range(start..end, new);
    neighbours.into_iter().flatten().all(is_separator).then_some(argv)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_single_whole_mention_is_replaced() {
        let replace = |line: &str| {
            let argv: Vec<String> = line.split('+').map(str::to_owned).collect();
            super::replace_mention(&argv, &["/mnt/é", "/mnt/é"], "/new").map(|argv| argv.join("+"))
        };
        assert_eq!(replace("bindfs+/mnt/éa+/mnt/é/").as_deref(), Some("bindfs+/mnt/éa+/new/"));
        assert_eq!(replace("fs+--at=/mnt/é").as_deref(), Some("fs+--at=/new"));
        assert_eq!(replace("sh+-c+fs '/mnt/é' & wait").as_deref(), Some("sh+-c+fs '/new' & wait"));
        for unclear in
            ["script", "bindfs+/mnt/é+/mnt/é", "fs+/mnt/é/.data+/mnt/é", "fs+/host/mnt/é", "fs+/mnt/é/sub"]
        {
            assert_eq!(replace(unclear), None, "{unclear}");
        }
    }
}
