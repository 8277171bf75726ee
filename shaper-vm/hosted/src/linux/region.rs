//! Shared memory: a sealed memfd, seen only as atomic words.

#![allow(unsafe_code)]

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rustix::fs::{
    FallocateFlags, IFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, fcntl_get_seals, fstat,
    ioctl_getflags, ioctl_setflags, memfd_create,
};
use rustix::mm::{MapFlags, ProtFlags, mlock, mmap, munmap};
use rustix::process::{Resource, getrlimit};

const WORD: usize = size_of::<AtomicU64>();

/// Fails, with the fix, if a region of `words` would take more than half of the machine's memory. The kernel would not
/// refuse it: it would fill the memory with it, and then kill some process.
pub fn check_region_size(words: usize) -> io::Result<()> {
    let machine = rustix::system::sysinfo();
    let (bytes, memory) =
        ((words as u64).saturating_mul(WORD as u64), machine.totalram * u64::from(machine.mem_unit));
    let limit = match getrlimit(Resource::Fsize).current {
        Some(limit) if bytes > limit => {
            format!("this process's limit of {} MiB on a file's size", limit >> 20)
        }
        _ if bytes > memory / 2 => format!("half of this machine's {} MiB", memory >> 20),
        _ => return Ok(()),
    };
    let message = format!(
        "the shared memory would take {} MiB, which is more than {limit}; lower `lanes`, `depth` or `cells`",
        bytes >> 20
    );
    Err(io::Error::new(io::ErrorKind::OutOfMemory, message))
}

/// Makes a region of `words` zero words whose size nobody can change: a guest that could shrink
/// it would kill the shaper with `SIGBUS`.
pub fn sealed_region(words: usize) -> io::Result<OwnedFd> {
    check_region_size(words)?;
    let bytes = words.checked_mul(WORD).ok_or(io::ErrorKind::OutOfMemory)?;
    let fd = memfd_create("pacer-region", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::io::retry_on_intr(|| fallocate(&fd, FallocateFlags::empty(), 0, bytes as u64))?;
    fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(fd)
}

/// Keeps whoever holds a sealed region from freeing its pages, or allows that again. The shaper would wait in the
/// kernel while they were freed, and other tenants' packets with it.
///
/// No seal forbids `FALLOC_FL_PUNCH_HOLE` and still allows a writable mapping, but the immutable attribute does. It takes
/// `CAP_LINUX_IMMUTABLE` and Linux 6.0. While it is set, the region cannot be opened for writing by name.
pub fn protect_region(region: impl AsFd, protect: bool) -> io::Result<()> {
    // Only a memfd is sealed. A file that was left immutable could not be removed.
    if !fcntl_get_seals(&region)?.contains(SealFlags::SHRINK) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let mut flags = ioctl_getflags(&region)?;
    flags.set(IFlags::IMMUTABLE, protect);
    Ok(ioctl_setflags(&region, flags)?)
}

/// Fails, with the reason and the fix, if this process cannot [`protect_region`].
pub fn check_region_protection() -> io::Result<()> {
    protect_region(sealed_region(1)?, true).map_err(|error| {
        let why = match error.kind() {
            io::ErrorKind::PermissionDenied => {
                "this process lacks CAP_LINUX_IMMUTABLE; grant it, as the packaged unit's AmbientCapabilities does"
            }
            _ => "this kernel cannot make shared memory immutable; use Linux 6.0 or later",
        };
        io::Error::new(error.kind(), format!("a tenant could stall the shaper by freeing its region's pages, because {why}"))
    })
}

/// A region, mapped into this process.
#[derive(Debug)]
pub struct Mapping {
    start: *mut AtomicU64,
    words: usize,
}

// SAFETY: the mapping belongs to the process and not to a thread, and all access to it is atomic.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps the whole of `fd` and faults it in, so that no later access waits for a page.
    pub fn new(fd: impl AsFd) -> io::Result<Self> {
        let words = usize::try_from(fstat(&fd)?.st_size).unwrap_or(0) / WORD;
        if words == 0 {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "the shared region is empty"));
        }
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::POPULATE);
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let start = unsafe { mmap(std::ptr::null_mut(), words * WORD, access, flags, fd, 0) }?;
        Ok(Self { start: start.cast(), words })
    }

    /// Keeps the pages out of swap.
    pub(crate) fn lock(&self) -> io::Result<()> {
        // SAFETY: the range is exactly this mapping.
        Ok(unsafe { mlock(self.start.cast(), self.words * WORD) }?)
    }
}

impl Deref for Mapping {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the range is page-aligned and stays mapped until `self` is dropped. Any bits make
        // a valid `AtomicU64`, and atomics may change under a shared reference.
        unsafe { std::slice::from_raw_parts(self.start, self.words) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is exactly this mapping, and no borrow of it outlives `self`.
        // It fails only for an invalid range.
        let _ = unsafe { munmap(self.start.cast(), self.words * WORD) };
    }
}

/// A shared handle on a mapping. The last one, and with it the slow unmapping, can so be dropped away from the epoch
/// thread, and a guest in the shaper's process needs no mapping of its own.
#[derive(Clone, Debug)]
pub struct Region(Arc<Mapping>);

impl From<Mapping> for Region {
    fn from(mapping: Mapping) -> Self {
        Self(Arc::new(mapping))
    }
}

impl Deref for Region {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use rustix::fs::ftruncate;
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn two_mappings_share_their_words() {
        let fd = sealed_region(1000).unwrap();
        let (first, second) = (Mapping::new(&fd).unwrap(), Mapping::new(&fd).unwrap());
        first[999].store(7, Relaxed);
        assert_eq!((second.len(), second[999].load(Relaxed)), (1000, 7));
    }

    #[test]
    fn a_guest_can_neither_resize_nor_reseal_its_region() {
        let fd = sealed_region(1000).unwrap();
        assert_eq!(ftruncate(&fd, 0), Err(Errno::PERM));
        assert_eq!(ftruncate(&fd, 1 << 20), Err(Errno::PERM));
        assert_eq!(fcntl_add_seals(&fd, SealFlags::FUTURE_WRITE), Err(Errno::PERM));
    }
}
