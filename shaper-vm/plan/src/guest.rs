//! All that passes between the planner and a guest, and what the ledger is charged for it.

use alloc::vec::Vec;
use core::mem::take;

use pacer_vocabulary::{
    Class, ClassOptions, Ending, Leak, LeakBudget, Ledger, Name, Nanos, SECONDS, absence_bits, code_bits,
};

use crate::{Health, Instant, KeyId, LaneId, Role, TunnelId};

/// Clients whose leak budget is remembered at once: as many as a tenant can have keys. Others get no extension.
pub(crate) const MAX_BUDGETS: usize = 4096;
/// How often a full table of them is searched for room.
const PRUNE_PERIOD: Nanos = 10 * SECONDS;

/// What a guest can be asked to do. It follows from its version and the tenant's settings, which are public.
#[derive(Clone, Copy, Debug, Default)]
pub struct GuestAbilities {
    /// It can be told that a request has waited too long for a lane.
    pub expires_requests: bool,
    /// It can say that data waits in a tunnel that has no lane.
    pub sheds_lanes: bool,
    /// It can be told of an outage. Any other would reset its flows meanwhile, and wait in vain for a new tunnel.
    pub outlasts_outages: bool,
}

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
    /// The class with this number, and its options.
    fn class(&self, number: u32) -> Option<&(Class, ClassOptions)>;

    /// The options of the class with this name.
    fn options(&self, name: &Name) -> Option<&ClassOptions>;

    /// The first key of the client that has this one. A credential's is itself.
    fn client(&self, id: KeyId) -> KeyId;
}

/// All that the planner may ask of a guest. It asks at public times only.
pub trait Declassified {
    /// The number of the class that the guest names for a response. Allowing indicators declares that public.
    fn indicator(&self, lane: LaneId) -> Option<u32>;

    /// Whether data waits for another lease or for an extension. This is the planner's one secret input.
    fn more(&self, query: &MoreQuery) -> bool;
}

/// Where data may wait.
#[derive(Clone, Copy, Debug)]
pub enum Subject {
    /// In an exchange.
    Lane(LaneId),
    /// In a leased tunnel that has no lane.
    Tunnel(TunnelId),
}

/// The argument of [`Declassified::more`]. Only code that charges the ledger for the answer can make one:
///
/// ```compile_fail
/// pacer_plan::MoreQuery { subject: pacer_plan::Subject::Lane(pacer_plan::LaneId(0)), linger: 0 };
/// ```
#[expect(clippy::manual_non_exhaustive, reason = "the rest of this crate must not make one either")]
pub struct MoreQuery {
    /// What is asked about.
    pub subject: Subject,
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
    /// In the order of each client's first key. They outlast its tunnels, so that dialling again refills nothing.
    budgets: Vec<(KeyId, LeakBudget)>,
    /// When those that had refilled were last forgotten.
    pruned: Instant,
}

impl LeakMeter {
    pub(crate) fn ledger(&self) -> Ledger {
        self.ledger
    }

    pub(crate) fn absence_bits(&self) -> u64 {
        absence_bits(self.renewals_offered) + absence_bits(self.extensions_offered)
    }

    /// Whether to begin another lease.
    pub(crate) fn ask_renewal(&mut self, guest: &impl Declassified, subject: Subject, linger: Nanos) -> bool {
        self.renewals_offered += 1;
        let granted = guest.more(&MoreQuery { subject, linger, _private: () });
        if granted {
            self.ledger.charge(Leak::LeaseRenewal, code_bits(take(&mut self.renewals_offered)));
        }
        granted
    }

    /// Whether to extend a response. The guest is not asked if a yes would cost its client more than is left of half
    /// of `budget`. The other half is the guest's, for responses that go on in another exchange.
    pub(crate) fn ask_extension(
        &mut self,
        guest: &impl Declassified,
        (lane, client): (LaneId, KeyId),
        (budget, is_first): (u32, bool),
        now: Instant,
    ) -> bool {
        // The first extension pays for saying which exchange it was, and each pays one bit for the next answer.
        self.extensions_offered += u64::from(is_first);
        let cost = if is_first { code_bits(self.extensions_offered) + 1 } else { 1 };
        if self.budgets.len() == MAX_BUDGETS && self.pruned + PRUNE_PERIOD <= now {
            self.forget_unused_budgets(now);
        }
        let has_room = self.budgets.len() < MAX_BUDGETS;
        let place = self.budgets.binary_search_by_key(&client, |&(key, _)| key);
        let used = place.ok().map(|at| self.budgets[at].1).or(has_room.then(LeakBudget::default));
        let Some(used) = used.and_then(|used| used.after(cost, budget.div_ceil(2), now.0)) else {
            return false;
        };
        let granted = guest.more(&MoreQuery { subject: Subject::Lane(lane), linger: 0, _private: () });
        if granted {
            self.ledger.charge(Leak::Extension, cost);
            match place {
                Ok(at) => self.budgets[at].1 = used,
                Err(at) => self.budgets.insert(at, (client, used)),
            }
            if is_first {
                self.extensions_offered = 0;
            }
        }
        granted
    }

    /// Forgets the budgets that have refilled.
    pub(crate) fn forget_unused_budgets(&mut self, now: Instant) {
        self.pruned = now;
        self.budgets.retain(|(_, budget)| !budget.is_unused(now.0));
    }
}

/// What the planner tells the guest, through the engine. All of it is public.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the ABI describes each, as an `Event`, a `Report` or a word of the lane")]
pub enum Notice {
    TunnelUp { tunnel: TunnelId },
    TunnelDown { tunnel: TunnelId, role: Role, ending: Ending },
    Health { tunnel: TunnelId, role: Role, before: Health, now: Health },
    Restarted { tunnel: TunnelId, ago: Nanos },
    Unopened { lane: LaneId },
    Opened { lane: LaneId, tunnel: TunnelId, token: u64 },
    Waiting { lane: LaneId },
    Expired { tunnel: TunnelId, token: u64 },
    Anchored { lane: LaneId, postponed: Nanos },
    // `named` is the number of the class, unless it is the tunnel's own. A `Class` would make every notice six times as large.
    Scheduled { lane: LaneId, tunnel: TunnelId, named: Option<u32> },
    Lost { lane: LaneId, repair: u32, slot: u64 },
    Settled { lane: LaneId, slot: u64 },
    Spent { lane: LaneId, slot: u64 },
    Arrived { lane: LaneId },
    Ended { lane: LaneId },
    Lease { lane: LaneId, running: bool },
    Spacing { lane: LaneId, spacing: Nanos },
}
