//! Bringing the kernel's send path into the caches just before a release.
//!
//! That path runs after the barrier, so no wait can hide how long it takes. From cold caches it takes some 20 µs, and half
//! of that if a guest on the same core has just used the network. So the shaper runs it first itself, in two halves that
//! put nothing on the wire: a decoy to itself over loopback for the code, and a probe of the real route for the data.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::sys::{Route, Sender};
use crate::address::canonical;

/// A decoy's length does not change the path that it takes.
const ZEROS: &[u8] = &[0; 64];

/// How long loopback may take to show that it works.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

/// A socket on loopback that hears only itself.
struct Decoy {
    socket: UdpSocket,
    route: Route,
}

impl Decoy {
    fn new(host: IpAddr, sender: &mut Sender) -> io::Result<Self> {
        let socket = UdpSocket::bind((host, 0))?;
        let to = socket.local_addr()?;
        socket.connect(to)?;
        socket.set_read_timeout(Some(PROBE_TIMEOUT))?;
        let decoy = Self { socket, route: Route { to, source: None } };

        // A kernel that did not know probes would send them, ahead of the boundary.
        sender.probe(decoy.socket.as_fd(), decoy.route)?;
        decoy.socket.send(ZEROS)?;
        if decoy.socket.recv(&mut [0])? == 0 {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "the kernel ignores MSG_PROBE"));
        }
        decoy.socket.set_nonblocking(true)?;
        Ok(decoy)
    }
}

pub(crate) struct Primer {
    v4: Decoy,
    v6: Option<Decoy>,
    sender: Sender,
}

impl Primer {
    /// The datagrams in a decoy that stands for a run.
    const RUN: usize = 2;

    /// One for a shaper that `primes`, or else a warning.
    pub(crate) fn if_wanted(primes: bool) -> Option<Self> {
        primes.then(Self::new).transpose().unwrap_or_else(|error| {
            tracing::warn!(
                %error,
                "cannot prime the kernel's send path, so programs on the shaper's core can move its packets by \
                 microseconds: let it send UDP to itself at 127.0.0.1"
            );
            None
        })
    }

    fn new() -> io::Result<Self> {
        let mut sender = Sender::new(Self::RUN);
        let v4 = Decoy::new(Ipv4Addr::LOCALHOST.into(), &mut sender)?;
        Ok(Self { v4, v6: Decoy::new(Ipv6Addr::LOCALHOST.into(), &mut sender).ok(), sender })
    }

    /// Runs the path that one message of this many datagrams would take. An error only leaves the path cold.
    pub(super) fn prime(&mut self, socket: BorrowedFd<'_>, route: Route, datagrams: usize) {
        self.send_decoy(canonical(route.to).is_ipv6(), ZEROS, datagrams);
        let _ = self.sender.probe(socket, route);
    }

    /// Runs what AF_XDP's copy mode shares with that path. A frame is copied into a buffer from the slab for its size, and
    /// the decoy leaves such a buffer cached.
    pub(crate) fn prime_copy(&mut self, len: usize) {
        const PAGE: &[u8] = &[0; 4096];
        self.send_decoy(false, PAGE.get(..len).unwrap_or(PAGE), 1);
    }

    fn send_decoy(&mut self, is_ipv6: bool, decoy_bytes: &[u8], datagrams: usize) {
        let decoy = self.v6.as_ref().filter(|_| is_ipv6).unwrap_or(&self.v4);
        let run = std::iter::repeat_n(decoy_bytes, datagrams.min(Self::RUN));
        let _ = self.sender.stage([(decoy.route, run)].into_iter()).send(decoy.socket.as_fd(), 0..1);
        // One more than was sent, for any that loopback delivered late.
        for _ in 0..=Self::RUN {
            if decoy.socket.recv(&mut [0]).is_err() {
                break;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn priming_sends_the_peer_nothing_and_leaves_no_decoy_queued() {
        let mut primer = Primer::new().unwrap();
        for (own, peer, mapped) in [
            ("127.0.0.1:0", "127.0.0.1:0", false),
            ("[::1]:0", "[::1]:0", false),
            ("[::]:0", "127.0.0.1:0", true),
        ] {
            let (own, peer) = (UdpSocket::bind(own).unwrap(), UdpSocket::bind(peer).unwrap());
            let mut to = peer.local_addr().unwrap();
            if mapped {
                to.set_ip(Ipv4Addr::LOCALHOST.to_ipv6_mapped().into());
            }
            for datagrams in (1..=64).cycle().take(1000) {
                primer.prime(own.as_fd(), Route { to, source: None }, datagrams);
            }
            own.send_to(b"first", to).unwrap();
            assert_eq!(peer.recv(&mut [0; 100]).unwrap(), b"first".len());
        }
        for decoy in [&primer.v4, primer.v6.as_ref().unwrap()] {
            let queued = std::iter::from_fn(|| decoy.socket.recv(&mut [0]).ok()).count();
            assert!(queued < 100, "{queued} decoys were never read");
        }
    }
}
