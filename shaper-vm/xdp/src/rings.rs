//! The memory that one queue's sockets share with the kernel: the frames, or *UMEM*, and four rings.
//!
//! A frame belongs to the kernel from when its address is published in the fill or the transmit ring until that comes
//! back in the receive or the completion ring. Nothing outside this file can reach it in that time.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{marker::PhantomData, ptr, slice};

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use rustix::net::sockopt;
use rustix::net::xdp::{
    self, XdpDesc, XdpDescOptions, XdpRingFlags, XdpRingOffset, XdpUmemReg, XdpUmemRegFlags,
};

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: a mapping belongs to the process and not to a thread, and gives no access by itself.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Where `len` bytes start, which must be within the mapping.
    fn at(&self, offset: u64, len: usize) -> *mut u8 {
        let offset = usize::try_from(offset).unwrap_or(usize::MAX);
        assert!(offset.saturating_add(len) <= self.len, "the kernel gives back only what it was lent");
        self.start.wrapping_add(offset)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is exactly this mapping, and every reference into it borrowed an owner of `self`.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}

/// One side of a ring. `next` is that side's own index, which the kernel sees only when it is stored.
struct Ring<T> {
    memory: Mapping,
    layout: XdpRingOffset,
    size: u32,
    next: u32,
    entries: PhantomData<T>,
}

impl<T: Copy> Ring<T> {
    fn map(socket: BorrowedFd<'_>, which: u64, layout: XdpRingOffset, size: u32) -> io::Result<Self> {
        let len = usize::try_from(layout.desc).map_err(io::Error::other)? + size as usize * size_of::<T>();
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let start = unsafe {
            mmap(ptr::null_mut(), len, ACCESS, MapFlags::SHARED | MapFlags::POPULATE, socket, which)
        }?;
        Ok(Self { memory: Mapping { start: start.cast(), len }, layout, size, next: 0, entries: PhantomData })
    }

    fn word(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: the kernel has an aligned word there, which it too only reads and writes whole.
        unsafe { AtomicU32::from_ptr(self.memory.at(offset, 4).cast()) }
    }

    fn entry(&self, index: u32) -> *mut T {
        let place = u64::from(index & (self.size - 1)) * size_of::<T>() as u64;
        self.memory.at(self.layout.desc + place, size_of::<T>()).cast()
    }

    /// For a producer. The ring has an entry for each of its frames, so there is room.
    fn push(&mut self, entry: T) {
        // SAFETY: the entry is aligned, and the kernel does not read it before the index has passed it.
        unsafe { self.entry(self.next).write(entry) };
        self.next = self.next.wrapping_add(1);
    }

    fn publish(&self) {
        self.word(self.layout.producer).store(self.next, Release);
    }

    /// For a consumer.
    fn waiting(&self) -> u32 {
        self.word(self.layout.producer).load(Acquire).wrapping_sub(self.next)
    }

    /// # Safety
    ///
    /// More than `ahead` entries are [waiting](Self::waiting).
    unsafe fn get(&self, ahead: u32) -> T {
        // SAFETY: the kernel has written the entry, and leaves it alone until it is consumed.
        unsafe { self.entry(self.next.wrapping_add(ahead)).read() }
    }

    fn consume(&mut self, count: u32) {
        self.next = self.next.wrapping_add(count);
        self.word(self.layout.consumer).store(self.next, Release);
    }
}

/// How large a queue's frames are, and how many it has for each direction. All are powers of two.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub(crate) frame: u32,
    pub(crate) rx: u32,
    pub(crate) tx: u32,
}

/// Gives a queue's memory to two new sockets: all that is for receiving to `receiver`, and the transmit ring to `sender`.
pub(crate) fn register(
    receiver: BorrowedFd<'_>,
    sender: Option<BorrowedFd<'_>>,
    Sizes { frame, rx, tx }: Sizes,
) -> io::Result<(RxRings, Option<TxRings>)> {
    let frames = rx + sender.map_or(0, |_| tx);
    let len = frames as usize * frame as usize;
    // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
    let start = unsafe { mmap_anonymous(ptr::null_mut(), len, ACCESS, MapFlags::PRIVATE) }?;
    let umem = Arc::new(Mapping { start: start.cast(), len });
    let (addr, len, flags) = (start.expose_provenance() as u64, len as u64, XdpUmemRegFlags::empty());
    sockopt::set_xdp_umem_reg(
        receiver,
        XdpUmemReg { addr, len, chunk_size: frame, headroom: 0, flags, tx_metadata_len: 0 },
    )?;
    sockopt::set_xdp_umem_fill_ring_size(receiver, rx)?;
    sockopt::set_xdp_umem_completion_ring_size(receiver, tx)?;
    sockopt::set_xdp_rx_ring_size(receiver, rx)?;
    let (layout, address) =
        (sockopt::xdp_mmap_offsets(receiver)?, |index| u64::from(index) * u64::from(frame));

    let mut fill = Ring::map(receiver, xdp::XDP_UMEM_PGOFF_FILL_RING, layout.fr, rx)?;
    (0..rx).map(address).for_each(|frame| fill.push(frame));
    fill.publish();
    let tx_rings = |sender| -> io::Result<_> {
        sockopt::set_xdp_tx_ring_size(sender, tx)?;
        Ok(TxRings {
            umem: umem.clone(),
            frame,
            tx: Ring::map(sender, xdp::XDP_PGOFF_TX_RING, layout.tx, tx)?,
            completion: Ring::map(receiver, xdp::XDP_UMEM_PGOFF_COMPLETION_RING, layout.cr, tx)?,
            free: (rx..frames).map(address).collect(),
        })
    };
    let tx_rings = sender.map(tx_rings).transpose()?;
    let rx = Ring::map(receiver, xdp::XDP_PGOFF_RX_RING, layout.rx, rx)?;
    Ok((RxRings { umem, frame, rx, fill, ready: 0 }, tx_rings))
}

