//! An engine with one tenant, on a virtual clock.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Result, anyhow, ensure};
use fastrand::Rng;
use pacer_abi::{Attachment, Geometry, GuestEnd, Nanos};
use pacer_engine::{Batch, Config, Engine, Mask, TenantConfig, TenantId};
use pacer_hosted::{Mapping, sealed_region};

use crate::machine;

/// A region like the hosted shaper's.
#[derive(Clone)]
pub(crate) struct Region(Arc<Mapping>);

impl Deref for Region {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        &self.0
    }
}

pub(crate) struct Node {
    pub(crate) engine: Engine<Region>,
    /// By core.
    pub(crate) batches: Vec<Batch>,
    /// The last boundary.
    pub(crate) now: Nanos,
    tenant: TenantId,
    /// Seeded, so that two nodes agree on the same keys with the same peer.
    agreements: Rng,
}

impl Node {
    /// Returns the node and the attached end of its guest.
    pub(crate) fn new(
        config: Config,
        cores: usize,
        geometry: Geometry,
        seed: u64,
    ) -> Result<(Self, GuestEnd<Region>)> {
        let region = Region(Arc::new(Mapping::new(sealed_region(geometry.words()?)?)?));
        let mut engine = Engine::with_cores(config, cores)?;
        let tenant = engine.add_tenant(
            region.clone(),
            TenantConfig { outward: true, ..TenantConfig::new(geometry) },
            1,
        )?;
        let batches = (0..cores).map(|_| Batch::new(&config)).collect();
        let mut node = Self { engine, batches, now: 0, tenant, agreements: Rng::with_seed(seed) };
        let mut guest = GuestEnd::new(region);
        guest.greet_newest().map_err(|trouble| anyhow!("{trouble}"))?;
        node.prepare();
        ensure!(matches!(guest.attachment(), Ok(Attachment::Attached(_))), "the guest did not attach");
        Ok((node, guest))
    }

    pub(crate) fn receive(&mut self, from: SocketAddr, datagram: &mut [u8]) {
        self.engine.receive(self.tenant, from, datagram, self.now);
    }

    /// Makes the next epoch's batches, all on this core.
    pub(crate) fn prepare(&mut self) {
        self.prepare_with(|engine, batches| {
            batches.iter_mut().for_each(|batch| engine.fill_and_seal(batch, machine::salt, Mask::NONE));
        });
    }

    /// The same, with the caller's way to fill and seal them.
    pub(crate) fn prepare_with(&mut self, fill_and_seal: impl FnOnce(&Engine<Region>, &mut [Batch])) {
        self.now += self.engine.config().epoch;
        self.engine.plan(self.now, &mut self.batches, machine::salt, Mask::NONE);
        fill_and_seal(&self.engine, &mut self.batches);
        self.engine.publish(&mut self.batches, Mask::NONE);
        while let Some(job) = self.engine.poll_job() {
            self.engine.finish(job.run(std::array::from_fn(|_| self.agreements.u8(..))));
        }
    }

    pub(crate) fn cells_sent(&self) -> u64 {
        self.engine.traffic(self.tenant).map_or(0, |traffic| traffic.cells_sent)
    }
}
