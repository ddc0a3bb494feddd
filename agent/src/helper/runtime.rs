//! Unpacks a runtime's archive into a new folder, which the supervisor names only once it is whole.

use crate::keeper::enclosure::{FILES, FOLDERS};
use crate::linux::files;
use crate::unit::Digest;
use anyhow::{Context, Result, ensure};
use sha2::{Digest as _, Sha256};
use std::io::{self, ErrorKind, Read};
use std::path::{Component, Path};
use tar::EntryType;

const MAX_ENTRIES: usize = 200_000;

/// The inner error is the archive's fault, and the outer one the host's.
pub fn unpack(archive: impl Read, folder: &Path, digest: &Digest) -> Result<Result<(), String>> {
    files::make_folder(folder.parent().context("the folder has no parent")?, 0o700)?;
    files::make_folder(folder, 0o755)?;
    // With this as the root, not even a flaw in the checks could lead outside.
    rustix::process::chroot(folder).with_context(|| format!("cannot enter {folder:?}"))?;
    std::env::set_current_dir("/")?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));

    let mut input = Hashing { input: archive, hasher: Sha256::new() };
    let unpacked = extract(&mut input).and_then(|()| {
        io::copy(&mut input, &mut io::sink())?;
        let found = Digest::of(input.hasher);
        ensure!(found == *digest, "its digest is {found}, and not the header's; send it again");
        add_mount_points()
    });
    match unpacked {
        Err(error) if error.chain().any(is_hosts_fault) => Err(error),
        Err(error) => Ok(Err(format!("{error:#}"))),
        Ok(()) => Ok(Ok(rustix::fs::syncfs(std::fs::File::open("/")?)?)),
    }
}

fn extract(input: impl Read) -> Result<()> {
    let mut archive = tar::Archive::new(input);
    let damaged = "it is no uncompressed tar, or is damaged";
    for (count, entry) in archive.entries()?.enumerate() {
        ensure!(count < MAX_ENTRIES, "it has more than {MAX_ENTRIES} entries");
        let mut entry = entry.ok().context(damaged)?;
        let (path, kind) = (entry.path()?.into_owned(), entry.header().entry_type());
        if kind == EntryType::XGlobalHeader {
            continue;
        }
        let is_plain =
            matches!(kind, EntryType::Regular | EntryType::Directory | EntryType::Symlink | EntryType::Link);
        ensure!(is_plain, "{path:?} is not a plain file, a folder or a link; leave it out");
        let linked = entry.link_name()?.filter(|_| kind == EntryType::Link).map(|linked| linked.into_owned());
        for path in std::iter::once(&path).chain(&linked) {
            ensure!(
                stays_inside(path),
                "{path:?} reaches outside its folder; use relative names, with no `..` and no link on the way"
            );
        }
        entry.unpack_in("/").with_context(|| format!("cannot unpack {path:?}"))?;
    }
    Ok(())
}

/// A link on the way may be followed if it is relative and has no `..`, as `lib` to `usr/lib` is.
fn stays_inside(path: &Path) -> bool {
    let descends =
        |path: &Path| path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    descends(path)
        && path.ancestors().skip(1).all(|parent| parent.read_link().map_or(true, |link| descends(&link)))
}

/// The root is read-only when it is used, so what the agent mounts on must be there already.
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

fn is_hosts_fault(error: &(dyn std::error::Error + 'static)) -> bool {
    let kinds = [
        ErrorKind::StorageFull,
        ErrorKind::QuotaExceeded,
        ErrorKind::ReadOnlyFilesystem,
        ErrorKind::OutOfMemory,
    ];
    error.downcast_ref::<io::Error>().is_some_and(|error| kinds.contains(&error.kind()))
}

struct Hashing<R> {
    input: R,
    hasher: Sha256,
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.input.read(buffer).inspect(|length| self.hasher.update(&buffer[..*length]))
    }
}
