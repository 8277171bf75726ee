//! A machine for tests: DMA memory that fake devices reach by address, and a PCI bus with an e1000.

#![allow(unsafe_code)]

use std::alloc::{Layout, alloc_zeroed};
use std::cell::RefCell;
use std::ptr::NonNull;
use std::time::Duration;

use crate::{MAX_DMA_PAGES, PAGE_SIZE, PciAddress, Platform};

/// Allocation `n` is at this times `n + 1`, so both halves of an address matter.
const STRIDE: u64 = (1 << 32) + (1 << 20);

thread_local! {
    static ALLOCATIONS: RefCell<Vec<(NonNull<u8>, usize)>> = const { RefCell::new(Vec::new()) };
}

pub(crate) struct Machine;

// SAFETY: allocations are zeroed, aligned and never freed, and nothing is mapped.
unsafe impl Platform for Machine {
    fn allocate_dma(pages: usize) -> Option<(u64, NonNull<u8>)> {
        assert!((1..=MAX_DMA_PAGES).contains(&pages));
        let layout = Layout::from_size_align(pages * PAGE_SIZE, PAGE_SIZE).unwrap();
        // SAFETY: the size is not zero.
        let base = NonNull::new(unsafe { alloc_zeroed(layout) })?;
        ALLOCATIONS.with_borrow_mut(|all| {
            all.push((base, layout.size()));
            Some((all.len() as u64 * STRIDE, base))
        })
    }

    unsafe fn map_mmio(_: u64, _: usize) -> NonNull<u8> {
        panic!("no card here has a driver")
    }

    fn read_config(at: PciAddress, offset: u8) -> u32 {
        match ((at.bus, at.device, at.function), offset) {
            ((0, 2, 0), 0x08) => 0x0604_0000, // A bridge
            ((0, 2, 0), 0x18) => 0x0003_0300, // to bus 3,
            ((3, 0, 0), 0x00) => 0x100e_8086, // where there is an e1000.
            ((3, 0, 0), 0x08) => 0x0200_0000,
            ((0, 2, 0) | (3, 0, 0), _) => 0,
            _ => u32::MAX,
        }
    }

    fn write_config(_: PciAddress, _: u8, _: u32) {
        panic!("a card without a driver is left alone")
    }

    fn delay(_: Duration) {}
}

pub(crate) fn allocated() -> usize {
    ALLOCATIONS.with_borrow(|all| all.iter().map(|(_, len)| len).sum())
}

/// Panics, as an IOMMU would fault, outside the memory that the driver allocated.
fn translate(address: u64, len: usize) -> *mut u8 {
    let [index, offset] = [address / STRIDE - 1, address % STRIDE].map(|n| usize::try_from(n).unwrap());
    let (base, size) = ALLOCATIONS.with_borrow(|all| all[index]);
    assert!(offset + len <= size);
    base.as_ptr().wrapping_add(offset)
}

pub(crate) fn read(address: u64, len: u64) -> Vec<u8> {
    let len = usize::try_from(len).unwrap();
    // SAFETY: `translate` checked the range, and the driver is not running.
    unsafe { std::slice::from_raw_parts(translate(address, len), len) }.to_vec()
}

pub(crate) fn write(address: u64, bytes: &[u8]) {
    // SAFETY: as in `read`.
    unsafe { translate(address, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) }
}

/// A little-endian integer of `len` bytes.
pub(crate) fn get(address: u64, len: u64) -> u64 {
    read(address, len).iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

pub(crate) fn put(address: u64, len: usize, value: u64) {
    write(address, &value.to_le_bytes()[..len]);
}
