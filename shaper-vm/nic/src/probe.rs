//! Finds a card and starts its driver.

use alloc::format;
use alloc::vec::Vec;

use crate::igbvf::{self, Bar, IgbVf};
use crate::virtio::{self, Pci, Virtio};
use crate::{Error, Mac, Nic, Platform, pci};

const INTEL_82576_VF: (u16, u16) = (0x8086, 0x10ca);
const VIRTIO_NET: [(u16, u16); 2] = [(0x1af4, 0x1000), (0x1af4, 0x1041)];

/// Starts a virtual function if there is one, else the first virtio-net device.
///
/// `random` makes the address of a card whose host assigns it none.
pub fn probe<P: Platform>(random: [u8; 6]) -> Result<Device, Error> {
    let mut fallback = random;
    fallback[0] = fallback[0] & !1 | 2; // Unicast, locally administered.

    let cards = pci::network_cards::<P>();
    if let Some(card) = cards.iter().find(|card| card.id == INTEL_82576_VF) {
        return Ok(Device(Driver::IgbVf(igbvf::start(card, fallback)?)));
    }
    if let Some(card) = cards.iter().find(|card| VIRTIO_NET.contains(&card.id)) {
        return Ok(Device(Driver::Virtio(virtio::start(card, fallback)?)));
    }
    let found: Vec<_> =
        cards.iter().map(|card| format!("{:04x}:{:04x} at {}", card.id.0, card.id.1, card.at)).collect();
    Err(Error::Unsupported {
        found: if found.is_empty() { "no network card".into() } else { found.join(", ") },
    })
}

/// A started card of any supported kind.
pub struct Device(Driver);

enum Driver {
    Virtio(Virtio<Pci>),
    IgbVf(IgbVf<Bar>),
}

impl Device {
    /// The kind of card, for logs.
    pub fn name(&self) -> &'static str {
        match self.0 {
            Driver::Virtio(_) => "virtio-net",
            Driver::IgbVf(_) => "82576-vf",
        }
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
        dispatch!(&self.0, mac())
    }

    fn mtu(&self) -> usize {
        dispatch!(&self.0, mtu())
    }

    fn link_up(&mut self) -> bool {
        dispatch!(&mut self.0, link_up())
    }

    fn set_multicast(&mut self, groups: &[Mac]) {
        dispatch!(&mut self.0, set_multicast(groups));
    }

    fn room(&mut self) -> usize {
        dispatch!(&mut self.0, room())
    }

    fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        dispatch!(&mut self.0, stage(len, fill))
    }

    #[inline]
    fn release(&mut self) {
        dispatch!(&mut self.0, release());
    }

    fn receive(&mut self, limit: usize, take: impl FnMut(&mut [u8])) -> usize {
        dispatch!(&mut self.0, receive(limit, take))
    }
}
