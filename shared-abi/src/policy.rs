//! How a tenant's clients share its server, and the refusals that follow from that.

use core::net::{IpAddr, Ipv6Addr, SocketAddr};

use crate::message::{address, address_words, take};
use crate::word::concat;
use crate::{Holder, MICROS, MILLIS, Nanos, SECONDS};

crate::coded! {
    /// How a tunnel shares its path.
    #[non_exhaustive]
    Congestion {
        Bbr = 0 => "BBR, which follows the rate that the path delivers",
        Cubic = 1 => "CUBIC, which takes every loss for congestion",
    }
}

/// The pace of a tenant's queue of responses, each client's shares, and congestion control. All of it is public.
///
/// A share that is `None` is dynamic: see [`share_left`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Policy {
    /// The time that the server is given for each response, up to a minute.
    pub per_response: Nanos,
    /// The time that it is given for each of the response's cells, up to 10 ms.
    pub per_cell: Nanos,
    /// Each run of this many keys in the list belongs to one client.
    pub keys_per_client: u32,
    /// The flows that one client may have open.
    pub flows: Option<u32>,
    /// The lanes that it may hold.
    pub lanes: Option<u32>,
    /// The tunnels that it may have up.
    pub tunnels: Option<u32>,
    /// The bytes that its flows may buffer.
    pub memory: Option<u64>,
    /// That of the tunnels which start from now on.
    pub congestion: Congestion,
    /// Whether the shaper takes no new tunnel or exchange, and closes each tunnel once its exchanges have ended. Unlike the
    /// rest, a guest keeps this for one configuration only.
    pub draining: bool,
}

impl Policy {
    /// The length of an encoded policy.
    pub const WORDS: usize = 9;
    /// The policy of a guest that gives none.
    pub const DEFAULT: Self = Self {
        per_response: 500 * MICROS,
        per_cell: 16 * MICROS,
        keys_per_client: 1,
        flows: None,
        lanes: None,
        tunnels: None,
        memory: None,
        congestion: Congestion::Bbr,
        draining: false,
    };
    /// The limit of [`per_response`](Self::per_response).
    pub const MAX_PER_RESPONSE: Nanos = 60 * SECONDS;
    /// The limit of [`per_cell`](Self::per_cell).
    pub const MAX_PER_CELL: Nanos = 10 * MILLIS;

    /// Whether each field is within its limits. No share may be 0.
    pub fn is_valid(&self) -> bool {
        self.per_response <= Self::MAX_PER_RESPONSE
            && self.per_cell <= Self::MAX_PER_CELL
            && ![Some(self.keys_per_client), self.flows, self.lanes, self.tunnels].contains(&Some(0))
            && self.memory != Some(0)
    }

    /// Its fields in order, with 0 for `None`.
    pub fn encode(&self) -> [u64; Self::WORDS] {
        let [flows, lanes, tunnels] = [self.flows, self.lanes, self.tunnels].map(|n| n.unwrap_or(0).into());
        let (keys, memory) = (self.keys_per_client.into(), self.memory.unwrap_or(0));
        let (congestion, draining) = (self.congestion as u64, self.draining.into());
        [self.per_response, self.per_cell, keys, flows, lanes, tunnels, memory, congestion, draining]
    }

    /// The valid policy that encodes to exactly these words, if there is one.
    pub fn decode(words: [u64; Self::WORDS]) -> Option<Self> {
        let [per_response, per_cell, keys, flows, lanes, tunnels, memory, congestion, draining] = words;
        let (congestion, draining) = (Congestion::from_code(congestion)?, draining != 0);
        let [flows, lanes, tunnels] = [flows, lanes, tunnels].map(|n| n.try_into().ok().filter(|&n| n > 0));
        let (keys_per_client, memory) = (keys.try_into().ok()?, Some(memory).filter(|&bytes| bytes > 0));
        let policy = Self {
            per_response,
            per_cell,
            keys_per_client,
            flows,
            lanes,
            tunnels,
            memory,
            congestion,
            draining,
        };
        (policy.is_valid() && policy.encode() == words).then_some(policy)
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self::DEFAULT
    }
}

