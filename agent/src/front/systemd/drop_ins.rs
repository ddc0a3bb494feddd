//! Drop-in files, `system/<unit>.d/*.conf` beside the socket. They are read when the unit is started.

use super::draft::Draft;
use crate::linux::files;
use crate::unit::Refusal;
use rustix::fs::{CWD, Dir, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const MAX_FILES: usize = 16;
const MAX_BYTES: u64 = 8 << 10;

/// `unit` must be a valid name, and so has no slash.
pub fn apply(system: &Path, unit: &str, draft: &mut Draft) -> Result<(), Refusal> {
    let folder = system.join(format!("{unit}.d"));
    let entries = match open(&folder, OFlags::DIRECTORY).and_then(Dir::new) {
        Err(Errno::NOENT | Errno::NAMETOOLONG) => return Ok(()),
        opened => opened.map_err(|error| Refusal::invalid(&format!("the drop-ins in {folder:?}"), error))?,
    };
    let mut paths: Vec<_> = entries
        .map_while(Result::ok)
        .take(MAX_FILES + 3)
        .map(|entry| folder.join(OsStr::from_bytes(entry.file_name().to_bytes())))
        .collect();
    // Two of the entries are `.` and `..`.
    if paths.len() > MAX_FILES + 2 {
        return Err(Refusal::invalid("drop-ins", format!("there are more than {MAX_FILES}; remove some")));
    }
    paths.retain(|path| path.extension() == Some("conf".as_ref()) && !files::name(path).starts_with('.'));
    paths.sort();
    paths.iter().try_for_each(|path| {
        let applied =
            read(path).map_err(|error| error.to_string()).and_then(|text| parse(&text, unit, draft));
        applied.map_err(|why| Refusal::invalid(&format!("the drop-in {path:?}"), why))
    })
}

/// Follows no link and never blocks. A driver writes to this folder, and must not be able to make the agent read
/// another host file or a pipe.
fn open(path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

fn read(path: &Path) -> io::Result<String> {
    let file = File::from(open(path, OFlags::empty())?);
    if !file.metadata().is_ok_and(|found| found.is_file() && found.len() <= MAX_BYTES) {
        return Err(io::Error::other("it is not a plain file of up to 8 KiB"));
    }
    io::read_to_string(file.take(MAX_BYTES))
}

pub fn parse(text: &str, unit: &str, draft: &mut Draft) -> Result<(), String> {
    let is_comment = |line: &str| line.trim_start().starts_with(['#', ';']);
    let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
    let mut lines = (1..).zip(lines).filter(|(_, line)| !is_comment(line));
    let mut section = String::new();
    while let Some((number, first)) = lines.next() {
        let mut line = first.to_owned();
        while line.bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1 {
            line.pop();
            line.extend([" ", lines.next().map_or("", |(_, next)| next)]);
        }
        let line = line.trim();
        if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            name.clone_into(&mut section);
        } else if !line.is_empty() && !section.starts_with("X-") && !line.starts_with("X-") {
            assign(line, &section, unit, draft).map_err(|why| format!("line {number}: {why}"))?;
        }
    }
    Ok(())
}

fn assign(line: &str, section: &str, unit: &str, draft: &mut Draft) -> Result<(), String> {
    let (name, value) = line.split_once('=').ok_or("it is not like NAME=VALUE")?;
    if !matches!(section, "Unit" | "Service") {
        return Err("it is under neither [Unit] nor [Service]".to_owned());
    }
    let name = name.trim();
    let value = value.trim();
    let has_specifiers = name.starts_with("Exec") || matches!(name, "Environment" | "Description");
    let value = if has_specifiers { resolve_specifiers(value, unit)? } else { value.to_owned() };
    draft.assign(name, &value).map_err(|refusal| refusal.message)
}

fn resolve_specifiers(mut text: &str, unit: &str) -> Result<String, String> {
    let mut resolved = String::new();
    while let Some((before, after)) = text.split_once('%') {
        let (value, length) = match after.chars().next() {
            Some('%') => ("%", 1),
            Some('n') => (unit, 1),
            Some('N') => (unit.trim_end_matches(".service"), 1),
            Some(other) if other.is_ascii_alphanumeric() => {
                return Err(format!("the specifier %{other} is not supported; write %% for a percent sign"));
            }
            _ => ("%", 0),
        };
        resolved.extend([before, value]);
        text = &after[length..];
    }
    Ok(resolved + text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::unit::Grant;

    #[test]
    fn a_file_is_read_as_systemd_reads_it() {
        let text = "\u{feff}# a comment\r\n[Service]\r\nExecStart = /bin/a \\\n; another\n  %N 100%%\nX-Mine=1\n\
                    ExecStopPost=/bin/old\nExecStopPost=\nExecStopPost=-:/bin/b $c ; /bin/d\nTimeoutStopSec=20\nCPUQuota=5%";
        let mut draft = Draft::default();
        parse(text, "u.service", &mut draft).unwrap();
        let spec = draft.finish(&Grant::default(), "u.service").unwrap().spec;
        assert_eq!(
            Vec::from_iter(spec.commands()),
            [&["/bin/a", "u", "100%"][..], &["/bin/b", "$$c"], &["/bin/d"]]
        );
        assert_eq!((spec.grace().as_secs(), spec.resources.cpu_limit), (20, Some(50)));
    }

    #[test]
    fn an_interval_of_zero_lifts_the_start_limit_in_either_order() {
        for lines in
            ["StartLimitIntervalSec=0\nStartLimitBurst=3", "StartLimitBurst=3\nStartLimitIntervalSec=0"]
        {
            let mut draft = Draft::default();
            parse(&format!("[Service]\nExecStart=/a\nRestart=always\n{lines}"), "u.service", &mut draft)
                .unwrap();
            assert_eq!(draft.finish(&Grant::default(), "u.service").unwrap().spec.max_restarts(), u32::MAX);
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, error) in [
            ("Type=exec", "line 1: it is under neither"),
            ("[Service]\n\nPrivateTmp=yes", "line 3: PrivateTmp: is not a property"),
            ("[Service]\nExecStop=/a %h", "line 2: the specifier %h"),
            ("[Service]\nMemoryMax=64Mi", "line 2: MemoryMax: \"64Mi\""),
        ] {
            assert!(
                parse(text, "u.service", &mut Draft::default()).unwrap_err().starts_with(error),
                "{text}"
            );
        }
    }
}
