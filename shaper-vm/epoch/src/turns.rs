//! The stopwatch behind the engine's [`Mask`]: it gives each tenant's turn a public length.

use core::cell::Cell;
use core::sync::atomic::{Ordering, fence};

use pacer_abi::code_bits;
use pacer_engine::{Mask, Stopwatch};
use pacer_timing::{Clock, Nanos};

/// Added to each turn: room for the random delay, and for the spin to reach its steady rhythm.
const SLACK: Nanos = 1_000;

/// Times the turns of one step of the loop.
pub(crate) struct Turns<C> {
    clock: C,
    /// The state of the generator of random delays. `None` if turns need no hiding.
    noise: Option<Cell<u64>>,
    started: Cell<Nanos>,
    /// In the turn so far.
    spent: Cell<Nanos>,
    allowed: Cell<Nanos>,
    /// Turns since the last that overran.
    punctual: Cell<u64>,
    overrun_bits: Cell<u64>,
}

impl<C: Clock> Turns<C> {
    /// `seed` is random, or `None` for a shaper with one tenant.
    pub(crate) fn new(clock: C, seed: Option<u64>) -> Self {
        let (started, spent, allowed, punctual, overrun_bits) = Default::default();
        Self { clock, noise: seed.map(Cell::new), started, spent, allowed, punctual, overrun_bits }
    }

    pub(crate) fn mask(&self) -> Mask<'_> {
        Mask(self.noise.as_ref().map(|_| self as _))
    }

    /// Ends the last turn, and returns the bits that describe the overruns.
    pub(crate) fn finish(self) -> u64 {
        self.settle();
        self.overrun_bits.get()
    }

    /// SplitMix64, from a seed that serves one step.
    fn random(&self) -> u64 {
        let Some(state) = &self.noise else { return 0 };
        state.set(state.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
        let mix = |z: u64, shift: u32, factor| (z ^ z >> shift).wrapping_mul(factor);
        mix(mix(mix(state.get(), 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb), 31, 1)
    }
}

impl<C: Clock> Stopwatch for Turns<C> {
    fn start(&self) {
        self.started.set(self.clock.now());
    }

    fn stop(&self, allowance: Nanos) {
        // A store that is still on its way would hold up the next tenant's.
        fence(Ordering::SeqCst);
        self.spent.update(|spent| spent + (self.clock.now() - self.started.get()));
        self.allowed.update(|allowed| allowed + allowance);
    }

    /// A turn that overran is stretched to a whole number of allowances, so that the ledger can say what it showed.
    fn settle(&self) {
        let (spent, allowed) = (self.spent.take(), self.allowed.take());
        if allowed == 0 {
            return;
        }
        let allowances = spent.div_ceil(allowed).max(1);
        self.punctual.update(|turns| turns + 1);
        if allowances > 1 {
            self.overrun_bits
                .update(|bits| bits + code_bits(self.punctual.take()) + code_bits(allowances - 1) + 1);
        }
        let end = self.clock.now() + allowances * allowed - spent + SLACK;
        self.clock.dither(self.random().into());
        self.clock.spin_until(end);
    }
}
