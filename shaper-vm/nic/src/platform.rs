//! What the drivers need from the machine.

#![allow(unsafe_code)]

use core::fmt;
use core::ptr::NonNull;
use core::time::Duration;

/// The unit of DMA memory, in bytes.
pub const PAGE_SIZE: usize = 4096;

/// The most pages that a driver asks for at once. In all, a driver takes under 8 MiB for each transmit queue.
pub const MAX_DMA_PAGES: usize = 16;

/// A function on the PCI bus.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PciAddress {
    /// The bus.
    pub bus: u8,
    /// The slot on that bus, below 32.
    pub device: u8,
    /// The function in that slot, below 8.
    pub function: u8,
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:02x}:{:02x}.{}", self.bus, self.device, self.function)
    }
}

/// Memory, PCI and time on an x86-64 machine whose firmware has assigned the BARs.
///
/// # Safety
///
/// The pointers returned must be as each function describes, on every core and for ever.
pub unsafe trait Platform {
    /// Allocates zeroed, page-aligned, physically contiguous memory that nothing else uses and that
    /// is never freed. Returns the address that devices use and a pointer, or `None` if memory is short.
    fn allocate_dma(pages: usize) -> Option<(u64, NonNull<u8>)>;

    /// Maps `len` bytes of device registers, uncached. The address need not be page-aligned, and a
    /// range may be mapped twice.
    ///
    /// # Safety
    ///
    /// The range must lie in a memory BAR of a device that the caller owns.
    unsafe fn map_mmio(address: u64, len: usize) -> NonNull<u8>;

    /// Reads an aligned word of configuration space: all ones where there is no function.
    fn read_config(at: PciAddress, offset: u8) -> u32;

    /// Writes an aligned word of configuration space.
    fn write_config(at: PciAddress, offset: u8, value: u32);

    /// Waits at least this long. Used only while a card starts or restarts.
    fn delay(time: Duration);
}
