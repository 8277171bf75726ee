//! Stops QEMU's guest at each multiple of an interval of its virtual time, until the gate lets it go on.
//!
//! Under `-icount`, a timer of the virtual clock fires between two exact instructions, and also while the guest is halted. QEMU's
//! plugin interface has no timers, so this calls functions that QEMU exports for its own modules.
//!
//! The only argument is `interval=NANOSECONDS`. Standard input is a socket: at each boundary the plugin writes the instructions
//! executed so far, in eight bytes, and waits for one. If the guest resets its machine, QEMU exits with status 3.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;
use std::ptr::null_mut;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

const QEMU_CLOCK_VIRTUAL: c_int = 1;
const SCALE_NS: c_int = 1;

/// Room for a `QEMUTimer`, which has had six words since QEMU 3.1.
type Timer = [u64; 32];

#[expect(improper_ctypes, reason = "QEMU only hands the pointer to the boundaries back")]
unsafe extern "C" {
    fn timer_init_full(
        timer: *mut Timer,
        lists: *mut c_void,
        clock: c_int,
        scale: c_int,
        attributes: c_int,
        callback: unsafe extern "C" fn(*mut Boundaries),
        argument: *mut Boundaries,
    );
    fn timer_mod_ns(timer: *mut Timer, expiry: i64);
    fn qemu_register_reset(callback: extern "C" fn(*mut c_void), argument: *mut c_void);
    safe fn icount_get_raw() -> i64;
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    safe fn _exit(status: c_int) -> !;
}

#[repr(C)]
struct Boundaries {
    timer: *mut Timer,
    interval: i64,
    next: i64,
    gate: *const UnixStream,
}

// SAFETY, of each `no_mangle`: QEMU looks these names up in its plugins.
#[unsafe(no_mangle)]
static qemu_plugin_version: AtomicI32 = AtomicI32::new(1);

// SAFETY: the loader calls each function in this section, before QEMU reads the version.
#[unsafe(link_section = ".init_array")]
#[used]
static CHOOSE_VERSION: extern "C" fn() = choose_version;

/// QEMU before 9.0 refuses version 2, and from then on version 1. Nothing that this plugin uses differs.
extern "C" fn choose_version() {
    // SAFETY: the name ends with a zero, and a null handle searches the whole process.
    let is_new = !unsafe { dlsym(null_mut(), c"qemu_plugin_scoreboard_new".as_ptr()) }.is_null();
    qemu_plugin_version.store(if is_new { 2 } else { 1 }, Relaxed);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn qemu_plugin_install(
    _id: u64,
    _info: *const c_void,
    count: c_int,
    arguments: *const *const c_char,
) -> c_int {
    // SAFETY: QEMU passes `count` strings.
    let argument = (count == 1).then(|| unsafe { CStr::from_ptr(*arguments) });
    let parse = |argument: &CStr| argument.to_str().ok()?.strip_prefix("interval=")?.parse().ok();
    let Some(interval @ 1..) = argument.and_then(parse) else { return 1 };
    // SAFETY: QEMU is given no device that uses its standard input, and the socket is never closed.
    let gate = Box::leak(Box::new(unsafe { UnixStream::from_raw_fd(0) }));
    let timer = Box::into_raw(Box::default());
    let boundaries = Box::into_raw(Box::new(Boundaries { timer, interval, next: interval, gate }));
    // SAFETY: both allocations last as long as the process, and QEMU has made its clocks before it loads plugins.
    unsafe {
        timer_init_full(timer, null_mut(), QEMU_CLOCK_VIRTUAL, SCALE_NS, 0, on_boundary, boundaries);
        timer_mod_ns(timer, interval);
    }
    // SAFETY: the callback does not use its argument.
    unsafe { qemu_register_reset(on_reset, null_mut()) };
    0
}

/// QEMU also resets the machine before its first instruction. With `-no-reboot` instead, a crash would look like a shutdown.
extern "C" fn on_reset(_: *mut c_void) {
    if icount_get_raw() > 0 {
        _exit(3);
    }
}

/// Runs on the thread of the guest's only processor, so the guest and its clock stand still meanwhile.
unsafe extern "C" fn on_boundary(boundaries: *mut Boundaries) {
    // SAFETY: these are the allocations of `qemu_plugin_install`, and only this thread uses them now.
    let (boundaries, mut gate) = unsafe { (&mut *boundaries, &*(*boundaries).gate) };
    if gate.write_all(&icount_get_raw().to_ne_bytes()).and_then(|()| gate.read_exact(&mut [0])).is_err() {
        // The gate has gone. QEMU's handlers at exit would wait for this thread.
        _exit(1);
    }
    boundaries.next += boundaries.interval;
    // SAFETY: the timer was initialised.
    unsafe { timer_mod_ns(boundaries.timer, boundaries.next) };
}
