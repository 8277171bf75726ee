//! All that passes between the planner and a guest, and what the ledger is charged for it.

use core::mem::take;

use pacer_vocabulary::{Class, Ending, Leak, Ledger, Nanos, absence_bits, code_bits};

use crate::{KeyId, LaneId, Role, TunnelId};

/// A guest's command. That it was given, and when, is public: it may change the wire at no charge.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "a variant's comment covers its fields")]
pub enum PublicCommand {
    /// Starts an exchange in an outward tunnel, or a lease if none is running. [`Notice::Opened`] returns `token`.
    Open { tunnel: TunnelId, token: u64 },
    /// Closes an outward tunnel.
    HangUp { tunnel: TunnelId },
}

/// The public part of the configuration that a guest's commands have installed.
pub trait PublicDirectory {
    /// The class with this number.
    fn class(&self, number: u32) -> Option<&Class>;

    /// Whether this key is installed.
    fn has_key(&self, id: KeyId) -> bool;
}

/// All that the planner may ask of a guest. It asks at public times only.
pub trait Declassified {
    /// The number of the class that the guest names for a response. Allowing indicators declares that public.
    fn indicator(&self, lane: LaneId) -> Option<u32>;

    /// Whether data waits for another lease or for an extension. This is the planner's one secret input.
    fn more(&self, query: &MoreQuery) -> bool;
}

/// The argument of [`Declassified::more`]. Only code that charges the ledger for the answer can make one:
///
/// ```compile_fail
/// pacer_plan::MoreQuery { lane: pacer_plan::LaneId(0), linger: 0 };
/// ```
#[expect(clippy::manual_non_exhaustive, reason = "the rest of this crate must not make one either")]
pub struct MoreQuery {
    /// The exchange.
    pub lane: LaneId,
    /// Data that passed within this long counts as waiting.
    pub linger: Nanos,
    _private: (),
}

/// Asks a guest whether data waits, and charges the ledger in the same call.
///
/// A yes costs the bits that say how many questions it took. The counts run across all tunnels, so that the charge
/// also pays for saying in which tunnel data waited.
#[derive(Debug, Default)]
pub(crate) struct LeakMeter {
    ledger: Ledger,
    /// Leases that came up for renewal, since one was last renewed.
    renewals_offered: u64,
    /// Responses that were offered their first extension, since one last took it.
    extensions_offered: u64,
}

impl LeakMeter {
    pub(crate) fn ledger(&self) -> Ledger {
        self.ledger
    }

    pub(crate) fn absence_bits(&self) -> u64 {
        absence_bits(self.renewals_offered) + absence_bits(self.extensions_offered)
    }

    /// Whether to begin another lease.
    pub(crate) fn ask_renewal(&mut self, guest: &impl Declassified, lane: LaneId, linger: Nanos) -> bool {
        self.renewals_offered += 1;
        let granted = guest.more(&MoreQuery { lane, linger, _private: () });
        if granted {
            self.ledger.charge(Leak::LeaseRenewal, code_bits(take(&mut self.renewals_offered)));
        }
        granted
    }

    /// Whether to extend a response. The guest is not asked if a yes would take all extensions past `budget` bits.
    pub(crate) fn ask_extension(
        &mut self,
        guest: &impl Declassified,
        lane: LaneId,
        budget: u32,
        is_first: bool,
    ) -> bool {
        // The first extension pays for saying which exchange it was, and each pays one bit for the next answer.
        self.extensions_offered += u64::from(is_first);
        let cost = if is_first { code_bits(self.extensions_offered) + 1 } else { 1 };
        let granted = self.ledger.entry(Leak::Extension).bits + cost <= budget.into()
            && guest.more(&MoreQuery { lane, linger: 0, _private: () });
        if granted {
            self.ledger.charge(Leak::Extension, cost);
            if is_first {
                self.extensions_offered = 0;
            }
        }
        granted
    }
}

/// What the planner tells the guest, through the engine. All of it is public.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the ABI describes each, as an `Event` or a word of the lane")]
pub enum Notice {
    TunnelUp { tunnel: TunnelId },
    TunnelDown { tunnel: TunnelId, role: Role, ending: Ending },
    Opened { lane: LaneId, tunnel: TunnelId, token: u64 },
    Anchored { lane: LaneId },
    Scheduled { lane: LaneId, class: Class },
    Lost { lane: LaneId, repair: u32, slot: u64 },
    Settled { lane: LaneId, slot: u64 },
    Spent { lane: LaneId },
    Arrived { lane: LaneId },
    Ended { lane: LaneId },
    Lease { lane: LaneId, running: bool },
}
