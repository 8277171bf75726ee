//! The packets that one core sends in one epoch.

use alloc::vec;
use alloc::vec::Vec;
use core::net::SocketAddr;

use pacer_abi::Ending;
use pacer_cpu::claim_line;
use pacer_plan::{Form, Instant, Label, LaneId, Planned, Source, TunnelId};

use crate::{Config, TenantId};

const ENTRIES_AHEAD: usize = 8;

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
#[repr(align(64))]
pub struct Batch {
    bytes: Vec<u8>,
    packets: Vec<Packet>,
    /// The cells and notes among them.
    planned: Vec<Entry>,
    /// What sealing them brought about, for the epoch thread to act on.
    pub(crate) key_events: Vec<(usize, KeyEvent)>,
    pub(crate) boundary: Instant,
    limit: usize,
    used: usize,
}

/// A cell or a note that is to be filled and sealed. It crosses to the sealing core, so it is kept to a cache line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(align(64))]
pub(crate) struct Entry {
    /// The tenant's [index](TenantId::index).
    pub(crate) tenant: usize,
    pub(crate) tunnel: TunnelId,
    pub(crate) number: u64,
    /// `None` for a note, whose public part is in the batch's bytes already.
    pub(crate) slot: Option<Slot>,
    offset: u32,
    len: u32,
}

const _: () = assert!(size_of::<Entry>() <= 64);

/// The place of a cell in its schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot {
    pub(crate) lane: LaneId,
    pub(crate) label: Label,
    pub(crate) source: Source,
}

impl Entry {
    /// The length of its UDP payload.
    pub(crate) fn len(&self) -> usize {
        self.len as usize
    }

    /// Its place in the batch's bytes.
    #[inline]
    pub(crate) fn of<'a>(&self, bytes: &'a mut [u8]) -> &'a mut [u8] {
        &mut bytes[self.offset as usize..][..self.len()]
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

    /// Adds a cell or a note, to be filled and sealed, and returns its bytes.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "a batch has at most 4,096 packets of 8,972 bytes")]
    pub(crate) fn push_planned(&mut self, tenant: TenantId, planned: &Planned) -> &mut [u8] {
        let Planned { tunnel, to, size, number, .. } = *planned;
        let slot = match planned.form {
            Form::Cell { lane, label, source } => Some(Slot { lane, label, source }),
            Form::Note { .. } => None,
        };
        // The core that sealed the last batch has these lines.
        self.planned.spare_capacity_mut().get(ENTRIES_AHEAD).inspect(|entry| claim_line(*entry));
        let (offset, len) = (self.used as u32, size as u32);
        self.planned.push(Entry { tenant: tenant.index(), tunnel, number, slot, offset, len });
        self.push(tenant, to, size)
    }

    /// Its cells and notes, the bytes that they go in, and its key events.
    pub(crate) fn split(&mut self) -> (&[Entry], &mut [u8], &mut Vec<(usize, KeyEvent)>) {
        (&self.planned, &mut self.bytes, &mut self.key_events)
    }
}
