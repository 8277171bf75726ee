//! Removes the work's traces from the caches, in a time that does not show what they were.

use std::num::NonZeroU64;
use std::{array, fmt, io};

use pacer_timing::{Budget, Clock, Nanos, Noise, Padded, Section};

use super::instructions::{self, Block, Table};
use super::prctl;
use super::sysfs::Sysfs;
use crate::linux::CurrentThread;

/// The eviction buffer's size, in private caches. Its pages fall unevenly on the sets, and replacement is not quite LRU.
const OVERSIZE: usize = 3;

pub(super) struct Cleanser<'a> {
    tables: Vec<Table<'a>>,
    eviction_buffer: Vec<u64>,
    predictors: bool,
    /// The public time that a cleansing is padded to.
    duration: Nanos,
}

impl<'a> Cleanser<'a> {
    /// With `predictors`, it also has the kernel clear those.
    pub(super) fn new(sysfs: &Sysfs, tables: &[Table<'a>], predictors: bool) -> io::Result<Self> {
        if !instructions::SUPPORTED {
            return Err(io::Error::other("that needs an x86-64 processor"));
        }
        let size = (OVERSIZE * sysfs.private_cache_size()?).next_multiple_of(size_of::<Block>());
        let words = size / size_of::<u64>();
        let mut eviction_buffer = Vec::new();
        eviction_buffer.try_reserve_exact(words).map_err(|_| {
            io::Error::other("no memory for the eviction buffer (if memory is locked, raise `ulimit -l`)")
        })?;
        // No two pages are alike, here or in another process, so that none is merged with another.
        eviction_buffer.extend((getrandom::u64()? / 2..).take(words));
        let mut cleanser = Self { tables: tables.into(), eviction_buffer, predictors, duration: 0 };
        cleanser.duration = cleanser.slowest_case();
        Ok(cleanser)
    }

    /// Flushing a line takes longer if it is cached, and evicting one if it is dirty. Hence the padding.
    pub(super) fn cleanse(&self, noise: Noise) -> Padded {
        let overtime = NonZeroU64::new(self.duration).unwrap_or(NonZeroU64::MIN);
        let budget = Budget { worst_case: self.duration, preemption: 0, overtime };
        let section = Section::begin(&CurrentThread, budget, noise);
        self.cleanse_unpadded();
        section.end(&CurrentThread)
    }

    fn cleanse_unpadded(&self) {
        // Eviction alone would leave the lines that were used in the last-level cache, for Flush+Reload to find.
        self.tables.iter().for_each(|table| table.flush());
        for block in self.eviction_buffer.as_chunks().0 {
            instructions::sweep(block);
        }
        if self.predictors {
            // The kernel notes a thread's request only as it switches to it from another process, so it would miss the
            // first switch away. Asking again clears the predictors now. It was granted once, and so cannot fail.
            let _ = prctl::restrict_indirect_branches();
        }
    }

    /// Times a cleansing with all the tables cached and none of the buffer or the code that reads it, and adds half for a busier machine.
    fn slowest_case(&self) -> Nanos {
        let mut times: [Nanos; 9] = array::from_fn(|_| {
            Table::new(&self.eviction_buffer).flush();
            instructions::flush_sweep();
            self.tables.iter().for_each(|table| table.load());
            let start = CurrentThread.now();
            self.cleanse_unpadded();
            CurrentThread.now() - start
        });
        // The median, since some of them may have been preempted.
        times.sort_unstable();
        times[times.len() / 2] * 3 / 2
    }
}

impl fmt::Display for Cleanser<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "each run ends by flushing {} bytes of tables and reading {} KiB, in {} us",
            self.tables.iter().map(|table| table.size()).sum::<usize>(),
            size_of_val(&*self.eviction_buffer) / 1024,
            self.duration.div_ceil(1000)
        )
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::super::sysfs::tests::machine;
    use super::*;

    #[test]
    fn a_cleansing_is_padded_to_its_public_time() {
        let (_root, sysfs) = machine(&[
            ("cpu0/cache/index0/level", "1"),
            ("cpu0/cache/index0/type", "Data"),
            ("cpu0/cache/index0/size", "32K"),
        ]);
        let cleanser = Cleanser { duration: 20_000_000, ..Cleanser::new(&sysfs, &[], false).unwrap() };
        let start = CurrentThread.now();
        let padded = cleanser.cleanse(1.into());
        assert!(CurrentThread.now() - start >= (1 + padded.overtimes) * cleanser.duration);
    }
}
