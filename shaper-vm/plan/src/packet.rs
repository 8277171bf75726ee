//! The public parts of cells and notes. The engine encodes them.

use core::net::SocketAddr;
use core::ops::Range;

use crate::{LaneId, TunnelId};

/// A note's UDP payload.
pub const NOTE_SIZE: usize = 200;
/// Packet and slot numbers have 48 bits.
pub(crate) const NUMBER_SPACE: u64 = 1 << 48;

/// A packet that will leave in this epoch's batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Planned {
    /// Whose keys seal it.
    pub tunnel: TunnelId,
    /// Its destination.
    pub to: SocketAddr,
    /// The length of its UDP payload.
    pub size: usize,
    /// Its packet number.
    pub number: u64,
    /// Its kind.
    pub form: Form,
}

/// A cell or a note, with the public part of its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields' types describe them")]
pub enum Form {
    Cell { lane: LaneId, label: Label, source: Source },
    Note { ack: Ack, frame: ControlFrame },
}

/// Where a slot's content comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The lane's next cell.
    Fresh,
    /// The guest's answer to the lane's loss with this number.
    Repair(u32),
}

/// The public part of a cell's sealed body: its position in its schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// The exchange, counted by the client from 0.
    pub exchange: u32,
    /// The slot, of 48 bits. A replacement names the slot that it replaces.
    pub slot: u64,
    /// Whether no slot follows.
    pub last: bool,
    /// The low byte of the number of leases begun.
    pub term: u8,
}

/// The cells that have arrived, as runs from the newest back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ack {
    /// One more than the largest number received, or 0. It has 48 bits.
    pub end: u64,
    /// Microseconds since that cell arrived.
    pub delay: u32,
    /// Counts of cells that arrived and, before those, of cells that did not.
    pub runs: [(u16, u16); Self::RUNS],
}

impl Ack {
    /// The most runs in a note.
    pub const RUNS: usize = 11;

    /// The numbers acknowledged, newest first.
    #[inline]
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let mut end = self.end;
        self.runs.into_iter().map_while(move |(arrived, missing)| {
            let range = end.checked_sub(arrived.into())?..end;
            end = range.start.saturating_sub(missing.into());
            (arrived != 0).then_some(range)
        })
    }
}

/// A note's control frame, like QUIC's PATH_CHALLENGE, PATH_RESPONSE and CONNECTION_CLOSE.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ControlFrame {
    /// Nothing.
    #[default]
    None,
    /// Asks the peer to prove that it receives at this address.
    Challenge(u64),
    /// That proof.
    Response(u64),
    /// The tunnel is over.
    Close,
}
