//! Memory that a device shares. No Rust reference ever points into it, and every access is
//! bounds-checked against the driver's own record of its size.

#![allow(unsafe_code)]

use alloc::vec;
use alloc::vec::Vec;
use core::ptr::NonNull;

use crate::{Error, MAX_DMA_PAGES, PAGE_SIZE, PEEK_LEN, Platform};

/// An integer that one instruction reads or writes, and for which any bits are valid.
pub(crate) trait Word: Copy {}
impl Word for u8 {}
impl Word for u16 {}
impl Word for u32 {}
impl Word for u64 {}

/// A range of DMA memory or of registers.
pub(crate) struct Mapping {
    address: u64,
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: `Platform` promises that the pointer is valid on every core, and nothing is thread-local.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Zeroed DMA memory.
    pub(crate) fn allocate<P: Platform>(len: usize) -> Result<Self, Error> {
        let (address, base) = P::allocate_dma(len.div_ceil(PAGE_SIZE)).ok_or(Error::OutOfMemory)?;
        Ok(Self { address, base, len })
    }

    /// Device registers.
    ///
    /// # Safety
    ///
    /// As for [`Platform::map_mmio`].
    pub(crate) unsafe fn map<P: Platform>(address: u64, len: usize) -> Self {
        // SAFETY: the caller's promise.
        Self { address, base: unsafe { P::map_mmio(address, len) }, len }
    }

    /// Where the device finds it.
    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn read<W: Word>(&self, offset: usize) -> W {
        // SAFETY: `word` checked bounds and alignment, and any bits are a valid `W`.
        unsafe { self.word::<W>(offset).read_volatile() }
    }

    pub(crate) fn write<W: Word>(&mut self, offset: usize, value: W) {
        // SAFETY: `word` checked bounds and alignment.
        unsafe { self.word::<W>(offset).write_volatile(value) }
    }

    #[inline]
    fn copy_in(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: `range` checked the bounds, and no slice points into a mapping.
        unsafe { self.range(offset, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    fn copy_out(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: as in `copy_in`. A device that writes meanwhile only garbles the copy.
        unsafe { self.range(offset, bytes.len()).copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) }
    }

    fn word<W>(&self, offset: usize) -> *mut W {
        let word = self.range(offset, size_of::<W>()).cast::<W>();
        assert!(word.is_aligned());
        word
    }

    /// Drivers check what a device says before it becomes an offset, so only a bug fails here.
    #[inline]
    fn range(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.base.as_ptr().wrapping_add(offset)
    }
}

/// One frame buffer for each slot of a ring. Frames are built and parsed in a private bounce buffer, which
/// the device cannot change under the parser, and where it never sees a decrypted packet.
pub(crate) struct FrameBuffers {
    chunks: Vec<Mapping>,
    size: usize,
    per_chunk: usize,
    bounce: Vec<u8>,
}

impl FrameBuffers {
    /// `count` buffers of at least `size` bytes, in whole KiB as the 82576 requires.
    pub(crate) fn allocate<P: Platform>(count: u16, size: usize) -> Result<Self, Error> {
        const CHUNK: usize = MAX_DMA_PAGES * PAGE_SIZE;
        let size = size.next_multiple_of(1024);
        let per_chunk = CHUNK / size;
        let chunks = (0..usize::from(count).div_ceil(per_chunk)).map(|_| Mapping::allocate::<P>(CHUNK));
        Ok(Self { chunks: chunks.collect::<Result<_, _>>()?, size, per_chunk, bounce: vec![0; size] })
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn address(&self, slot: u16) -> u64 {
        let (chunk, offset) = self.locate(slot);
        self.chunks[chunk].address() + offset as u64
    }

    /// Writes `len` bytes, `skip` bytes into a buffer.
    pub(crate) fn store(&mut self, slot: u16, skip: usize, len: usize, fill: impl FnOnce(&mut [u8])) {
        let (chunk, offset) = self.locate(slot);
        let frame = &mut self.bounce[skip..skip + len];
        fill(frame);
        self.chunks[chunk].copy_in(offset + skip, frame);
    }

    /// Writes `parts` one after another, `skip` bytes into a buffer.
    #[inline]
    pub(crate) fn store_parts(&mut self, slot: u16, mut skip: usize, parts: &[&[u8]]) {
        let (chunk, offset) = self.locate(slot);
        for part in parts {
            assert!(skip + part.len() <= self.size);
            self.chunks[chunk].copy_in(offset + skip, part);
            skip += part.len();
        }
    }

    /// A copy of a buffer's first `len` bytes, unless it is shorter than that.
    pub(crate) fn load(&mut self, slot: u16, len: usize) -> Option<&mut [u8]> {
        let (chunk, offset) = self.locate(slot);
        let frame = self.bounce.get_mut(..len)?;
        self.chunks[chunk].copy_out(offset, frame);
        Some(frame)
    }

    /// Fills `bytes`, which must be no longer than a buffer, from the start of one.
    pub(crate) fn read(&self, slot: u16, bytes: &mut [u8]) {
        assert!(bytes.len() <= self.size);
        let (chunk, offset) = self.locate(slot);
        self.chunks[chunk].copy_out(offset, bytes);
    }

    /// Shows a copy of the start of a frame that begins `skip` bytes into a buffer, and claims to end at `end`.
    pub(crate) fn peek(&self, slot: u16, skip: usize, end: usize, see: impl FnOnce(&[u8])) {
        let ((chunk, offset), mut head) = (self.locate(slot), [0; PEEK_LEN]);
        self.chunks[chunk].copy_out(offset + skip, &mut head);
        see(&head[..end.saturating_sub(skip).min(PEEK_LEN)]);
    }

    #[inline]
    fn locate(&self, slot: u16) -> (usize, usize) {
        let slot = usize::from(slot);
        (slot / self.per_chunk, slot % self.per_chunk * self.size)
    }
}
