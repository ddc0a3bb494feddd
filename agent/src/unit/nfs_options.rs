//! The NFS options that mount.nfs(8) acts on itself, because the kernel negotiates and resolves nothing.

use super::mount_options::Parameter;

const NEWEST_FIRST: [&str; 4] = ["4.2", "4.1", "4.0", "3"];
/// Only version 3 has a separate mount service.
const MOUNT_SERVICE_OPTIONS: [&str; 5] = ["mountaddr", "mounthost", "mountport", "mountproto", "mountvers"];
/// The retry options are ignored, because the caller decides how long to keep trying.
const RETRY_OPTIONS: [&str; 3] = ["bg", "fg", "retry"];

#[derive(Debug)]
pub struct NfsOptions {
    /// To be tried in this order.
    pub versions: Vec<String>,
    /// Whether options that the kernel does not know are to be left out.
    pub is_sloppy: bool,
    /// For the kernel.
    pub parameters: Vec<Parameter>,
}

impl NfsOptions {
    /// `kind` is `nfs` or `nfs4`. If several versions are given, the last one wins.
    pub fn new(kind: &str, given: Vec<Parameter>) -> Self {
        let mut options = Self { versions: Vec::new(), is_sloppy: false, parameters: Vec::new() };
        let mut version = (kind == "nfs4").then(|| "4".to_owned());
        let mut minor = None;
        for (name, value) in given {
            match (name.as_str(), value) {
                ("vers" | "nfsvers", Some(value)) => version = Some(value),
                ("v2" | "v3" | "v4" | "v4.0" | "v4.1" | "v4.2", None) => version = Some(name[1..].to_owned()),
                ("minorversion", Some(value)) => minor = Some(value),
                ("sloppy", None) => options.is_sloppy = true,
                _ if RETRY_OPTIONS.contains(&name.as_str()) => {}
                (_, value) => options.parameters.push((name, value)),
            }
        }
        let needs_version_3 = options.transport().is_some_and(|transport| transport.starts_with("udp"));
        let prefers_version_3 = MOUNT_SERVICE_OPTIONS.iter().any(|name| options.value(name).is_some());
        options.versions = match (version.as_deref(), minor) {
            (None | Some("4"), Some(minor)) => vec![format!("4.{minor}")],
            (Some("4"), None) => NEWEST_FIRST[..3].iter().map(ToString::to_string).collect(),
            (Some(version), _) => vec![version.to_owned()],
            (None, None) if needs_version_3 => vec!["3".to_owned()],
            (None, None) if prefers_version_3 => ["3", "4.2", "4.1", "4.0"].map(str::to_owned).into(),
            (None, None) => NEWEST_FIRST.map(str::to_owned).into(),
        };
        options
    }

    pub fn value(&self, wanted: &str) -> Option<&str> {
        self.parameters.iter().rfind(|(name, _)| name == wanted)?.1.as_deref()
    }

    /// Such as `tcp` or `udp6`.
    pub fn transport(&self) -> Option<&str> {
        self.parameters.iter().rev().find_map(|(name, value)| match name.as_str() {
            "proto" => value.as_deref(),
            "tcp" | "udp" | "rdma" => Some(name.as_str()),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::unit::mount_options::for_kernel;

    fn options(kind: &str, text: &str) -> NfsOptions {
        NfsOptions::new(kind, for_kernel(text).unwrap().parameters)
    }

    #[test]
    fn versions_are_tried_as_mount_nfs_tries_them() {
        for (kind, text, versions) in [
            ("nfs", "hard", "4.2 4.1 4.0 3"),
            ("nfs4", "", "4.2 4.1 4.0"),
            ("nfs", "nfsvers=4", "4.2 4.1 4.0"),
            ("nfs", "v4", "4.2 4.1 4.0"),
            ("nfs", "vers=4,minorversion=1", "4.1"),
            ("nfs", "minorversion=0", "4.0"),
            ("nfs", "vers=4.1, vers=3", "3"),
            ("nfs", "mountport=20048", "3 4.2 4.1 4.0"),
            ("nfs", "udp", "3"),
        ] {
            assert_eq!(options(kind, text).versions.join(" "), versions, "{kind} {text}");
        }
    }

    #[test]
    fn the_kernel_gets_none_of_the_mount_programs_own_options() {
        let found = options("nfs", "bg, retry=2,sloppy,users,comment=x,_netdev,vers=3,hard\n");
        assert_eq!((found.parameters, found.is_sloppy), (vec![("hard".to_owned(), None)], true));
    }
}
