//! Compares paths by their text alone.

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
