//! What can wake the epoch thread: the network, an outward tenant's doorbell, and its own process.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use pacer_timing::{Clock, Nanos};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::clock::{Monotonic, timespec};
use super::net::Socket;
use super::notifier::Notifier;
use super::tenant::Resources;

/// The most sources served at once. The kernel rotates those that stay ready, so none starves.
const EVENTS: usize = 32;

/// The token of whatever is not a socket.
const NOTIFIER: u64 = u64::MAX;

/// An epoll set, so that the work follows the tenants with traffic and not all those attached.
pub(crate) struct Poller(OwnedFd);

impl Poller {
    pub(crate) fn new(wakeup: &Notifier) -> io::Result<Self> {
        let poller = Self(epoll::create(CreateFlags::CLOEXEC)?);
        poller.watch(wakeup)?;
        Ok(poller)
    }

    /// Watches a source that only has to end a wait.
    pub(crate) fn watch(&self, notifier: &impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.0, notifier, EventData::new_u64(NOTIFIER), EventFlags::IN | EventFlags::ET)?)
    }

    /// Watches a tenant, whose sockets will be reported as `first` and the numbers after it.
    pub(crate) fn add(&self, tenant: &Resources, first: usize) -> io::Result<()> {
        (first..)
            .zip(tenant.sockets_in_use())
            .try_for_each(|(token, socket)| self.add_socket(socket, token))?;
        tenant.doorbell.as_ref().map_or(Ok(()), |doorbell| self.watch(doorbell))
    }

    pub(crate) fn add_socket(&self, socket: &Socket, token: usize) -> io::Result<()> {
        Ok(epoll::add(&self.0, socket, EventData::new_u64(token as u64), EventFlags::IN)?)
    }

    /// The tokens of a tenant that is being watched now start at `first`.
    pub(crate) fn moved(&self, tenant: &Resources, first: usize) {
        for (token, socket) in (first..).zip(tenant.sockets_in_use()) {
            epoll::modify(&self.0, socket, EventData::new_u64(token as u64), EventFlags::IN)
                .expect("changing a token allocates nothing, and so cannot fail");
        }
    }

    /// This fails only for what a failed `add` left out.
    pub(crate) fn remove_socket(&self, socket: &Socket) {
        let _ = epoll::delete(&self.0, socket);
    }

    /// Closing is not enough, since the guest's copy of the doorbell would keep it in the set.
    pub(crate) fn remove(&self, tenant: &Resources) {
        tenant.sockets_in_use().iter().for_each(|socket| self.remove_socket(socket));
        if let Some(doorbell) = &tenant.doorbell {
            let _ = epoll::delete(&self.0, doorbell);
        }
    }

    /// Sleeps until `deadline`, or until a source is ready.
    pub(crate) fn wait(&self, deadline: Nanos) {
        // `ppoll`, because `epoll_wait` counts in milliseconds. A thread that is not real-time may
        // oversleep by a thousandth of its timeout, so a long sleep is taken in shrinking parts.
        while let left @ 1.. = deadline.saturating_sub(Monotonic.now()) {
            let part = if left > 5_000_000 { left - left / 128 } else { left };
            if poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&timespec(part))) != Ok(0) {
                return;
            }
        }
    }

    /// Calls `readable` with the token of each socket that has input, the number of sources that are ready, and
    /// whether the socket has errors queued. Says whether there were any, notifiers included.
    pub(crate) fn ready(&self, mut readable: impl FnMut(usize, usize, bool)) -> bool {
        let mut events = [MaybeUninit::uninit(); EVENTS];
        let Ok((events, _)) = epoll::wait(&self.0, &mut events, Some(&Timespec::default())) else {
            return false;
        };
        for event in events.iter().filter(|event| event.data.u64() != NOTIFIER) {
            let (token, flags) = (usize::try_from(event.data.u64()).unwrap_or(usize::MAX), event.flags);
            readable(token, events.len(), flags.contains(EventFlags::ERR));
        }
        !events.is_empty()
    }
}
