// SPDX-License-Identifier: MIT OR Apache-2.0

//! A kernel thread that polls until it is dropped.
//!
//! Delayed work would not do: it counts in jiffies, and cannot be cancelled from Rust.

use core::ptr::NonNull;

use kernel::{
    bindings,
    error::from_err_ptr,
    prelude::*,
    sync::Arc,
    time::Delta, //
};

/// What a [`PollThread`] runs.
pub(crate) trait Poll: Send + Sync + 'static {
    /// Does what is due, and returns how long to sleep. Dropping the thread waits for that sleep.
    fn poll(&self) -> Delta;
}

/// A thread at the lowest real-time priority, which no ordinary task can delay.
///
/// # Invariants
///
/// `task` runs [`PollThread::run`] on `_data` until it is stopped, which only `drop` does.
pub(crate) struct PollThread<T: Poll> {
    task: NonNull<bindings::task_struct>,
    _data: Arc<T>,
}

// SAFETY: `kthread_stop` may be called from any task, and `T` is `Send` and `Sync`.
unsafe impl<T: Poll> Send for PollThread<T> {}

impl<T: Poll> PollThread<T> {
    pub(crate) fn spawn(name: &CStr, data: Arc<T>) -> Result<Self> {
        // SAFETY: The data outlives the thread, because `drop` stops the thread before it lets go
        // of the data. The format takes one string, which is copied.
        let task = from_err_ptr(unsafe {
            bindings::kthread_create_on_node(
                Some(Self::run),
                Arc::as_ptr(&data).cast_mut().cast(),
                bindings::NUMA_NO_NODE,
                c"%s".as_char_ptr(),
                name.as_char_ptr(),
            )
        })?;
        let task = NonNull::new(task).ok_or(ENOMEM)?;
        // SAFETY: `task` is the thread just made, which has not started.
        unsafe { bindings::sched_set_fifo_low(task.as_ptr()) };
        // SAFETY: As above.
        unsafe { bindings::wake_up_process(task.as_ptr()) };
        // INVARIANT: `run` returns only once it is told to stop.
        Ok(Self { task, _data: data })
    }

    /// # Safety
    ///
    /// The caller is a kernel thread, and `data` points at a `T` that outlives it.
    unsafe extern "C" fn run(data: *mut c_void) -> c_int {
        // SAFETY: By this function's contract.
        let data = unsafe { &*data.cast::<T>() };
        // SAFETY: By this function's contract, we are a kernel thread.
        while !unsafe { bindings::kthread_should_stop() } {
            let micros = usize::try_from(data.poll().as_micros_ceil()).unwrap_or(0);
            let latest = micros.saturating_add(micros / 8);
            // SAFETY: We may sleep here. An idle sleep does not count toward the load.
            unsafe { bindings::usleep_range_state(micros, latest, bindings::TASK_IDLE) };
        }
        0
    }
}

impl<T: Poll> Drop for PollThread<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariant the thread has not exited, so its task is still there.
        unsafe { bindings::kthread_stop(self.task.as_ptr()) };
    }
}
