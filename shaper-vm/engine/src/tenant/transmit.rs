//! A tenant's part in a batch. The epoch thread plans it, and then any core may fill and seal.

use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_plan::{Credit, Form, Instant, Planned, TunnelId};

use super::{HAS_SESSION, Tenant};
use crate::batch::KeyEvent;
use crate::port::{Cell, MaskedPort};
use crate::wire::{HEADER, Label, Note, TAG, payload_size};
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
        let planned = self.planner.plan(now, core, quota - handshakes, &guest, |p| batch.push_planned(id, p));
        if planned > 0 {
            self.wakeups.progress();
        }
        handshakes + planned
    }

    /// Step 3, for one packet and what the port has claimed for it.
    #[inline]
    pub(crate) fn fill(&self, planned: &Planned, claimed: Option<Cell<'_>>, packet: &mut [u8]) {
        let body = &mut packet[HEADER..planned.size - TAG];
        match planned.form {
            Form::Cell { label, .. } => {
                let (front, rest) = body.split_at_mut(Label::SIZE);
                let (payload, padding) = rest.split_at_mut(payload_size(planned.size));
                let content = self.port.fill_cell(planned, claimed, payload);
                front.copy_from_slice(&Label::from(label).emit(content));
                padding.fill(0);
            }
            Form::Note { ack, frame, credit } => {
                let (front, memo) = body.split_at_mut(Note::SIZE);
                let content = self.port.fill_memo(planned.tunnel, true, memo);
                let session = self.handshakes.shared_session(planned.tunnel);
                let generation = session.map_or(0, |session| session.lock().keys.receiving_generation());
                front.copy_from_slice(&Note { ack, generation, remark: frame }.emit(content));
                front[Note::CREDIT..][..3].copy_from_slice(&Credit::encode(credit));
            }
        }
    }

    #[inline]
    pub(crate) fn prefetch_key(&self, tunnel: TunnelId) {
        if let Some(session) = self.handshakes.shared_session(tunnel) {
            pacer_cpu::prefetch_start(session, 768);
        }
    }

    /// Step 4, for one packet.
    #[inline]
    pub(crate) fn seal(
        &self,
        planned: &Planned,
        packet: &mut [u8],
        salt: u64,
        now: Instant,
        mut report: impl FnMut(KeyEvent),
    ) {
        let mut session = self.handshakes.shared_session(planned.tunnel).expect(HAS_SESSION).lock();
        if session.keys.renew(now, &self.config) {
            report(KeyEvent::Renewed);
        }
        session.seal(matches!(planned.form, Form::Cell { .. }), planned.number, salt, packet);
        if let Some(ending) = session.review(now) {
            report(KeyEvent::Ended(planned.tunnel, ending));
        }
    }

    pub(crate) fn on_key_event(&mut self, event: KeyEvent, now: Instant) {
        match event {
            KeyEvent::Renewed => self.planner.traffic.key_renewals += 1,
            KeyEvent::Ended(tunnel, ending) => self.planner.close_tunnel(tunnel, ending, now),
        }
    }
}
