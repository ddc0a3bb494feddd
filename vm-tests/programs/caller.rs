//! A process that uses a volume. Tests keep their own process off a mount that may pause, because a fork would wait too.
//!
//! `caller KIND VOLUME ORIGINAL` reads in one way for ever, and compares with the same files in ORIGINAL. It prints a
//! dot for each round, and exits at the first error. `caller` alone makes the call that each line of its input names,
//! and prints the result as a line.

use rustix::fs::{Advice, FlockOperation, Mode, OFlags, RawDir, fadvise};
use std::error::Error;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [kind, volume, original] => read_for_ever(kind, volume, original),
        _ => obey(),
    }
}

fn read_for_ever(kind: &str, volume: &str, original: &str) -> Result {
    let (path, expected) = (format!("{volume}/sub/{kind}"), fs::read(format!("{original}/sub/{kind}"))?);
    let check =
        |found: &[u8]| -> Result { if found == expected { Ok(()) } else { Err("wrong bytes".into()) } };
    match kind {
        "read" => {
            let mut file = File::open(path)?;
            repeat(|| {
                fadvise(&file, 0, None, Advice::DontNeed)?;
                let mut found = Vec::new();
                file.rewind().and_then(|()| file.read_to_end(&mut found))?;
                check(&found)
            })
        }
        "pread" | "direct" => {
            let flags = if kind == "direct" { OFlags::DIRECT } else { OFlags::RDONLY };
            let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
            repeat(|| {
                fadvise(&file, 0, None, Advice::DontNeed)?;
                let mut found = vec![0; expected.len()];
                found
                    .chunks_mut(1 << 16)
                    .zip((0..).step_by(1 << 16))
                    .try_for_each(|(chunk, at)| file.read_exact_at(chunk, at))?;
                check(&found)
            })
        }
        // The descriptor is closed, so only the mapping holds the file.
        "mmap" => {
            let mapping = filebuffer::FileBuffer::open(path)?;
            repeat(|| check(&mapping))
        }
        // This program runs from the volume.
        "exe" => repeat(|| Ok(())),
        "fstat" => {
            let file = File::open(path)?;
            let identity = || file.metadata().map(|found| (found.ino(), found.len(), found.mtime()));
            let first = identity()?;
            repeat(|| if identity()? == first { Ok(()) } else { Err("other attributes".into()) })
        }
        "list" => {
            let (parent, all) =
                (File::open(format!("{volume}/many"))?, fs::read_dir(format!("{original}/many"))?.count());
            repeat(|| {
                // Not every daemon can rewind.
                let folder = File::from(rustix::fs::openat(&parent, ".", OFlags::RDONLY, Mode::empty())?);
                let mut names = std::collections::BTreeSet::new();
                while let batch @ [_, ..] = &list(&folder)?[..] {
                    // Most crashes then come in mid-listing.
                    std::thread::sleep(Duration::from_millis(50));
                    batch.iter().try_for_each(|name| {
                        if names.insert(name.clone()) { Ok(()) } else { Err("a name twice") }
                    })?;
                }
                names.retain(|name| !name.starts_with('.'));
                if names.len() == all { Ok(()) } else { Err(format!("{} names", names.len()).into()) }
            })
        }
        "cwd" => {
            std::env::set_current_dir(format!("{volume}/sub/deep"))?;
            repeat(|| check(&fs::read("../cwd")?).and(fs::read_dir(".").map(drop).map_err(Into::into)))
        }
        "path" => {
            repeat(|| check(&fs::read(&path)?).and(rustix::fs::statfs(&path).map(drop).map_err(Into::into)))
        }
        _ => Err("unknown kind".into()),
    }
}

fn repeat(mut round: impl FnMut() -> Result) -> Result {
    loop {
        round()?;
        rustix::io::write(io::stdout(), b".")?;
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// One `getdents` of a few entries.
fn list(folder: &File) -> io::Result<Vec<String>> {
    let mut buffer = Vec::with_capacity(512);
    let mut entries = RawDir::new(folder, buffer.spare_capacity_mut());
    let mut names = Vec::new();
    while let Some(entry) = entries.next().transpose()? {
        names.push(entry.file_name().to_string_lossy().into_owned());
        if entries.is_buffer_empty() {
            break;
        }
    }
    Ok(names)
}

fn obey() -> Result {
    let mut file = None;
    for line in io::stdin().lines() {
        match call(&line?.split(' ').collect::<Vec<_>>(), &mut file) {
            Ok(text) => {
                println!("ok{}", if text.is_empty() { text } else { format!(" {}", text.trim_end()) })
            }
            Err(error) => println!("{:?}", nix::errno::Errno::from_raw(error.raw_os_error().ok_or(error)?)),
        }
    }
    Ok(())
}

fn call(words: &[&str], open: &mut Option<File>) -> io::Result<String> {
    let unknown = || io::Error::other(format!("cannot do {words:?}"));
    match (words, open.as_mut()) {
        (["open", path], _) => *open = Some(File::open(path)?),
        (["open-to-write", path], _) => *open = Some(File::options().read(true).write(true).open(path)?),
        (["cat", path], _) => return fs::read_to_string(path),
        (["put", path, text], _) => fs::write(path, text)?,
        (["mkdir", path], _) => fs::create_dir(path)?,
        (["rename", from, to], _) => fs::rename(from, to)?,
        (["remove", path], _) => fs::remove_file(path)?,
        (["cd", path], _) => std::env::set_current_dir(path)?,
        (["stat", path], _) => return Ok(fs::metadata(path)?.len().to_string()),
        (["read"], Some(file)) => {
            fadvise(&*file, 0, None, Advice::DontNeed)?;
            let mut text = [0; 32];
            let length = file.read_at(&mut text, 0)?;
            return Ok(String::from_utf8_lossy(&text[..length]).into_owned());
        }
        (["read-all"], Some(file)) => {
            file.rewind()?;
            return Ok(
                io::copy(&mut io::BufReader::with_capacity(1 << 20, &*file), &mut io::sink())?.to_string()
            );
        }
        (["list"], Some(folder)) => return Ok(list(folder)?.join(" ")),
        (["write", text], Some(file)) => file.write_all(text.as_bytes())?,
        (["fsync"], Some(file)) => file.sync_all()?,
        (["flock"], Some(file)) => rustix::fs::flock(file, FlockOperation::NonBlockingLockExclusive)?,
        (["lockf"], Some(file)) => rustix::fs::fcntl_lock(file, FlockOperation::NonBlockingLockShared)?,
        (["close"], _) => nix::unistd::close(open.take().ok_or_else(unknown)?)?,
        _ => return Err(unknown()),
    }
    Ok(String::new())
}
