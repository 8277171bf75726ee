//! A shaper's virtual clock, and the stalls that a test injects into it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use pacer_abi::Nanos;
use pacer_timing::{Clock, Noise};

/// A part of the epoch loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Waking from any pause.
    Wake,
    /// Reading the network.
    Receive,
    /// Planning, filling, sealing and staging a batch.
    Prepare,
    /// The barrier's last spin.
    Spin,
    /// Between the end of that spin and the wire.
    Send,
    /// Waking a guest.
    WakeGuest,
}

impl Step {
    /// Every one.
    pub const ALL: [Self; 6] =
        [Self::Wake, Self::Receive, Self::Prepare, Self::Spin, Self::Send, Self::WakeGuest];
}

/// The shaper loses its processor once.
#[derive(Clone, Copy, Debug)]
pub struct Stall {
    /// In which step.
    pub step: Step,
    /// The first time that it runs from this time on.
    pub after: Nanos,
    /// For how long.
    pub length: Nanos,
}

/// The time as one shaper sees it. Work takes none, so it runs ahead of the world's only in the barrier or a stall.
#[derive(Clone, Debug, Default)]
pub(crate) struct VirtualClock(Rc<State>);

#[derive(Debug, Default)]
struct State {
    now: Cell<Nanos>,
    stalls: RefCell<Vec<Stall>>,
    in_last_spin: Cell<bool>,
}

impl VirtualClock {
    pub(crate) fn add_stall(&self, stall: Stall) {
        self.0.stalls.borrow_mut().push(stall);
    }

    /// Runs one job for each core. All start now, and the clock is left at the end of the slowest.
    pub(crate) fn in_parallel<T>(&self, items: impl Iterator<Item = T>, mut job: impl FnMut(T)) {
        let (start, mut end) = (self.now(), self.now());
        for item in items {
            job(item);
            end = end.max(self.0.now.replace(start));
        }
        self.0.now.set(end);
    }

    /// Lets the stalls that are due in `step` pass, and returns the time.
    pub(crate) fn enter(&self, step: Step) -> Nanos {
        let (now, mut stalls) = (self.now(), self.0.stalls.borrow_mut());
        let due = stalls.extract_if(.., |stall| stall.step == step && stall.after <= now);
        self.0.now.set(now + due.map(|stall| stall.length).sum::<Nanos>());
        self.now()
    }
}

impl Clock for VirtualClock {
    fn now(&self) -> Nanos {
        self.0.now.get()
    }

    fn spin_until(&self, deadline: Nanos) -> Nanos {
        self.0.now.set(self.now().max(deadline));
        if self.0.in_last_spin.take() { self.enter(Step::Spin) } else { self.now() }
    }

    fn dither(&self, _: Noise) {
        self.0.in_last_spin.set(true);
    }
}
