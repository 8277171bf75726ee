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
const LINE: usize = 64;

/// The mebibyte that one [`sweep`] reads.
pub(super) type Block = [u64; 1 << 17];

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

/// Reads each line of `block` with an instruction of its own.
///
/// A loop would overwrite only the data caches. These 112 KiB of code also overwrite the L1 instruction cache, and
/// crowd the work's loads out of the prefetchers, which keep their history by the address of the instruction.
// SAFETY: it reads only within `block`, and changes only the flags.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
pub(super) extern "sysv64" fn sweep(block: &Block) {
    naked_asm!(
        ".set .Lsweep_offset, 0",
        ".rept {lines}",
        "cmp byte ptr [rdi + .Lsweep_offset], 0",
        ".set .Lsweep_offset, .Lsweep_offset + {line}",
        ".endr",
        "ret",
        lines = const size_of::<Block>() / LINE,
        line = const LINE,
    )
}

/// Removes the code of [`sweep`] from all caches.
#[cfg(target_arch = "x86_64")]
pub(super) fn flush_sweep() {
    // Each load has seven bytes, but for the first two, whose offsets fit in one byte or none.
    const SIZE: usize = 7 * (size_of::<Block>() / LINE - 2);
    // SAFETY: the function is at least that long, and a program's code is readable.
    unsafe { Table::from_raw_parts(sweep as *const u8, SIZE) }.flush();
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
pub(super) fn sweep(_: &Block) {}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn flush_sweep() {}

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
