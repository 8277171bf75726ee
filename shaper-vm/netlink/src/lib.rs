//! Enough of rtnetlink(7) to read links, addresses, routes and queueing disciplines. Unlike `/sys`, it answers for the caller's namespace.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, bind, recv, send, socket_with,
};

/// The size of `nlmsghdr`.
const HEADER: usize = 16;
/// The most that the kernel puts in one datagram of a dump.
const DATAGRAM: usize = 32 << 10;

const REQUEST_DUMP: u16 = 0x301;
const ERROR: u16 = 2;
const DONE: u16 = 3;

fn open() -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?)
}

/// Asks for all objects of a kind, and shows `see` each one's fixed part, of `N` bytes, and its attributes.
pub fn dump<const N: usize>(kind: u16, mut see: impl FnMut(&[u8; N], Attributes<'_>)) -> io::Result<()> {
    let (socket, length) = (open()?, u32::try_from(HEADER + N).map_err(io::Error::other)?);
    let request =
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &REQUEST_DUMP.to_ne_bytes(), &[0; 8], &[0; N]];
    send(&socket, &request.concat(), SendFlags::empty())?;
    let mut buffer = vec![0; DATAGRAM];
    loop {
        let (length, _) = rustix::io::retry_on_intr(|| recv(&socket, &mut buffer[..], RecvFlags::empty()))?;
        let mut rest = &buffer[..length];
        while let (Some(length), Some(kind)) = (u32_at(rest, 0), u16_at(rest, 4)) {
            let body = rest.get(HEADER..length as usize).ok_or(io::ErrorKind::InvalidData)?;
            if let ERROR | DONE = kind {
                let code = u32_at(body, 0).unwrap_or(0).cast_signed();
                return if code < 0 { Err(io::Error::from_raw_os_error(-code)) } else { Ok(()) };
            }
            let (fixed, attributes) = body.split_first_chunk().ok_or(io::ErrorKind::InvalidData)?;
            see(fixed, Attributes(attributes));
            rest = rest.get((length as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// A list of `rtattr`.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// The value of the attribute of this type.
    pub fn get(self, wanted: u16) -> Option<&'a [u8]> {
        /// The other bits are flags.
        const TYPE: u16 = 0x3fff;
        records(self.0).find(|record| u16_at(record, 2).is_some_and(|kind| kind & TYPE == wanted))?.get(4..)
    }

    /// The same, for one of 32 bits.
    pub fn number(self, wanted: u16) -> Option<u32> {
        u32_at(self.get(wanted)?, 0)
    }
}

/// Splits records that start with their length in 16 bits, as `rtattr` and `rtnexthop` do.
pub fn records(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let record = bytes.get(..usize::from(u16_at(bytes, 0)?).max(4))?;
        bytes = bytes.get(record.len().next_multiple_of(4)..).unwrap_or_default();
        Some(record)
    })
}

/// A field in this machine's byte order.
pub fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    bytes.get(at..)?.first_chunk().copied().map(u16::from_ne_bytes)
}

/// The same, of 32 bits.
pub fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    bytes.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

/// Hears of changes to links and routes.
pub struct Changes(OwnedFd);

impl Changes {
    /// Starts to listen.
    pub fn subscribe() -> io::Result<Self> {
        let (socket, groups) =
            (open()?, libc::RTMGRP_LINK | libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE);
        bind(&socket, &SocketAddrNetlink::new(0, groups.cast_unsigned()))?;
        Ok(Self(socket))
    }

    /// Whether there have been any since the last call. The kernel reports an overflow as `ENOBUFS`.
    pub fn take(&self) -> bool {
        let next = || matches!(recv(&self.0, &mut [0], RecvFlags::DONTWAIT), Ok(_) | Err(Errno::NOBUFS));
        std::iter::repeat_with(next).take_while(|&heard| heard).count() > 0
    }
}
