//! A tenant's UDP socket, set up for shaping.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET, SOL_UDP};
use pacer_abi::Nanos;
use rustix::net::sockopt::{socket_recv_buffer_size, socket_send_buffer_size};

use super::launch::{Faults, Launcher};
use super::sources::SourceAddresses;
use super::sys::{Route, set_option};
use crate::address::{canonical, in_family_of};
use crate::linux::clock::{ClockPair, Stamps};
use crate::settings::Settings;

/// The bytes that each socket asks for, in each direction: enough for a gigabit a second through a stall of 50 ms.
pub const SOCKET_BUFFER: usize = 8 << 20;

pub(crate) struct Socket {
    socket: UdpSocket,
    pub(crate) address: SocketAddr,
    /// Any transmitter core may turn it off.
    pub(super) gso: AtomicBool,
    pub(crate) gro: bool,
    /// Whether its tenant may open tunnels.
    pub(super) dials: bool,
    pub(super) stamps: Stamps,
    /// Only for a wildcard address.
    pub(super) sources: Option<SourceAddresses>,
    /// Only with launch time.
    pub(super) launcher: Option<Box<Launcher>>,
}

impl Socket {
    /// Takes over a bound socket that will talk to at most `peers` peers.
    pub(crate) fn new(socket: UdpSocket, offload: bool, dials: bool, peers: usize) -> io::Result<Self> {
        let address = socket.local_addr()?;
        let set = |level, name, value| set_option(socket.as_fd(), level, name, value);

        let size = libc::c_int::try_from(SOCKET_BUFFER).map_err(io::Error::other)?;
        for (privileged, capped) in
            [(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF), (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF)]
        {
            set(SOL_SOCKET, privileged, size).or_else(|_| set(SOL_SOCKET, capped, size))?;
        }
        set(SOL_SOCKET, libc::SO_TIMESTAMPNS, 1)?;

        // Never fragment, and ignore ICMP's claims about the path: a cell's size is not negotiable,
        // so believing a forged one could only stop the tunnel. An IPv6 socket may carry IPv4 too.
        set(IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)?;
        if address.is_ipv6() {
            set(IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE)?;
            set(IPPROTO_IPV6, libc::IPV6_DONTFRAG, 1)?;
        }

        let wildcard = address.ip().to_canonical().is_unspecified();
        match address {
            SocketAddr::V4(_) if wildcard => set(IPPROTO_IP, libc::IP_PKTINFO, 1)?,
            SocketAddr::V6(_) if wildcard => set(IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, 1)?,
            _ => {}
        }

        // A segment size of zero changes nothing, but only a kernel with the offload accepts it.
        let gso = AtomicBool::new(offload && set(SOL_UDP, libc::UDP_SEGMENT, 0).is_ok());
        let gro = offload && set(SOL_UDP, libc::UDP_GRO, 1).is_ok();
        let sources = wildcard.then(|| SourceAddresses::new(peers));
        let socket = Self {
            socket,
            address,
            gso,
            gro,
            dials,
            stamps: Stamps::new(ClockPair::now()),
            sources,
            launcher: None,
        };
        socket.report_errors(true)?;
        Ok(socket)
    }

    /// Has it send with launch times, or fails unless its interfaces honour them.
    pub(crate) fn use_launch_time(&mut self, settings: &Settings) -> io::Result<()> {
        self.launcher = Some(Box::new(Launcher::attach(self.as_fd(), self.address, settings)?));
        // A driver may give segmented packets another queue, whatever their priority, as `stmmac` does.
        *self.gso.get_mut() = false;
        Ok(())
    }

    /// What has gone wrong with its launch times since the last call, if it has them.
    pub(crate) fn take_launch_faults(&mut self) -> Option<Faults> {
        Some(self.launcher.as_mut()?.take_faults())
    }

    /// Whether it sends with segmentation offload.
    pub(crate) fn has_gso(&self) -> bool {
        self.gso.load(Relaxed)
    }

    /// How it reaches a peer, in the batch for `now`.
    pub(crate) fn route(&mut self, peer: SocketAddr, now: Nanos) -> Route {
        if let Some(launcher) = &mut self.launcher {
            launcher.prepare(now);
        }
        let peer = canonical(peer);
        let source = self.sources.as_mut().and_then(|sources| sources.choose(peer, self.dials, now));
        Route { to: in_family_of(self.address, peer), source }
    }

    /// The smaller of its two buffers. Without `CAP_NET_ADMIN`, the kernel caps them and does not say so.
    pub(crate) fn buffer(&self) -> io::Result<usize> {
        // The kernel doubles what it grants, to cover its own overhead.
        Ok(socket_recv_buffer_size(self)?.min(socket_send_buffer_size(self)?) / 2)
    }

    /// Only with `IP_RECVERR` does a send fail when the queueing discipline drops it. The option also queues every ICMP
    /// error, which anyone can forge, and which the shaper has no use for.
    fn report_errors(&self, on: bool) -> io::Result<()> {
        set_option(self.as_fd(), IPPROTO_IP, libc::IP_RECVERR, on.into())?;
        if self.address.is_ipv6() {
            set_option(self.as_fd(), IPPROTO_IPV6, libc::IPV6_RECVERR, on.into())?;
        }
        Ok(())
    }

    /// Forgets an error that is pending, but not on the queue.
    pub(super) fn clear_error(&self) {
        let _ = self.socket.take_error();
    }

    /// Empties the error queue, which takes room from datagrams and keeps the socket ready.
    pub(super) fn discard_errors(&self) {
        // Turning the option off empties the queue. None of this can fail on a socket that had it on.
        let _ = (self.report_errors(false), self.clear_error(), self.report_errors(true));
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
