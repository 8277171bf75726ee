//! The calling thread's core scheduling and speculation controls. None needs a privilege.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_ulong};
use std::io;

use crate::linux::check;

// From `linux/prctl.h`. The `libc` crate has these for few targets, or none.
const PR_SET_SPECULATION_CTRL: c_int = 53;
const PR_SPEC_INDIRECT_BRANCH: c_ulong = 1;
const PR_SPEC_L1D_FLUSH: c_ulong = 2;
const PR_SPEC_ENABLE: c_ulong = 1 << 1;
const PR_SPEC_DISABLE: c_ulong = 1 << 2;

/// Gives the thread a new cookie. Only tasks with the same cookie run on a core's siblings at once.
pub(super) fn create_core_cookie() -> io::Result<()> {
    // The zeros that follow mean this task, and this thread alone.
    prctl(libc::PR_SCHED_CORE, libc::PR_SCHED_CORE_CREATE as c_ulong, 0)
}

/// Asks for IBPB on switches between this thread and other processes, and for STIBP while it runs. Where IBPB is
/// conditional, a kernel with the fix for CVE-2023-0045 also issues one during each call.
pub(super) fn restrict_indirect_branches() -> io::Result<()> {
    prctl(PR_SET_SPECULATION_CTRL, PR_SPEC_INDIRECT_BRANCH, PR_SPEC_DISABLE)
}

/// Unlike the other controls, "enable" here names the mitigation and not the speculation.
pub(super) fn set_l1d_flush(on: bool) -> io::Result<()> {
    prctl(PR_SET_SPECULATION_CTRL, PR_SPEC_L1D_FLUSH, if on { PR_SPEC_ENABLE } else { PR_SPEC_DISABLE })
}

fn prctl(option: c_int, first: c_ulong, second: c_ulong) -> io::Result<()> {
    const ZERO: c_ulong = 0;
    // SAFETY: none of this module's requests takes a pointer.
    check(unsafe { libc::prctl(option, first, second, ZERO, ZERO) }).map(drop)
}
