//! Makes an NFS mount as mount.nfs(8) does: resolves the server's name, and tries the newest version first.

use crate::linux::mount::PathFd;
use crate::unit::KernelMount;
use crate::unit::mount_options::Parameter;
use crate::unit::nfs_options::NfsOptions;
use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;
use std::net::{IpAddr, ToSocketAddrs};

/// The errors that mean that the server or kernel lacks a version, or that the version does not have the export.
const VERSION_ERRORS: [Errno; 7] = [
    Errno::PROTONOSUPPORT,
    Errno::INVAL,
    Errno::ACCESS,
    Errno::NOENT,
    Errno::PERM,
    Errno::CONNREFUSED,
    Errno::OPNOTSUPP,
];
const ADDRESS_ERRORS: [Errno; 3] = [Errno::HOSTUNREACH, Errno::NETUNREACH, Errno::TIMEDOUT];

/// `common` are the parameters that every kernel mount has.
pub fn make(mount: &KernelMount, common: &[(&str, Option<&str>)], given: Vec<Parameter>) -> Result<PathFd> {
    let options = NfsOptions::new(&mount.kind, given);
    let mut parameters = common.to_vec();
    for (name, value) in &options.parameters {
        if !options.is_sloppy || PathFd::takes_parameter("nfs", name, value.as_deref()) {
            parameters.push((name, value.as_deref()));
        }
    }
    let mount_host = options.value("mounthost").filter(|_| options.value("mountaddr").is_none());
    let mount_addresses =
        mount_host.map(|host| addresses_of(host, options.value("mountproto"))).transpose()?;
    parameters.extend(
        mount_addresses.iter().flatten().take(1).map(|address| ("mountaddr", Some(address.as_str()))),
    );

    let addresses = match options.value("addr") {
        Some(address) => vec![address.to_owned()],
        None => addresses_of(mount.nfs_host().context("the source names no server")?, options.transport())?,
    };
    let mut failures: Vec<(Errno, String)> = Vec::new();
    for address in addresses {
        for version in &options.versions {
            let chosen = [("addr", Some(address.as_str())), ("vers", Some(version.as_str()))];
            let error = match PathFd::new_mount("nfs", parameters.iter().copied().chain(chosen)) {
                Ok(made) => return Ok(made),
                Err(error) => error,
            };
            let code = error.downcast_ref::<Errno>().copied();
            let Some(code) =
                code.filter(|code| VERSION_ERRORS.contains(code) || ADDRESS_ERRORS.contains(code))
            else {
                return Err(error);
            };
            let hint = match (version.as_str(), code) {
                ("3", Errno::CONNREFUSED) => {
                    "; if this node runs no rpcbind and rpc.statd, add the option nolock"
                }
                _ => "",
            };
            if failures.iter().all(|(known, _)| *known != code) || !hint.is_empty() {
                failures.push((code, format!("version {version} at {address}: {error:#}{hint}")));
            }
            if ADDRESS_ERRORS.contains(&code) {
                break;
            }
        }
    }
    bail!("{}", failures.into_iter().map(|(_, why)| why).collect::<Vec<_>>().join("; "))
}

/// IPv4 comes first. A transport such as `tcp6` chooses the family of a name's addresses.
fn addresses_of(host: &str, transport: Option<&str>) -> Result<Vec<String>> {
    let found = (host, 0).to_socket_addrs().with_context(|| format!("cannot resolve {host:?}"))?;
    let mut addresses: Vec<IpAddr> = found.map(|address| address.ip()).collect();
    addresses
        .retain(|address| address.is_ipv6() || !transport.is_some_and(|transport| transport.ends_with('6')));
    addresses.sort_by_key(IpAddr::is_ipv6);
    addresses.dedup();
    ensure!(!addresses.is_empty(), "{host:?} has no address for its transport; check the option proto");
    Ok(addresses.iter().map(ToString::to_string).collect())
}
