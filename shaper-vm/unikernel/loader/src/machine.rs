//! The hypervisor's side: Xen's PVH boot protocol, which QEMU also speaks.

#![allow(unsafe_code, reason = "the hypervisor passes raw addresses, and Hermit is entered by a jump")]

use core::arch::{asm, global_asm};
use core::ffi::{CStr, c_char};
use core::fmt::{self, Write};
use core::mem::MaybeUninit;
use core::ops::Range;
use core::panic::PanicInfo;
use core::slice;

use hermit_entry::boot_info::RawBootInfo;
use hermit_entry::elf::KernelObject;

global_asm!(include_str!("entry.s"), start = sym start, options(att_syntax));

unsafe extern "C" {
    fn enter(boot_info: &RawBootInfo, entry_point: u64) -> !;
}

pub(crate) const COM1: u16 = 0x3f8;
const DEBUG_EXIT: u16 = 0xf4;
const PVH_MAGIC: u32 = 0x336e_c578;
const RAM: u32 = 1;

/// Where the unikernel goes: just above the loader.
const BASE: usize = 2 << 20;

/// `hvm_start_info`, version 1.
#[repr(C)]
struct StartInfo {
    magic: u32,
    version: u32,
    flags: u32,
    module_count: u32,
    modules: *const Module,
    command_line: *const c_char,
    rsdp: u64,
    areas: *const Area,
    area_count: u32,
}

/// The start of `hvm_modlist_entry`.
#[repr(C)]
struct Module {
    start: *const u8,
    len: usize,
}

/// `hvm_memmap_table_entry`.
#[repr(C)]
struct Area {
    start: u64,
    len: u64,
    kind: u32,
    reserved: u32,
}

/// What the hypervisor has provided.
pub(crate) struct Machine {
    pub(crate) command_line: &'static CStr,
    /// The address of ACPI's root pointer.
    pub(crate) rsdp: u64,
    areas: &'static [Area],
    image: &'static [u8],
}

extern "C" fn start(info: &'static StartInfo) -> ! {
    assert!(info.magic == PVH_MAGIC && info.version >= 1, "the hypervisor does not speak PVH version 1");
    assert!(info.module_count > 0, "there is no unikernel: give QEMU `-initrd pacer-shaper`");
    assert!(info.rsdp != 0, "the machine has no ACPI tables: give QEMU `-machine q35`");
    // SAFETY: the protocol defines these pointers and counts, and all of the first 4 GiB is mapped.
    let machine = unsafe {
        Machine {
            command_line: if info.command_line.is_null() { c"" } else { CStr::from_ptr(info.command_line) },
            rsdp: info.rsdp,
            areas: slice::from_raw_parts(info.areas, info.area_count as usize),
            image: slice::from_raw_parts((*info.modules).start, (*info.modules).len),
        }
    };
    crate::main(machine)
}

impl Machine {
    pub(crate) fn ram(&self) -> impl Iterator<Item = Range<u64>> {
        self.areas.iter().filter(|area| area.kind == RAM).map(|area| area.start..area.start + area.len)
    }

    /// Loads the unikernel and enters it. `describe` completes its boot information.
    pub(crate) fn boot(self, describe: impl FnOnce(hermit_entry::boot_info::LoadInfo) -> RawBootInfo) -> ! {
        let object = KernelObject::parse(self.image).expect("the initrd must be `pacer-shaper`");
        assert!(
            BASE + object.mem_size() <= self.image.as_ptr().addr(),
            "too little memory: give the VM 64 MiB"
        );
        // SAFETY: this is RAM between the loader and the image, which QEMU puts at the top of low memory.
        let memory = unsafe { slice::from_raw_parts_mut(BASE as *mut MaybeUninit<u8>, object.mem_size()) };
        let loaded = object.load_kernel(memory, BASE as u64);
        // SAFETY: the entry point is that of the program just loaded. It runs on a stack of its own, so this
        // one and the boot information on it stay as they are.
        unsafe { enter(&describe(loaded.load_info), loaded.entry_point) }
    }
}

fn write_port(port: u16, byte: u8) {
    // SAFETY: the two ports in use, the serial line and QEMU's exit device, touch no memory.
    unsafe { asm!("out dx, al", in("dx") port, in("al") byte, options(nomem, nostack)) }
}

struct Log;

impl Write for Log {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| write_port(COM1, byte));
        Ok(())
    }
}

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    let _ = writeln!(Log, "error: {}", info.message());
    write_port(DEBUG_EXIT, 0);
    loop {
        // SAFETY: halting touches no memory.
        unsafe { asm!("hlt", options(nomem, nostack)) }
    }
}
