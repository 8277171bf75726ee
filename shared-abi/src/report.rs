//! The records that version 2 adds to the ring of events. A guest of version 1 gets none of them.

use crate::message::{Body, index, take};
use crate::word::{join, split};
use crate::{ClassOptions, Denial, Holder, Limit, Nanos, Refusal};

/// From the shaper to the guest, in order with its [`Event`](crate::Event)s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Report {
    /// Follows `Opened` if the exchange has to wait for its turn. Until `Anchored`, the guest keeps the request from its
    /// application and queues no cell. If `Spent` comes instead, the request has waited too long.
    Waiting {
        /// The exchange.
        lane: u32,
    },
    /// Precedes `Anchored` if the server is busy: the response's slots start this much later than its class says.
    Postponed {
        /// The exchange.
        lane: u32,
        /// How much later.
        by: Nanos,
    },
    /// Precedes `Spent`.
    LastSlot {
        /// The exchange.
        lane: u32,
        /// The slot's number.
        slot: u64,
        /// When it left, on the shaper's [clock](crate::GuestEnd::clock).
        time: Nanos,
        /// The edition of the standby cell, if that is what it carried.
        standby: Option<u16>,
    },
    /// A request waited too long for a lane, and is dropped.
    Expired {
        /// Its tunnel.
        tunnel: u32,
        /// As given to `Open`.
        token: u64,
    },
    /// Clients were refused since the last such report.
    Refused(Limit, Refusal),
    /// A tunnel's peer has missed three heartbeats, or has been heard again. The tunnel is kept meanwhile.
    Silence {
        /// The tunnel.
        tunnel: u32,
        /// Whether the silence lasts.
        is_silent: bool,
    },
    /// Precedes the end of an outward tunnel whose server has restarted, drained or been replaced. A flow that it cannot have heard
    /// of may start over in the next tunnel.
    Restarted {
        /// The tunnel.
        tunnel: u32,
        /// Nothing that was sent within this long can have been read.
        ago: Nanos,
    },
    /// Precedes `Ended` as an outward tunnel ends: its server has said that it will never open this exchange.
    Unopened {
        /// The exchange.
        lane: u32,
    },
    /// A steady lane whose class has phases goes on at another spacing: from the slot that has just left, or else from its next.
    Spacing {
        /// The exchange.
        lane: u32,
        /// From each slot to the next.
        spacing: Nanos,
    },
    /// Follows `TunnelUp` if the tunnel is outward and its class has options.
    Options {
        /// The tunnel.
        tunnel: u32,
        /// As its server gave them.
        options: ClassOptions,
    },
    /// Precedes `TunnelUp` if the tunnel is inward and its client has a credential.
    Admitted {
        /// The digest of the client's name, as in a [`Revocation`](crate::Revocation).
        client: u64,
        /// Its name and its service.
        holder: Holder,
    },
    /// Precedes `DialFailed` if the server has refused a credential.
    Denied {
        /// As given to `Dial`.
        dial: u32,
        /// Why.
        denial: Denial,
    },
}

impl Report {
    /// Writes the body and returns the kind.
    pub(crate) fn encode(&self, body: &mut Body) -> u32 {
        match *self {
            Self::Waiting { lane } => (13, body.put(&[lane.into()])),
            Self::Postponed { lane, by } => (14, body.put(&[lane.into(), by])),
            Self::LastSlot { lane, slot, time, standby } => {
                let standby = standby.map_or(0, |edition| join(1, edition.into()));
                (15, body.put(&[lane.into(), slot, time, standby]))
            }
            Self::Expired { tunnel, token } => (16, body.put(&[tunnel.into(), token])),
            Self::Refused(limit, refusal) => (17, body.put(&[limit as u64]).put(&refusal.encode())),
            Self::Silence { tunnel, is_silent } => (18, body.put(&[tunnel.into(), is_silent.into()])),
            Self::Restarted { tunnel, ago } => (19, body.put(&[tunnel.into(), ago])),
            Self::Spacing { lane, spacing } => (20, body.put(&[lane.into(), spacing])),
            Self::Options { tunnel, options } => (21, body.put(&[tunnel.into()]).put(&options.encode())),
            Self::Admitted { client, holder } => (22, body.put(&[client]).put(&Holder::encode(Some(holder)))),
            Self::Denied { dial, denial } => (23, body.put(&[dial.into(), denial as u64])),
            Self::Unopened { lane } => (24, body.put(&[lane.into()])),
        }
        .0
    }

    /// Whether a record of this kind is a report.
    pub(crate) fn has_kind(kind: u32) -> bool {
        (13..=24).contains(&kind)
    }

    pub(crate) fn decode(kind: u32, words: &mut impl Iterator<Item = u64>) -> Option<Self> {
        let report = match kind {
            13 => Self::Waiting { lane: index(words)? },
            14 => Self::Postponed { lane: index(words)?, by: words.next()? },
            15 => {
                let (lane, [slot, time, standby]) = (index(words)?, take(words)?);
                let (was_sent, edition) = split(standby);
                Self::LastSlot {
                    lane,
                    slot,
                    time,
                    standby: (was_sent != 0).then_some(edition.try_into().ok()?),
                }
            }
            16 => Self::Expired { tunnel: index(words)?, token: words.next()? },
            17 => Self::Refused(Limit::from_code(words.next()?)?, Refusal::decode(words)?),
            18 => Self::Silence { tunnel: index(words)?, is_silent: words.next()? != 0 },
            19 => Self::Restarted { tunnel: index(words)?, ago: words.next()? },
            20 => Self::Spacing { lane: index(words)?, spacing: words.next()? },
            21 => Self::Options { tunnel: index(words)?, options: ClassOptions::decode(take(words)?)? },
            22 => Self::Admitted { client: words.next()?, holder: Holder::decode(take(words)?)? },
            23 => Self::Denied { dial: index(words)?, denial: Denial::from_code(words.next()?)? },
            24 => Self::Unopened { lane: index(words)? },
            _ => return None,
        };
        words.next().is_none().then_some(report)
    }
}
