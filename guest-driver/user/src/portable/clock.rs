//! The clock and the timer of a guest on Windows and macOS.

use std::io;
use std::task::{Context, Poll};

use pacer_abi::Nanos;
use pacer_hosted::portable::Alarm;
pub(crate) use pacer_hosted::portable::now;

/// Expires no later than the earliest deadline that it was given.
pub(crate) struct Timer(Alarm);

impl Timer {
    pub(crate) fn new() -> io::Result<Self> {
        Alarm::new().map(Self)
    }

    pub(crate) fn expire_by(&mut self, deadline: Nanos) -> io::Result<()> {
        self.0.ring_by(deadline);
        Ok(())
    }

    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.poll(cx).map(Ok)
    }
}
