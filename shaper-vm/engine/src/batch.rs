//! One epoch's packets.

use alloc::vec;
use alloc::vec::Vec;
use core::net::SocketAddr;

use pacer_plan::{Form, LaneId, Planned};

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

/// The packets that leave at one boundary, back to back in one buffer that is allocated once.
#[derive(Debug)]
pub struct Batch {
    bytes: Vec<u8>,
    packets: Vec<Packet>,
    /// The cells and notes among them, with their places in `packets`.
    planned: Vec<(usize, Planned)>,
    limit: usize,
    used: usize,
}

impl Batch {
    /// Makes room for the batches of an engine with this configuration.
    pub fn new(config: &Config) -> Self {
        Self {
            bytes: vec![0; config.batch_limit * config.cell_size],
            packets: Vec::with_capacity(config.batch_limit),
            planned: Vec::with_capacity(config.batch_limit),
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

    pub(crate) fn clear(&mut self) {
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
        self.planned.push((self.packets.len(), planned));
        self.push(tenant, planned.to, planned.size);
    }

    /// How many cells and notes it has.
    pub(crate) fn planned_count(&self) -> usize {
        self.planned.len()
    }

    /// A cell or a note, with its tenant and its bytes.
    #[inline]
    pub(crate) fn planned(&mut self, at: usize) -> (TenantId, &Planned, &mut [u8]) {
        let (place, planned) = &self.planned[at];
        let packet = &self.packets[*place];
        (packet.tenant, planned, &mut self.bytes[packet.offset..][..packet.len])
    }

    /// A planned packet's tenant and lane, if it is a cell.
    #[inline]
    pub(crate) fn lane(&self, at: usize) -> Option<(TenantId, LaneId)> {
        let (place, Planned { form: Form::Cell { lane, .. }, .. }) = self.planned.get(at)? else {
            return None;
        };
        Some((self.packets[*place].tenant, *lane))
    }
}
