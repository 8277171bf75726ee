//! The two AF_XDP sockets of one queue.
//!
//! Polling a socket in copy mode sends whatever its transmit ring holds, which would let a frame that a full NIC refused
//! leave between boundaries. So the socket that is polled has no transmit ring, and the one that has is never polled.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use pacer_nic::TxQueue;
use rustix::io::Errno;
use rustix::net::xdp::{SocketAddrXdp, SocketAddrXdpFlags, SocketAddrXdpWithSharedUmem, XdpOptionsFlags};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, bind, recv, send, socket_with, sockopt,
};

use crate::Error;
use crate::interface::Interface;
use crate::rings::{self, RxRings, Sizes, TxRings};
use crate::steering::once_free;
use crate::sys::Hook;

pub(crate) const ETHERNET_HEADER: usize = 14;

/// The most frames that one kick sends in copy mode (`TX_BATCH_SIZE`).
const KICK_BUDGET: u32 = 32;

/// What a kick may take from cold caches, in nanoseconds, and how much more for each frame in copy mode.
const KICK_TIME: u64 = 50_000;
const COPY_TIME: u64 = 6_000;

pub(crate) struct Receiver {
    pub(crate) socket: OwnedFd,
    pub(crate) rings: RxRings,
    pub(crate) is_zero_copy: bool,
}

impl Receiver {
    /// As [`RxRings::take`], and wakes a driver that waits for those frames.
    pub(crate) fn take(&mut self, limit: usize, take: impl FnMut(&mut [u8])) -> usize {
        let count = self.rings.take(limit, take);
        if count > 0 && self.rings.needs_wakeup() {
            // This fails only while the interface is down, and the driver looks by itself when that comes up.
            let _ = recv(&self.socket, &mut [0; 0], RecvFlags::DONTWAIT);
        }
        count
    }
}

/// Frames that a release has lost, or has left in the ring for a later one.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Loss {
    /// How many the driver dropped.
    pub frames: usize,
    /// `ENOLINK` if it did, and otherwise why the kick failed.
    pub error: Errno,
}

/// One transmit queue, for one core.
#[repr(align(128))]
pub struct Transmitter {
    socket: OwnedFd,
    rings: TxRings,
    mtu: usize,
    is_zero_copy: bool,
    /// How the last kick failed, if it left frames in the ring.
    stalled: Option<Errno>,
    has_staged: bool,
    loss: Option<Loss>,
}

/// Binds one queue of an interface, with a transmitter for packets of up to `mtu` bytes if that is given.
pub(crate) fn bind_queue(
    interface: &Interface,
    queue: u32,
    hook: Hook,
    sizes: Sizes,
    mtu: Option<usize>,
) -> Result<(Receiver, Option<Transmitter>), Error> {
    let refused = |what| move |error: io::Error| Error::refused(what, &interface.name, &error);
    let socket = open().map_err(refused("open a socket"))?;
    let sender = mtu.map(|_| open()).transpose().map_err(refused("open a socket"))?;
    let (rings, tx_rings) = rings::register(socket.as_fd(), sender.as_ref().map(AsFd::as_fd), sizes)
        .map_err(refused("register buffers"))?;

    // Without `XDP_COPY` the kernel tries zero-copy first, in which only a program in the driver can deliver.
    let mut flags = SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP;
    flags.set(SocketAddrXdpFlags::XDP_COPY, matches!(hook, Hook::Generic));
    let address = |flags| SocketAddrXdp::new(flags, interface.index, queue);
    let bind_both = || {
        once_free(|| Ok(bind(&socket, &address(flags))?))?;
        if let Some(sender) = &sender {
            let addr = address(SocketAddrXdpFlags::XDP_SHARED_UMEM);
            bind(sender, &SocketAddrXdpWithSharedUmem { addr, shared_umem_fd: socket.as_fd() })?;
            // Copy mode charges the socket for each frame in flight, and the default allows fewer than a batch.
            sockopt::set_socket_send_buffer_size_force(sender, 2 * sizes.tx as usize * sizes.frame as usize)?;
        }
        Ok(sockopt::xdp_options(&socket)?.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY))
    };
    let is_zero_copy = bind_both().map_err(refused("bind a queue"))?;
    let transmitter = sender.zip(tx_rings).zip(mtu).map(|((socket, rings), mtu)| Transmitter {
        socket,
        rings,
        mtu,
        is_zero_copy,
        stalled: None,
        has_staged: false,
        loss: None,
    });
    Ok((Receiver { socket, rings, is_zero_copy }, transmitter))
}

fn open() -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?)
}

impl Transmitter {
    /// Whether frames wait for a release: staged ones, or those for which the NIC had no room at the last.
    pub fn has_output(&self) -> bool {
        self.has_staged || self.stalled == Some(Errno::AGAIN)
    }

    /// Whether frames of the last release are still in the ring, and so will leave late. In zero-copy mode the driver takes
    /// them after the kick, so ask just before the next batch is staged.
    pub fn is_behind(&self) -> bool {
        self.stalled.is_some() || self.is_zero_copy && self.rings.is_behind()
    }

    /// What the next release may take, in nanoseconds.
    pub fn release_time(&self) -> u64 {
        KICK_TIME + if self.is_zero_copy { 0 } else { COPY_TIME * u64::from(self.rings.unsent()) }
    }

    /// Brings the kick's path into the caches. The kernel finds the ring empty, so nothing is sent.
    pub fn prime(&mut self) {
        if !self.is_behind() {
            let _ = self.kick();
        }
    }

    /// What has gone wrong since the last call.
    pub fn take_loss(&mut self) -> Option<Loss> {
        self.loss.take()
    }

    #[inline]
    fn kick(&self) -> Result<(), Errno> {
        send(&self.socket, &[], SendFlags::DONTWAIT).map(drop)
    }

    fn record(&mut self, frames: usize, error: Errno) {
        self.loss = Some(Loss { frames: frames + self.loss.map_or(0, |loss| loss.frames), error });
    }
}

impl TxQueue for Transmitter {
    fn mtu(&self) -> usize {
        self.mtu
    }

    fn room(&mut self) -> usize {
        self.rings.reclaim()
    }

    #[inline]
    fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let is_staged =
            (ETHERNET_HEADER..=ETHERNET_HEADER + self.mtu).contains(&len) && self.rings.stage(len, fill);
        self.has_staged |= is_staged;
        is_staged
    }

    /// It kicks whether or not the driver has asked, so that every release takes one path. The kernel checks that itself.
    #[inline]
    fn release(&mut self) {
        let mut left = self.rings.unsent();
        self.rings.publish();
        self.stalled = loop {
            match self.kick() {
                Ok(()) => break None,
                // Copy mode has spent its budget, or the NIC is full. Only the number of kicks tells which.
                Err(Errno::AGAIN) if left > KICK_BUDGET => left -= KICK_BUDGET,
                // The driver has dropped one frame, as it does while there is no carrier.
                Err(Errno::BUSY) if left > 0 && !self.is_zero_copy => {
                    left -= 1;
                    self.record(1, Errno::NOLINK);
                }
                Err(error) => break Some(error),
            }
        };
        self.has_staged = false;
        if let Some(error) = self.stalled.filter(|&error| error != Errno::AGAIN) {
            self.record(0, error);
        }
    }
}
