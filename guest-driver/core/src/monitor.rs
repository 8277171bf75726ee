//! What the guest reports: counters, the leak ledger, notices, the trace, and broken invariants.

use pacer_abi::{Holder, Leak, Ledger, Limit, Name, Refusal, Refusals, absence_bits, code_bits};

use crate::buffer::Fifo;
use crate::trace::Trace;
use crate::{Counters, Notice, Storage};

pub(crate) const MAX_NOTICES: usize = 64;

/// The kinds that the guest charges. The others are the shaper's and the proxy's.
const OWN_LEAKS: [Leak; 6] = [
    Leak::LeaseRenewal,
    Leak::RequestSpill,
    Leak::Reset,
    Leak::LateIndicator,
    Leak::ImmediateRelease,
    Leak::LateClose,
];

/// Why a piece of work stopped early. Having nothing to do is not an error: it is `Ok`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Skip {
    /// It concerns a flow, lane, tunnel or peer that has ended since.
    Stale,
    /// A ring, a table or a payload has no room.
    Full,
    /// The shaper or the peer sent something that a correct one never does.
    Malformed,
    /// The guest's own state contradicts itself. No input can cause this.
    Bug,
}

/// The result of a piece of work. Whoever does not pass it on gives it to [`Monitor::check`].
pub(crate) type Outcome<T = ()> = Result<T, Skip>;

pub(crate) struct Monitor<S: Storage> {
    pub(crate) counters: Counters,
    pub(crate) broken_invariants: u64,
    pub(crate) ledger: Ledger,
    /// The guest's, and those that the shaper has reported. It is one entry, kept off the kernel's stack.
    refusals: S::Table<Refusals>,
    /// Whether any response could have gone on in another exchange.
    pub(crate) could_continue: bool,
    /// Exchanges and flows begun: the opportunities for a leak.
    pub(crate) opportunities: u64,
    /// The opportunity at which each kind of leak last happened.
    last_leak: [u64; Leak::ALL.len()],
    pub(crate) notices: Fifo<(Notice, Option<Holder>), S>,
    pub(crate) trace: Option<Trace<S>>,
}

impl<S: Storage> Monitor<S> {
    #[inline(always)] // See `Guest::new`.
    pub(crate) fn new(notices: Fifo<(Notice, Option<Holder>), S>, refusals: S::Table<Refusals>) -> Self {
        let (counters, broken_invariants, ledger, opportunities, last_leak) = Default::default();
        Self {
            counters,
            broken_invariants,
            ledger,
            refusals,
            could_continue: false,
            opportunities,
            last_leak,
            notices,
            trace: None,
        }
    }

    pub(crate) fn refusals(&self) -> &Refusals {
        self.refusals.first().unwrap_or(&Refusals::NONE)
    }

    pub(crate) fn refuse(&mut self, limit: Limit, refusal: Refusal) {
        self.refusals.iter_mut().for_each(|refusals| refusals.add(limit, refusal));
    }

    /// Counts a broken invariant. The other errors are part of normal operation.
    pub(crate) fn check<T>(&mut self, outcome: Outcome<T>) -> Option<T> {
        outcome.inspect_err(|&skip| count(&mut self.broken_invariants, (skip == Skip::Bug).into())).ok()
    }

    /// Queues a notice, dropping the oldest if there is no room.
    pub(crate) fn notify(&mut self, notice: Notice) {
        self.notify_about(notice, None);
    }

    /// Like [`notify`](Self::notify), for a notice that may be about a client.
    pub(crate) fn notify_about(&mut self, notice: Notice, client: Option<Holder>) {
        if !self.notices.push((notice, client)) {
            self.notices.pop();
            self.notices.push((notice, client));
        }
    }

    /// Charges the ledger the bits that say at which opportunity a leak happened, and `extra_bits` for whatever
    /// else it reveals. Returns their sum.
    pub(crate) fn charge(&mut self, leak: Leak, extra_bits: u64) -> u64 {
        let bits = self.cost(leak, extra_bits);
        self.last_leak.get_mut(leak as usize).into_iter().for_each(|last| *last = self.opportunities);
        self.ledger.charge(leak, bits);
        bits
    }

    /// What [`charge`](Self::charge) would charge now.
    pub(crate) fn cost(&self, leak: Leak, extra_bits: u64) -> u64 {
        let last = self.last_leak.get(leak as usize).copied().unwrap_or(0);
        // The code starts at 1, and two leaks can share an opportunity.
        code_bits(self.opportunities.wrapping_sub(last).saturating_add(1)).saturating_add(extra_bits)
    }

    /// What it tells that no leak has happened since the last of each kind.
    pub(crate) fn absence_bits(&self) -> u64 {
        let kinds = OWN_LEAKS.into_iter().chain(self.could_continue.then_some(Leak::Extension));
        let last = kinds.filter_map(|leak| self.last_leak.get(leak as usize));
        last.map(|&last| absence_bits(self.opportunities.wrapping_sub(last))).sum()
    }

    pub(crate) fn late_indicator(&mut self, class: Name) {
        self.charge(Leak::LateIndicator, 0);
        self.notify(Notice::LateIndicator { class });
    }
}

/// Adds to a counter, which wraps.
pub(crate) fn count(counter: &mut u64, amount: u64) {
    *counter = counter.wrapping_add(amount);
}
