// SPDX-License-Identifier: MIT OR Apache-2.0

//! A PCI device that is disabled again, a look into a BAR, and a BAR of memory that is mapped cached.
//!
//! With `IO_STRICT_DEVMEM`, claiming a BAR takes away every mapping that a program has of it
//! through sysfs. So nothing here claims one before its caller asks.

use core::{
    ops::Deref,
    ptr::{self, NonNull},
};

use kernel::{
    bindings,
    device::{Bound, Core},
    io::resource::{self, Resource},
    page::PAGE_SIZE,
    pci,
    prelude::*,
    sync::atomic::Atomic,
};

/// Keeps a device's memory resources enabled. Nothing undoes a bare `enable_device_mem`.
///
/// # Invariants
///
/// It owns one count of the device's `enable_cnt`.
pub(crate) struct Enabled<'bound>(&'bound pci::Device<Bound>);

impl<'bound> Enabled<'bound> {
    pub(crate) fn new(pdev: &'bound pci::Device<Core<'_>>) -> Result<Self> {
        pdev.enable_device_mem()?;
        // INVARIANT: That has raised the count.
        Ok(Self(pdev))
    }
}

impl Drop for Enabled<'_> {
    fn drop(&mut self) {
        // SAFETY: `pci::Device` is a transparent wrapper of `struct pci_dev`, and by the invariant
        // this gives back a count that we own.
        unsafe { bindings::pci_disable_device(ptr::from_ref(self.0).cast_mut().cast()) }
    }
}

/// Reads the first two 32-bit words of the BAR `index`. `pci::Bar` would claim it.
pub(crate) fn peek(pdev: &pci::Device<Bound>, index: u32) -> Result<[u32; 2]> {
    const SIZE: usize = size_of::<[u32; 2]>();
    if pdev.resource_len(index)? < SIZE as u64 {
        return Err(ENODEV);
    }
    let raw = ptr::from_ref(pdev).cast_mut().cast();
    // SAFETY: `pci::Device` is a transparent wrapper of `struct pci_dev`, and `resource_len` has
    // checked the index.
    let start = unsafe { bindings::pci_iomap(raw, c_int::try_from(index)?, SIZE) };
    if start.is_null() {
        return Err(ENOMEM);
    }
    // SAFETY: `SIZE` bytes are mapped at `start`, in a device that stays bound during this call.
    let words = [0, 4].map(|offset| unsafe { bindings::ioread32(start.wrapping_byte_add(offset)) });
    // SAFETY: The mapping is ours, and is not used again.
    unsafe { bindings::pci_iounmap(raw, start) };
    Ok(words)
}

/// A BAR that is ordinary memory, shared with another processor. `pci::Bar` maps uncached, and
/// offers no atomics.
///
/// # Invariants
///
/// `words` is a page-aligned mapping of `len` words from `memremap`, which this value owns.
pub(crate) struct MemoryBar {
    words: NonNull<Atomic<u64>>,
    len: usize,
    start: u64,
    claim: Option<resource::Region>,
}

// SAFETY: The mapping belongs to no thread, and is only reached through atomics.
unsafe impl Send for MemoryBar {}

impl MemoryBar {
    /// Maps the BAR `index`.
    ///
    /// # Safety
    ///
    /// The result is dropped before the device is unbound, after which another device could be
    /// given its addresses. `Devres` cannot see to that for a user that sleeps, since it lends
    /// its contents under RCU.
    pub(crate) unsafe fn map(pdev: &pci::Device<Bound>, index: u32) -> Result<Self> {
        let (start, size) = (pdev.resource_start(index)?, pdev.resource_len(index)?);
        let bytes = usize::try_from(size)?;
        if bytes == 0 || !start.is_multiple_of(PAGE_SIZE as u64) {
            return Err(ENODEV);
        }
        // SAFETY: The range is a BAR of a bound device.
        let words = unsafe { bindings::memremap(start, bytes, bindings::MEMREMAP_WB as usize) };
        // INVARIANT: `memremap` keeps the page alignment of `start`, and mapped `bytes` bytes.
        Ok(Self {
            words: NonNull::new(words.cast()).ok_or(ENOMEM)?,
            len: bytes / size_of::<u64>(),
            start,
            claim: None,
        })
    }

    /// Keeps others out of the BAR until this is dropped.
    pub(crate) fn claim(&mut self, name: &CStr) -> Result {
        // SAFETY: `iomem_resource` is a static that lives, and stays valid, for ever, and
        // `Resource` is a transparent wrapper of its type.
        let root = unsafe { &*(&raw const bindings::iomem_resource).cast::<Resource>() };
        let (name, flags) = (name.to_cstring()?, resource::Flags::IORESOURCE_MEM);
        let size = (self.len * size_of::<u64>()) as u64;
        let claim = root.request_region(self.start, size, name, flags);
        self.claim = Some(claim.ok_or(EBUSY)?);
        Ok(())
    }

    /// Whether the mapping really is write-back. `memremap` silently gives an uncached one where
    /// the firmware's MTRRs say so, as they do below 4 GiB, or where the BAR is already mapped so.
    pub(crate) fn is_write_back(&self) -> bool {
        // SAFETY: By the invariant the address is mapped while `self` is borrowed.
        unsafe { is_write_back(self.words.as_ptr().cast()) }
    }
}

/// # Safety
///
/// The kernel's mapping of `address`, or the lack of one, does not change during the call.
unsafe fn is_write_back(address: *const c_void) -> bool {
    const UNCACHED: usize = 1 << bindings::_PAGE_BIT_PWT | 1 << bindings::_PAGE_BIT_PCD;
    let mut level: c_uint = 0;
    // SAFETY: `lookup_address` only walks the kernel's page tables, and `level` is writable.
    let entry = unsafe { bindings::lookup_address(address.addr(), &mut level) };
    // SAFETY: A non-null result points at an entry, which by the contract stays where it is.
    !entry.is_null() && unsafe { entry.read_volatile() }.pte & UNCACHED == 0
}

impl Deref for MemoryBar {
    type Target = [Atomic<u64>];

    fn deref(&self) -> &[Atomic<u64>] {
        // SAFETY: By the invariant the memory is mapped and aligned for as long as `self` is
        // borrowed. Any bits are a valid `Atomic<u64>`, and atomics allow another writer.
        unsafe { core::slice::from_raw_parts(self.words.as_ptr(), self.len) }
    }
}

impl Drop for MemoryBar {
    fn drop(&mut self) {
        // SAFETY: By the invariant we own the mapping, and no borrow of it is left.
        unsafe { bindings::memunmap(self.words.as_ptr().cast()) }
    }
}

#[kunit_tests(pci_memory_bar)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_memory_is_write_back() -> Result {
        let word = KBox::new(0u64, GFP_KERNEL)?;
        // SAFETY: The box stays allocated.
        assert!(unsafe { is_write_back(ptr::from_ref(&*word).cast()) });
        Ok(())
    }

    #[test]
    fn unmapped_memory_is_not() {
        // SAFETY: The kernel never maps address 0.
        assert!(!unsafe { is_write_back(ptr::null()) });
    }
}
