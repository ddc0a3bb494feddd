//! Parses the options that a FUSE library passes to `fusermount`, and decides which are safe to accept from an
//! unprivileged daemon.

use super::mount_options::{self, SAFE_FLAGS};
use rustix::mount::MountFlags;

#[derive(Debug, PartialEq)]
pub struct FuseOptions {
    pub source: Option<String>,
    pub subtype: Option<String>,
    pub flags: MountFlags,
    /// Passed to the kernel's FUSE driver, which refuses unknown options.
    pub data: Vec<String>,
}

impl FuseOptions {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut options = Self { source: None, subtype: None, flags: SAFE_FLAGS, data: Vec::new() };
        for option in mount_options::split(text, true) {
            let (name, value) = option.split_once('=').unwrap_or((&option, ""));
            let given = Some(value.to_owned()).filter(|value| !value.is_empty());
            match name {
                "fsname" => options.source = given,
                "subtype" => options.subtype = given,
                "blkdev" => {
                    return Err(
                        "the option blkdev is not supported; have the daemon call mount(2) itself".into()
                    );
                }
                "" | "auto_unmount" | "nonempty" | "large_read" | "fd" | "rootmode" | "user_id"
                | "group_id" => {}
                _ if name.starts_with("x-") => {}
                _ => match mount_options::flag(name) {
                    Some((flag, on)) => options.flags.set(flag, on),
                    None => options.data.push(option),
                },
            }
        }
        Ok(options)
    }

    /// Parses the options of a mount that the agent makes. Such a mount always has `allow_other`, because no pod
    /// could use it otherwise.
    pub fn parse_safe(text: &str) -> Result<Self, String> {
        let mut options = Self::parse(text)?;
        options.data.retain(|option| option != "allow_other");
        let is_safe = |option: &&String| {
            *option == "default_permissions"
                || option.strip_prefix("max_read=").is_some_and(|size| size.parse::<u32>().is_ok())
        };
        if let Some(option) = options.data.iter().find(|option| !is_safe(option)) {
            return Err(format!("the option {option:?} is not allowed; leave it out"));
        }
        if !options.flags.contains(SAFE_FLAGS) {
            return Err("the options suid and dev are not allowed; leave them out".to_owned());
        }
        // Truncate a long source. Daemons put a bucket's prefix or a remote path there, and it is only a label.
        while let Some(source) =
            options.source.as_mut().filter(|source| source.len() > mount_options::MAX_VALUE_BYTES)
        {
            source.pop();
        }
        let mut names = options.source.iter().chain(&options.subtype);
        if names.any(|name| name.len() > mount_options::MAX_VALUE_BYTES || name.contains(char::is_control)) {
            return Err("subtype is too long, or subtype or fsname has a control character".to_owned());
        }
        Ok(options)
    }

    /// A sidecar's mount is made before its daemon starts. So the spec must already have each restriction that the
    /// daemon asks for.
    pub fn check_covers(&self, asked: &Self) -> Result<(), String> {
        let checks_modes = |options: &Self| options.data.iter().any(|option| option == "default_permissions");
        let lacks = |flag| asked.flags.contains(flag) && !self.flags.contains(flag);
        let restrictions = [
            ("ro", lacks(MountFlags::RDONLY)),
            ("noexec", lacks(MountFlags::NOEXEC)),
            ("nosymfollow", lacks(MountFlags::NOSYMFOLLOW)),
            ("default_permissions", checks_modes(asked) && !checks_modes(self)),
        ];
        match restrictions.into_iter().find(|(_, is_missing)| *is_missing) {
            Some((name, _)) => {
                Err(format!("the mount lacks the option {name}; add that to the volume's options"))
            }
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_are_sorted_into_source_type_flags_and_data() {
        let options = FuseOptions::parse(
            r#"ro,dev,fsname=a\,b"c,subtype=rclone,auto_unmount,user_id=9,context="x:c1,c2",allow_other"#,
        );
        let expected = FuseOptions {
            source: Some("a,b\"c".into()),
            subtype: Some("rclone".into()),
            flags: MountFlags::RDONLY | MountFlags::NOSUID,
            data: vec![r#"context="x:c1,c2""#.into(), "allow_other".into()],
        };
        assert_eq!(options.unwrap(), expected);
    }

    #[test]
    fn only_harmless_options_are_safe() {
        assert!(
            FuseOptions::parse_safe("rw,fsname=a,allow_other,max_read=4096,default_permissions,noatime")
                .is_ok()
        );
        let long = FuseOptions::parse_safe(&format!("fsname={}", "é".repeat(200)));
        assert_eq!(long.unwrap().source, Some("é".repeat(127)));
        for option in ["suid", "dev", "blkdev", "context=x", "max_read=x", "source=/dev/sda", "subtype=a\nb"]
        {
            assert!(FuseOptions::parse_safe(option).is_err(), "{option}");
        }
    }
}
