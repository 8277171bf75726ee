//! One transmitter's batch, on its way from the link layer to that transmitter's queue of the NIC.

use pacer_abi::Nanos;
use pacer_engine::{Batch, TenantId};
use pacer_epoch::Staged;
use pacer_nic::{Link, Route, SendError, TxQueue};

/// It shares no cache line with another transmitter's.
#[repr(align(128))]
pub(crate) struct Outbox {
    /// By packet. `None` for one that waits in the link layer, or that cannot be sent.
    routes: Vec<Option<Route>>,
    /// One for each packet that was lost.
    errors: Vec<SendError>,
}

impl Outbox {
    pub(crate) fn new(batch_limit: usize) -> Self {
        Self { routes: Vec::with_capacity(batch_limit), errors: Vec::with_capacity(batch_limit) }
    }

    /// The first step, which the epoch loop's core takes for every batch.
    pub(crate) fn route(
        &mut self,
        link: &mut Link<TenantId>,
        queue: &mut impl TxQueue,
        batch: &Batch,
        now: Nanos,
    ) {
        queue.room();
        self.routes.clear();
        self.routes.extend(batch.packets().iter().map(|packet| {
            let route = link.route(queue, packet.tenant, packet.to, batch.datagram(packet), now);
            route.map_err(|error| self.errors.push(error)).ok()?
        }));
    }

    /// The second, which each core takes for its own.
    pub(crate) fn stage<Q: TxQueue>(&mut self, mut queue: Q, batch: &Batch) -> StagedFrames<Q> {
        for (packet, route) in batch.packets().iter().zip(&self.routes) {
            self.errors.extend(route.and_then(|route| route.stage(&mut queue, batch.datagram(packet)).err()));
        }
        StagedFrames { queue, bytes: batch.bytes().len() }
    }

    pub(crate) fn take_errors(&mut self) -> impl Iterator<Item = SendError> {
        self.errors.drain(..)
    }
}

pub(crate) struct StagedFrames<Q> {
    queue: Q,
    bytes: usize,
}

impl<Q: TxQueue> Staged for StagedFrames<Q> {
    fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    fn send(mut self) {
        self.queue.release();
    }
}
