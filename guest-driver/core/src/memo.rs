//! Telling the peer's guest of credit, confirmations, closes and resets. These travel in memos and in the spare
//! room of cells, so they never cause a packet, and those that matter repeat until the peer confirms them.

use pacer_abi::MEMO_BYTES;

use crate::buffer::at_most;
use crate::flow::{Flows, Reply};
use crate::frame::{Builder, DATA_HEADER, STATE};
use crate::tunnel::Tunnels;
use crate::{ALL, FlowIndex, Lists, Outcome, Queue, Region, ShaperLink, Skip, Storage, Table, TunnelIndex};

/// What a tunnel's mailbox holds.
#[derive(Clone, Copy, Debug, Default)]
struct Memo {
    edition: u32,
    /// Whether it must be written again.
    dirty: bool,
    /// The flows whose state is in it.
    flows: [Option<FlowIndex>; 4],
    /// The numbers of the flows to declare gone, and whether each is in the memo yet. If there is no room here for
    /// one, the peer will ask about it again.
    gone: [Option<(u32, bool)>; 8],
    /// Set once the tunnel is ending. No flow is then declared gone, which the peer could take for delivery.
    muted: bool,
}

pub(crate) struct Memos<S: Storage> {
    table: Table<TunnelIndex, Memo, S>,
    /// The tunnels whose memo the next poll must look at.
    busy: Queue<TunnelIndex, S>,
    /// The flows of each tunnel that have a state to send.
    pub(crate) senders: Lists<TunnelIndex, FlowIndex, S>,
}

impl<S: Storage> Memos<S> {
    pub(crate) fn new(storage: &S, tunnels: u32, flows: u32) -> Option<Self> {
        let (table, busy) = (Table::new(storage, tunnels)?, Queue::new(storage, 1, tunnels)?);
        Some(Self { table, busy, senders: Lists::new(storage, tunnels, flows)? })
    }

    /// Has the next poll write a tunnel's memo again.
    pub(crate) fn mark_dirty(&mut self, tunnel: TunnelIndex) {
        if let Some(memo) = self.table.get_mut(tunnel) {
            memo.dirty = true;
            self.busy.push(ALL, tunnel);
        }
    }

    /// Tells the peer, once, that a flow is gone.
    pub(crate) fn declare_gone(&mut self, tunnel: TunnelIndex, number: u32) {
        if let Some(Memo { gone, muted: false, .. }) = self.table.get_mut(tunnel)
            && !gone.iter().flatten().any(|&(listed, _)| listed == number)
            && let Some(entry) = gone.iter_mut().find(|entry| entry.is_none())
        {
            *entry = Some((number, false));
            self.mark_dirty(tunnel);
        }
    }

    pub(crate) fn mute(&mut self, tunnel: TunnelIndex) {
        if let Some(memo) = self.table.get_mut(tunnel) {
            memo.muted = true;
        }
    }

    /// Forgets the memo of a tunnel that has ended.
    pub(crate) fn clear(&mut self, tunnel: TunnelIndex) {
        self.table.get_mut(tunnel).map(core::mem::take);
        self.busy.remove(tunnel);
    }

    /// Brings the mailboxes up to date.
    pub(crate) fn serve(
        &mut self,
        shaper: &mut ShaperLink<impl Region>,
        flows: &mut Flows<S>,
        tunnels: &Tunnels<S>,
    ) -> Outcome {
        let mut next = self.busy.first(ALL);
        while let Some(index) = next {
            next = self.busy.after(index);
            let busy = self.serve_one(index, shaper, flows, tunnels)?;
            self.busy.set(ALL, index, busy);
        }
        Ok(())
    }

    /// Retires a memo that has left, and writes the next. Returns whether there is still something to send.
    fn serve_one(
        &mut self,
        index: TunnelIndex,
        shaper: &mut ShaperLink<impl Region>,
        flows: &mut Flows<S>,
        tunnels: &Tunnels<S>,
    ) -> Outcome<bool> {
        let (tunnel, memo) = tunnels.get(index).zip(self.table.get_mut(index)).ok_or(Skip::Bug)?;
        if shaper.end.memo_sent(tunnel.up.tunnel, memo.edition) {
            for gone in &mut memo.gone {
                memo.dirty |= gone.take_if(|(_, posted)| *posted).is_some();
            }
            let sent = memo.flows.iter_mut().filter_map(Option::take);
            for sender in sent.filter(|&sender| tunnels.flows.key_of(sender) == Some(index)) {
                if flows.get(sender)?.sync.reply == Reply::Posted {
                    flows.set_reply(sender, Reply::None)?;
                }
                // It goes to the back of the queue, so that flows take turns.
                self.senders.remove(sender);
                self.senders.set(index, sender, flows.get(sender)?.has_state_to_send());
                memo.dirty = true;
            }
        }

        if core::mem::take(&mut memo.dirty) {
            let mut text = [0; MEMO_BYTES];
            let mut builder = Builder::new(&mut text, shaper.preamble(tunnel.peer.incarnation));
            for (number, posted) in memo.gone.iter_mut().flatten() {
                *posted = builder.gone(*number).is_some();
            }
            memo.flows = Default::default();
            for (position, (entry, sender)) in memo.flows.iter_mut().zip(self.senders.iter(index)).enumerate()
            {
                let flow = flows.get(sender)?;
                // Only the first flow may send part of its tail. The others wait until all of theirs fits.
                let tail_bytes = if position == 0 { 0 } else { at_most(flow.tx.unsent(), MEMO_BYTES) };
                let tail_frame = if flow.has_tail() { DATA_HEADER.saturating_add(tail_bytes) } else { 0 };
                if STATE.saturating_add(tail_frame) > builder.room() {
                    break;
                }
                builder.state(&flow.state()).ok_or(Skip::Bug)?;
                if flow.has_tail() {
                    flow.tx.write_tail(flow.number, &mut builder).or(Err(Skip::Bug))?;
                }
                flows.set_reply(sender, Reply::Posted)?;
                *entry = Some(sender);
            }
            if tunnel.is_client() {
                tunnel.client_leaks.write(&mut builder);
            }
            memo.edition = memo.edition.wrapping_add(1);
            shaper.end.post(tunnel.up.tunnel, memo.edition, &text);
        }
        Ok(self.senders.first(index).is_some() || memo.gone.iter().any(Option::is_some))
    }

    /// Fills the spare room of a cell with state frames.
    pub(crate) fn piggyback(
        &mut self,
        tunnel: TunnelIndex,
        cell: &mut Builder<'_>,
        flows: &mut Flows<S>,
    ) -> Outcome {
        let mut next = self.senders.first(tunnel);
        while let Some(sender) = next
            && cell.state(&flows.get(sender)?.state()).is_some()
        {
            next = self.senders.after(sender);
            flows.set_reply(sender, Reply::None)?;
            self.senders.set(tunnel, sender, flows.get(sender)?.has_state_to_send());
        }
        Ok(())
    }
}
