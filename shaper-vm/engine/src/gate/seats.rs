//! The table of a tenant's tunnels and attempts at one.

use alloc::boxed::Box;
use alloc::collections::BTreeSet;
use alloc::vec::Vec;

use pacer_plan::footprint::{tree, vector};

use super::{dial, listen};
use crate::handshake::{Agreement, Ticket};

/// A tunnel's name on the wire is its seat's index, under the low bits of the seat's serial.
const INDEX_BITS: u32 = 21;

pub(super) enum Stage {
    Dialling(Box<dial::Attempt>),
    Answering(Box<listen::Attempt>),
    Up,
}

pub(super) struct Seat {
    serial: u64,
    pub(super) stage: Stage,
    pub(super) agreement: Option<Box<Agreement>>,
}

/// Seats by index. The lowest free index is taken first, so an index tells whether the table is over a limit.
#[derive(Default)]
pub(super) struct Seats {
    seats: Vec<Option<Seat>>,
    free: BTreeSet<u32>,
    serial: u64,
}

impl Seats {
    pub(super) fn footprint(seats: usize) -> usize {
        vector::<Option<Seat>>(seats) + tree::<u32>(seats)
    }

    /// The index that the next seat will have.
    pub(super) fn vacancy(&self) -> u32 {
        self.free.first().copied().unwrap_or(u32::try_from(self.seats.len()).unwrap_or(u32::MAX))
    }

    pub(super) fn take(&mut self, stage: Stage) -> Ticket {
        let index = self.vacancy();
        if !self.free.remove(&index) {
            self.seats.push(None);
        }
        self.serial += 1;
        self.seats[index as usize] = Some(Seat { serial: self.serial, stage, agreement: None });
        Ticket { index, serial: self.serial }
    }

    pub(super) fn leave(&mut self, index: u32) -> Option<Seat> {
        let seat = self.seats.get_mut(index as usize)?.take()?;
        self.free.insert(index);
        Some(seat)
    }

    #[inline]
    pub(super) fn at(&mut self, index: u32) -> Option<&mut Seat> {
        self.seats.get_mut(index as usize)?.as_mut()
    }

    /// The seat of a ticket, unless it has passed to another attempt.
    pub(super) fn get(&mut self, ticket: Ticket) -> Option<&mut Seat> {
        self.at(ticket.index).filter(|seat| seat.serial == ticket.serial)
    }

    /// The seat that a packet names.
    #[inline]
    pub(super) fn named(&mut self, name: u32) -> Option<(Ticket, &mut Seat)> {
        let index = name % (1 << INDEX_BITS);
        let seat = self.at(index)?;
        let ticket = Ticket { index, serial: seat.serial };
        (ticket.name() == name).then_some((ticket, seat))
    }
}

impl Ticket {
    /// The name under which the peer addresses this seat.
    #[expect(clippy::cast_possible_truncation, reason = "only the low bits count")]
    pub(super) fn name(self) -> u32 {
        (self.serial as u32) << INDEX_BITS | self.index
    }
}
