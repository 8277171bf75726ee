//! One guest, joined to its shaper by a region.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use pacer_abi::{Fault, Nanos, Traffic};
use pacer_core::{Guest, Limits, Notice, Storage};
use pacer_engine::{PortChange, TenantConfig, TenantId};

use crate::platform::Transit;
use crate::{Domain, Shaper};

/// Shared memory.
pub type Region = Arc<[AtomicU64]>;

/// The guest core on the heap.
pub type SimGuest = Guest<Region, Heap>;

/// Storage from the global allocator.
#[derive(Clone, Copy, Debug)]
pub struct Heap;

impl Storage for Heap {
    type Table<T> = Box<[T]>;

    fn table<T: Default>(&self, len: usize) -> Option<Box<[T]>> {
        Some(std::iter::repeat_with(T::default).take(len).collect())
    }
}

/// A shaper's tenant, and that tenant's guest.
pub struct Node {
    /// Its address as others see it. Changing it is a NAT's rebinding.
    pub address: SocketAddr,
    /// The shaper.
    pub shaper: Rc<RefCell<Shaper>>,
    /// The guest.
    pub guest: SimGuest,
    /// All that the guest has had to say.
    pub notices: Vec<Notice>,
    /// How long the guest takes to wake.
    pub guest_latency: Nanos,
    /// The guest, with its applications, does nothing until then.
    pub paused_until: Nanos,
    /// Whether its machine is cut off from the network.
    pub is_down: bool,
    /// The region, for a test that plays the guest itself.
    pub region: Region,
    /// What stands between that and the shaper, if the guest is in a mitigation domain.
    pub domain: Option<Domain>,
    pub(crate) tenant: TenantId,
    pub(crate) guest_due: Nanos,
    pub(crate) config: TenantConfig,
    limits: Limits,
    /// The source ports of a client that may change its own: the last that it has taken, and the one that it has kept.
    pub(crate) ports: Option<(u16, u16)>,
}

impl Node {
    pub(crate) fn new(
        address: SocketAddr,
        shaper: Rc<RefCell<Shaper>>,
        config: TenantConfig,
        limits: Limits,
    ) -> Self {
        let region = empty_region(&config);
        let tenant = shaper.borrow_mut().add_tenant(&region, config, address);
        Self {
            address,
            shaper,
            guest: Guest::new(Arc::clone(&region), Heap, limits).expect("the heap does not run out"),
            notices: Vec::new(),
            guest_latency: 0,
            paused_until: 0,
            region,
            domain: None,
            tenant,
            guest_due: 0,
            config,
            limits,
            is_down: false,
            ports: None,
        }
    }

    /// What the shaper has counted for this tenant.
    pub fn traffic(&self) -> Traffic {
        self.shaper.borrow().engine.traffic(self.tenant).expect("a tenant")
    }

    /// Why the guest is cut off, if it is.
    pub fn fault(&self) -> Option<Fault> {
        self.shaper.borrow().engine.fault(self.tenant)
    }

    /// Kills a shaper that has no other tenant, and starts another on the same region.
    pub fn restart_shaper(&mut self) {
        let mut shaper = self.shaper.borrow_mut();
        shaper.restart();
        let region = self.domain.as_ref().map_or(&self.region, |domain| &domain.real);
        self.tenant = shaper.add_tenant(region, self.config, self.address);
    }

    /// Starts the guest again, in a mitigation domain.
    pub(crate) fn confine(&mut self) {
        let real = std::mem::replace(&mut self.region, empty_region(&self.config));
        self.domain = Some(Domain::new(real, Arc::clone(&self.region)));
        self.restart_guest();
    }

    /// Does what the engine asks for, if it may.
    pub(crate) fn change_port(&mut self) {
        let Some((last, kept)) = &mut self.ports else { return };
        let Some(change) = self.shaper.borrow_mut().engine.take_port_change(self.tenant) else { return };
        if change == PortChange::Leave {
            *kept = self.address.port();
        }
        // Clients' first ports are consecutive.
        *last = last.wrapping_add(256);
        self.address.set_port(if change == PortChange::Return { *kept } else { *last });
    }

    /// Kills the guest and starts another on the same region.
    pub(crate) fn restart_guest(&mut self) {
        self.guest =
            Guest::new(Arc::clone(&self.region), Heap, self.limits).expect("the heap does not run out");
        (self.guest_due, self.paused_until) = (0, 0);
    }

    /// Overwrites one word of the region in `one_in`, with random and nearly right values.
    pub fn scribble(&self, seed: u64, one_in: u32) {
        let mut rng = Rng::with_seed(seed);
        for word in self.region.iter() {
            if rng.u32(0..one_in) == 0 {
                word.store(
                    if rng.bool() { rng.u64(..) } else { word.load(Relaxed) ^ 1 << rng.u32(20..64) },
                    Relaxed,
                );
            }
        }
    }

    /// Queues a datagram for the shaper to read.
    pub fn receive(&mut self, from: SocketAddr, datagram: &mut [u8], now: Nanos) {
        let datagram = Transit { tenant: self.tenant, peer: from, bytes: datagram.to_vec(), time: now };
        self.shaper.borrow_mut().machine.inbox.push_back(datagram);
    }

    /// Runs the guest core once.
    pub fn poll_guest(&mut self, now: Nanos) {
        self.guest_due = self.guest.poll(now);
        assert_eq!(self.guest.broken_invariants(), 0, "the guest core found itself in an impossible state");
        self.shaper.borrow_mut().machine.notified |= self.guest.take_doorbell() && self.config.outward;
        self.notices.extend(std::iter::from_fn(|| self.guest.poll_notice()));
    }
}

fn empty_region(config: &TenantConfig) -> Region {
    let words = config.geometry.words().expect("a valid geometry");
    std::iter::repeat_with(AtomicU64::default).take(words).collect()
}
