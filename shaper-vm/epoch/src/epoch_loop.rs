//! The loop itself, as a state machine that returns to its caller whenever it has to wait.

use pacer_engine::{Batch, Config, Engine};
use pacer_timing::{Clock, Nanos, ReleaseBarrier};

use crate::control::Control;
use crate::platform::Platform;
use crate::release::release;

/// Preparing starts this long before the margin: time to wake up and seal a full batch of the default size. A guest
/// must have its cells in place by then.
pub const HEAD_START: Nanos = 200_000;

/// Datagrams read at a time, unless two full batches are more.
const RECEIVE_LIMIT: usize = 256;

/// How the caller waits for the next step. The time may have passed already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "the next step must wait"]
pub enum Pause {
    /// Until this time, whatever arrives.
    Sleep(Nanos),
    /// Until this time, or until there may be input.
    Listen(Nanos),
}

#[derive(Clone, Copy, Debug)]
enum State {
    /// The next batch is the one that the engine has due, unless input calls for an earlier one.
    Listening,
    /// Input has called for a batch. No more is read until that has left, so no flood of packets or doorbells can wake
    /// the shaper more often than epochs do.
    Scheduled,
    /// A batch is done with, and its boundary comes before anything else.
    Released,
}

/// Runs an engine's epochs on a [`Platform`].
#[derive(Debug)]
pub struct EpochLoop {
    barrier: ReleaseBarrier,
    batch: Batch,
    /// The time after each boundary that is left for other threads on the same core.
    rest: Nanos,
    state: State,
    /// The boundary of the last batch.
    last: Nanos,
    /// The boundary of the next one.
    next: Nanos,
    control: Control,
}

impl EpochLoop {
    /// A loop for an engine with this configuration. If it shares its core, `rest` after each batch is left to others.
    pub fn new(config: &Config, barrier: ReleaseBarrier, rest: Nanos) -> Self {
        let control = Control { margin: barrier.margin(), ..Control::default() };
        let (batch, state) = (Batch::new(config), State::Listening);
        Self { barrier, batch, rest, state, last: 0, next: Nanos::MAX, control }
    }

    /// The counters.
    pub fn control(&self) -> &Control {
        &self.control
    }

    /// Either reads input, or prepares and releases one batch. Only the release waits.
    pub fn step<P: Platform>(&mut self, engine: &mut Engine<P::Region>, platform: &mut P) -> Pause {
        match self.state {
            State::Listening if platform.clock().now() < self.start() => self.read_input(engine, platform),
            State::Listening | State::Scheduled => self.transmit(engine, platform),
            State::Released => {
                while let Some(tenant) = engine.poll_wakeup() {
                    platform.wake_guest(tenant);
                }
                self.reap_departed(engine, platform);
                self.read_input(engine, platform)
            }
        }
    }

    /// How long before its boundary a batch's preparation starts.
    fn lead(&self) -> Nanos {
        self.barrier.margin() + HEAD_START
    }

    fn start(&self) -> Nanos {
        self.next.saturating_sub(self.lead())
    }

    /// Feeds the engine a bounded amount of input, and chooses the next batch's boundary.
    fn read_input<P: Platform>(&mut self, engine: &mut Engine<P::Region>, platform: &mut P) -> Pause {
        let limit = RECEIVE_LIMIT.max(2 * engine.config().batch_limit);
        let input_pending = platform.receive(engine, limit)
            | platform.control(engine, &mut self.control)
            | !self.control.departing.is_empty();

        let grid = self.barrier.grid();
        if input_pending {
            let reachable = platform.clock().now() + self.barrier.margin();
            self.next = self.next.min(grid.after(self.last.max(reachable)));
        }
        if self.rest > 0 {
            self.next = self.next.max(grid.after(self.last + self.rest + self.lead()));
        }
        self.state = if input_pending { State::Scheduled } else { State::Listening };
        if input_pending { Pause::Sleep(self.start()) } else { Pause::Listen(self.start()) }
    }

    /// Plans, fills, seals, stages and releases one batch.
    fn transmit<P: Platform>(&mut self, engine: &mut Engine<P::Region>, platform: &mut P) -> Pause {
        let (clock, grid, noise) = (platform.clock(), self.barrier.grid(), platform.entropy().into());
        // After a stall, one batch for the next boundary takes the place of those that went by.
        let started = clock.now();
        let boundary = grid.after(started).max(self.next);
        engine.prepare(boundary, &mut self.batch, || platform.entropy());
        self.last = match platform.stage(&self.batch, boundary) {
            Some(staged) => release(staged, &mut self.barrier, &clock, started, boundary, noise).boundary,
            // An empty batch can be late too, which puts off the next reading and the slots that are due next.
            None => grid.at_or_after(clock.now()).max(boundary),
        };

        let epochs_late = grid.epochs_between(self.next, self.last);
        if epochs_late > 0 {
            engine.missed(epochs_late);
            self.control.missed += 1;
        }
        self.control.epochs += 1;
        self.control.margin = self.barrier.margin();
        self.next = grid.at_or_after(engine.next_due()).max(grid.after(self.last));
        self.state = State::Released;
        Pause::Sleep(self.last)
    }

    /// Removes the departing tenants whose closing notes have left, as a batch with room to spare shows.
    fn reap_departed<P: Platform>(&mut self, engine: &mut Engine<P::Region>, platform: &mut P) {
        let flushed = self.batch.packets().len() < engine.config().batch_limit;
        for (tenant, _) in self.control.departing.extract_if(.., |&mut (_, by)| flushed || by <= self.last) {
            engine.remove_tenant(tenant);
            platform.tenant_removed(tenant);
        }
    }
}
