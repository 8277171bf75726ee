//! Finds a card and starts its driver.

use alloc::format;
use alloc::vec::Vec;

use crate::igbvf::{self, Bar, IgbVf};
use crate::virtio::{self, Pci, Virtio};
use crate::{Error, Mac, Nic, Platform, Reset, pci};

/// The two differ only in the byte order of a stripped VLAN tag in a receive descriptor, which the driver never reads.
const INTEL_VFS: [((u16, u16), &str); 2] = [((0x8086, 0x10ca), "82576-vf"), ((0x8086, 0x1520), "i350-vf")];
const VIRTIO_NET: [(u16, u16); 2] = [(0x1af4, 0x1000), (0x1af4, 0x1041)];

/// Starts a virtual function if there is one, else the first virtio-net device.
///
/// `random`, made unicast and locally administered, is the address of a card whose host assigns it none.
pub fn probe<P: Platform>(random: [u8; 6]) -> Result<Device, Error> {
    let mut fallback = random;
    fallback[0] = fallback[0] & !1 | 2; // Unicast, locally administered.

    let cards = pci::network_cards::<P>();
    for card in &cards {
        if let Some(&(_, name)) = INTEL_VFS.iter().find(|(id, _)| *id == card.id) {
            return Ok(Device { driver: Driver::IgbVf(igbvf::start(card, fallback)?), name });
        }
    }
    if let Some(card) = cards.iter().find(|card| VIRTIO_NET.contains(&card.id)) {
        return Ok(Device { driver: Driver::Virtio(virtio::start(card, fallback)?), name: "virtio-net" });
    }
    let found: Vec<_> =
        cards.iter().map(|card| format!("{:04x}:{:04x} at {}", card.id.0, card.id.1, card.at)).collect();
    Err(Error::Unsupported {
        found: if found.is_empty() { "no network card".into() } else { found.join(", ") },
    })
}

/// A started card of any supported kind.
pub struct Device {
    driver: Driver,
    name: &'static str,
}

enum Driver {
    Virtio(Virtio<Pci>),
    IgbVf(IgbVf<Bar>),
}

impl Device {
    /// The kind of card, for logs.
    pub fn name(&self) -> &'static str {
        self.name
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
