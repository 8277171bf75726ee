//! PCI configuration space, and the rest of what the NIC drivers need.

#![allow(unsafe_code, reason = "port I/O, and the drivers' trait is unsafe")]

use std::ptr::NonNull;
use std::time::Duration;

use pacer_nic::{PciAddress, Platform};
use virtio_drivers::transport::pci::bus::{ConfigurationAccess, DeviceFunction};
use x86_64::instructions::port::Port;

use super::memory::{self, Caching};

const CONFIG_ADDRESS: u16 = 0xcf8;
const CONFIG_DATA: u16 = 0xcfc;
const ENABLE: u8 = 0x80;

/// The machine's PCI bus. The main thread uses it until the transmitters start, and then never again.
pub(crate) struct Bus;

fn select(at: PciAddress, offset: u8) -> Port<u32> {
    let address = u32::from_be_bytes([ENABLE, at.bus, at.device << 3 | at.function, offset]);
    // SAFETY: this only chooses the word that the data port shows.
    unsafe { Port::new(CONFIG_ADDRESS).write(address) };
    Port::new(CONFIG_DATA)
}

// SAFETY: `memory` never frees or unmaps, and all cores share one address space.
unsafe impl Platform for Bus {
    fn allocate_dma(pages: usize) -> Option<(u64, NonNull<u8>)> {
        memory::contiguous(pages)
    }

    unsafe fn map_mmio(address: u64, len: usize) -> NonNull<u8> {
        // SAFETY: the caller vouches that this is a BAR. Threads are started after the drivers.
        unsafe { memory::map(address, len as u64, Caching::Uncached) }
    }

    fn read_config(at: PciAddress, offset: u8) -> u32 {
        // SAFETY: reading configuration space changes nothing.
        unsafe { select(at, offset).read() }
    }

    fn write_config(at: PciAddress, offset: u8, value: u32) {
        // SAFETY: Hermit uses no PCI device, and each driver configures only its own.
        unsafe { select(at, offset).write(value) }
    }

    fn delay(time: Duration) {
        super::hermit::sleep(time.as_nanos().try_into().unwrap_or(u64::MAX));
    }
}

impl ConfigurationAccess for Bus {
    fn read_word(&self, DeviceFunction { bus, device, function }: DeviceFunction, offset: u8) -> u32 {
        Self::read_config(PciAddress { bus, device, function }, offset)
    }

    fn write_word(
        &mut self,
        DeviceFunction { bus, device, function }: DeviceFunction,
        offset: u8,
        value: u32,
    ) {
        Self::write_config(PciAddress { bus, device, function }, offset, value);
    }

    unsafe fn unsafe_clone(&self) -> Self {
        Self
    }
}
