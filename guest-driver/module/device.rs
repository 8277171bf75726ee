// SPDX-License-Identifier: MIT OR Apache-2.0

//! One region and its guest core, shared by the polling thread and all descriptors.

use core::ops::Deref;

use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        poll::{PollCondVar, PollCondVarBox},
        Arc, Mutex,
    },
    time::{hrtimer::HrTimerExpires, Delta, Instant, Monotonic},
};
use pacer_abi::{Holder, Nanos, MICROS, MILLIS};
use pacer_core::{FlowId, Limits, Notice, Storage};

use crate::{
    abstractions::kthread::Poll,
    module_parameters as parameters,
    region::{Region, Word},
};

/// Flows share this many wait queues, so that none needs a queue of its own.
const QUEUES: usize = 64;
const DIALS: u32 = 64;
/// Notices that wait for a reader. The oldest is dropped first.
const NOTICES: usize = 64;
/// The time between polls while no key is installed and no tunnel is dialled.
const DORMANT_POLL: Nanos = 50 * MILLIS;
/// The least time that the thread sleeps, whatever the region or a parameter says.
const MIN_SLEEP: Nanos = 20 * MICROS;

pub(crate) type Guest = pacer_core::Guest<Region, Kvmalloc>;

/// The monotonic clock.
pub(crate) fn now() -> Nanos {
    HrTimerExpires::as_nanos(&Instant::<Monotonic>::now()).cast_unsigned()
}

/// The core's storage. It is only used under the device's mutex, so it may sleep.
pub(crate) struct Kvmalloc;

impl Storage for Kvmalloc {
    type Table<T> = KVVec<T>;

    fn table<T: Default>(&self, len: usize) -> Option<KVVec<T>> {
        let flags = GFP_KERNEL | kernel::alloc::flags::__GFP_NOWARN;
        let mut table = KVVec::with_capacity(len, flags).ok()?;
        for _ in 0..len {
            table.push_within_capacity(T::default()).ok()?;
        }
        Some(table)
    }
}

/// Keeps the guest, which is large, out of its caller's stack frame.
#[inline(never)]
fn new_guest<M: Deref<Target = [Word]>>(
    region: M,
    limits: Limits,
) -> Result<KBox<pacer_core::Guest<M, Kvmalloc>>> {
    let place = KBox::new_uninit(GFP_KERNEL)?;
    match pacer_core::Guest::new(region, Kvmalloc, limits) {
        Some(guest) => Ok(KBox::write(place, guest)),
        None => Err(ENOMEM),
    }
}

/// What exists while the device is bound.
pub(crate) struct State {
    pub(crate) guest: KBox<Guest>,
    pub(crate) notices: KVVec<(Notice, Option<Holder>)>,
    /// Whether a descriptor is listening. If none is, new flows are reset.
    pub(crate) listening: bool,
    /// How often the thread has polled.
    pub(crate) polls: u64,
    pub(crate) write_back: bool,
    configured: bool,
    /// The count of broken invariants at the last warning.
    warned_at: u64,
}

#[pin_data]
pub(crate) struct Device {
    /// `None` once the device is unbound.
    #[pin]
    state: Mutex<Option<State>>,
    /// One queue for each group of flows, and a last one for all else.
    queues: KVec<PollCondVarBox>,
}

impl Device {
    pub(crate) fn new(region: Region) -> Result<Arc<Self>> {
        let limits = Limits {
            flows: parameters::max_flows.value(),
            dials: DIALS,
            window: parameters::window_kb.value().saturating_mul(1 << 10),
            memory: u64::from(parameters::memory_mb.value()) << 20,
        };
        let state = State {
            write_back: region.is_write_back(),
            guest: new_guest(region, limits)?,
            notices: KVVec::with_capacity(NOTICES, GFP_KERNEL)?,
            listening: false,
            polls: 0,
            configured: false,
            warned_at: 0,
        };

        let mut queues = KVec::with_capacity(QUEUES + 1, GFP_KERNEL)?;
        for _ in 0..=QUEUES {
            let queue = PollCondVarBox::new(c"pacer_queue", kernel::static_lock_class!())?;
            queues.push(queue, GFP_KERNEL)?;
        }
        Arc::pin_init(
            pin_init!(Self { state <- new_mutex!(Some(state)), queues }),
            GFP_KERNEL,
        )
    }

    /// The queue that is woken when a flow changes or, for `None`, when anything else does.
    pub(crate) fn queue(&self, flow: Option<FlowId>) -> &PollCondVar {
        &self.queues[flow.map_or(QUEUES, |flow| flow.index() % QUEUES)]
    }

