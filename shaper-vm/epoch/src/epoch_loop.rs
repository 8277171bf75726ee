//! The loop itself, as a state machine that returns to its caller whenever it has to wait.

use alloc::vec::Vec;
use core::mem::take;
use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::code_bits;
use pacer_engine::{Batch, Engine, KEY_STACK, MAX_CORES, Miss};
use pacer_timing::{Clock, Grid, Nanos, ReleaseBarrier};

use crate::control::{Control, RateLimit};
use crate::platform::Platform;
use crate::release::Release;
use crate::turns::Turns;

/// Preparing starts this long before the margin: time to wake up and seal a full batch of the default size. A guest
/// must have its cells in place by then.
pub const HEAD_START: Nanos = 200_000;

/// Datagrams read at a time for each core, unless two full batches are more.
const RECEIVE_LIMIT: usize = 256;

/// What waking another core may add to the work on a batch.
const FORK_TIME: Nanos = 100_000;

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
    grid: Grid,
    /// By core.
    batches: Vec<Batch>,
    releases: Vec<Release>,
    /// The time after each boundary that is left for other threads on the same core.
    rest: Nanos,
    state: State,
    /// The boundary of the last batch.
    last: Nanos,
    /// The boundary of the next one.
    next: Nanos,
    /// The boundary that the next one would have had, if all input had been read as it came.
    deadline: Nanos,
    /// When input was last read.
    last_read: Nanos,
    /// Whether the last pause was a real one, so that whatever is late after it is the host's doing.
    rested: bool,
    /// What the turns that overran since the last batch are to be charged.
    turn_bits: u64,
    stack_wipes: RateLimit<100_000_000>,
    control: Control,
}

impl EpochLoop {
    /// A loop for this engine. If it shares its core, `rest` after each batch is left to others.
    pub fn new<M: Deref<Target = [AtomicU64]>>(
        engine: &Engine<M>,
        barrier: ReleaseBarrier,
        rest: Nanos,
    ) -> Self {
        let control = Control { margin: barrier.margin(), ..Control::default() };
        let (last, last_read, rested, turn_bits, stack_wipes) = Default::default();
        let (next, deadline) = (Nanos::MAX, Nanos::MAX);
        Self {
            grid: barrier.grid(),
            batches: (0..engine.cores()).map(|_| Batch::new(engine.config())).collect(),
            releases: (0..engine.cores()).map(|_| Release::new(barrier.clone())).collect(),
            rest,
            state: State::Listening,
            last,
            next,
            deadline,
            last_read,
            rested,
            turn_bits,
            stack_wipes,
            control,
        }
    }

    /// The counters.
    pub fn control(&self) -> &Control {
        &self.control
    }

    /// Either reads input, or prepares and releases one batch. Only the release waits.
    pub fn step<P: Platform>(&mut self, engine: &mut Engine<P::Region>, platform: &mut P) -> Pause {
        let now = platform.clock().now();
        // After a long wait, input may have come that calls for an earlier batch than the one that is due.
        let is_stale = now > self.last_read + 2 * self.grid.epoch() + self.rest;
        match self.state {
            State::Listening if now < self.start() || is_stale => self.read_input(engine, platform),
            State::Listening | State::Scheduled => self.transmit(engine, platform),
            State::Released => {
                self.wake_guests(engine, platform);
                self.reap_departed(engine, platform);
                if self.stack_wipes.allows(now) {
                    zeroize::zeroize_stack::<KEY_STACK>();
                }
                self.read_input(engine, platform)
            }
        }
    }

    /// How long before its boundary a batch's preparation starts.
    fn lead(&self) -> Nanos {
        self.control.margin + HEAD_START
    }

    fn start(&self) -> Nanos {
        self.next.saturating_sub(self.lead())
    }

    /// The first boundary from `time` on that leaves others their rest.
    fn after_rest(&self, time: Nanos) -> Nanos {
        if self.rest == 0 { time } else { time.max(self.grid.after(self.last + self.rest + self.lead())) }
    }

    fn wake_guests<P: Platform>(&mut self, engine: &mut Engine<P::Region>, platform: &mut P) {
        let Some(first) = engine.poll_wakeup() else { return };
        let turns = turns(engine, platform);
        let tenants = core::iter::successors(Some(first), |_| engine.poll_wakeup());
        turns.mask().hide(P::WAKE_TIME, || platform.wake_guests(tenants));
        self.turn_bits += turns.finish();
    }

    /// Feeds the engine a bounded amount of input, and chooses the next batch's boundary.
    fn read_input<P: Platform>(&mut self, engine: &mut Engine<P::Region>, platform: &mut P) -> Pause {
        let (clock, limit) =
            (platform.clock(), RECEIVE_LIMIT.max(2 * engine.config().batch_limit) * engine.cores());
        let previous_read = core::mem::replace(&mut self.last_read, clock.now());
        let (turns, mut turn) = (turns(engine, platform), None);
        let waiting_since = platform.receive(limit, |tenant, from, datagram, stamp| {
            if turn.replace(tenant) != Some(tenant) {
                turns.mask().end_turn();
            }
            engine.receive_masked(tenant, from, datagram, stamp, turns.mask())
        });
        self.turn_bits += turns.finish();
        let input_pending = waiting_since.is_some()
            | platform.control(engine, &mut self.control)
            | !self.control.departing.is_empty();

        let (grid, now) = (self.grid, clock.now());
        if input_pending {
            // What the last reading left behind was put off by the limit, which is public.
            let since = waiting_since.unwrap_or(self.last_read).max(previous_read);
            self.deadline = self.deadline.min(grid.after(self.last.max(since + self.lead())));
            self.next = self.next.min(grid.after(self.last.max(now + self.control.margin)));
        }
        self.next = self.after_rest(self.next);
        self.deadline = self.after_rest(self.deadline).min(self.next);
        self.rested = now < self.start() || self.rested && !matches!(self.state, State::Released);
        let is_scheduled = input_pending || now >= self.start();
        self.state = if is_scheduled { State::Scheduled } else { State::Listening };
        if is_scheduled { Pause::Sleep(self.start()) } else { Pause::Listen(self.start()) }
    }

