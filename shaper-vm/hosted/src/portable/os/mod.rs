//! What each system does in its own way.
//!
//! | Item | Job |
//! | --- | --- |
//! | `Event` | One thread waits for it, on the system's finest timer, and any thread sets it without a lock |
//! | `MAX_TIMER_LEAD` | The longest that the epoch thread spins to make up for that timer |
//! | `set_realtime` | Has the calling thread run before ordinary ones |
//! | `thread_id` | The calling thread, as the system's tools name it |

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "macos")]
mod macos;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(target_os = "linux")]
pub(super) use linux::{set_realtime, thread_id};
#[cfg(target_os = "macos")]
pub(super) use macos::{set_realtime, thread_id};
#[cfg(unix)]
pub(super) use unix::{Event, MAX_TIMER_LEAD};
#[cfg(windows)]
pub(super) use windows::{Event, MAX_TIMER_LEAD, set_realtime, thread_id};
