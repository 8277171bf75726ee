//! The shaping VM's network: poll-mode drivers behind [`Nic`], and [`Link`] above them.
//!
//! Sending takes two steps. [`Nic::stage`] does all the work and tells the device nothing;
//! [`Nic::release`] hands over the whole batch with one store. So the time at which frames leave
//! does not depend on how long they took to prepare.
//!
//! An epoch calls [`Link::receive_from`] and [`Nic::watch`], then [`Link::stage_datagram`] for each
//! packet, then [`Link::stage_control`], and at its end [`Nic::release`].
//!
//! With several cores, one of them owns the [`Link`] and calls [`Link::route`] for each packet. Then each core calls
//! [`Route::stage`] for its own packets, on its own [`TxQueue`], and releases that.

#![cfg_attr(not(test), no_std)]

extern crate alloc;

mod error;
mod igbvf;
mod link;
mod memory;
mod pci;
mod platform;
mod probe;
#[cfg(test)]
mod testing;
mod tx_queue;
mod virtio;
mod watchdog;

pub use error::Error;
pub use link::{AddressError, Gateways, Link, Route, SendError};
pub use platform::{MAX_DMA_PAGES, PAGE_SIZE, PciAddress, Platform};
pub use probe::{Device, probe, probe_with_queues};
pub use tx_queue::TxQueue;
pub use watchdog::{Reset, ResetCause};

/// An Ethernet address.
pub type Mac = [u8; 6];

/// The largest IP packet that any driver carries.
pub const MAX_MTU: usize = 9000;

const ETHERNET_HEADER: usize = 14;

/// How much of a frame [`Nic::peek`] shows: one cache line, which reaches the UDP ports over IPv4 and IPv6.
const PEEK_LEN: usize = 64;

/// A network card, polled from one core. What it stages goes on its first transmit queue.
pub trait Nic {
    /// The card's own address.
    fn mac(&self) -> Mac;

    /// The largest IP packet that the card carries. A frame is 14 bytes longer.
    fn mtu(&self) -> usize;

    /// Whether frames can leave. Call it about once a second, just after a release: it also
    /// restarts a card that has been reset, which drops the frames in its rings and may block for some milliseconds.
    fn link_up(&mut self) -> bool;

    /// Resets a card one of whose transmit rings has stalled, so that no frame can leave late. Returns any reset
    /// since the last call. The card then takes no frames until [`Self::link_up`] has returned true. Call it every
    /// epoch, with nothing staged and a public time in nanoseconds. It reads no register while the ring moves.
    fn watch(&mut self, _now: u64) -> Option<Reset> {
        None
    }

    /// Asks for the frames sent to these multicast addresses, in place of the last list. Does not block.
    fn set_multicast(&mut self, groups: &[Mac]);

    /// Takes back the buffers of frames that have left, and returns how many frames can be staged.
    /// [`Self::receive`] takes them back too. [`Self::stage`] never does, or the time spent on secrets
    /// earlier in the batch could decide whether a frame fits.
    fn room(&mut self) -> usize;

    /// Adds a frame of `len` bytes to the batch, without making it available to the device. `fill`
    /// must write every byte. Returns false, without calling `fill`, if there is no room or `len` is
    /// not that of a frame within the MTU.
    fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool;

    /// Hands the batch to the device: one store, and a kick if the device asks for one.
    fn release(&mut self);

    /// Looks at up to `limit` received buffers, passes each valid frame to `take`, and returns how
    /// many it passed.
    fn receive(&mut self, limit: usize, take: impl FnMut(&mut [u8])) -> usize;

    /// Whether more than half of a receive ring waits to be read. A driver that ever says so also implements the
    /// next two methods.
    fn is_backlogged(&self) -> bool {
        false
    }

    /// How many frames may be left waiting after a round of shedding. A ring that holds many epochs' input keeps some.
    fn spare_room(&self) -> usize {
        0
    }

    /// Shows the start of each frame that waits, in order, and leaves them all waiting. An invalid one may look empty.
    fn peek(&self, _see: impl FnMut(&[u8])) {}

    /// Takes the first `count` frames that [`Self::peek`] showed. Passes those whose index `keep` accepts to `take`, if
    /// they are valid, and drops the others without reading them.
    fn receive_chosen(
        &mut self,
        _count: usize,
        _keep: impl FnMut(usize) -> bool,
        _take: impl FnMut(&mut [u8]),
    ) {
    }
}
