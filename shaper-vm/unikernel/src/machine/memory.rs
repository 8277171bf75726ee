//! Physical memory: pages for DMA, and mappings of devices. Neither is ever undone.

#![allow(unsafe_code, reason = "it extends the page tables")]

use std::alloc::{Layout, alloc_zeroed};
use std::ptr::NonNull;
use std::sync::Mutex;

use x86_64::registers::control::Cr3;
use x86_64::structures::paging::{
    FrameAllocator, Mapper, OffsetPageTable, Page, PageSize, PageTable, PageTableFlags, PhysFrame, Size2MiB,
    Size4KiB, Translate,
};
use x86_64::{PhysAddr, VirtAddr};

/// The next free address of a window between the map of RAM and Hermit's own addresses, at 0x4000_0000_0000.
static WINDOW: Mutex<u64> = Mutex::new(0x2000_0000_0000);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caching {
    WriteBack,
    Uncached,
}

/// Zeroed pages that are physically contiguous, and their physical address.
pub(super) fn contiguous(pages: usize) -> Option<(u64, NonNull<u8>)> {
    let size = pages.checked_mul(pacer_nic::PAGE_SIZE).filter(|&size| size > 0)?;
    // Aligned so, the block lies within one of the heap's large pages.
    let layout = Layout::from_size_align(size, size.checked_next_power_of_two()?).ok()?;
    // SAFETY: the size is not zero.
    let block = NonNull::new(unsafe { alloc_zeroed(layout) })?;
    // SAFETY: the tables are only read, and Hermit never changes the heap's entries.
    let tables = unsafe { tables() };
    let physical = |offset| tables.translate_addr(VirtAddr::from_ptr(block.as_ptr()) + offset);
    let start = physical(0)?;
    let mut offsets = (0..size as u64).step_by(pacer_nic::PAGE_SIZE);
    offsets.all(|offset| physical(offset) == Some(start + offset)).then_some((start.as_u64(), block))
}

/// Maps a range of a device's memory, with unmapped pages on both sides.
///
/// # Safety
///
/// The range must not be RAM, and Hermit must not be starting a thread, which changes the same tables.
pub(super) unsafe fn map(address: u64, len: u64, caching: Caching) -> NonNull<u8> {
    let mut flags = PageTableFlags::PRESENT | PageTableFlags::WRITABLE | PageTableFlags::NO_EXECUTE;
    flags.set(PageTableFlags::NO_CACHE | PageTableFlags::WRITE_THROUGH, caching == Caching::Uncached);
    let offset = address % Size4KiB::SIZE;
    let (first, len) = (address - offset, (offset + len).next_multiple_of(Size4KiB::SIZE));

    let mut window = WINDOW.lock().expect("a panic ends the VM");
    let base = *window;
    *window += (len + Size4KiB::SIZE).next_multiple_of(Size2MiB::SIZE);
    // SAFETY: the lock and the caller exclude other writers. The addresses are new, and alias no RAM.
    unsafe {
        if (first | len).is_multiple_of(Size2MiB::SIZE) {
            map_pages::<Size2MiB>(base, first, len, flags);
        } else {
            map_pages::<Size4KiB>(base, first, len, flags);
        }
    }
    NonNull::new(VirtAddr::new(base + offset).as_mut_ptr()).expect("the window does not start at zero")
}

/// # Safety
///
/// As for [`Mapper::map_to`], and nothing else may change the tables meanwhile.
unsafe fn map_pages<S: PageSize + std::fmt::Debug>(base: u64, first: u64, len: u64, flags: PageTableFlags)
where
    OffsetPageTable<'static>: Mapper<S>,
{
    for offset in (0..len / S::SIZE).map(|page| page * S::SIZE) {
        let page = Page::<S>::containing_address(VirtAddr::new(base + offset));
        let frame = PhysFrame::containing_address(PhysAddr::new(first + offset));
        // SAFETY: these are the caller's conditions.
        let mapped = unsafe { tables().map_to(page, frame, flags, &mut Heap) };
        // No TLB holds an entry for a page that was absent.
        mapped.expect("too little memory for page tables").ignore();
    }
}

/// # Safety
///
/// Nothing else may change the entries that the caller uses.
unsafe fn tables() -> OffsetPageTable<'static> {
    let root = VirtAddr::new(Cr3::read().0.start_address().as_u64()).as_mut_ptr::<PageTable>();
    // SAFETY: Hermit maps all RAM at its physical address, and all cores share these tables.
    unsafe { OffsetPageTable::new(&mut *root, VirtAddr::zero()) }
}

struct Heap;

// SAFETY: each frame is a new allocation that is never freed.
unsafe impl FrameAllocator<Size4KiB> for Heap {
    fn allocate_frame(&mut self) -> Option<PhysFrame> {
        contiguous(1).map(|(address, _)| PhysFrame::containing_address(PhysAddr::new(address)))
    }
}
