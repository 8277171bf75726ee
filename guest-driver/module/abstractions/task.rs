// SPDX-License-Identifier: MIT OR Apache-2.0

//! The current task's capabilities, and how its process is ending.

use kernel::{
    bindings,
    prelude::*,
    sync::atomic::{atomic_load, Relaxed},
    task::CurrentTask,
};

/// A capability of `capabilities(7)`.
///
/// # Invariants
///
/// It holds one of the `CAP_` constants.
#[derive(Clone, Copy)]
pub(crate) struct Capability(c_int);

impl Capability {
    /// `CAP_NET_ADMIN`.
    pub(crate) const NET_ADMIN: Self = Self(bindings::CAP_NET_ADMIN as c_int);
}

/// Whether the task has a capability in the initial user namespace.
pub(crate) fn capable(_: &CurrentTask, capability: Capability) -> bool {
    // SAFETY: The first argument shows that we are in task context, and by its invariant the
    // capability is valid.
    unsafe { bindings::capable(capability.0) }
}

/// Whether a signal is ending the task's process, as `WIFSIGNALED` will tell its parent.
///
/// `PF_SIGNALED` does not say that: `exit_group` and `execve` end the caller's sibling threads
/// with `SIGKILL`, and so set it on them.
pub(crate) fn is_killed(task: &CurrentTask) -> bool {
    /// The bits of an exit code that hold the signal.
    const SIGNAL: c_int = 0x7f;

    // SAFETY: A task's `signal` never changes, and lives as long as the task.
    let signal = unsafe { (*task.as_ptr()).signal };
    // SAFETY: Both fields are aligned and live. Other threads write them under `siglock`, which
    // a task takes as it starts to exit, so one that is exiting sees their final values.
    let (flags, code) = unsafe {
        (
            atomic_load(&raw mut (*signal).flags, Relaxed),
            atomic_load(&raw mut (*signal).group_exit_code, Relaxed),
        )
    };
    // Without the flag, the code is that of a job-control stop.
    flags & bindings::SIGNAL_GROUP_EXIT != 0 && code & SIGNAL != 0
}
