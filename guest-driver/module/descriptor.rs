// SPDX-License-Identifier: MIT OR Apache-2.0

//! An open file of the device: its role, and how it reads, writes, polls and closes.

use kernel::{
    fs::File,
    iov::{IovIterDest, IovIterSource},
    new_mutex,
    prelude::*,
    sync::{poll::PollTable, Arc, Mutex, SetOnce},
};
use pacer_core::{DialId, FlowId, Readiness};

use crate::{
    abstractions::{file::events::*, miscdevice::StreamFile, task},
    device::{now, Device},
    errno::errno,
};

/// The size of the bounce buffer between user memory and the core.
const BOUNCE_BYTES: usize = 32 << 10;

const READABLE: u32 = POLLIN | POLLRDNORM;
const WRITABLE: u32 = POLLOUT | POLLWRNORM;

/// What a descriptor is used for. A new one has no role, and can still configure and inspect.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Listener,
    Tunnel(DialId),
    Flow(FlowId),
}

#[pin_data]
pub(crate) struct Descriptor {
    pub(crate) device: Arc<Device>,
    /// Set only under the device's mutex.
    pub(crate) role: SetOnce<Role>,
    /// Held from the moment that a reader has seen some bytes until it has consumed them.
    #[pin]
    reader: Mutex<()>,
}

impl Descriptor {
    pub(crate) fn role(&self) -> Option<Role> {
        self.role.as_ref().copied()
    }

    pub(crate) fn flow(&self) -> Result<FlowId> {
        match self.role() {
            Some(Role::Flow(flow)) => Ok(flow),
            _ => Err(ENOTCONN),
        }
    }
}

impl StreamFile for Descriptor {
    type Owner = crate::LocalModule;
    type Data = Arc<Device>;

    fn open(device: &Arc<Device>) -> Result<Pin<KBox<Self>>> {
        let device = device.clone();
        let descriptor = pin_init!(Self { device, role: SetOnce::new(), reader <- new_mutex!(()) });
        KBox::pin_init(descriptor, GFP_KERNEL)
    }

    /// Bytes leave the flow only once they are in user memory, so a fault loses none.
    fn read(&self, to: &mut IovIterDest<'_>, block: bool) -> Result<usize> {
        let flow = self.flow()?;
        let mut bounce = KVVec::from_elem(0, to.len().min(BOUNCE_BYTES), GFP_KERNEL)?;
        loop {
            let reader = self.reader.lock();
            let peeked = self
                .device
                .inspect(|state| state.guest.peek(flow, &mut bounce))?;
            match peeked.map_err(errno) {
                Err(error) if error == EAGAIN && block => drop(reader),
                Err(error) => return Err(error),
                Ok(0) => return Ok(0),
                Ok(len) => {
                    let copied = to.copy_to_iter(&bounce[..len]);
                    self.device
                        .inspect(|state| state.guest.consume(flow, copied))?;
                    return if copied == 0 { Err(EFAULT) } else { Ok(copied) };
                }
            }
            self.device.wait(Some(flow), true, |state| {
                state
                    .guest
                    .readiness(flow)
                    .readable
                    .then_some(())
                    .ok_or(EAGAIN)
            })?;
        }
    }

    /// Blocks, as a socket does, until all is written or something goes wrong.
    fn write(&self, from: &mut IovIterSource<'_>, block: bool) -> Result<usize> {
        let flow = self.flow()?;
        let mut bounce = KVVec::from_elem(0, from.len().min(BOUNCE_BYTES), GFP_KERNEL)?;
        let (mut pending, mut written) = (0..0, 0);
        let result = loop {
            if pending.is_empty() {
                if from.is_empty() {
                    break Ok(0);
                }
                pending = 0..from.copy_from_iter(&mut bounce);
                if pending.is_empty() {
                    break Err(EFAULT);
                }
            }
            let bytes = &bounce[pending.clone()];
            match self.device.wait(Some(flow), block, |state| {
                state.guest.write(flow, bytes, now()).map_err(errno)
            }) {
                Ok(len) => (pending.start, written) = (pending.start + len, written + len),
                Err(error) => break Err(error),
            }
        };
        if written > 0 {
            Ok(written)
        } else {
            result
        }
    }

    fn poll(&self, file: &File, table: &PollTable<'_>) -> u32 {
        table.register_wait(file, self.device.queue(self.flow().ok()));
        let mask = self.device.inspect(|state| {
            let notices = bits(!state.notices.is_empty(), POLLPRI);
            match self.role() {
                None => notices | bits(state.guest.is_configured(), WRITABLE),
                Some(Role::Listener) => notices | bits(state.guest.can_accept(), READABLE),
                Some(Role::Tunnel(dial)) => {
                    notices
                        | bits(state.guest.tunnel(dial).is_some(), WRITABLE)
                        | bits(state.guest.dial_error(dial).is_some(), POLLERR)
                }
                Some(Role::Flow(flow)) => flow_mask(state.guest.readiness(flow)),
            }
        });
        mask.unwrap_or(READABLE | WRITABLE | POLLPRI | POLLERR | POLLHUP)
    }

    fn ioctl(&self, file: &File, command: u32, argument: usize) -> Result<isize> {
        self.dispatch(file, command, argument)
    }

    /// If a signal is ending the process, its stream is cut short, and the peer must not take that
    /// for the end.
    fn release(&self) {
        let Some(role) = self.role() else { return };
        let killed = task::is_killed(current!());
        // An unbound device has nothing left to release.
        let _ = self.device.call(|state| {
            match role {
                Role::Listener => state.listening = false,
                Role::Tunnel(dial) => state.guest.retire(dial),
                Role::Flow(flow) => {
                    if killed && !state.guest.is_shut_down(flow) {
                        state.guest.abort(flow);
                    }
                    state.guest.close(flow);
                }
            }
            Ok(())
        });
    }
}

fn bits(set: bool, bits: u32) -> u32 {
    if set {
        bits
    } else {
        0
    }
}

fn flow_mask(readiness: Readiness) -> u32 {
    bits(readiness.readable, READABLE)
        | bits(readiness.writable, WRITABLE)
        | bits(readiness.delivered, POLLPRI)
        | bits(readiness.ended, POLLRDHUP)
        | bits(readiness.failed, POLLERR | POLLHUP)
}

#[kunit_tests(pacer_descriptor)]
mod tests {
    use pacer_core::{Error as Failure, Reason};

    use super::*;

    #[test]
    fn a_flow_polls_like_a_socket() {
        let idle = Readiness::default();
        assert_eq!(flow_mask(idle), 0);
        let ended = Readiness {
            readable: true,
            ended: true,
            ..idle
        };
        assert_eq!(flow_mask(ended), READABLE | POLLRDHUP);
        let failed = flow_mask(Readiness {
            failed: true,
            ..ended
        });
        assert_eq!(failed, READABLE | POLLRDHUP | POLLERR | POLLHUP);
    }

    #[test]
    fn a_flow_fails_like_a_socket() {
        assert_eq!(errno(Failure::WouldBlock), EAGAIN);
        assert_eq!(errno(Failure::Reset(Reason::Overrun)), ECONNRESET);
        assert_eq!(errno(Failure::Reset(Reason::Unanswered)), ETIMEDOUT);
        assert_eq!(errno(Failure::Closed), EPIPE);
    }
}
