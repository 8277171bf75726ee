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
    Note { ack: Ack, frame: ControlFrame, credit: Option<Credit> },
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

/// A server's flow control of exchanges, like QUIC's MAX_STREAMS: it has lanes for those numbered below a limit. Unlike
/// QUIC's, the limit can fall. A note holds its low 22 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credit(u32);

impl Credit {
    const FINAL: u32 = 1 << 22;
    const PRESENT: u32 = 1 << 23;

    pub(crate) fn new(limit: u64) -> Self {
        Self(u32::try_from(limit % u64::from(Self::FINAL)).unwrap_or(0))
    }

    /// Promises that no exchange from `limit` on has been opened or ever will be, like HTTP/2's GOAWAY.
    pub(crate) fn final_at(limit: u64) -> Self {
        Self(Self::new(limit).0 | Self::FINAL)
    }

    pub(crate) fn is_final(self) -> bool {
        self.0 & Self::FINAL != 0
    }

    /// The limit with these low bits that is nearest to `expected`.
    pub(crate) fn limit(self, expected: u64) -> u64 {
        let ahead = (self.0.wrapping_sub(Self::new(expected).0) << 10).cast_signed() >> 10;
        expected.saturating_add_signed(ahead.into())
    }

    /// Its bytes in a note. A peer that has no flow control sends zeros, and ignores them.
    pub fn encode(credit: Option<Self>) -> [u8; 3] {
        let [a, b, c, _] = credit.map_or(0, |credit| credit.0 | Self::PRESENT).to_le_bytes();
        [a, b, c]
    }

    /// The inverse of [`encode`](Self::encode).
    pub fn decode([a, b, c]: [u8; 3]) -> Option<Self> {
        u32::from_le_bytes([a, b, c, 0]).checked_sub(Self::PRESENT).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credit_survives_the_wrapping_of_its_low_bits() {
        for (limit, expected) in
            [(0, 0), (0, 300), (128, 0), ((1 << 23) + 5, (1 << 23) - 9), ((1 << 30) - 1, 1 << 30)]
        {
            for (credit, is_final) in [(Credit::new(limit), false), (Credit::final_at(limit), true)] {
                let credit = Credit::decode(Credit::encode(Some(credit))).unwrap();
                assert_eq!((credit.limit(expected), credit.is_final()), (limit, is_final));
            }
        }
        assert_eq!(Credit::decode(Credit::encode(None)), None);
    }
}
