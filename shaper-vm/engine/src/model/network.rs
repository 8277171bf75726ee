//! The public half of a run: the client, the path to it, and the other tenants' share of the batch.

use std::vec::Vec;

use pacer_abi::{Nanos, Schedule};

use super::run::Wire;
use super::{EPOCH, Scenario};
use crate::wire::{Ack, Label};

/// With nothing due for longer than this, the shaper sleeps until something is.
const MAX_IDLE: Nanos = 4 * EPOCH;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Disturbance {
    /// The first cell of the last batch is lost.
    LoseFirst,
    /// Its last cell is.
    LoseLast,
    /// The client's acknowledgement comes an epoch late.
    DelayAck,
    /// Other tenants fill this batch.
    FullBatch,
    /// The client begins a lease.
    Lease,
}

/// The public inputs of one epoch.
#[derive(Clone, Copy, Debug)]
pub(super) struct Move {
    pub(super) now: Nanos,
    pub(super) disturbance: Option<Disturbance>,
    /// A cell from the client, whose number is its slot.
    pub(super) cell: Option<Label>,
    /// A note from the client, with a bit for each cell that it has.
    pub(super) received: Option<u64>,
}

/// It sees only what [`Wire`] holds, so one serves a whole group of runs.
#[derive(Clone, Debug, Default)]
pub(super) struct Network {
    pub(super) moves: Vec<Move>,
    received: u64,
    acknowledged: u64,
    cells_sent: u64,
    term: u8,
}

impl Network {
    /// Every way to go on from a boundary at which `wire` left.
    pub(super) fn next_steps(&self, scenario: &Scenario, wire: &Wire) -> Vec<Self> {
        let cells: Vec<_> = wire.cells().collect();
        let is_steady = matches!(scenario.classes[0].schedule, Schedule::Steady(_));
        let next = self.moves.last().map_or(0, |last| last.now) + EPOCH;
        let owes_ack = !cells.is_empty() || self.received != self.acknowledged;
        let sleeps = !self.moves.is_empty() && !owes_ack && wire.next_due > next + MAX_IDLE;
        let now = if sleeps { wire.next_due.next_multiple_of(EPOCH) } else { next };
        let may_fail = self.moves.iter().filter(|m| m.disturbance.is_some()).count() < scenario.disturbances;
        let possible = [
            (Disturbance::LoseFirst, !cells.is_empty()),
            (Disturbance::LoseLast, cells.len() > 1),
            (Disturbance::DelayAck, owes_ack),
            (Disturbance::FullBatch, wire.next_due <= now),
            (Disturbance::Lease, is_steady && self.cells_sent == 0),
        ];
        let disturbances = possible
            .into_iter()
            .filter(|&(_, can)| can && may_fail)
            .map(|(disturbance, _)| Some(disturbance));
        let next_step = |disturbance| {
            let mut network = self.clone();
            let arrivals = match disturbance {
                Some(Disturbance::LoseFirst) => &cells[1..],
                Some(Disturbance::LoseLast) => &cells[..cells.len() - 1],
                _ => &cells[..],
            };
            for packet in arrivals {
                network.received |= 1 << packet.number;
                if let Some(slot) = packet.slot {
                    network.term = slot.label.term;
                }
            }
            let acks = network.received != network.acknowledged && disturbance != Some(Disturbance::DelayAck);
            if acks {
                network.acknowledged = network.received;
            }
            let sends_cell =
                if is_steady { disturbance == Some(Disturbance::Lease) } else { self.moves.is_empty() };
            let term = network.term + u8::from(is_steady);
            let cell =
                sends_cell.then_some(Label { exchange: 0, slot: self.cells_sent, last: !is_steady, term });
            network.cells_sent += u64::from(sends_cell);
            network.moves.push(Move { now, disturbance, cell, received: acks.then_some(network.received) });
            network
        };
        [None].into_iter().chain(disturbances).map(next_step).collect()
    }
}

/// Acknowledges the cells whose bits are set.
pub(super) fn ack(received: u64) -> Ack {
    let mut ack = Ack { end: (u64::BITS - received.leading_zeros()).into(), ..Ack::default() };
    let mut rest = received.unbounded_shl(received.leading_zeros());
    for run in &mut ack.runs {
        let arrived = rest.leading_ones();
        rest = rest.unbounded_shl(arrived);
        let missing = if rest == 0 { 0 } else { rest.leading_zeros() };
        rest <<= missing;
        *run = (arrived.try_into().unwrap(), missing.try_into().unwrap());
    }
    ack
}
