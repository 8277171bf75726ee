//! The two tables, in memory that the benchmark shares with its observer, and the instructions that time a read.

#![allow(unsafe_code)]

use std::arch::x86_64::{_mm_clflush, _mm_lfence, _mm_mfence, _rdtsc};
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::{io, ptr, slice};

use anyhow::{Result, ensure};

pub(super) const PAGES: usize = 16;
/// The cache lines in half a page.
pub(super) const LINES: usize = 32;
/// The lines of each half that a section reads. They leave a margin, so that prefetching stays within the table.
pub(super) const READ: Range<usize> = 8..24;

/// A cache line, which holds a number.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Line(pub(super) usize);

/// The first table is the first half of each page, and the second the other half, so they use different cache sets.
#[derive(Clone, Copy)]
#[repr(C, align(4096))]
pub(super) struct Page(pub(super) [[Line; LINES]; 2]);

pub(super) const SIZE: usize = PAGES * size_of::<Page>();

/// Maps the benchmark's own file of tables, until the process ends.
pub(super) fn map(file: &File) -> Result<&'static [Page]> {
    ensure!(file.metadata()?.len() == SIZE as u64, "that is not the benchmark's file of tables");
    let flags = libc::MAP_SHARED | libc::MAP_POPULATE;
    // SAFETY: the kernel chooses an address that is not in use.
    let start = unsafe { libc::mmap(ptr::null_mut(), SIZE, libc::PROT_READ, flags, file.as_raw_fd(), 0) };
    ensure!(start != libc::MAP_FAILED, "cannot map the tables: {}", io::Error::last_os_error());
    // SAFETY: the mapping is aligned and never removed, any bytes are a `Page`, and nothing writes to the file again.
    Ok(unsafe { slice::from_raw_parts(start.cast(), PAGES) })
}

impl Line {
    pub(super) fn read(&self) -> usize {
        // SAFETY: it is a reference.
        unsafe { ptr::read_volatile(&self.0) }
    }

    pub(super) fn flush(&self) {
        // SAFETY: it is a reference, and its contents do not change.
        unsafe { _mm_clflush(ptr::from_ref(self).cast()) };
    }
}

/// The cycles that `reads` takes.
pub(super) fn cycles(reads: impl FnOnce()) -> i64 {
    // SAFETY: every x86-64 processor has these instructions.
    let now = || unsafe {
        _mm_mfence();
        _mm_lfence();
        let now = _rdtsc();
        _mm_lfence();
        now
    };
    let start = now();
    reads();
    now().wrapping_sub(start).cast_signed()
}
