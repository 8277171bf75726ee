//! The packets that one core sends in one epoch.

use alloc::vec;
use alloc::vec::Vec;
use core::net::SocketAddr;

use pacer_abi::Ending;
use pacer_plan::{Instant, Planned, TunnelId};

use crate::{Config, TenantId};

/// A datagram in a [`Batch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    /// Whose address it leaves from.
    pub tenant: TenantId,
    /// Where it goes.
    pub to: SocketAddr,
    /// Where its UDP payload starts in [`Batch::bytes`].
    pub offset: usize,
    /// The length of that.
    pub len: usize,
}

/// The packets that leave one core at one boundary, back to back in one buffer that is allocated once.
#[derive(Debug)]
pub struct Batch {
    bytes: Vec<u8>,
    packets: Vec<Packet>,
    /// The cells and notes among them.
    planned: Vec<Entry>,
    /// What sealing them brought about, for the epoch thread to act on.
    pub(crate) key_events: Vec<(TenantId, KeyEvent)>,
    pub(crate) boundary: Instant,
    limit: usize,
    used: usize,
}

/// A cell or a note that is to be filled and sealed.
#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) tenant: TenantId,
    pub(crate) planned: Planned,
    offset: usize,
}

impl Entry {
    /// Its place in the batch's bytes.
    #[inline]
    pub(crate) fn of<'a>(&self, bytes: &'a mut [u8]) -> &'a mut [u8] {
        &mut bytes[self.offset..][..self.planned.size]
    }
}

/// What became of a tunnel's keys. It follows from public counts and times.
#[derive(Clone, Copy, Debug)]
pub(crate) enum KeyEvent {
    Renewed,
    Ended(TunnelId, Ending),
}

impl Batch {
    /// Makes room for the batches of an engine with this configuration.
    pub fn new(config: &Config) -> Self {
        Self {
            bytes: vec![0; config.batch_limit * config.cell_size],
            packets: Vec::with_capacity(config.batch_limit),
            planned: Vec::with_capacity(config.batch_limit),
            key_events: Vec::with_capacity(2 * config.batch_limit),
            boundary: Instant(0),
            limit: config.batch_limit,
            used: 0,
        }
    }

    /// Whether nothing leaves.
    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    /// The packets, in the order in which they leave.
    pub fn packets(&self) -> &[Packet] {
        &self.packets
    }

    /// The UDP payloads of all packets.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.used]
    }

    /// One packet's UDP payload.
    pub fn datagram(&self, packet: &Packet) -> &[u8] {
        &self.bytes[packet.offset..][..packet.len]
    }

    pub(crate) fn clear(&mut self, boundary: Instant) {
        self.boundary = boundary;
        self.packets.clear();
        self.planned.clear();
        self.used = 0;
    }

    /// How many more packets fit.
    pub(crate) fn room(&self) -> usize {
        self.limit - self.packets.len()
    }

    /// Adds a packet and returns its bytes, which still hold an earlier batch's.
    #[inline]
    pub(crate) fn push(&mut self, tenant: TenantId, to: SocketAddr, len: usize) -> &mut [u8] {
        let offset = self.used;
        self.packets.push(Packet { tenant, to, offset, len });
        self.used += len;
        &mut self.bytes[offset..self.used]
    }

    /// Adds a cell or a note, to be filled and sealed.
    #[inline]
    pub(crate) fn push_planned(&mut self, tenant: TenantId, planned: Planned) {
        self.planned.push(Entry { tenant, planned, offset: self.used });
        self.push(tenant, planned.to, planned.size);
    }

    /// Its cells and notes, the bytes that they go in, and its key events.
    pub(crate) fn split(&mut self) -> (&[Entry], &mut [u8], &mut Vec<(TenantId, KeyEvent)>) {
        (&self.planned, &mut self.bytes, &mut self.key_events)
    }
}
