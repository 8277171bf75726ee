//! Descriptors that tokio watches.

use std::io;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll, ready};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Has the runtime watch a descriptor.
#[allow(unsafe_code)]
pub(crate) fn register(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps one descriptor open until it is dropped, and this crate only ever
    // lends it out by shared reference, so it cannot be replaced.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// An eventfd, a timerfd or an epoll instance, watched for edges.
///
/// It is never read: every signal makes a new edge whatever the counter holds, so a wake-up costs
/// no system call of its own.
pub(crate) struct Signal(pub AsyncFd<OwnedFd>);

impl Signal {
    pub(crate) fn new(fd: OwnedFd) -> io::Result<Self> {
        register(fd, Interest::READABLE).map(Self)
    }

    /// Ready once for all the signals since it was last ready.
    pub(crate) fn poll(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.0.poll_read_ready(cx))?.clear_ready();
        Poll::Ready(Ok(()))
    }
}
