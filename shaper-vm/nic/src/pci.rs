//! The PCI bus, through `virtio-drivers`.

#![allow(unsafe_code)]

use alloc::format;
use alloc::string::ToString;
use alloc::vec::Vec;
use core::marker::PhantomData;
use core::ptr::NonNull;

use virtio_drivers::transport::pci::PciTransport;
use virtio_drivers::transport::pci::bus::{Command, ConfigurationAccess, DeviceFunction, PciRoot};
use virtio_drivers::{BufferDirection, Hal, PhysAddr};

use crate::memory::Mapping;
use crate::{Error, PciAddress, Platform};

/// A function that answered on the bus.
pub(crate) struct Function<P> {
    pub(crate) at: PciAddress,
    /// Vendor and device.
    pub(crate) id: (u16, u16),
    platform: PhantomData<P>,
}

/// Every network controller, in bus order. Only buses behind a bridge are searched: each
/// configuration read leaves the VM, and trying all 256 would slow the boot.
pub(crate) fn network_cards<P: Platform>() -> Vec<Function<P>> {
    const NETWORK: u8 = 0x02;
    const BRIDGE: [u8; 2] = [0x06, 0x04];
    let mut cards = Vec::new();
    let mut reachable = [false; 256];
    reachable[0] = true;
    for bus in 0..=u8::MAX {
        if !reachable[usize::from(bus)] {
            continue;
        }
        for (found, info) in root::<P>().enumerate_bus(bus) {
            let at = address(found);
            if info.class == NETWORK {
                cards.push(Function { at, id: (info.vendor_id, info.device_id), platform: PhantomData });
            } else if [info.class, info.subclass] == BRIDGE {
                let [_, secondary, ..] = P::read_config(at, 0x18).to_le_bytes();
                reachable[usize::from(secondary)] = true;
            }
        }
    }
    cards
}

impl<P: Platform> Function<P> {
    /// Turns on its registers and DMA, and turns off its interrupt line.
    pub(crate) fn enable(&self) {
        let command = Command::MEMORY_SPACE | Command::BUS_MASTER | Command::INTERRUPT_DISABLE;
        root::<P>().set_command(self.location(), command);
    }

    /// Maps `len` bytes of a BAR, from an `offset` aligned to `align`.
    pub(crate) fn map(&self, bar: u8, offset: u64, len: usize, align: u64) -> Result<Mapping, Error> {
        let info = (bar < 6).then(|| root::<P>().bar_info(self.location(), bar));
        match info.and_then(|info| info.ok()??.memory_address_size()) {
            Some((base @ 1.., size))
                if offset.is_multiple_of(align) && offset.saturating_add(len as u64) <= size =>
            {
                // SAFETY: the range lies in a memory BAR of the card that is being started.
                Ok(unsafe { Mapping::map::<P>(base.wrapping_add(offset), len) })
            }
            _ => Err(Error::Pci(format!("BAR {bar} of {} is unassigned or too small", self.at))),
        }
    }

    /// The offset in configuration space of the first virtio capability of this kind.
    pub(crate) fn virtio_capability(&self, kind: u8) -> Option<u8> {
        const VENDOR_SPECIFIC: u8 = 0x09;
        const MAX_CAPABILITIES: usize = 48;
        let root = root::<P>();
        let mut list = root.capabilities(self.location()).take(MAX_CAPABILITIES);
        let found = list.find(|c| c.id == VENDOR_SPECIFIC && c.private_header >> 8 == u16::from(kind))?;
        (found.offset <= u8::MAX - 19).then_some(found.offset)
    }

    pub(crate) fn virtio_transport(&self) -> Result<PciTransport, Error> {
        PciTransport::new::<Adapter<P>, _>(&mut root::<P>(), self.location())
            .map_err(|error| Error::Pci(error.to_string()))
    }

    fn location(&self) -> DeviceFunction {
        DeviceFunction { bus: self.at.bus, device: self.at.device, function: self.at.function }
    }
}

fn root<P: Platform>() -> PciRoot<Adapter<P>> {
    PciRoot::new(Adapter(PhantomData))
}

fn address(at: DeviceFunction) -> PciAddress {
    PciAddress { bus: at.bus, device: at.device, function: at.function }
}

/// A [`Platform`] in the terms of `virtio-drivers`.
struct Adapter<P>(PhantomData<P>);

impl<P: Platform> ConfigurationAccess for Adapter<P> {
    fn read_word(&self, at: DeviceFunction, offset: u8) -> u32 {
        P::read_config(address(at), offset)
    }

    fn write_word(&mut self, at: DeviceFunction, offset: u8, value: u32) {
        P::write_config(address(at), offset, value);
    }

    unsafe fn unsafe_clone(&self) -> Self {
        Self(PhantomData)
    }
}

// SAFETY: `Platform` makes the same promise for mapped registers. The other functions serve the
// crate's own queues, which are not used: they publish each buffer as it is added.
unsafe impl<P: Platform> Hal for Adapter<P> {
    unsafe fn mmio_phys_to_virt(address: PhysAddr, len: usize) -> NonNull<u8> {
        // SAFETY: the transport passes a range in one of its device's BARs.
        unsafe { P::map_mmio(address, len) }
    }

    fn dma_alloc(_: usize, _: BufferDirection) -> (PhysAddr, NonNull<u8>) {
        unreachable!("the transport does no DMA")
    }

    unsafe fn dma_dealloc(_: PhysAddr, _: NonNull<u8>, _: usize) -> i32 {
        unreachable!("the transport does no DMA")
    }

    unsafe fn share(_: NonNull<[u8]>, _: BufferDirection) -> PhysAddr {
        unreachable!("the transport does no DMA")
    }

    unsafe fn unshare(_: PhysAddr, _: NonNull<[u8]>, _: BufferDirection) {
        unreachable!("the transport does no DMA")
    }
}
