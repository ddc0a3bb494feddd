//! Reads the mount table from `mountinfo`. Reading it never waits for a file system.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

pub const OWN: &str = "/proc/self/mountinfo";
const MAX_BYTES: u64 = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub id: u64,
    pub parent: u64,
    pub device: u64,
    /// The part of its file system that the mount shows.
    #[serde(with = "super::path_bytes")]
    pub root: PathBuf,
    #[serde(with = "super::path_bytes")]
    pub point: PathBuf,
    pub settings: Settings,
    pub kind: String,
    pub super_options: String,
}

/// The per-mount settings, as opposed to the file system's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub options: String,
    pub propagation: Propagation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Propagation {
    Private,
    Slave,
    Shared,
}

impl Settings {
    pub fn is_id_mapped(&self) -> bool {
        self.options.split(',').any(|option| option == "idmapped")
    }
}

impl Entry {
    pub fn is_fuse(&self) -> bool {
        matches!(self.kind.split('.').next(), Some("fuse" | "fuseblk"))
    }

    /// The user and group who alone may use a FUSE mount, unless it has `allow_other`.
    pub fn fuse_owner(&self) -> (u32, u32) {
        let id = |name| self.super_option(name).and_then(|id| id.parse().ok()).unwrap_or(0);
        (id("user_id"), id("group_id"))
    }

    pub fn has_super_flag(&self, name: &str) -> bool {
        self.super_options.split(',').any(|option| option == name)
    }

    /// The value of a `name=value` option of the file system.
    pub fn super_option(&self, name: &str) -> Option<&str> {
        self.super_options.split(',').find_map(|option| option.strip_prefix(name)?.strip_prefix('='))
    }
}

pub fn read() -> Result<Vec<Entry>> {
    Ok(parse(&std::fs::read(OWN).with_context(|| format!("cannot read {OWN}"))?))
}

/// Reads a tenant's table up to `MAX_BYTES`, because the tenant controls its size. Returns an empty table if the part
/// that was read has no `wanted` mount.
pub fn read_if_any(file: File, wanted: impl Fn(&Entry) -> bool) -> Result<Vec<Entry>> {
    let mut text = Vec::new();
    file.take(MAX_BYTES).read_to_end(&mut text)?;
    let table = parse(&text);
    if !table.iter().any(wanted) {
        return Ok(Vec::new());
    }
    ensure!((text.len() as u64) < MAX_BYTES, "its mount table is larger than {} MiB", MAX_BYTES >> 20);
    Ok(table)
}

/// The child mounts of each mount, by the parent's ID.
pub fn children(table: &[Entry]) -> HashMap<u64, Vec<&Entry>> {
    let mut children: HashMap<u64, Vec<&Entry>> = HashMap::new();
    for entry in table.iter().filter(|entry| entry.id != entry.parent) {
        children.entry(entry.parent).or_default().push(entry);
    }
    children
}

pub fn find(id: u64) -> Result<Option<Entry>> {
    Ok(read()?.into_iter().find(|entry| entry.id == id))
}

/// The mount that contains `path`, judging only by the paths' text.
pub fn holding<'a>(table: &'a [Entry], path: &Path) -> Option<&'a Entry> {
    table
        .iter()
        .filter(|entry| path.starts_with(&entry.point))
        .max_by_key(|entry| entry.point.as_os_str().len())
}

pub fn parse(text: &[u8]) -> Vec<Entry> {
    text.split(|byte| *byte == b'\n').filter_map(parse_line).collect()
}

fn parse_line(line: &[u8]) -> Option<Entry> {
    let text = |field: &[u8]| String::from_utf8_lossy(field).into_owned();
    let mut fields = line.split(|byte| *byte == b' ');
    let id = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
    let parent = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
    let (major, minor) = str::from_utf8(fields.next()?).ok()?.split_once(':')?;
    // A failed lookup on a dead mount is enough for the kernel to call a subdirectory deleted.
    let root = fields.next()?;
    let root = unescape(root.strip_suffix(b"//deleted").unwrap_or(root));
    let point = unescape(fields.next()?);
    let options = text(fields.next()?);
    let mut propagation = Propagation::Private;
    for tag in fields.by_ref().take_while(|field| *field != b"-") {
        // A slave may be shared as well, with mounts of its own namespace.
        if tag.starts_with(b"master:") {
            propagation = Propagation::Slave;
        } else if tag.starts_with(b"shared:") {
            propagation = Propagation::Shared;
        }
    }
    Some(Entry {
        id,
        parent,
        device: rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?),
        root,
        point,
        settings: Settings { options, propagation },
        kind: text(fields.next()?),
        super_options: text(fields.nth(1)?),
    })
}

/// The kernel writes a space, tab, newline or backslash as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    while let Some((&first, rest)) = field.split_first() {
        let octal = if first == b'\\' { rest.get(..3) } else { None };
        let escaped = octal.and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        bytes.push(escaped.unwrap_or(first));
        field = if escaped.is_some() { &rest[3..] } else { rest };
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_of_a_line_is_parsed() {
        let line = r"36 35 0:47 /sub//deleted /pods/caf\134é\040x\012 ro,nosuid shared:3 master:1 - fuse.s3fs  rw,user_id=7";
        let [entry] = &parse(line.as_bytes())[..] else { panic!() };
        assert_eq!((entry.id, entry.parent, entry.device), (36, 35, 47));
        assert_eq!((entry.root.to_str(), entry.point.to_str()), (Some("/sub"), Some("/pods/caf\\é x\n")));
        assert_eq!(entry.settings, Settings { options: "ro,nosuid".into(), propagation: Propagation::Slave });
        assert!(entry.is_fuse());
        assert_eq!(entry.super_option("user_id"), Some("7"));
    }

    #[test]
    fn an_entry_with_a_non_utf8_path_survives_serialization() {
        let table = parse(b"1 0 0:9 /caf\xe9 /caf\xc3\xa9 rw - tmpfs none rw");
        let stored = serde_json::to_string(&table).unwrap();
        assert!(stored.contains(r#""point":"/café""#));
        assert_eq!(serde_json::from_str::<Vec<Entry>>(&stored).unwrap(), table);
    }

    #[test]
    fn fusectl_is_not_fuse() {
        assert!(!parse(b"1 0 0:9 / /c rw - fusectl none rw")[0].is_fuse());
    }

    proptest::proptest! {
        #[test]
        fn no_text_panics(text in r"([0-9]{1,22} ){2}[0-9:]{0,24} ([-\\0-9a-z/é]{0,6} ){0,9}") {
            parse(text.as_bytes());
        }
    }
}
