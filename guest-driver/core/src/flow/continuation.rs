//! A response that is too late or too large for its exchange, in a class with `overrun = "extend"`.
//!
//! The shaper extends an exchange only if data waits at its last slot. Bytes that come later, as after a pause, need a
//! *continuation*: the server asks the client in a memo to start another exchange. That shows on the wire, so it is charged
//! to the ledger and to the client's budget. The server asks only at times that double, as in predictive mitigation, so
//! that it shows few bits of when the bytes came.

use pacer_abi::{Leak, Nanos, code_bits};

use super::{FlowMut, at_or_after};
use crate::{Instant, Outcome, Overrun, Skip, Storage};

/// The first time to ask, after the last slot itself: about 8 ms.
const FIRST_STEP: Nanos = 1 << 23;
/// The steps stop doubling at about a second.
const LONGEST_STEP: Nanos = 1 << 30;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Continuation {
    /// The leak budget of a server's last exchange, if its class has one.
    pub(super) budget: Option<u32>,
    stage: Stage,
    /// How many the server has asked for.
    count: u16,
}

#[derive(Clone, Copy, Debug, Default)]
enum Stage {
    #[default]
    None,
    /// A server will ask at this step, and otherwise report this overrun.
    Due { at: Instant, step: u64, overrun: Overrun },
    /// A server has asked.
    Asked,
    /// A client has been asked.
    Needed,
}

impl Continuation {
    /// The number of the continuation that a server is asking for.
    pub(super) fn asked(&self) -> Option<u16> {
        matches!(self.stage, Stage::Asked).then_some(self.count)
    }

    pub(super) fn is_needed(&self) -> bool {
        matches!(self.stage, Stage::Needed)
    }

    /// A client has been asked, perhaps again.
    pub(super) fn on_asked(&mut self, number: u16) {
        if !at_or_after(self.count, number) {
            (self.stage, self.count) = (Stage::Needed, number);
        }
    }

    /// The flow has an exchange.
    pub(super) fn on_exchange(&mut self) {
        self.stage = Stage::None;
    }
}

impl<S: Storage> FlowMut<'_, S> {
    /// Has a response that has missed its exchange go on in another, or else resets its flow.
    pub(super) fn continue_or_overrun(&mut self, overrun: Overrun) -> Outcome {
        let (now, flow, cx) = (self.cx.clock.now, &mut *self.flow, &mut *self.cx);
        let can_ask = flow.tunnel(&cx.tunnels).ok_or(Skip::Bug)?.peer.is_version_2;
        let Some(budget) = flow.continuation.budget.filter(|_| can_ask) else { return self.overrun(overrun) };
        let (at, step, overrun) = match flow.continuation.stage {
            Stage::Asked | Stage::Needed => return Ok(()),
            Stage::Due { at, step, overrun } => (at, step, overrun),
            Stage::None => {
                let (wait, step) = next_step(now.since(flow.idle_since));
                (flow.idle_since.plus(wait), step, overrun)
            }
        };
        if now < at {
            (flow.continuation.stage, flow.deadline) = (Stage::Due { at, step, overrun }, Some(at));
            return Ok(());
        }
        // The other half of the budget is the shaper's.
        let bits = cx.monitor.cost(Leak::Extension, code_bits(step));
        let Some(left) = cx.clients.get(flow.client).budget.after(bits, budget >> 1, now.0) else {
            return self.overrun(overrun);
        };
        cx.clients.update(flow.client, |client| client.budget = left);
        cx.monitor.charge(Leak::Extension, code_bits(step));
        (flow.continuation.stage, flow.continuation.count) =
            (Stage::Asked, flow.continuation.count.wrapping_add(1));
        flow.sync.announce();
        Ok(())
    }
}

/// The first step that is no earlier than `late`, and its number from 1.
fn next_step(late: Nanos) -> (Nanos, u64) {
    if late == 0 {
        return (0, 1);
    }
    let doubled = late.clamp(FIRST_STEP, LONGEST_STEP).next_power_of_two();
    let more = late.saturating_sub(doubled).div_ceil(LONGEST_STEP);
    let doublings = doubled.ilog2().saturating_sub(FIRST_STEP.ilog2());
    (
        doubled.saturating_add(more.saturating_mul(LONGEST_STEP)),
        more.saturating_add(doublings.into()).saturating_add(2),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_double_up_to_a_second() {
        let steps = [0, 1, FIRST_STEP + 1, LONGEST_STEP, LONGEST_STEP + 1, 3 * LONGEST_STEP].map(next_step);
        let expected =
            [(0, 1), (FIRST_STEP, 2), (2 * FIRST_STEP, 3), (1 << 30, 9), (2 << 30, 10), (3 << 30, 11)];
        assert_eq!(steps, expected);
    }
}
