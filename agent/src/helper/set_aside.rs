//! Lists and exports the files that daemons have set aside in their caches.

use super::caches::is_set_aside;
use super::trees;
use crate::layout::{CacheDir, SET_ASIDE};
use crate::linux::packets::shortened;
use crate::linux::tree;
use crate::unit::Key;
use anyhow::{Context, Result};
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};
use std::io::{BufWriter, Read, Write};
use std::path::Path;

/// A reply must stay below the 4 MiB that gRPC clients take.
const MAX_LISTED_BYTES: usize = 2 << 20;
/// The size of a listed file in the reply, without its path and its unit's name.
const ENTRY_BYTES: usize = 100;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Listing {
    pub files: Vec<SetAsideFile>,
    pub omitted: u64,
    pub problems: Vec<String>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SetAsideFile {
    pub unit: Key,
    pub path: String,
    pub size: u64,
}

/// The caches that a call is about.
#[derive(Debug, Serialize, Deserialize)]
pub enum CacheSelection {
    One(Key, CacheDir),
    /// A cache that cannot be read is reported, and does not fail the call.
    All(Vec<(Key, CacheDir)>),
}

pub fn list(caches: &CacheSelection) -> Result<Listing> {
    let mut listing = Listing::default();
    let mut listed_bytes = 0;
    let problems = for_each_file(caches, false, |unit, entry| {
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
    Ok(Listing { problems, ..listing })
}

/// Returns a problem for each cache that could not be read.
pub fn export(caches: &CacheSelection, whole_cache: bool, output: impl Write) -> Result<Vec<String>> {
    let mut archive = tar::Builder::new(BufWriter::new(output));
    let problems = for_each_file(caches, whole_cache, |unit, entry| {
        let Some(file) = entry.open()? else { return Ok(()) };
        let metadata = file.metadata()?;
        let mut header = tar::Header::new_gnu();
        header.set_metadata(&metadata);
        // A file that changes meanwhile must still have the length that its header gives.
        let data = file.chain(std::io::repeat(0)).take(metadata.len());
        // A unit may be named `..`.
        let name = unit.name.to_string().replace("..", "%2E%2E");
        let path = Path::new(&unit.owner.to_string()).join(name).join(entry.path);
        archive.append_data(&mut header, &path, data).with_context(|| format!("cannot export {path:?}"))
    })?;
    archive.into_inner()?.flush()?;
    Ok(problems)
}

fn for_each_file(
    caches: &CacheSelection,
    whole_cache: bool,
    mut visit: impl FnMut(&Key, &tree::Entry<'_>) -> Result<()>,
) -> Result<Vec<String>> {
    // The outer error is a failure of `visit`. The inner error is a failure to read the cache.
    let mut walk = |unit: &Key, cache: &CacheDir| {
        let mut visit_failed = false;
        let visit = |entry: &tree::Entry<'_>| {
            let is_wanted =
                if whole_cache { entry.kind() == FileType::RegularFile } else { is_set_aside(entry) };
            if is_wanted { visit(unit, entry).inspect_err(|_| visit_failed = true) } else { Ok(()) }
        };
        let walked =
            trees::open(&cache.files()).and_then(|top| top.map_or(Ok(()), |top| tree::walk(&top, visit)));
        let walked = walked.with_context(|| format!("cannot read all of the cache of {}", unit.name));
        if visit_failed { walked.map(Ok) } else { Ok(walked) }
    };
    match caches {
        CacheSelection::One(unit, cache) => walk(unit, cache)?.map(|()| Vec::new()),
        CacheSelection::All(caches) => {
            let walked: Vec<Result<()>> =
                caches.iter().map(|(unit, cache)| walk(unit, cache)).collect::<Result<_>>()?;
            Ok(walked
                .into_iter()
                .filter_map(Result::err)
                .map(|error| shortened(format!("{error:#}")))
                .collect())
        }
    }
}
