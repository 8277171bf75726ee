//! A region on the heap, which only this process can share.

use std::io;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The largest region, in MiB. A client with as many tunnels as its file may have needs a seventh of it.
const MAX_MIB: usize = 2048;
const WORDS_PER_MIB: usize = (1 << 20) / size_of::<AtomicU64>();

/// Fails, with the fix, if a region of `words` is too large.
#[cfg_attr(target_os = "linux", expect(unreachable_pub, reason = "Linux exports its own"))]
pub fn check_region_size(words: usize) -> io::Result<()> {
    let size = words.div_ceil(WORDS_PER_MIB);
    if size <= MAX_MIB {
        return Ok(());
    }
    let message = format!(
        "the shared memory would take {size} MiB, which is more than {MAX_MIB}; lower `lanes`, `depth` or `cells`"
    );
    Err(io::Error::new(io::ErrorKind::OutOfMemory, message))
}

/// A shared handle on the memory between a portable shaper and its guest.
#[derive(Clone)]
pub struct Region(Arc<Box<[AtomicU64]>>);

impl Region {
    pub(super) fn new(words: usize) -> io::Result<Self> {
        check_region_size(words)?;
        let mut memory = Vec::new();
        memory.try_reserve_exact(words)?;
        memory.resize_with(words, AtomicU64::default);
        // The compiler may have asked for zeroed pages, which cost a fault when a payload first uses them.
        memory.iter().for_each(|word| word.store(0, Relaxed));
        Ok(Self(Arc::new(memory.into())))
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
    use super::*;

    #[test]
    fn too_large_a_region_is_refused_with_the_fix() {
        check_region_size(MAX_MIB * WORDS_PER_MIB).unwrap();
        for words in [MAX_MIB * WORDS_PER_MIB + 1, usize::MAX] {
            assert!(Region::new(words).is_err_and(|error| error.to_string().contains("lower `lanes`")));
        }
    }
}
