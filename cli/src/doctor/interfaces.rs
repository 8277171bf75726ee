//! Whether cells fit a server's own interfaces.

use std::net::IpAddr;

use anyhow::{Context, Result};
use nix::ifaddrs::getifaddrs;
use rustix::net::netdevice::name_to_index;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, recv, send, socket};

use super::mtu::check_fit;
use super::report::Finding;

/// The MTU of each interface that a server at `listen` would use.
pub(super) fn check(listen: IpAddr, cell: usize) -> Vec<Finding> {
    let findings = interface_addresses(listen).and_then(|found| {
        let findings = found.iter().map(|(name, ip)| Ok(check_fit(name, interface_mtu(name)?, *ip, cell)));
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

/// Asks rtnetlink(7), since `/sys/class/net` may belong to another network namespace.
fn interface_mtu(name: &str) -> Result<usize> {
    const RTM_GETLINK: u16 = 18;
    const NLM_F_REQUEST: u16 = 1;
    const IFLA_MTU: u16 = 4;
    /// A `nlmsghdr` and an `ifinfomsg`.
    const HEADERS: u8 = 32;

    let netlink = socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    let mut request = [0; HEADERS as usize];
    request[..4].copy_from_slice(&u32::from(HEADERS).to_ne_bytes());
    request[4..6].copy_from_slice(&RTM_GETLINK.to_ne_bytes());
    request[6..8].copy_from_slice(&NLM_F_REQUEST.to_ne_bytes());
    request[20..24].copy_from_slice(&name_to_index(&netlink, name)?.to_ne_bytes());
    send(&netlink, &request, SendFlags::empty())?;

    let mut reply = [0; 4096];
    let (length, _) = recv(&netlink, &mut reply, RecvFlags::empty())?;
    let mut attributes = reply.get(HEADERS.into()..length).unwrap_or_default();
    while let Some((&[a, b, c, d], value)) = attributes.split_first_chunk() {
        if let (IFLA_MTU, Some(mtu)) = (u16::from_ne_bytes([c, d]), value.first_chunk()) {
            return Ok(u32::from_ne_bytes(*mtu) as usize);
        }
        let length = usize::from(u16::from_ne_bytes([a, b])).max(4).next_multiple_of(4);
        attributes = attributes.get(length..).unwrap_or_default();
    }
    anyhow::bail!("the kernel gave no MTU for {name}")
}
