//! Copies of the frames that say where neighbours are.
//!
//! The host needs them too, and an XDP program cannot copy a frame, so they come through a packet socket. Questions about
//! the shaper's addresses are left out: those are the host's addresses, and it answers.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use libc::sock_filter;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, recv, socket_with};

use crate::sys;

/// The frames read at a time. A flood of them overflows the socket, and costs the tenants no more than this.
const LIMIT: usize = 8;
/// Enough for an advertisement with its options.
const LONGEST: u32 = 256;

/// Accepts ARP replies, gratuitous ARP and neighbour advertisements, if they have no VLAN tag.
const FILTER: [sock_filter; 17] = {
    const WORD: u16 = 0x20;
    const HALF: u16 = 0x28;
    const BYTE: u16 = 0x30;
    const COPY_TO_X: u16 = 0x07;
    const EQUALS: u16 = 0x15;
    const EQUALS_X: u16 = 0x1d;
    const RETURN: u16 = 0x06;
    const HAS_VLAN_TAG: u32 = (libc::SKF_AD_OFF + libc::SKF_AD_VLAN_TAG_PRESENT).cast_unsigned();
    const IPV6: u8 = 10;
    const ACCEPT: u8 = 15;
    const REJECT: u8 = 16;
    const fn step(code: u16, k: u32) -> sock_filter {
        sock_filter { code, jt: 0, jf: 0, k }
    }
    /// The instruction with the number `at`, which goes on at `yes` or at `no`.
    const fn branch(at: u8, code: u16, k: u32, yes: u8, no: u8) -> sock_filter {
        sock_filter { code, jt: yes - at - 1, jf: no - at - 1, k }
    }
    [
        step(WORD, HAS_VLAN_TAG),
        branch(1, EQUALS, 0, 2, REJECT),
        step(HALF, 12),
        branch(3, EQUALS, 0x0806, 4, IPV6),
        // The operation, and then the sender's and the target's address.
        step(HALF, 20),
        branch(5, EQUALS, 2, ACCEPT, 6),
        step(WORD, 28),
        step(COPY_TO_X, 0),
        step(WORD, 38),
        branch(9, EQUALS_X, 0, ACCEPT, REJECT),
        branch(IPV6, EQUALS, 0x86dd, 11, REJECT),
        // The next header, and then ICMPv6's type.
        step(BYTE, 20),
        branch(12, EQUALS, 58, 13, REJECT),
        step(BYTE, 54),
        branch(14, EQUALS, 136, ACCEPT, REJECT),
        step(RETURN, LONGEST),
        step(RETURN, 0),
    ]
};

pub(crate) struct Tap(OwnedFd);

impl Tap {
    pub(crate) fn open(interface: u32) -> io::Result<Self> {
        // With no protocol, it hears nothing until it has its filter.
        let socket = socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        sys::listen(socket.as_fd(), interface, &FILTER)?;
        Ok(Self(socket))
    }

    /// Passes a few waiting frames to `take`, and says whether there were any.
    pub(crate) fn drain(&self, mut take: impl FnMut(&mut [u8])) -> bool {
        let mut frame = [0; LONGEST as usize];
        let next =
            |_| recv(&self.0, &mut frame, RecvFlags::DONTWAIT).ok().map(|(len, _)| take(&mut frame[..len]));
        (0..LIMIT).map_while(next).count() > 0
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
