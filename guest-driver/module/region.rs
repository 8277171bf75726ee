// SPDX-License-Identifier: MIT OR Apache-2.0

//! The shared memory of an ivshmem device, as words of the kernel's memory model.

use core::{ops::Deref, ptr, sync::atomic::Ordering};

use kernel::{
    device::Bound,
    pci,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Relaxed, Release},
        barrier::mb,
    },
};
use pacer_abi::{
    layout::{Header, MAGIC},
    word::join,
};

use crate::abstractions::pci::{peek, MemoryBar};

/// ivshmem's BAR of shared memory.
const BAR: u32 = 2;

/// Whether the device's memory starts with the mark that a provider gives a tenant's region.
///
/// ivshmem has many users, and the same IDs for all. This only reads, through a mapping that
/// assumes nothing about the memory.
pub(crate) fn is_marked(pdev: &pci::Device<Bound>) -> Result<bool> {
    if pdev.resource_len(BAR)? < size_of::<Header>() as u64 {
        return Ok(false);
    }
    let [low, high] = peek(pdev, BAR)?;
    Ok(join(high, low) == MAGIC)
}

/// A word of a region.
#[repr(transparent)]
pub(crate) struct Word(Atomic<u64>);

impl pacer_abi::word::Word for Word {
    #[inline]
    fn load(&self, order: Ordering) -> u64 {
        match order {
            Ordering::Relaxed => self.0.load(Relaxed),
            _ => self.0.load(Acquire),
        }
    }

    #[inline]
    fn store(&self, value: u64, order: Ordering) {
        match order {
            Ordering::Relaxed => self.0.store(value, Relaxed),
            _ => self.0.store(value, Release),
        }
    }

    /// The kernel has no acquire or release fence. `smp_mb` would vanish from a uniprocessor
    /// kernel, whose shaper still runs on another processor.
    #[inline]
    fn fence(_: Ordering) {
        mb(Full);
    }
}

impl Default for Word {
    fn default() -> Self {
        Self(Atomic::new(0))
    }
}

pub(crate) struct Region(MemoryBar);

impl Region {
    /// # Safety
    ///
    /// The region is dropped before the device is unbound.
    pub(crate) unsafe fn map(pdev: &pci::Device<Bound>) -> Result<Self> {
        // SAFETY: By this function's contract.
        unsafe { MemoryBar::map(pdev, BAR) }.map(Self)
    }

    pub(crate) fn claim(&mut self) -> Result {
        self.0.claim(c"pacer")
    }

    pub(crate) fn is_write_back(&self) -> bool {
        self.0.is_write_back()
    }
}

impl Deref for Region {
    type Target = [Word];

    fn deref(&self) -> &[Word] {
        // SAFETY: `Word` is a transparent wrapper of `Atomic<u64>`.
        unsafe { &*(ptr::from_ref(&*self.0) as *const [Word]) }
    }
}