/// How much more of a resource a client may take, if it has `held` and `free` is unused.
///
/// Without a `share`, it may take until it holds as much as is left free. So one busy client gets half, two get a third
/// each, and there is room for a newcomer. This is the dynamic threshold of shared-memory switches (Choudhury and
/// Hahne). A server's only client may take everything.
pub fn share_left(share: Option<u64>, held: u64, free: u64, is_only_client: bool) -> u64 {
    match share {
        Some(share) => share.saturating_sub(held).min(free),
        None if is_only_client => free,
        None => free.saturating_sub(held).div_ceil(2),
    }
}

crate::coded! {
    /// A limit for which a client was refused.
    #[non_exhaustive]
    Limit {
        Tunnels = 0 => "the server has no room for another tunnel",
        ClientTunnels = 1 => "it has its share of tunnels",
        Lanes = 2 => "the server has no free lane",
        ClientLanes = 3 => "it has its share of lanes",
        Flows = 4 => "there is no room for another flow",
        ClientFlows = 5 => "it has its share of flows",
        Memory = 6 => "the buffer memory is used up",
        ClientMemory = 7 => "it has its share of buffer memory",
        Wait = 8 => "a request waited too long for its turn",
        Expired = 9 => "its credential has expired",
        Revoked = 10 => "its credential has been revoked",
        Stale = 11 => "its hello is a replay, or its clock and the server's differ by over five minutes",
    }
}

impl Limit {
    /// Every limit, in the order of their numbers.
    pub const ALL: &[Self] = &[
        Self::Tunnels,
        Self::ClientTunnels,
        Self::Lanes,
        Self::ClientLanes,
        Self::Flows,
        Self::ClientFlows,
        Self::Memory,
        Self::ClientMemory,
        Self::Wait,
        Self::Expired,
        Self::Revoked,
        Self::Stale,
    ];

    /// Its name in reports.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Tunnels => "tunnels",
            Self::ClientTunnels => "client_tunnels",
            Self::Lanes => "lanes",
            Self::ClientLanes => "client_lanes",
            Self::Flows => "flows",
            Self::ClientFlows => "client_flows",
            Self::Memory => "memory",
            Self::ClientMemory => "client_memory",
            Self::Wait => "wait",
            Self::Expired => "expired",
            Self::Revoked => "revoked",
            Self::Stale => "stale",
        }
    }
}

/// How often one limit was met, and by whom last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// Refusals.
    pub count: u64,
    /// The other end of the last one's tunnel.
    pub peer: SocketAddr,
    /// Its client, unless the tunnel is outward or the key is gone.
    pub holder: Option<Holder>,
}

impl Refusal {
    /// Its length in words.
    pub const WORDS: usize = 4 + Holder::WORDS;
    const NONE: Self =
        Self { count: 0, peer: SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 0), holder: None };

    /// Its fields in order.
    pub fn encode(&self) -> [u64; Self::WORDS] {
        concat([self.count].into_iter().chain(address_words(self.peer)).chain(Holder::encode(self.holder)))
    }

    pub(crate) fn decode(words: &mut impl Iterator<Item = u64>) -> Option<Self> {
        Some(Self { count: words.next()?, peer: address(words)?, holder: Holder::decode(take(words)?) })
    }
}

/// A [`Refusal`] for each [`Limit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusals([Refusal; Limit::ALL.len()]);

impl Refusals {
    /// Its length in words, with room for more limits.
    pub const WORDS: usize = 16 * Refusal::WORDS;
    /// Nobody has been refused.
    pub const NONE: Self = Self([Refusal::NONE; Limit::ALL.len()]);

    /// Adds to a limit's count, and replaces its last client.
    pub fn add(&mut self, limit: Limit, more: Refusal) {
        if let Some(entry) = self.0.get_mut(limit as usize) {
            *entry = Refusal { count: entry.count.saturating_add(more.count), ..more };
        }
    }

    /// The entry of one limit.
    pub fn get(&self, limit: Limit) -> Refusal {
        self.0.get(limit as usize).copied().unwrap_or(Refusal::NONE)
    }

    /// Each entry in turn.
    pub fn encode(&self) -> [u64; Self::WORDS] {
        concat(self.0.iter().flat_map(Refusal::encode))
    }

    /// The inverse of [`encode`](Self::encode).
    pub fn decode(words: [u64; Self::WORDS]) -> Self {
        let words = &mut words.into_iter();
        Self(core::array::from_fn(|_| Refusal::decode(words).unwrap_or(Refusal::NONE)))
    }
}

impl Default for Refusals {
    fn default() -> Self {
        Self::NONE
    }
}
