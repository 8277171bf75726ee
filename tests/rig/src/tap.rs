//! Packet sockets, through which the path emulator takes and gives whole Ethernet frames.

use std::io;
use std::os::fd::AsRawFd;

use nix::libc::{self, c_int};
use socket2::Socket;

/// What comes before each frame: `struct virtio_net_hdr`.
pub(crate) const HEADER: usize = 10;
/// So much that only the emulator drops frames.
const SOCKET_BUFFER: c_int = 64 << 20;

/// A non-blocking packet socket on the device with this index, in the calling thread's namespace.
#[expect(unsafe_code)]
pub(crate) fn open(device: c_int) -> io::Result<Socket> {
    let socket = Socket::new(libc::AF_PACKET.into(), libc::SOCK_RAW.into(), None)?;
    let check = |result| if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
    let length = |bytes: usize| libc::socklen_t::try_from(bytes).map_err(io::Error::other);
    for (level, name, value) in [
        // A header before each frame says where its checksum is still to be made.
        (libc::SOL_PACKET, libc::PACKET_VNET_HDR, 1),
        (libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, SOCKET_BUFFER),
        (libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, SOCKET_BUFFER),
    ] {
        let size = length(size_of_val(&value))?;
        // SAFETY: the pointer is to `size` bytes that outlive the call, which only reads them.
        check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), size) })?;
    }
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET.try_into().map_err(io::Error::other)?,
        sll_protocol: u16::try_from(libc::ETH_P_ALL).map_err(io::Error::other)?.to_be(),
        sll_ifindex: device,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let size = length(size_of_val(&address))?;
    // SAFETY: the pointer is to `size` bytes that outlive the call, which only reads them.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size) })?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Gives this thread real-time priority where that is permitted, since a cable does not slow down when its hosts
/// are busy.
#[expect(unsafe_code)]
pub(crate) fn set_realtime_priority() {
    // SAFETY: the call only reads the parameter, which outlives it.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &libc::sched_param { sched_priority: 1 }) };
}
