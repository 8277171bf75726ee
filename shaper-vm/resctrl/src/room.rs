//! Whether a cache has room for one more share.

use std::io;
use std::num::NonZeroU64;

use crate::{Problem, Resctrl, files};

impl Resctrl {
    /// Succeeds if a new group can have `bytes` of the L3 cache of processor `cpu` to itself, by libvirt's method.
    ///
    /// libvirt takes adjacent ways that no group has, and pays no attention to which of them devices fill.
    pub fn require_room(&self, cpu: usize, bytes: u64) -> io::Result<()> {
        self.require_allocation()?;
        let cache = self.cache_of(cpu)?;
        let size = files::read(&self.l3_of(cpu)?.join("size"), files::cache_size)?;
        let mut unused = u64::MAX;
        for info in self.l3_info() {
            let way_size =
                |mask: &str| NonZeroU64::new(size.checked_div(files::mask(mask)?.count_ones().into())?);
            let way = files::read(&info.join("cbm_mask"), way_size)?;
            let least = files::read(&info.join("min_cbm_bits"), files::decimal::<u64>)?.max(1);
            let ways = bytes / way;
            if bytes % way != 0 || ways < least || bytes >= size {
                return Err(Problem::BadSize { cache, bytes, size, way: way.get(), least }.into());
            }
            unused &= files::read(&info.join("bit_usage"), |usage| files::unused_ways(usage, cache))?;
            if longest_run(unused) < ways {
                return Err(Problem::NoRoom { root: self.root.clone(), cache, ways }.into());
            }
        }
        match unused & self.ways_of_devices(cache)? {
            0 => Ok(()),
            ways => Err(Problem::DevicesInRoom { root: self.root.clone(), cache, ways }.into()),
        }
    }
}

/// The greatest number of adjacent bits that are set.
fn longest_run(mut bits: u64) -> u64 {
    let mut length = 0;
    while bits != 0 {
        bits &= bits >> 1;
        length += 1;
    }
    length
}
