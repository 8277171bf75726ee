//! Telling the peer's guest of credit, confirmations, closes and resets. These travel in memos and in the spare
//! room of cells, so they never cause a packet, and those that matter repeat until the peer confirms them.

use pacer_abi::MEMO_BYTES;

use crate::buffer::at_most;
use crate::closes::{Close, Closes};
use crate::flow::{Flows, Reply};
use crate::frame::{Builder, DATA_HEADER, GONE, STATE};
use crate::tunnel::{Tunnel, Tunnels};
use crate::{ALL, FlowIndex, Lists, Outcome, Queue, Region, ShaperLink, Skip, Storage, Table, TunnelIndex};

/// The part of a memo that declarations of gone flows leave to the others.
const ROOM_FOR_STATES: usize = 40;

/// What a tunnel's mailbox holds.
#[derive(Clone, Copy, Debug, Default)]
struct Memo {
    edition: u32,
    /// Whether it must be written again.
    dirty: bool,
    /// How many flows have their state in it: the first in the tunnel's queue.
    flows: u8,
    /// The numbers of the flows to declare gone. If there is no room here for one, the peer will ask about it again.
    gone: [u32; 32],
    gone_len: u8,
    /// How many of those are in it.
    gone_posted: u8,
    /// Set once the tunnel is ending. No flow is then declared gone, which the peer could take for delivery.
    muted: bool,
}

impl Memo {
    /// Writes as many declarations and states as fit.
    fn write<S: Storage>(
        &mut self,
        mut builder: Builder<'_>,
        tunnel: &Tunnel,
        senders: &Lists<TunnelIndex, FlowIndex, S>,
        flows: &mut Flows<S>,
    ) -> Outcome {
        let (mut closes, is_dense) = (Closes::EMPTY, tunnel.peer.is_version_2);
        let kept = if senders.first(tunnel.index()).is_some() { ROOM_FOR_STATES } else { 0 };
        (self.gone_posted, self.flows) = (0, 0);
        for &number in self.gone.iter().take(self.gone_len.into()) {
            let room = builder.room().saturating_sub(kept);
            let fits = if is_dense {
                closes.push(number, Close::Gone, room)
            } else {
                room >= GONE && builder.gone(number).is_some()
            };
            if !fits {
                break;
            }
            self.gone_posted = self.gone_posted.wrapping_add(1);
        }
        for sender in senders.iter(tunnel.index()) {
            let flow = flows.get(sender)?;
            if let Some(close) = flow.close().filter(|_| is_dense) {
                if !closes.push(flow.number, close, builder.room()) {
                    break;
                }
            } else {
                // Only the first flow may send part of its tail. The others wait until all of theirs fits.
                let tail_bytes = if self.flows == 0 { 0 } else { at_most(flow.tx.unsent(), MEMO_BYTES) };
                let tail_frame = if flow.has_tail() { DATA_HEADER.saturating_add(tail_bytes) } else { 0 };
                let Some(room) = builder.room().checked_sub(closes.size().saturating_add(STATE)) else {
                    break;
                };
                if tail_frame > room {
                    break;
                }
                builder.state(&flow.state()).ok_or(Skip::Bug)?;
                if flow.has_tail() {
                    flow.tx.write_tail(flow.number, &mut builder, room).or(Err(Skip::Bug))?;
                }
            }
            flows.set_reply(sender, Reply::Posted)?;
            self.flows = self.flows.wrapping_add(1);
        }
        builder.closes(&closes).ok_or(Skip::Bug)?;
        builder.version();
        if tunnel.is_client() {
            tunnel.client_leaks.write(&mut builder);
        }
        Ok(())
    }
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
        if let Some(Memo { gone, gone_len, muted: false, .. }) = self.table.get_mut(tunnel)
            && let Some((listed, [entry, ..])) = gone.split_at_mut_checked((*gone_len).into())
            && !listed.contains(&number)
        {
            (*entry, *gone_len) = (number, gone_len.wrapping_add(1));
        }
        self.mark_dirty(tunnel);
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
            let (gone, sent) = (core::mem::take(&mut memo.gone_posted), core::mem::take(&mut memo.flows));
            let rest = memo.gone;
            memo.gone
                .iter_mut()
                .zip(rest.into_iter().skip(gone.into()))
                .for_each(|(to, number)| *to = number);
            memo.gone_len = memo.gone_len.saturating_sub(gone);
            memo.dirty |= gone > 0 || sent > 0;
            // They go to the back of the queue, so that flows take turns.
            for _ in 0..sent {
                let Some(sender) = self.senders.pop(index) else { break };
                if flows.get(sender)?.sync.reply == Reply::Posted {
                    flows.set_reply(sender, Reply::None)?;
                }
                self.senders.set(index, sender, flows.get(sender)?.has_state_to_send());
            }
        }

        if core::mem::take(&mut memo.dirty) {
            let mut text = [0; MEMO_BYTES];
            memo.write(
                Builder::new(&mut text, shaper.preamble(tunnel.peer.incarnation)),
                tunnel,
                &self.senders,
                flows,
            )?;
            memo.edition = memo.edition.wrapping_add(1);
            shaper.end.post(tunnel.up.tunnel, memo.edition, &text);
            if shaper.is_version_2() {
                let waits = tunnel.steady_lane.is_none() && tunnels.sending.first(index).is_some();
                shaper.end.set_tunnel_more(tunnel.up.tunnel, waits);
            }
        }
        Ok(self.senders.first(index).is_some() || memo.gone_len > 0)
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
