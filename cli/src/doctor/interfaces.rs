//! Whether cells fit a server's own interfaces.

use std::net::IpAddr;

use anyhow::{Context, Result};
use nix::ifaddrs::getifaddrs;
use pacer_xdp::Interface;

use super::mtu::check_fit;
use super::report::Finding;

/// The MTU of each interface that a server at `listen` would use.
pub(super) fn check(listen: IpAddr, cell: usize) -> Vec<Finding> {
    let findings = interface_addresses(listen).and_then(|found| {
        let findings =
            found.iter().map(|(name, ip)| Ok(check_fit(name, Interface::find(name)?.mtu(), *ip, cell)));
        findings.collect::<Result<Vec<_>>>()
    });
    let fix = "run `pacer doctor connect` on a client";
    match findings {
        Ok(findings) if findings.is_empty() => {
            vec![Finding::skipped(format!("no interface here has the address {listen}"), fix)]
        }
        Ok(findings) => findings,
        Err(error) => vec![Finding::skipped(error, fix)],
    }
}

/// The interfaces that `listen` covers, once for each IP version.
fn interface_addresses(listen: IpAddr) -> Result<Vec<(String, IpAddr)>> {
    let (listen, mut found) = (listen.to_canonical(), Vec::<(String, IpAddr)>::new());
    for interface in getifaddrs().context("cannot list the interfaces")? {
        let Some(address) = interface.address else { continue };
        let v4 = address.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
        let Some(ip) = v4.or(address.as_sockaddr_in6().map(|address| address.ip().into())) else { continue };
        let covered = ip == listen || listen.is_unspecified() && (listen.is_ipv6() || ip.is_ipv4());
        // An IPv4 alias is listed as DEVICE:LABEL.
        let name = interface.interface_name.split(':').next().unwrap_or_default();
        if covered && !found.iter().any(|(other, seen)| other == name && seen.is_ipv4() == ip.is_ipv4()) {
            found.push((name.to_owned(), ip));
        }
    }
    Ok(found)
}
