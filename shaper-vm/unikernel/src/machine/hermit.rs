//! What the standard library does not offer of Hermit.

#![allow(unsafe_code, reason = "Hermit's calls are foreign functions")]

use std::time::Duration;
use std::{process, ptr, thread};

use pacer_abi::Nanos;
use x86_64::instructions::interrupts;
use x86_64::instructions::port::Port;

/// One above that of the main thread.
const URGENT: u8 = 3;
const STACK: usize = 512 << 10;
const DEBUG_EXIT: u16 = 0xf4;

unsafe extern "C" {
    safe fn sys_get_processor_frequency() -> u16;
    safe fn sys_wakeup_core(core: u32);
    fn sys_spawn2(
        entry: unsafe extern "C" fn(usize),
        arg: usize,
        priority: u8,
        stack: usize,
        core: isize,
    ) -> i32;
}

pub(crate) fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// The cycle counter's frequency: `-freq` on the command line, or else Hermit's estimate.
pub(crate) fn counter_hertz() -> u64 {
    u64::from(sys_get_processor_frequency()) * 1_000_000
}

/// Halts the core, or lets its other thread run. The core takes interrupts meanwhile, whatever its caller's
/// setting, which is restored.
pub(crate) fn sleep(time: Nanos) {
    // Hermit marks the thread as blocked and leaves it in two steps, and no timer may come between them.
    interrupts::without_interrupts(|| thread::sleep(Duration::from_nanos(time)));
}

/// Halts a core whose interrupts are off until one comes. One that came while they were off ends the halt at once.
pub(crate) fn halt() {
    interrupts::enable_and_hlt();
    interrupts::disable();
}

/// Sends another core an interrupt that does nothing else.
pub(crate) fn wake(core: usize) {
    sys_wakeup_core(core.try_into().expect("the core exists"));
}

/// Ends the VM with a failure. QEMU's exit device is tried first, since Hermit would bury the last log line.
pub(crate) fn exit() -> ! {
    // SAFETY: the port belongs to that device or to none.
    unsafe { Port::new(DEBUG_EXIT).write(0_u8) };
    process::exit(1)
}

/// Runs `work` on `core` with interrupts off, ahead of the main thread.
pub(crate) fn spawn_urgent<F: FnOnce() + Send + 'static>(core: usize, work: F) {
    unsafe extern "C" fn enter<F: FnOnce()>(work: usize) {
        interrupts::disable();
        // SAFETY: this is the box that was given up below, and each thread is entered once.
        (unsafe { Box::from_raw(ptr::with_exposed_provenance_mut::<F>(work)) })();
    }
    assert!(core < cores());
    let work = Box::into_raw(Box::new(work)).expose_provenance();
    // SAFETY: the core exists, and `enter` takes a box of this type, which may be sent to another thread.
    unsafe { sys_spawn2(enter::<F>, work, URGENT, STACK, core.cast_signed()) };
}
