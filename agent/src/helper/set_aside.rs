//! Lists and exports the files that daemons have set aside in their caches.

use super::caches::is_set_aside;
use super::trees;
use crate::layout::{CacheDir, SET_ASIDE};
use crate::linux::tree;
use crate::unit::Key;
use anyhow::{Context, Result};
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};
use std::io::{BufWriter, Read, Write};
use std::path::Path;

/// A reply must stay below the 4 MiB that gRPC clients take.
const MAX_LISTED_BYTES: usize = 2 << 20;
/// What a listed file takes besides its path and its unit's name.
const ENTRY_BYTES: usize = 100;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Listing {
    pub files: Vec<SetAsideFile>,
    pub omitted: u64,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SetAsideFile {
    pub unit: Key,
    pub path: String,
    pub size: u64,
}

pub fn list(caches: &[(Key, CacheDir)]) -> Result<Listing> {
    let (mut listing, mut listed_bytes) = (Listing::default(), 0);
    for_each_file(caches, false, |unit, entry| {
        let path = entry.path.strip_prefix(SET_ASIDE)?.to_string_lossy().into_owned();
        listed_bytes += ENTRY_BYTES + path.len() + unit.name.to_string().len();
        if listed_bytes > MAX_LISTED_BYTES {
            listing.omitted += 1;
        } else {
            listing.files.push(SetAsideFile {
                unit: unit.clone(),
                path,
                size: entry.stat.st_size.try_into()?,
            });
        }
        Ok(())
    })?;
    listing.files.sort();
    Ok(listing)
}

pub fn export(caches: &[(Key, CacheDir)], whole_cache: bool, output: impl Write) -> Result<()> {
    let mut archive = tar::Builder::new(BufWriter::new(output));
    for_each_file(caches, whole_cache, |unit, entry| {
        let Some(file) = entry.open()? else { return Ok(()) };
        let (metadata, mut header) = (file.metadata()?, tar::Header::new_gnu());
        header.set_metadata(&metadata);
        // A file that changes meanwhile must still have the length that its header gives.
        let data = file.chain(std::io::repeat(0)).take(metadata.len());
        // A unit may be named `..`.
        let name = unit.name.to_string().replace("..", "%2E%2E");
        let path = Path::new(&unit.owner.to_string()).join(name).join(entry.path);
        archive.append_data(&mut header, &path, data).with_context(|| format!("cannot export {path:?}"))
    })?;
    Ok(archive.into_inner()?.flush()?)
}

fn for_each_file(
    caches: &[(Key, CacheDir)],
    whole_cache: bool,
    mut visit: impl FnMut(&Key, &tree::Entry<'_>) -> Result<()>,
) -> Result<()> {
    for (unit, cache) in caches {
        let Some(top) = trees::open(&cache.files())? else { continue };
        tree::walk(&top, |entry| {
            let is_wanted =
                if whole_cache { entry.kind() == FileType::RegularFile } else { is_set_aside(entry) };
            if is_wanted { visit(unit, entry) } else { Ok(()) }
        })?;
    }
    Ok(())
}
