//! Mount options as mount(8) and FUSE libraries write them.

use rustix::mount::MountFlags;

/// The longest value that `fsconfig` accepts.
pub const MAX_VALUE_BYTES: usize = 255;

/// Options that name another device, which would get round the source roots.
const OTHER_DEVICES: [&str; 6] = ["device", "journal_dev", "journal_path", "logdev", "rtdev", "source"];

/// Options for fstab and its readers, which mount(8) does not pass on.
const FOR_FSTAB: [&str; 8] = ["", "_netdev", "auto", "comment", "defaults", "noauto", "nofail", "nouser"];

/// An option for the file system: its name, and its unquoted value.
pub type Parameter = (String, Option<String>);

/// The options of a kernel mount, split into mount flags and file system parameters.
#[derive(Debug, PartialEq, Eq)]
pub struct KernelOptions {
    pub flags: MountFlags,
    pub parameters: Vec<Parameter>,
}

/// A mount is `nosuid,nodev` unless its options say otherwise.
pub const SAFE_FLAGS: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

pub fn for_kernel(text: &str) -> Result<KernelOptions, String> {
    if text.matches('"').count() % 2 == 1 {
        return Err("a double quote is not closed".to_owned());
    }
    let mut options = KernelOptions { flags: SAFE_FLAGS, parameters: Vec::new() };
    for option in split(text, false) {
        let option = option.trim();
        let (name, value) =
            option.split_once('=').map_or((option, None), |(name, value)| (name, Some(value)));
        let value = value
            .map(|value| value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(value));
        if OTHER_DEVICES.contains(&name) || matches!(name, "bind" | "rbind" | "move" | "remount" | "loop") {
            return Err(format!("{name} is not supported; leave it out"));
        }
        if name.len().max(value.map_or(0, str::len)) > MAX_VALUE_BYTES {
            return Err(format!("an option has more than the kernel's limit of {MAX_VALUE_BYTES} bytes"));
        }
        match flag(option) {
            Some((flag, on)) => options.flags.set(flag, on),
            None if matches!(option, "user" | "users") => options.flags |= SAFE_FLAGS | MountFlags::NOEXEC,
            None if matches!(option, "owner" | "group") => options.flags |= SAFE_FLAGS,
            None if FOR_FSTAB.contains(&name) || name.starts_with("x-") => {}
            None => options.parameters.push((name.to_owned(), value.map(str::to_owned))),
        }
    }
    Ok(options)
}

/// The names of the flags that apply to a whole file system, and not to one mount.
pub fn of_file_system(flags: MountFlags) -> impl Iterator<Item = &'static str> {
    let names = [
        (MountFlags::RDONLY, "ro"),
        (MountFlags::SYNCHRONOUS, "sync"),
        (MountFlags::DIRSYNC, "dirsync"),
        (MountFlags::LAZYTIME, "lazytime"),
    ];
    names.into_iter().filter(move |(flag, _)| flags.contains(*flag)).map(|(_, name)| name)
}

/// The flag that an option sets, or clears.
pub fn flag(option: &str) -> Option<(MountFlags, bool)> {
    let flags = [
        (MountFlags::RDONLY, "ro", "rw"),
        (MountFlags::NOSUID, "nosuid", "suid"),
        (MountFlags::NODEV, "nodev", "dev"),
        (MountFlags::NOEXEC, "noexec", "exec"),
        (MountFlags::SYNCHRONOUS, "sync", "async"),
        (MountFlags::DIRSYNC, "dirsync", "nodirsync"),
        (MountFlags::NOATIME, "noatime", "atime"),
        (MountFlags::NODIRATIME, "nodiratime", "diratime"),
        (MountFlags::RELATIME, "relatime", "norelatime"),
        (MountFlags::STRICTATIME, "strictatime", "nostrictatime"),
        (MountFlags::LAZYTIME, "lazytime", "nolazytime"),
        (MountFlags::NOSYMFOLLOW, "nosymfollow", "symfollow"),
    ];
    flags
        .into_iter()
        .find(|(_, on, off)| option == *on || option == *off)
        .map(|(flag, on, _)| (flag, option == on))
}

/// Splits at commas, except within a value in double quotes. FUSE libraries also use backslashes.
pub fn split(text: &str, backslash_escapes: bool) -> Vec<String> {
    let mut options = Vec::new();
    let mut current = String::new();
    let mut quoted = false;
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' if backslash_escapes => current.extend(characters.next()),
            ',' if !quoted => options.push(std::mem::take(&mut current)),
            _ => {
                quoted ^= character == '"' && (quoted || current.ends_with('='));
                current.push(character);
            }
        }
    }
    options.push(current);
    options
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_context_keeps_its_commas() {
        let options = for_kernel(
            r#"defaults,ro,dev,context="system_u:object_r:container_file_t:s0:c1,c2",hard,a=b=\c"#,
        )
        .unwrap();
        assert_eq!(options.flags, MountFlags::RDONLY | MountFlags::NOSUID);
        let parameters: Vec<_> =
            options.parameters.iter().map(|(name, value)| (name.as_str(), value.as_deref())).collect();
        assert_eq!(
            parameters,
            [
                ("context", Some("system_u:object_r:container_file_t:s0:c1,c2")),
                ("hard", None),
                ("a", Some(r"b=\c"))
            ]
        );
    }

    #[test]
    fn unsupported_options_are_refused() {
        for text in [r#"context="a,b"#, "bind", "journal_path=/dev/sda", &format!("a={}", "x".repeat(256))] {
            assert!(for_kernel(text).is_err(), "{text}");
        }
    }
}
