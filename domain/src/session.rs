//! The gate's part in one attachment of its guest: the two rings, the lanes and the mailboxes.

use std::mem::replace;
use std::sync::atomic::Ordering::{Relaxed, Release};

use pacer_abi::at;
use pacer_abi::domain::{EVENTS, READ, SENT};
use pacer_abi::layout::{self, Header, Layout, Memo};

use crate::lane::Lane;
use crate::meter::{Carrier, Meter};
use crate::regions::{Broken, Regions, copy, take_words};

pub(crate) struct Session {
    lanes: Vec<Lane>,
    /// By buffer: whether the shaper may still read it.
    is_held: Vec<bool>,
    /// The words of each ring that have been moved.
    commands: u64,
    events: u64,
}

impl Session {
    /// Clears what a guest clears before it greets. Otherwise the cells that an earlier guest queued could pass for this one's, under a
    /// shaper that has restarted and uses the same serials again. It is done only now, when the shaper no longer reads them.
    pub(crate) fn begin(Regions { layout, real, .. }: Regions<'_>) -> Self {
        let geometry = layout.geometry();
        let of_lane = |lane| {
            let words = at!(layout::Lane, queued)..=at!(layout::Lane, standby_cell);
            words.filter_map(move |at| layout.lane_word(real, lane, at))
        };
        let of_tunnel = |tunnel| layout.memo(real, tunnel)?.get(at!(Memo, edition));
        let words = (0..geometry.lanes).flat_map(of_lane).chain((0..geometry.tunnels).filter_map(of_tunnel));
        words.for_each(|word| word.store(0, Relaxed));
        let lanes = (0..geometry.lanes).map(|_| Lane::default()).collect();
        Self { lanes, is_held: vec![false; geometry.cells as usize], commands: 0, events: 0 }
    }

    /// Passes on what the guest has written.
    pub(crate) fn collect(&mut self, regions: Regions<'_>, meter: &mut Meter) -> Result<(), Broken> {
        let (to, from) = regions.both(Layout::commands).ok_or(Broken)?;
        let (written, read) = (from.produced.load(Relaxed), to.consumed.load(Relaxed));
        if written < self.commands || written.saturating_sub(read) > to.data.len() as u64 {
            return Err(Broken);
        }
        take_words(from.data, to.data, replace(&mut self.commands, written)..written);
        to.produced.store(written, Relaxed);
        let read = regions.shadow[at!(Header, guest.events)].load(Relaxed);
        regions.real[READ].store(read.min(self.events), Relaxed);

        for (index, lane) in (0..).zip(&mut self.lanes) {
            lane.collect(index, regions, &mut self.is_held, meter)?;
        }
        for tunnel in 0..regions.layout.geometry().tunnels {
            let (to, from) = regions.both(|layout, region| layout.memo(region, tunnel)).ok_or(Broken)?;
            if from[at!(Memo, edition)].load(Relaxed) != to[at!(Memo, edition)].load(Relaxed) {
                copy(&from[..at!(Memo, more)], to);
                meter.charge(Carrier::Memo(tunnel), &to[at!(Memo, text)..at!(Memo, more)]);
            }
        }
        Ok(())
    }

    /// Shows the guest what had happened by the last crossing.
    pub(crate) fn show(&mut self, regions: Regions<'_>) -> Option<()> {
        let ((from, to), written) = (regions.both(Layout::events)?, regions.real[EVENTS].load(Relaxed));
        take_words(from.data, to.data, replace(&mut self.events, written)..written);
        to.produced.store(written, Release);

        for (index, lane) in (0..).zip(&mut self.lanes) {
            lane.show(index, regions, &mut self.is_held)?;
        }
        for tunnel in 0..regions.layout.geometry().tunnels {
            let (from, to) = regions.both(|layout, region| layout.memo(region, tunnel))?;
            to[at!(Memo, sent)].store(from[SENT].load(Relaxed), Relaxed);
        }
        Some(())
    }
}
