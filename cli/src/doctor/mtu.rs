//! Whether cells fit the path. A shaper never fragments, so a cell that does not fit is lost.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::ifaddrs::getifaddrs;
use pacer_abi::Schedule;
use pacer_engine::{HANDSHAKE_SIZE, MIN_CELL_SIZE};
use pacer_user::{Client, TunnelInfo};
use rustix::net::netdevice::name_to_index;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, recv, send, socket, sockopt};
use tokio::time::{Instant, sleep};

use super::report::Finding;
use crate::describe::cell_size;

/// How long after its slot a cell may arrive.
const SLACK: Duration = Duration::from_secs(3);
const MAX_WAIT: Duration = Duration::from_secs(20);

/// The MTU of each interface that a server at `listen` would use.
pub(super) fn interfaces(listen: IpAddr, cell: usize) -> Vec<Finding> {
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

/// The MTU of the route to `server`, with what the kernel has learnt of the path. This sends nothing.
pub(super) fn route(mut server: SocketAddr, cell: usize) -> Finding {
    server.set_ip(server.ip().to_canonical());
    let mtu = || -> io::Result<u32> {
        let any: IpAddr =
            if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(server)?;
        Ok(if server.is_ipv4() { sockopt::ip_mtu(&socket) } else { sockopt::ipv6_mtu(&socket) }?)
    };
    let place = format!("the route to {}", server.ip());
    match mtu() {
        Ok(mtu) => check_fit(&place, mtu as usize, server.ip(), cell),
        Err(error) => {
            Finding::failure(format!("cannot find {place}: {error}"), "check the address and `ip route`")
        }
    }
}

/// Whether whole cells cross the path. The handshake has shown that, unless cells are larger than it.
pub(super) async fn path(client: &Client, tunnel: &TunnelInfo) -> Result<Finding> {
    let cell = cell_size(tunnel.payload);
    if cell <= HANDSHAKE_SIZE {
        return Ok(Finding::ok(format!(
            "the handshake, at least as large as a cell ({cell} bytes), passed both ways"
        )));
    }
    let first_cell = Duration::from_nanos(match tunnel.class.schedule {
        Schedule::Steady(steady) => steady.spacing + steady.up_spacing,
        Schedule::Exchange(e) => {
            e.greeting_delay + e.request_delay + u64::from(e.request_cells) * e.request_spacing + e.delay
        }
    });
    if first_cell > MAX_WAIT {
        let text = format!("the first cell of class `{}` would take {first_cell:.0?}", tunnel.class.name);
        return Ok(Finding::skipped(text, "name a quicker class with --class"));
    }
    // An empty flow starts an exchange or a lease.
    let (_flow, deadline) = (client.connect()?, Instant::now() + first_cell + SLACK);
    while Instant::now() < deadline {
        if client.status()?.traffic.cells_received > 0 {
            return Ok(Finding::ok(format!("a cell of {cell} bytes arrived from the server")));
        }
        sleep(Duration::from_millis(20)).await;
    }
    Ok(Finding::failure(
        format!("the handshake of {HANDSHAKE_SIZE} bytes passed, but no cell of {cell} did"),
        format!("lower `cell_size` in the server's [shaper] table; {HANDSHAKE_SIZE} fits this path"),
    ))
}

fn check_fit(place: &str, mtu: usize, ip: IpAddr, cell: usize) -> Finding {
    let (version, headers) = if ip.is_ipv4() { (4, 20 + 8) } else { (6, 40 + 8) };
    let (needed, room) = (cell + headers, mtu.saturating_sub(headers));
    let text =
        format!("{place} has an MTU of {mtu}, and a cell of {cell} bytes needs {needed} over IPv{version}");
    if needed <= mtu {
        Finding::ok(text)
    } else if room >= MIN_CELL_SIZE {
        let fix = format!("set `cell_size = {room}` in the server's [shaper] table, or raise the MTU");
        Finding::failure(text, fix)
    } else {
        Finding::failure(text, format!("raise the MTU: no cell is smaller than {MIN_CELL_SIZE} bytes"))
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::report::Verdict;

    #[test]
    fn a_cell_must_fit_with_its_headers() {
        let (v4, v6) = (Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into());
        for (ip, cell, least) in [(v4, 1232, 1260), (v6, 1232, 1280), (v4, 8972, 9000)] {
            assert_eq!(check_fit("eth0", least, ip, cell).verdict, Verdict::Ok);
            assert_eq!(check_fit("eth0", least - 1, ip, cell).verdict, Verdict::Failure);
        }
    }
}
