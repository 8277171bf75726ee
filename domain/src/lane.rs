//! The gate's part in a lane.
//!
//! The shaper reads a queued cell at its slot, between two boundaries, and the gate writes at the real time at which the guest
//! finishes an interval. If a write could change what a slot carries, a client could measure that time. So the gate only adds to a
//! queue, and never writes to a buffer that the shaper may still read.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, Release};

use pacer_abi::at;
use pacer_abi::domain::{SETTLED, TAKEN};
use pacer_abi::layout;
use pacer_abi::word::{join, split};

use crate::meter::{Carrier, Meter};
use crate::regions::{Broken, Regions, copy};

#[derive(Default)]
pub(crate) struct Lane {
    /// That of its use at the last crossing, or 0.
    serial: u32,
    /// The cells that have been passed on.
    queued: u32,
    /// The receipts that have been shown.
    taken: u32,
    /// The buffers of the last cells queued, as far back as the shaper may read them.
    held: VecDeque<usize>,
}

impl Lane {
    /// Passes on the cells that the guest has queued. `is_held` is by buffer.
    pub(crate) fn collect(
        &mut self,
        index: u32,
        Regions { layout, real, shadow }: Regions<'_>,
        is_held: &mut [bool],
        meter: &mut Meter,
    ) -> Result<(), Broken> {
        let (from, to) = layout.queued(shadow, index).zip(layout.queued(real, index)).ok_or(Broken)?;
        if self.serial == 0 {
            return Ok(());
        }
        let count = from.count(self.serial).unwrap_or(self.queued);
        if count.wrapping_sub(self.queued) as usize > to.entries.len() - self.held.len() {
            return Err(Broken);
        }
        while self.queued != count {
            let buffer = from.read(self.queued).ok_or(Broken)?;
            let (cell, target) = layout.cell(shadow, buffer).zip(layout.cell(real, buffer)).ok_or(Broken)?;
            let number = usize::try_from(buffer).or(Err(Broken))?;
            if std::mem::replace(&mut is_held[number], true) {
                return Err(Broken);
            }
            copy(cell, target);
            meter.charge(Carrier::Lane(index), target);
            to.put(self.serial, self.queued, buffer);
            self.held.push_back(number);
            self.queued = self.queued.wrapping_add(1);
        }
        // The shaper reads these only at a crossing.
        for at in [at!(layout::Lane, indicator), at!(layout::Lane, more)] {
            let (from, to) =
                layout.lane_word(shadow, index, at).zip(layout.lane_word(real, index, at)).ok_or(Broken)?;
            to.store(from.load(Relaxed), Relaxed);
        }
        Ok(())
    }

    /// Shows the guest how far the shaper had come at the last crossing.
    pub(crate) fn show(
        &mut self,
        index: u32,
        Regions { layout, real, shadow }: Regions<'_>,
        is_held: &mut [bool],
    ) -> Option<()> {
        let marked = |at| Some(layout.lane_word(real, index, at)?.load(Relaxed));
        let ((serial, taken), settled) = (split(marked(TAKEN)?), marked(SETTLED)?);
        if serial != self.serial {
            self.held.drain(..).for_each(|buffer| is_held[buffer] = false);
            (self.serial, self.queued, self.taken) = (serial, 0, 0);
        }
        if serial == 0 {
            return Some(());
        }
        let (from, to) = layout.receipts(real, index).zip(layout.receipts(shadow, index))?;
        while self.taken != taken && self.taken != self.queued {
            to.put(serial, self.taken, from.read(self.taken)?);
            self.taken = self.taken.wrapping_add(1);
        }
        to.head.store(join(serial, self.taken), Release);
        layout.lane_word(shadow, index, at!(layout::Lane, settled))?.store(settled, Release);

        let mut oldest = self.queued.wrapping_sub(self.held.len().try_into().ok()?);
        while oldest != self.taken && from.read(oldest)? < settled {
            is_held[self.held.pop_front()?] = false;
            oldest = oldest.wrapping_add(1);
        }
        Some(())
    }
}
