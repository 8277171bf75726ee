//! Credit, confirmations, closes and resets. They ride in memos and in the spare room of cells, so they never
//! cause a packet, and those that matter repeat until the peer confirms them.

use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::MEMO_BYTES;

use crate::Guest;
use crate::buffer::{Storage, at_most};
use crate::flow::Owed;
use crate::frame::{Builder, DATA_HEADER, Preamble, STATE};

impl<M: Deref<Target = [AtomicU64]>, S: Storage> Guest<M, S> {
    pub(crate) fn preamble(&mut self, tunnel: u32) -> Option<Preamble> {
        Some(Preamble { from: self.incarnation, to: self.tables.tunnel(tunnel)?.peer, pulse: self.pulse })
    }

    /// Tells the peer, once, that a flow is gone.
    pub(crate) fn declare_gone(&mut self, tunnel: u32, number: u32) -> Option<()> {
        let gone = &mut self.tables.tunnel(tunnel).filter(|tunnel| !tunnel.hung_up)?.memo.gone;
        if !gone.iter().flatten().any(|&(listed, _)| listed == number) {
            *gone.iter_mut().find(|place| place.is_none())? = Some((number, false));
            self.tables.stir_memo(tunnel);
        }
        Some(())
    }

    pub(crate) fn serve_memos(&mut self) {
        let mut next = self.tables.chatty.first();
        while let Some(index) = next {
            next = self.tables.chatty.after(&mut self.tables.tunnels, index);
            let chatty = self.serve_memo(index) == Some(true);
            self.tables.chatty.set(&mut self.tables.tunnels, index, chatty);
        }
    }

    /// Moves on from a memo that has left, and writes the next. Returns whether that says anything.
    fn serve_memo(&mut self, index: u32) -> Option<bool> {
        let preamble = self.preamble(index)?;
        let tunnel = self.tables.tunnel(index)?;
        let handle = tunnel.up.as_ref()?.tunnel;
        let memo = &mut tunnel.memo;
        if self.end.memo_sent(handle, memo.edition) {
            for gone in &mut memo.gone {
                memo.stale |= gone.take_if(|(_, posted)| *posted).is_some();
            }
            for told in memo.flows.iter_mut().filter_map(Option::take) {
                let Some(flow) = self.flows.get_mut(told as usize).filter(|flow| flow.tunnel == index) else {
                    continue;
                };
                if flow.talk.owed == Owed::Posted {
                    flow.talk.owed = Owed::No;
                }
                let again = flow.talk.owed != Owed::No || flow.asks();
                tunnel.talking.remove(&mut self.flows, told);
                tunnel.talking.set(&mut self.flows, told, again);
                memo.stale = true;
            }
        }

        if core::mem::take(&mut memo.stale) {
            let mut text = [0; MEMO_BYTES];
            let mut builder = Builder::new(&mut text, preamble);
            for (number, posted) in memo.gone.iter_mut().flatten() {
                *posted = builder.gone(*number).is_some();
            }
            let mut next = tunnel.talking.first();
            for (place, is_first) in memo.flows.iter_mut().zip([true, false, false, false]) {
                *place = next.filter(|&talker| {
                    let Some(flow) = self.flows.get_mut(talker as usize) else { return false };
                    // A long tail goes in pieces, when its flow has come to the front.
                    let piece = if is_first { 0 } else { at_most(flow.tx.unsent(), MEMO_BYTES) };
                    let tail = if flow.has_tail() { DATA_HEADER.saturating_add(piece) } else { 0 };
                    let fits = STATE.saturating_add(tail) <= builder.room();
                    if fits {
                        builder.state(&flow.state());
                        flow.has_tail().then(|| flow.tx.cut_tail(flow.number, &mut builder));
                        flow.talk.owed = Owed::Posted;
                    }
                    fits
                });
                next = place.and_then(|talker| tunnel.talking.after(&mut self.flows, talker));
            }
            memo.edition = memo.edition.wrapping_add(1);
            self.end.post(handle, memo.edition, &text);
        }
        Some(!tunnel.talking.is_empty() || memo.gone.iter().any(Option::is_some))
    }

    /// Fills the spare room of a cell with states.
    pub(crate) fn add_states(&mut self, index: u32, cell: &mut Builder<'_>) -> Option<()> {
        let tunnel = self.tables.tunnel(index)?;
        let mut next = tunnel.talking.first();
        while let Some(talker) = next {
            next = tunnel.talking.after(&mut self.flows, talker);
            let flow = self.flows.get_mut(talker as usize)?;
            cell.state(&flow.state())?;
            flow.talk.owed = Owed::No;
            let asks = flow.asks();
            tunnel.talking.set(&mut self.flows, talker, asks);
        }
        Some(())
    }
}
