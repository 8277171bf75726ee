//! Wake-ups that neither side can turn into a blocking call for the other.
//!
//! A descriptor passed to a guest shares its flags with the shaper's copy. A guest that held the
//! eventfd written by the shaper could clear `O_NONBLOCK`, fill the counter and so stop every
//! tenant. So the writer keeps the eventfd, and the reader only watches it for edges through epoll.
//! Nobody reads the counter, which would take centuries to fill.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};

/// The writing end of a wake-up.
pub(crate) struct Notifier(OwnedFd);

impl Notifier {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub(crate) fn notify(&self) {
        // It fails only when the counter is full.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    /// A descriptor that becomes readable at each [`Self::notify`], and gives no hold on the eventfd.
    pub(crate) fn watcher(&self) -> io::Result<OwnedFd> {
        let watcher = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&watcher, &self.0, EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?;
        Ok(watcher)
    }
}

impl AsFd for Notifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::mem::MaybeUninit;

    use rustix::event::Timespec;
    use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

    use super::*;

    fn edges(epoll: &OwnedFd) -> usize {
        epoll::wait(epoll, &mut [MaybeUninit::uninit(); 4], Some(&Timespec::default())).unwrap().0.len()
    }

    #[test]
    fn each_notification_is_an_edge_in_the_guests_own_event_loop() {
        let notifier = Notifier::new().unwrap();
        let watcher = notifier.watcher().unwrap();
        let event_loop = epoll::create(CreateFlags::CLOEXEC).unwrap();
        epoll::add(&event_loop, &watcher, EventData::new_u64(0), EventFlags::IN | EventFlags::ET).unwrap();
        for _ in 0..3 {
            assert_eq!(edges(&event_loop), 0);
            notifier.notify();
            assert_eq!(edges(&event_loop), 1);
        }
    }

    #[test]
    fn a_guest_cannot_make_the_notifier_block() {
        let notifier = Notifier::new().unwrap();
        let watcher = notifier.watcher().unwrap();
        fcntl_setfl(&watcher, OFlags::empty()).unwrap();
        assert!(rustix::io::write(&watcher, &(u64::MAX - 1).to_ne_bytes()).is_err());
        assert!(fcntl_getfl(&notifier).unwrap().contains(OFlags::NONBLOCK));
        notifier.notify();
        assert_eq!(edges(&watcher), 1);
    }
}
