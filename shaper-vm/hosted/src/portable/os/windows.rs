//! Waiting and threads on Windows 10, version 1803, and later.

#![allow(unsafe_code)]

use std::io;
use std::os::windows::io::{AsRawHandle, HandleOrNull, OwnedHandle};
use std::ptr::null;
use std::time::Duration;

use pacer_abi::{MILLIS, Nanos};
use windows_sys::Win32::Foundation::{FALSE, WAIT_FAILED};
use windows_sys::Win32::System::Threading::{
    CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, CreateEventW, CreateWaitableTimerExW, GetCurrentThread,
    GetCurrentThreadId, INFINITE, SetEvent, SetThreadPriority, SetWaitableTimer,
    THREAD_PRIORITY_TIME_CRITICAL, TIMER_ALL_ACCESS, WaitForMultipleObjects,
};

/// Two ticks of a high-resolution timer.
pub(crate) const MAX_TIMER_LEAD: Nanos = MILLIS;

/// A wait's own timeout ends on a tick of 15.6 ms, so the event has a high-resolution timer beside it. Each resets itself
/// when it ends a wait.
pub(crate) struct Event {
    event: OwnedHandle,
    timer: OwnedHandle,
}

impl Event {
    pub(crate) fn new() -> io::Result<Self> {
        let own =
            |handle: HandleOrNull| OwnedHandle::try_from(handle).map_err(|_| io::Error::last_os_error());
        // SAFETY: the attributes and the name may be null. The result is null, or a new handle that nothing else owns.
        let event =
            own(unsafe { HandleOrNull::from_raw_handle(CreateEventW(null(), FALSE, FALSE, null())) })?;
        // SAFETY: as above.
        let timer = own(unsafe {
            let flags = CREATE_WAITABLE_TIMER_HIGH_RESOLUTION;
            HandleOrNull::from_raw_handle(CreateWaitableTimerExW(null(), null(), flags, TIMER_ALL_ACCESS))
        })?;
        Ok(Self { event, timer })
    }

    pub(crate) fn set(&self) {
        // SAFETY: the handle is an open event, which is all that the call needs to succeed.
        unsafe { SetEvent(self.event.as_raw_handle()) };
    }

    /// Sleeps for as long as `time_left` says, and asks it again whenever the event is set.
    pub(crate) fn wait(&self, time_left: impl Fn() -> Option<Duration>) {
        let handles = [self.event.as_raw_handle(), self.timer.as_raw_handle()];
        while let Some(time) = time_left() {
            // In units of 100 ns. A negative time counts from now.
            let due = -i64::try_from(time.as_nanos().div_ceil(100)).unwrap_or(i64::MAX);
            // SAFETY: both handles are open, and `due` and `handles` outlive the calls. The timer has no callback.
            let has_waited = unsafe {
                SetWaitableTimer(handles[1], &due, 0, None, null(), FALSE) != FALSE
                    && WaitForMultipleObjects(2, handles.as_ptr(), FALSE, INFINITE) != WAIT_FAILED
            };
            assert!(has_waited, "cannot wait on a timer: {}", io::Error::last_os_error());
        }
    }
}

/// The highest priority that needs no privilege.
pub(crate) fn set_realtime() -> io::Result<()> {
    // SAFETY: the handle stands for the calling thread, and needs no closing.
    match unsafe { SetThreadPriority(GetCurrentThread(), THREAD_PRIORITY_TIME_CRITICAL) } {
        FALSE => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

pub(crate) fn thread_id() -> i32 {
    // SAFETY: the call has no conditions.
    unsafe { GetCurrentThreadId() }.cast_signed()
}
