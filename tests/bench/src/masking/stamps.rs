//! The kernel's receive stamps, to the nanosecond.

#![allow(unsafe_code)]

use std::io;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use pacer_abi::Nanos;
use pacer_hosted::Rehearsal;

/// Gives the stamp of the datagram last read, and turns stamping on.
const SIOCGSTAMPNS: libc::Ioctl = 0x8907;

pub(super) struct Stamps {
    sockets: Vec<UdpSocket>,
    /// The wall clock less the shaper's. Taken once, so that its error is the same in every sample.
    offset: Nanos,
}

impl Stamps {
    pub(super) fn new<'a>(sockets: impl Iterator<Item = &'a UdpSocket>) -> Result<Self> {
        let sockets = sockets.map(UdpSocket::try_clone).collect::<io::Result<Vec<_>>>()?;
        for socket in &sockets {
            socket.set_read_timeout(Some(Duration::from_secs(5)))?;
            // There is no stamp yet, so this fails once it has turned them on.
            let _ = last_stamp(socket);
        }
        let mut offset = 0;
        for _ in 0..100 {
            // A delay between the readings can only lower it.
            offset = (Nanos::try_from(UNIX_EPOCH.elapsed()?.as_nanos())? - Rehearsal::now()).max(offset);
        }
        Ok(Self { sockets, offset })
    }

    /// Reads a datagram from one of the sockets, and returns when it arrived, on the shaper's clock.
    pub(super) fn receive(&self, socket: usize) -> io::Result<Nanos> {
        self.sockets[socket].recv(&mut [0])?;
        Ok(last_stamp(&self.sockets[socket])?.wrapping_sub(self.offset))
    }
}

fn last_stamp(socket: &UdpSocket) -> io::Result<Nanos> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: this request writes one `timespec`.
    if unsafe { libc::ioctl(socket.as_raw_fd(), SIOCGSTAMPNS, &mut time) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(time.tv_sec.cast_unsigned() * 1_000_000_000 + time.tv_nsec.cast_unsigned())
}
