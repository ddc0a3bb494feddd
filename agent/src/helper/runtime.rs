//! Unpacks a runtime's archive into a new folder. The supervisor gives the folder its final name once it is complete.

use super::archive::{Hashing, Meter, decompress};
use crate::layout::inside::{FILES, FOLDERS};
use crate::linux::files;
use crate::unit::Digest;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::{Component, Path};
use tar::EntryType;

const MAX_ENTRIES: usize = 200_000;
const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_PATH_BYTES: usize = 4096;
const DAMAGED: &str = "it is damaged, or is neither a tar nor a gzip of one";

/// `TooLarge` and `Refused` are the archive's fault.
#[derive(Debug, Serialize, Deserialize)]
pub enum Unpacked {
    Whole(Digest),
    TooLarge,
    Refused(String),
}

/// `max_bytes` limits the decompressed tar. An `Err` means a problem on the host, not in the archive.
pub fn unpack(
    archive: impl Read,
    folder: &Path,
    digest: Option<&Digest>,
    max_bytes: u64,
) -> Result<Unpacked> {
    files::make_folder(folder.parent().context("the folder has no parent")?, 0o700)?;
    files::make_folder(folder, 0o755)?;
    // After the chroot, not even a flaw in the checks could write outside the folder.
    rustix::process::chroot(folder).with_context(|| format!("cannot enter {folder:?}"))?;
    std::env::set_current_dir("/")?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));

    let mut input = Hashing::new(archive);
    let meter = Meter::new(max_bytes);
    let extracted = extract(meter.wrap(decompress(BufReader::new(&mut input))?), &meter);
    let unpacked = extracted.and_then(|()| {
        io::copy(&mut input, &mut io::sink())?;
        let found = Digest::of(input.into_hasher());
        ensure!(
            digest.is_none_or(|digest| found == *digest),
            "its digest is {found}, and not the header's; send it again"
        );
        add_mount_points().map(|()| found)
    });
    match unpacked {
        Err(_) if meter.is_exceeded() => Ok(Unpacked::TooLarge),
        Err(error) if error.chain().any(is_host_error) => Err(error),
        Err(error) => Ok(Unpacked::Refused(format!("{error:#}"))),
        Ok(digest) => Ok(rustix::fs::syncfs(std::fs::File::open("/")?).map(|()| Unpacked::Whole(digest))?),
    }
}

fn extract(input: impl Read, meter: &Meter) -> Result<()> {
    let mut archive = tar::Archive::new(input);
    let mut entries = archive.entries()?;
    let mut count = 0;
    let oversized = || format!("an entry has more than {} MiB of headers", MAX_HEADER_BYTES >> 20);
    while let Some(entry) = meter.within(MAX_HEADER_BYTES, || entries.next()).with_context(oversized)? {
        let entry = entry.ok().context(DAMAGED)?;
        count += 1 + missing_parents(&entry.path()?);
        ensure!(count <= MAX_ENTRIES, "it has more than {MAX_ENTRIES} entries");
        extract_entry(entry)?;
    }
    // The library takes the end of its input, and any block of zeros, for the end of the archive.
    ensure!(!meter.saw_end(), "it is cut short, and lacks the mark that ends a tar; make it again");
    ensure!(count > 0, "it is empty");
    let mut rest = BufReader::new(archive.into_inner());
    while let padding @ [_, ..] = rest.fill_buf().ok().context(DAMAGED)? {
        ensure!(
            padding.iter().all(|byte| *byte == 0),
            "it is damaged: data follows the mark that ends a tar"
        );
        let length = padding.len();
        rest.consume(length);
    }
    Ok(())
}

/// Counts the directories that unpacking `path` would create. They take no room in the archive.
fn missing_parents(path: &Path) -> usize {
    let parents =
        path.ancestors().skip(1).filter(|parent| (1..MAX_PATH_BYTES).contains(&parent.as_os_str().len()));
    parents.take_while(|parent| !parent.exists()).count()
}

fn extract_entry(mut entry: tar::Entry<'_, impl Read>) -> Result<()> {
    let path = entry.path()?.into_owned();
    let kind = entry.header().entry_type();
    let linked = entry.link_name()?.map(|linked| linked.into_owned());
    ensure!(
        linked.iter().chain([&path]).all(|path| path.as_os_str().len() < MAX_PATH_BYTES),
        "a name has {MAX_PATH_BYTES} bytes or more"
    );
    match kind {
        EntryType::Regular | EntryType::Directory | EntryType::Symlink | EntryType::Link => {}
        // A program gets its /dev from the agent.
        EntryType::XGlobalHeader | EntryType::Char | EntryType::Block | EntryType::Fifo => return Ok(()),
        _ => bail!("{path:?} is not a plain file, a folder or a link; leave it out"),
    }
    for path in std::iter::once(&path).chain(&linked.filter(|_| kind == EntryType::Link)) {
        ensure!(
            stays_inside(path),
            "{path:?} reaches outside its folder; use relative names, with no `..` and no link on the way"
        );
    }
    entry.unpack_in("/").map(drop).with_context(|| format!("cannot unpack {path:?}"))
}

/// A symbolic link in the path is allowed if it is relative and has no `..`, like `lib` to `usr/lib`.
fn stays_inside(path: &Path) -> bool {
    let descends =
        |path: &Path| path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    descends(path)
        && path.ancestors().skip(1).all(|parent| parent.read_link().map_or(true, |link| descends(&link)))
}

/// A runtime is mounted read-only, so the agent's mount points must already exist in it.
fn add_mount_points() -> Result<()> {
    for folder in FOLDERS.map(Path::new) {
        ensure!(
            folder.symlink_metadata().map_or(true, |found| found.is_dir()),
            "{folder:?} must be a folder, or be left out"
        );
        files::make_folder(folder, 0o755)?;
    }
    for file in FILES
        .map(Path::new)
        .into_iter()
        .filter(|file| !file.symlink_metadata().is_ok_and(|found| found.is_file()))
    {
        files::remove(file)?;
        std::fs::write(file, "")?;
    }
    Ok(())
}

fn is_host_error(error: &(dyn std::error::Error + 'static)) -> bool {
    let kinds = [
        ErrorKind::StorageFull,
        ErrorKind::QuotaExceeded,
        ErrorKind::ReadOnlyFilesystem,
        ErrorKind::OutOfMemory,
    ];
    error.downcast_ref::<io::Error>().is_some_and(|error| kinds.contains(&error.kind()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_folders_that_an_entry_only_implies_are_counted() {
        let top = tempfile::tempdir().unwrap();
        assert_eq!(["file", "a/b/c/file"].map(|path| super::missing_parents(&top.path().join(path))), [0, 3]);
    }
}
