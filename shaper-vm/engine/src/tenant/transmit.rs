//! A tenant's part in a batch. The epoch thread plans it, and then any core may fill and seal.

use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_plan::{Credit, Form, Instant, TunnelId};
use spin::mutex::SpinMutex;

use super::{HAS_SESSION, Tenant};
use crate::batch::{Entry, KeyEvent};
use crate::handshake::Session;
use crate::port::{Cell, MaskedPort};
use crate::wire::{Content, HEADER, Label, Note, TAG, payload_size};
use crate::{Batch, Mask};

impl<M: Deref<Target = [AtomicU64]>> Tenant<M> {
    /// Step 2: adds up to `quota` packets to a core's batch, and returns how many.
    pub(crate) fn plan(&mut self, core: usize, quota: usize, batch: &mut Batch, mask: Mask<'_>) -> usize {
        let (id, now, mut handshakes) = (self.id, batch.boundary, 0);
        if core == 0 {
            // Handshakes can be provoked from outside, so they leave half of the quota to the tunnels.
            handshakes = self.handshakes.plan(now, quota.div_ceil(2), |to, message: &[u8], size| {
                let (front, padding) = batch.push(id, to, size).split_at_mut(message.len());
                front.copy_from_slice(message);
                padding.fill(0);
                self.planner.traffic.bytes_sent += size as u64;
            });
        }
        let guest = MaskedPort(&self.port, mask);
        let planned = self.planner.plan(
            now,
            core,
            quota - handshakes,
            &guest,
            #[inline(always)]
            |planned| {
                let packet = batch.push_planned(id, &planned);
                if let Form::Note { ack, frame, credit } = planned.form {
                    let session = self.handshakes.session(planned.tunnel);
                    let generation = session.map_or(0, |session| session.keys.receiving_generation());
                    let front = &mut packet[HEADER..][..Note::SIZE];
                    front.copy_from_slice(&Note { ack, generation, remark: frame }.emit(Content::Empty));
                    front[Note::CREDIT..][..3].copy_from_slice(&Credit::encode(credit));
                }
            },
        );
        if planned > 0 {
            self.wakeups.progress();
        }
        handshakes + planned
    }

    /// Step 3, for one packet and what the port has claimed for it.
    #[inline]
    pub(crate) fn fill(&self, entry: &Entry, claimed: Option<Cell<'_>>, packet: &mut [u8]) {
        let body = &mut packet[HEADER..entry.len() - TAG];
        if let Some(slot) = &entry.slot {
            let (front, rest) = body.split_at_mut(Label::SIZE);
            let (payload, padding) = rest.split_at_mut(payload_size(entry.len()));
            let content = self.port.fill_cell(entry.tunnel, slot, claimed, payload);
            front.copy_from_slice(&Label::from(slot.label).emit(content));
            if !padding.is_empty() {
                padding.fill(0);
            }
        } else {
            body[Note::CONTENT] = self.port.fill_memo(entry.tunnel, true, &mut body[Note::SIZE..]) as u8;
        }
    }

    /// The keys of a tunnel that has a packet in the batch.
    #[inline]
    pub(crate) fn session(&self, tunnel: TunnelId) -> &SpinMutex<Session> {
        self.handshakes.shared_session(tunnel).expect(HAS_SESSION)
    }

    /// Step 4, for one packet.
    #[inline]
    pub(crate) fn seal(
        &self,
        session: &mut Session,
        entry: &Entry,
        packet: &mut [u8],
        (salt, now): (u64, Instant),
        mut report: impl FnMut(KeyEvent),
    ) {
        if session.keys.renew(now, &self.config) {
            report(KeyEvent::Renewed);
        }
        session.seal(entry.slot.is_some(), entry.number, salt, packet);
        if let Some(ending) = session.review(now) {
            report(KeyEvent::Ended(entry.tunnel, ending));
        }
    }

    pub(crate) fn on_key_event(&mut self, event: KeyEvent, now: Instant) {
        match event {
            KeyEvent::Renewed => self.planner.traffic.key_renewals += 1,
            KeyEvent::Ended(tunnel, ending) => self.planner.close_tunnel(tunnel, ending, now),
        }
    }
}