    /// Accesses the state without polling the core afterwards.
    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&mut State) -> T) -> Result<T> {
        Ok(look(Option::as_mut(&mut self.state.lock()).ok_or(ENODEV)?))
    }

    /// Changes the state, and polls the core at once.
    pub(crate) fn call<T>(&self, mut act: impl FnMut(&mut State) -> Result<T>) -> Result<T> {
        self.wait(None, false, &mut act)
    }

    /// Like [`call`](Self::call), but if `block` is set it sleeps and tries again on `EAGAIN`.
    pub(crate) fn wait<T>(
        &self,
        flow: Option<FlowId>,
        block: bool,
        mut act: impl FnMut(&mut State) -> Result<T>,
    ) -> Result<T> {
        let mut guard = self.state.lock();
        loop {
            let state = Option::as_mut(&mut guard).ok_or(ENODEV)?;
            match act(state) {
                Err(error) if error == EAGAIN && block => {}
                Err(error) if error == EAGAIN => return Err(EAGAIN),
                result => {
                    self.run(state);
                    return result;
                }
            }
            if self.queue(flow).wait_interruptible_freezable(&mut guard) {
                return Err(ERESTARTSYS);
            }
        }
    }

    /// Frees the core and unmaps the region. Every call on a descriptor then fails with `ENODEV`.
    pub(crate) fn unbind(&self) {
        *self.state.lock() = None;
        self.queues.iter().for_each(|queue| queue.notify_all());
    }

    /// Polls the core and wakes the waiters whose state has changed. Returns when it is next due.
    fn run(&self, state: &mut State) -> Nanos {
        let guest = &mut state.guest;
        let due = guest.poll(now());
        // Only when the count has doubled, so that a bug in every poll cannot flood the log.
        let broken = guest.broken_invariants();
        if broken > state.warned_at.saturating_mul(2) {
            state.warned_at = broken;
            pr_warn!("bug in the guest core: {broken} broken invariants; please report it\n");
        }
        while let Some(flow) = (!state.listening).then(|| guest.accept()).flatten() {
            guest.abort(flow);
            guest.close(flow);
        }
        while let Some(flow) = guest.poll_ready() {
            self.queue(Some(flow)).notify_all();
        }

        let configured = guest.is_configured();
        let mut wake = guest.can_accept() || configured != state.configured;
        state.configured = configured;
        while let Some(notice) = guest.poll_full_notice() {
            if state.notices.len() == NOTICES {
                let _ = state.notices.remove(0);
            }
            let _ = state.notices.push_within_capacity(notice);
            wake = true;
        }
        if wake {
            self.queue(None).notify_all();
        }
        due
    }
}

impl Poll for Device {
    /// ivshmem has no interrupt here, by design: the shaper must not be able to tell, or care,
    /// whether its guest is awake.
    fn poll(&self) -> Delta {
        let sleep = self.inspect(|state| {
            state.polls += 1;
            let due = self.run(state).saturating_sub(now());
            due.min(match (state.guest.is_dormant(), state.guest.is_idle()) {
                (true, _) => DORMANT_POLL,
                (_, true) => Nanos::from(parameters::idle_poll_us.value()) * MICROS,
                _ => Nanos::from(parameters::poll_us.value()) * MICROS,
            })
        });
        Delta::from_nanos(sleep.unwrap_or(DORMANT_POLL).max(MIN_SLEEP).cast_signed())
    }
}

#[kunit_tests(pacer_device)]
mod tests {
    use pacer_abi::{Command, Geometry, Key, ShaperEnd};

    use super::*;

    #[test]
    fn the_clock_counts_nanoseconds() {
        let before = now();
        kernel::time::delay::fsleep(Delta::from_millis(1));
        assert!(now() - before >= MILLIS);
    }

    #[test]
    fn tables_are_filled_and_absurd_ones_refused() {
        assert!(Kvmalloc
            .table::<u8>(1 << 20)
            .is_some_and(|t| t.iter().all(|&byte| byte == 0)));
        assert!(Kvmalloc
            .table::<u8>(0)
            .is_some_and(|table| table.is_empty()));
        assert!(Kvmalloc.table::<u64>(usize::MAX / 4).is_none());
    }

    #[test]
    fn the_core_attaches_and_installs_a_key_from_kernel_memory() -> Result {
        let geometry = Geometry::fitting(1 << 17, 1184).ok_or(EINVAL)?;
        let region = Kvmalloc.table::<Word>(1 << 17).ok_or(ENOMEM)?;
        let mut shaper = ShaperEnd::format(&*region, geometry, 1).map_err(|_| EINVAL)?;
        let mut guest = new_guest(&*region, Limits::default())?;
        assert!(guest.configure(&[], &[Key([7; 32])]).is_ok());
        guest.poll(now());
        assert!(shaper.poll_attach());
        guest.poll(now());
        assert!(shaper.poll_command() == Some(Command::Key(Key([7; 32]))));
        assert!(shaper.poll_command() == Some(Command::Commit));
        assert!(guest.is_configured());
        assert_eq!(guest.broken_invariants(), 0);
        Ok(())
    }
}
