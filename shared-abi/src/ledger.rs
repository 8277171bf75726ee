//! The leak ledger, and the public counters.

use crate::word::concat;
use crate::{Nanos, SECONDS};

/// A way in which the wire, or what a client does next, can come to depend on a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leak {
    /// A batch was not ready in time and left at a later boundary.
    MissedDeadline,
    /// A lease was renewed or begun because data waited, and it was not the first that a client began in its tunnel.
    LeaseRenewal,
    /// A request needed another exchange.
    RequestSpill,
    /// A flow was reset, which its client can see and act on.
    Reset,
    /// An indicator came after it had been read.
    LateIndicator,
    /// A response went to the application before its exchange ended.
    ImmediateRelease,
    /// A server closed a flow between exchanges or leases, before its client had, which the client can see and act on.
    LateClose,
    /// A response got more slots than its class has, or went on in another exchange.
    Extension,
    /// One of the tenant's interval boundaries passed, which shows whether its guest had kept up.
    Interval,
    /// A held response outlasted its prediction, which its client can see.
    Misprediction,
}

impl Leak {
    /// Every kind, in the order of the region's ledger.
    pub const ALL: [Self; 10] = [
        Self::MissedDeadline,
        Self::LeaseRenewal,
        Self::RequestSpill,
        Self::Reset,
        Self::LateIndicator,
        Self::ImmediateRelease,
        Self::LateClose,
        Self::Extension,
        Self::Interval,
        Self::Misprediction,
    ];

    /// Its name in reports.
    pub const fn name(self) -> &'static str {
        match self {
            Self::MissedDeadline => "missed_deadline",
            Self::LeaseRenewal => "lease_renewal",
            Self::RequestSpill => "request_spill",
            Self::Reset => "reset",
            Self::LateIndicator => "late_indicator",
            Self::ImmediateRelease => "immediate_release",
            Self::LateClose => "late_close",
            Self::Extension => "extension",
            Self::Interval => "interval",
            Self::Misprediction => "misprediction",
        }
    }
}

/// The length of the Elias gamma code of `n`, counting 0 as 1.
///
/// The ledger charges an event the length of a prefix code that says at which opportunity it happened. The
/// charges add up to the length of a full description of the events, which bounds what they reveal.
pub const fn code_bits(n: u64) -> u64 {
    ((n | 1).ilog2() as u64).wrapping_mul(2).wrapping_add(1)
}

/// What it tells that an event has not happened in the `opportunities` since the last.
///
/// The codes of all longer gaps together weigh at least 2 to the minus this. So with it the description of the events
/// is a prefix code up to the present, and not only up to the last event.
pub const fn absence_bits(opportunities: u64) -> u64 {
    u64::BITS.wrapping_sub(opportunities.leading_zeros()) as u64
}

/// What one client's extensions have used of a budget of bits that refills in an hour.
///
/// It is a leaky bucket, kept as the time at which it will have drained. So a client's classes can have different budgets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LeakBudget {
    drained_at: Nanos,
}

impl LeakBudget {
    const REFILL: Nanos = 3600 * SECONDS;

    /// The state after spending `bits` of `budget`, if so many are left.
    pub fn after(self, bits: u64, budget: u32, now: Nanos) -> Option<Self> {
        let time = bits.saturating_mul(Self::REFILL).checked_div(budget.into())?;
        let drained_at = self.drained_at.max(now).saturating_add(time);
        (drained_at.saturating_sub(now) <= Self::REFILL).then_some(Self { drained_at })
    }

    /// Whether all that was spent has been refilled.
    pub fn is_unused(self, now: Nanos) -> bool {
        self.drained_at <= now
    }
}

/// What a ledger is to be read against. A shaper or a driver that does not keep it gives zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Baseline {
    /// The batches that the shaper has prepared, for all of its tenants: the opportunities to miss a deadline.
    pub batches: u64,
    /// The deadlines that it has missed. Unlike a ledger, this starts anew with each shaper.
    pub misses: u64,
    /// Those that a shaper with no work would have missed too, because its host woke it late or took
    /// its processor while it waited.
    pub host_misses: u64,
    /// The [`absence_bits`] of all kinds of leak, which belong in the ledger's total.
    pub absence_bits: u64,
}

impl Baseline {
    /// Its fields in order.
    pub fn encode(self) -> [u64; 4] {
        [self.batches, self.misses, self.host_misses, self.absence_bits]
    }

    /// The inverse of [`encode`](Self::encode).
    pub fn decode([batches, misses, host_misses, absence_bits]: [u64; 4]) -> Self {
        Self { batches, misses, host_misses, absence_bits }
    }
}

/// How often one kind of leak happened, and a bound on what it revealed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    /// Events.
    pub count: u64,
    /// The bound, in bits.
    pub bits: u64,
}

/// Every event that may have leaked a secret, by kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ledger([Entry; Leak::ALL.len()]);

impl Ledger {
    /// Records one event.
    pub fn charge(&mut self, leak: Leak, bits: u64) {
        self.add(leak, Entry { count: 1, bits });
    }

    /// Adds another ledger to this one.
    pub fn merge(&mut self, other: &Self) {
        for leak in Leak::ALL {
            self.add(leak, other.entry(leak));
        }
    }

    /// The total for one kind.
    pub fn entry(&self, leak: Leak) -> Entry {
        self.0.get(leak as usize).copied().unwrap_or_default()
    }

    /// The count and the bits of each kind in turn, with room for more kinds.
    pub fn encode(&self) -> [u64; 32] {
        concat(self.0.iter().flat_map(|entry| [entry.count, entry.bits]))
    }

    /// The inverse of [`encode`](Self::encode).
    pub fn decode(words: [u64; 32]) -> Self {
        let mut ledger = Self::default();
        for (entry, &[count, bits]) in ledger.0.iter_mut().zip(words.as_chunks().0) {
            *entry = Entry { count, bits };
        }
        ledger
    }

    /// Adds events of one kind.
    pub fn add(&mut self, leak: Leak, more: Entry) {
        if let Some(entry) = self.0.get_mut(leak as usize) {
            entry.count = entry.count.saturating_add(more.count);
            entry.bits = entry.bits.saturating_add(more.bits);
        }
    }
}

/// A tenant's public counters. An observer of the wire could keep the same ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Cells sent, dummies and replacements included.
    pub cells_sent: u64,
    /// Authentic, new cells received.
    pub cells_received: u64,
    /// Cells declared lost, each of which got a replacement slot.
    pub cells_lost: u64,
    /// Notes sent.
    pub notes_sent: u64,
    /// UDP payload bytes sent.
    pub bytes_sent: u64,
    /// Renewals of a sending key.
    pub key_renewals: u64,
    /// Tunnels started.
    pub tunnels: u64,
    /// Exchanges started.
    pub exchanges: u64,
}

impl Traffic {
    /// The counters in the order of their fields.
    pub fn encode(mut self) -> [u64; 8] {
        self.fields().map(|field| *field)
    }

    /// The inverse of [`encode`](Self::encode).
    pub fn decode(words: [u64; 8]) -> Self {
        let mut traffic = Self::default();
        traffic.fields().into_iter().zip(words).for_each(|(field, word)| *field = word);
        traffic
    }

    fn fields(&mut self) -> [&mut u64; 8] {
        [
            &mut self.cells_sent,
            &mut self.cells_received,
            &mut self.cells_lost,
            &mut self.notes_sent,
            &mut self.bytes_sent,
            &mut self.key_renewals,
            &mut self.tunnels,
            &mut self.exchanges,
        ]
    }
}
