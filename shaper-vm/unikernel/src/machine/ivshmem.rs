//! The guests' regions: QEMU's `ivshmem-plain` devices.

#![allow(unsafe_code, reason = "it maps device memory, and sets how that is cached")]

use std::slice;
use std::sync::atomic::AtomicU64;

use virtio_drivers::transport::pci::bus::{Command, DeviceFunction, PciRoot};
use x86_64::registers::model_specific::Msr;

use super::Bus;
use super::memory::{self, Caching};

const IVSHMEM: (u16, u16) = (0x1af4, 0x1110);
const MEMORY_BAR: u8 = 2;

/// Memory that a guest may write at any time, and so is only ever seen as atomics.
pub(crate) type Region = &'static [AtomicU64];

/// Maps every region, in PCI order. Call it before starting a thread.
pub(crate) fn regions(limit: usize) -> Result<Vec<Region>, String> {
    let mut root = PciRoot::new(Bus);
    let devices: Vec<_> = (0..=u8::MAX)
        .flat_map(|bus| root.enumerate_bus(bus))
        .filter(|(_, info)| (info.vendor_id, info.device_id) == IVSHMEM)
        .map(|(device, _)| device)
        .collect();
    if devices.len() > limit {
        return Err(format!("the VM has {} ivshmem devices, and the limit is {limit}", devices.len()));
    }
    let region = |device| {
        map(&mut root, device).ok_or_else(|| {
            format!("the firmware found no room for the ivshmem device at {device}: use smaller regions")
        })
    };
    devices.into_iter().map(region).collect()
}

fn map(root: &mut PciRoot<Bus>, device: DeviceFunction) -> Option<Region> {
    let (address, len) = root.bar_info(device, MEMORY_BAR).ok()??.memory_address_size()?;
    let words = usize::try_from(len).ok().filter(|_| address != 0)? / size_of::<AtomicU64>();
    root.set_command(device, Command::MEMORY_SPACE | Command::INTERRUPT_DISABLE);
    // SAFETY: the BAR is page-aligned memory of this length that stays mapped, and any bits are valid atomics.
    Some(unsafe {
        slice::from_raw_parts(memory::map(address, len, Caching::WriteBack).as_ptr().cast(), words)
    })
}

/// Lets this core cache the regions.
///
/// The firmware marks all PCI addresses as uncached in the range registers (MTRRs), which overrule the page
/// tables. This drops those ranges. Real registers stay uncached, because their pages say so.
pub(crate) fn allow_write_back() {
    const HAS_MTRRS: u32 = 1 << 12;
    const CAPABILITIES: u32 = 0xfe;
    const DEFAULT_TYPE: u32 = 0x2ff;
    const FIRST_MASK: u32 = 0x201;
    const WRITE_BACK: u8 = 6;

    if std::arch::x86_64::__cpuid(1).edx & HAS_MTRRS == 0 {
        return;
    }
    // SAFETY: the processor has these registers, and as many ranges as it reports. RAM is write-back before and
    // after, and nothing in the ranges has been cached yet, so there is nothing to flush.
    unsafe {
        let [ranges, default] = [CAPABILITIES, DEFAULT_TYPE].map(|msr| Msr::new(msr).read().to_le_bytes()[0]);
        if default == WRITE_BACK {
            (0..u32::from(ranges)).for_each(|range| Msr::new(FIRST_MASK + 2 * range).write(0));
        }
    }
}
