//! The x86-64 instructions that move memory into and out of the caches. Elsewhere, nothing is cleansed.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::{asm, naked_asm, x86_64};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr;

/// Whether this module's functions do anything.
pub(super) const SUPPORTED: bool = cfg!(target_arch = "x86_64");

/// The bytes in a cache line.
pub(super) const LINE: usize = 64;

/// Memory that the work reads or writes at places that depend on a secret.
#[derive(Clone, Copy, Debug)]
pub struct Table<'a> {
    start: *const u8,
    size: usize,
    memory: PhantomData<&'a [MaybeUninit<u8>]>,
}

impl<'a> Table<'a> {
    /// The elements of `table` themselves, and nothing that they point to. Work can write to a table of cells or atomics.
    pub fn new<T>(table: &'a [T]) -> Self {
        Self { start: ptr::from_ref(table).cast(), size: size_of_val(table), memory: PhantomData }
    }

    /// # Safety
    ///
    /// The `size` bytes at `start` must stay mapped and readable for `'a`.
    pub(crate) unsafe fn from_raw_parts(start: *const u8, size: usize) -> Self {
        Self { start, size, memory: PhantomData }
    }

    pub(super) fn size(self) -> usize {
        self.size
    }

    /// An address inside the table in each cache line that it overlaps.
    fn lines(self) -> impl Iterator<Item = *const u8> {
        let second = LINE - self.start.addr() % LINE;
        let offsets = (self.size > 0).then_some(0).into_iter().chain((second..self.size).step_by(LINE));
        offsets.map(move |offset| self.start.wrapping_add(offset))
    }
}

#[cfg(target_arch = "x86_64")]
impl Table<'_> {
    /// Reads every line.
    pub(super) fn load(self) {
        for line in self.lines() {
            // SAFETY: the address is readable. The byte never reaches Rust, so it may be padding or be in use.
            unsafe { asm!("cmp byte ptr [{}], 0", in(reg) line, options(nostack, readonly)) };
        }
    }

    /// Removes every line from all the caches of all cores.
    pub(super) fn flush(self) {
        // SAFETY: each address is readable, and no contents change. The fences order the flushes with other loads.
        unsafe {
            x86_64::_mm_mfence();
            self.lines().for_each(|line| x86_64::_mm_clflush(line));
            x86_64::_mm_mfence();
        }
    }
}

/// Twice what any x86 processor's L1 instruction cache holds.
#[cfg(target_arch = "x86_64")]
const SLIDE_SIZE: usize = 128 * 1024;

/// Overwrites the L1 instruction cache.
// SAFETY: it is eight-byte NOPs and a return, which keep to any calling convention.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
pub(super) extern "C" fn nop_slide() {
    naked_asm!(".rept {}", ".byte 0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0", ".endr", "ret", const SLIDE_SIZE / 8)
}

/// Removes the code of [`nop_slide`] from all caches.
#[cfg(target_arch = "x86_64")]
pub(super) fn flush_nop_slide() {
    // SAFETY: the function is that long, and a program's code is readable.
    unsafe { Table::from_raw_parts(nop_slide as *const u8, SLIDE_SIZE) }.flush();
}

#[cfg(target_arch = "x86_64")]
pub(super) fn under_hypervisor() -> bool {
    x86_64::__cpuid(1).ecx >> 31 == 1
}

#[cfg(not(target_arch = "x86_64"))]
impl Table<'_> {
    pub(super) fn load(self) {
        self.lines().for_each(drop);
    }

    pub(super) fn flush(self) {}
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn nop_slide() {}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn flush_nop_slide() {}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn under_hypervisor() -> bool {
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_of_a_table_is_visited_once_and_from_inside() {
        let memory = [0_u8; 4 * LINE];
        for (start, size) in (0..LINE).flat_map(|start| (0..3 * LINE).map(move |size| (start, size))) {
            let bytes = &memory[start..][..size];
            let mut expected: Vec<_> = bytes.iter().map(ptr::from_ref).collect();
            expected.dedup_by_key(|byte| byte.addr() / LINE);
            assert_eq!(Table::new(bytes).lines().collect::<Vec<_>>(), expected);
        }
    }
}
