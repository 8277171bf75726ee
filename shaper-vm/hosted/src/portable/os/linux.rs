//! Threads on Linux.

use std::io;

pub(crate) fn set_realtime() -> io::Result<()> {
    crate::linux::tuning::set_realtime(true)
}

pub(crate) fn thread_id() -> i32 {
    rustix::thread::gettid().as_raw_pid()
}