    /// Plans, fills and seals each core's batch.
    fn prepare<P: Platform>(&mut self, engine: &mut Engine<P::Region>, platform: &mut P, boundary: Nanos) {
        let (turns, is_shared) = (turns(engine, platform), engine.is_shared());
        engine.plan(boundary, &mut self.batches, || platform.entropy(), turns.mask());

        let mut turn_bits = [0; MAX_CORES];
        let work = self.batches.iter_mut().zip(&mut turn_bits).map(|it| (!it.0.is_empty()).then_some(it));
        platform.fork(work, |(batch, turn_bits), clock, entropy| {
            let turns = Turns::new(clock, is_shared.then(&mut *entropy));
            engine.fill_and_seal(batch, entropy, turns.mask());
            *turn_bits = turns.finish();
        });
        engine.publish(&mut self.batches, turns.mask());
        let which_core = u64::from(self.batches.len().next_power_of_two().ilog2());
        let overruns = turn_bits.iter().filter(|&&bits| bits > 0);
        self.turn_bits += turns.finish() + overruns.map(|bits| bits + which_core).sum::<u64>();
    }

    /// Prepares, stages and releases each core's batch.
    fn transmit<P: Platform>(&mut self, engine: &mut Engine<P::Region>, platform: &mut P) -> Pause {
        let (clock, grid) = (platform.clock(), self.grid);
        self.releases.iter_mut().for_each(|release| release.noise = platform.entropy());
        // After a stall, one batch for the next boundary takes the place of those that went by.
        let started = clock.now();
        let boundary = grid.after(started).max(self.next);
        self.prepare(engine, platform, boundary);

        let bytes = |batch: &Batch| batch.bytes().len() as Nanos;
        let all_bytes: Nanos = self.batches.iter().map(bytes).sum();
        let fork_time = if self.batches[1..].iter().all(Batch::is_empty) { 0 } else { FORK_TIME };
        for (release, batch) in self.releases.iter_mut().zip(&self.batches) {
            (release.started, release.boundary) = (started + fork_time + all_bytes - bytes(batch), boundary);
            release.outcome = None;
        }
        platform.send(&self.batches, &mut self.releases, boundary);

        let outcomes = || self.releases.iter().filter_map(|release| release.outcome);
        let ready = outcomes().map(|(ready, _)| ready).max().unwrap_or_else(|| clock.now());
        // An empty batch can be late too, which puts off the next reading and the slots that are due next.
        let left = (outcomes().map(|(_, departure)| departure.boundary).max())
            .unwrap_or_else(|| grid.at_or_after(ready).max(boundary));
        let lateness = || outcomes().map(|(_, departure)| departure.epochs_late);
        let epochs_late = lateness().max().unwrap_or_else(|| grid.epochs_between(boundary, left));
        let (late_start, mut turn_bits) =
            (grid.epochs_between(self.deadline, boundary), take(&mut self.turn_bits));
        if epochs_late > 0 && lateness().count() > 1 {
            // An observer sees by how much each core was ahead of the last.
            turn_bits += lateness().map(|late| code_bits(epochs_late - late + 1)).sum::<u64>();
        }
        if late_start + epochs_late + turn_bits > 0 {
            let by_host = if late_start > 0 { self.rested } else { epochs_late > 0 && ready < boundary };
            engine.record(Miss { epochs_late: late_start + epochs_late, turn_bits, by_host });
            self.control.missed += 1;
        }
        self.control.epochs += 1;
        // A core's margin shrinks only while it sends, so an idle one's does not count.
        let senders = self.releases.iter().filter(|release| release.outcome.is_some());
        self.control.margin = senders.map(|it| it.barrier.margin()).max().unwrap_or(self.control.margin);
        self.last = left;
        self.next = grid.at_or_after(engine.next_due()).max(grid.after(left));
        (self.deadline, self.state) = (self.next, State::Released);
        Pause::Sleep(left)
    }

    /// Removes the departing tenants whose closing notes have left, as a batch with room to spare shows.
    fn reap_departed<P: Platform>(&mut self, engine: &mut Engine<P::Region>, platform: &mut P) {
        let flushed = self.batches.iter().all(|batch| batch.packets().len() < engine.config().batch_limit);
        for (tenant, _) in self.control.departing.extract_if(.., |&mut (_, by)| flushed || by <= self.last) {
            engine.remove_tenant(tenant);
            platform.tenant_removed(tenant);
        }
    }
}

fn turns<P: Platform>(engine: &Engine<P::Region>, platform: &mut P) -> Turns<P::Clock> {
    Turns::new(platform.clock(), engine.is_shared().then(|| platform.entropy()))
}