/// The receive ring, the fill ring, and their frames.
pub(crate) struct RxRings {
    umem: Arc<Mapping>,
    frame: u32,
    rx: Ring<XdpDesc>,
    fill: Ring<u64>,
    ready: u32,
}

impl RxRings {
    /// Makes the frames that have arrived by now [ready](Self::ready).
    pub(crate) fn refresh(&mut self) {
        self.ready = self.rx.waiting();
    }

    pub(crate) fn ready(&self) -> usize {
        self.ready as usize
    }

    pub(crate) fn size(&self) -> usize {
        self.rx.size as usize
    }

    /// Shows each frame that is ready.
    pub(crate) fn peek(&self, mut see: impl FnMut(&[u8])) {
        for ahead in 0..self.ready {
            // SAFETY: a frame that is ready is ours until `take` returns it.
            see(unsafe {
                let XdpDesc { addr, len, .. } = self.rx.get(ahead);
                slice::from_raw_parts(self.umem.at(addr, len as usize), len as usize)
            });
        }
    }

    /// Passes up to `limit` frames that are ready to `take`, returns them to the kernel, and says how many.
    pub(crate) fn take(&mut self, limit: usize, mut take: impl FnMut(&mut [u8])) -> usize {
        let count = self.ready.min(limit.try_into().unwrap_or(u32::MAX));
        if count == 0 {
            return 0;
        }
        for ahead in 0..count {
            // SAFETY: so many are ready.
            let XdpDesc { addr, len, .. } = unsafe { self.rx.get(ahead) };
            // SAFETY: the frame is ours until the fill ring is published, and this is the only reference to it.
            take(unsafe { slice::from_raw_parts_mut(self.umem.at(addr, len as usize), len as usize) });
            self.fill.push(addr & !u64::from(self.frame - 1));
        }
        self.ready -= count;
        self.rx.consume(count);
        self.fill.publish();
        count as usize
    }

    /// Whether the driver has run out of frames, and waits to be told of more.
    pub(crate) fn needs_wakeup(&self) -> bool {
        let flags = self.fill.layout.flags.map_or(0, |flags| self.fill.word(flags).load(Relaxed));
        XdpRingFlags::from_bits_retain(flags).contains(XdpRingFlags::XDP_RING_NEED_WAKEUP)
    }
}

/// The transmit ring, the completion ring, and their frames.
pub(crate) struct TxRings {
    umem: Arc<Mapping>,
    frame: u32,
    tx: Ring<XdpDesc>,
    completion: Ring<u64>,
    /// Frames can complete out of order. The last to come back is used first, since it may still be cached.
    free: Vec<u64>,
}

impl TxRings {
    /// Takes back the frames that have left, and returns how many are free.
    pub(crate) fn reclaim(&mut self) -> usize {
        let count = self.completion.waiting();
        // SAFETY: so many are waiting.
        self.free.extend((0..count).map(|ahead| unsafe { self.completion.get(ahead) }));
        self.completion.consume(count);
        self.free.len()
    }

    /// Has `fill` write a frame, and describes that in the ring, beyond where the kernel looks.
    #[inline]
    pub(crate) fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let Some(described) = u32::try_from(len).ok().filter(|&len| len <= self.frame) else { return false };
        let Some(addr) = self.free.pop() else { return false };
        // SAFETY: a free frame is ours, is large enough, and has no other reference.
        fill(unsafe { slice::from_raw_parts_mut(self.umem.at(addr, len), len) });
        self.tx.push(XdpDesc { addr, len: described, options: XdpDescOptions::empty() });
        true
    }

    /// Shows the kernel all that is staged, with one store.
    #[inline]
    pub(crate) fn publish(&mut self) {
        self.tx.publish();
    }

    /// Whether the kernel has yet to take some that were published.
    pub(crate) fn is_behind(&self) -> bool {
        self.tx.word(self.tx.layout.producer).load(Relaxed)
            != self.tx.word(self.tx.layout.consumer).load(Acquire)
    }

    /// At least as many as are staged or published, and not yet taken. Older kernels are slow to say what they have taken.
    #[inline]
    pub(crate) fn unsent(&self) -> u32 {
        self.tx.next.wrapping_sub(self.tx.word(self.tx.layout.consumer).load(Acquire))
    }
}
