//! Starts the unikernel: `qemu-system-x86_64 -kernel pacer-loader -initrd pacer-shaper`.

#![no_std]
#![no_main]

mod machine;
mod tree;

use core::arch::x86_64::{__cpuid, __cpuid_count};
use core::num::{NonZeroU16, NonZeroU64};

use hermit_entry::boot_info::{BootInfo, HardwareInfo, PlatformInfo};

use crate::machine::{COM1, Machine};
use crate::tree::Tree;

/// With less, Hermit or a driver would run out of memory and not say why.
const LEAST_RAM: u64 = 31 << 20;

/// Hermit is built to use these instructions.
const FSGSBASE: u32 = 1;

fn main(machine: Machine) -> ! {
    assert!(
        __cpuid(0).eax >= 7 && __cpuid_count(7, 0).ebx & FSGSBASE != 0,
        "the processor is too old: the shaper needs FSGSBASE, and RDSEED or RDRAND for real entropy. Give the \
         VM a CPU model such as `host` or `max`"
    );
    let ram_end = machine.ram().map(|range| range.end).max().unwrap_or(0);
    assert!(ram_end >= LEAST_RAM, "too little memory: give the VM 64 MiB");

    let mut tree = Tree::new();
    tree.node(c"", |tree| {
        tree.property(c"compatible", b"hermit,pvh\0");
        tree.property(c"#address-cells", &2_u32.to_be_bytes());
        tree.property(c"#size-cells", &2_u32.to_be_bytes());
        for range in machine.ram() {
            tree.range(c"memory", range.start, range.end - range.start);
        }
        tree.range(c"hermit,rsdp", machine.rsdp, 1);
        tree.node(c"chosen", |tree| tree.property(c"bootargs", machine.command_line.to_bytes_with_nul()));
    });
    let hardware_info = HardwareInfo {
        phys_addr_range: 0..ram_end,
        serial_port_base: NonZeroU16::new(COM1),
        device_tree: NonZeroU64::new(tree.finish().as_ptr().expose_provenance() as u64),
    };
    machine.boot(|load_info| BootInfo { hardware_info, load_info, platform_info: PlatformInfo::Fdt }.into())
}
