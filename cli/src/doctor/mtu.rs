//! Whether cells fit the path. A shaper never fragments, so a cell that does not fit is lost.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::Result;
use pacer_abi::Schedule;
use pacer_engine::{HANDSHAKE_SIZE, MIN_CELL_SIZE};
use pacer_user::{Client, TunnelInfo};
use tokio::time::{Instant, sleep};

use super::report::Finding;
use crate::describe::cell_size;

/// How long after its slot a cell may arrive.
const SLACK: Duration = Duration::from_secs(3);
const MAX_WAIT: Duration = Duration::from_secs(20);

/// The MTU of the route to `server`, with what the kernel has learnt of the path. This sends nothing.
pub(super) fn route(mut server: SocketAddr, cell: usize) -> Finding {
    server.set_ip(server.ip().to_canonical());
    let mtu = || -> io::Result<Option<u32>> {
        let any: IpAddr =
            if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(server)?;
        mtu_of(&socket)
    };
    let place = format!("the route to {}", server.ip());
    match mtu() {
        Ok(Some(mtu)) => check_fit(&place, mtu as usize, server.ip(), cell),
        Ok(None) => Finding::ok(format!("{place} exists")),
        Err(error) => Finding::failure(
            format!("cannot find {place}: {error}"),
            "check the address, and this machine's routes",
        ),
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

pub(super) fn check_fit(place: &str, mtu: usize, ip: IpAddr, cell: usize) -> Finding {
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

#[cfg(target_os = "linux")]
fn mtu_of(connected: &UdpSocket) -> io::Result<Option<u32>> {
    use rustix::net::sockopt::{ip_mtu, ipv6_mtu};
    Ok(Some(if connected.peer_addr()?.is_ipv4() { ip_mtu(connected) } else { ipv6_mtu(connected) }?))
}

/// Other systems are not asked. [`path`] finds out whether cells pass.
#[cfg(not(target_os = "linux"))]
fn mtu_of(_: &UdpSocket) -> io::Result<Option<u32>> {
    Ok(None)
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
