//! Finds a card and starts its driver.

use alloc::format;
use alloc::vec::Vec;
use core::num::NonZeroU16;

use crate::igbvf::{self, Bar, IgbVf, TxRing};
use crate::virtio::{self, Notify, Pci, Transmit, Virtio};
use crate::{Error, Mac, Nic, Platform, Reset, TxQueue, pci};

const VIRTIO_NET: [(u16, u16); 2] = [(0x1af4, 0x1000), (0x1af4, 0x1041)];

/// Starts a virtual function if there is one, else the first virtio-net device.
///
/// `random`, made unicast and locally administered, is the address of a card whose host assigns it none.
pub fn probe<P: Platform>(random: [u8; 6]) -> Result<Device, Error> {
    probe_with_queues::<P>(random, NonZeroU16::MIN)
}

/// Like [`probe`], with so many transmit queues. A card that has fewer is refused.
pub fn probe_with_queues<P: Platform>(random: [u8; 6], queues: NonZeroU16) -> Result<Device, Error> {
    let mut fallback = random;
    fallback[0] = fallback[0] & !1 | 2; // Unicast, locally administered.

    let cards = pci::network_cards::<P>();
    for card in &cards {
        if let Some(model) = igbvf::MODELS.iter().find(|model| model.id == card.id) {
            let driver = Driver::IgbVf(igbvf::start(card, model, fallback, queues.get())?);
            return Ok(Device { driver, name: model.name });
        }
    }
    if let Some(card) = cards.iter().find(|card| VIRTIO_NET.contains(&card.id)) {
        let driver = Driver::Virtio(virtio::start(card, fallback, queues.get())?);
        return Ok(Device { driver, name: "virtio-net" });
    }
    let found: Vec<_> =
        cards.iter().map(|card| format!("{:04x}:{:04x} at {}", card.id.0, card.id.1, card.at)).collect();
    Err(Error::Unsupported {
        found: if found.is_empty() { "no network card".into() } else { found.join(", ") },
    })
}

/// A started card of any supported kind.
pub struct Device {
    driver: Driver<Virtio<Pci>, IgbVf<Bar>>,
    name: &'static str,
}

/// Either driver, or a part of it.
enum Driver<V, I> {
    Virtio(V),
    IgbVf(I),
}

impl Device {
    /// The kind of card, for logs.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Its transmit queues, each of which may be lent to another core. [`Nic::watch`] and resets cover them all.
    pub fn tx_queues(&mut self) -> impl Iterator<Item = impl TxQueue + Send> {
        let (virtio, igbvf): (&mut [_], &mut [_]) = match &mut self.driver {
            Driver::Virtio(nic) => (nic.tx_queues(), &mut []),
            Driver::IgbVf(nic) => (&mut [], nic.tx_queues()),
        };
        virtio.iter_mut().map(Driver::Virtio).chain(igbvf.iter_mut().map(Driver::IgbVf))
    }
}

macro_rules! dispatch {
    ($driver:expr, $($call:tt)*) => {
        match $driver {
            Driver::Virtio(nic) => nic.$($call)*,
            Driver::IgbVf(nic) => nic.$($call)*,
        }
    };
}

impl Nic for Device {
    fn mac(&self) -> Mac {
        dispatch!(&self.driver, mac())
    }

    fn mtu(&self) -> usize {
        dispatch!(&self.driver, mtu())
    }

    fn link_up(&mut self) -> bool {
        dispatch!(&mut self.driver, link_up())
    }

    fn watch(&mut self, now: u64) -> Option<Reset> {
        dispatch!(&mut self.driver, watch(now))
    }

    fn set_multicast(&mut self, groups: &[Mac]) {
        dispatch!(&mut self.driver, set_multicast(groups));
    }

    fn room(&mut self) -> usize {
        dispatch!(&mut self.driver, room())
    }

    fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        dispatch!(&mut self.driver, stage(len, fill))
    }

    #[inline]
    fn release(&mut self) {
        dispatch!(&mut self.driver, release());
    }

    fn receive(&mut self, limit: usize, take: impl FnMut(&mut [u8])) -> usize {
        dispatch!(&mut self.driver, receive(limit, take))
    }

    fn is_backlogged(&self) -> bool {
        dispatch!(&self.driver, is_backlogged())
    }

    fn peek(&self, see: impl FnMut(&[u8])) {
        dispatch!(&self.driver, peek(see));
    }

    fn receive_chosen(&mut self, count: usize, keep: impl FnMut(usize) -> bool, take: impl FnMut(&mut [u8])) {
        dispatch!(&mut self.driver, receive_chosen(count, keep, take));
    }
}

impl TxQueue for Driver<&mut Transmit<Notify>, &mut TxRing<Bar>> {
    #[inline]
    fn mtu(&self) -> usize {
        dispatch!(self, mtu())
    }

    fn room(&mut self) -> usize {
        dispatch!(self, room())
    }

    fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        dispatch!(self, stage(len, fill))
    }

    #[inline]
    fn stage_parts(&mut self, parts: &[&[u8]]) -> bool {
        dispatch!(self, stage_parts(parts))
    }

    #[inline]
    fn release(&mut self) {
        dispatch!(self, release());
    }
}
