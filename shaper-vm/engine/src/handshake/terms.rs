//! What a handshake negotiates: the client's request, the server's decision, and its reply.

use pacer_abi::{Class, ClassOptions, Denial, DialError, Name, Nanos, SECONDS, Schedule};
use pacer_plan::{Room, Terms};

use crate::config::HEARTBEATS;
use crate::directory::Directory;
use crate::wire::{MAX_CELL_SIZE, Reader, Writer};

pub(super) const FIRST_VERSION: u8 = 1;
pub(super) const NEWEST_VERSION: u8 = 2;

/// The bytes of a reply before its class.
const BEFORE_CLASS: usize = 16 + 16;
const MAX_ACK_DELAY: Nanos = 60 * SECONDS;

/// The parameters that one end announces in a handshake.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parameters {
    /// Its wire ID for the tunnel.
    pub(crate) wire_id: u32,
    /// The server's cell size, or the client's largest. A probe has 0, so that every server refuses it.
    pub(crate) cell_size: usize,
    /// The longest that it delays an acknowledgement.
    pub(crate) ack_delay: Nanos,
    /// The server's heartbeat.
    pub(crate) heartbeat: Nanos,
    /// For how long the server will have run when its welcome leaves.
    pub(crate) uptime: Nanos,
    /// The server's [site](pacer_plan::ProbeAnswer::site).
    pub(crate) site: u64,
    /// Its [header key](crate::header_key). Only a handshake with a credential has room for that.
    pub(crate) header_key: u128,
    /// A client's time between renewals, likewise.
    pub(crate) renewal_period: Nanos,
}

/// What a client asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Request {
    class: Name,
    largest_cell: u16,
    /// The newest that both ends speak.
    pub(super) version: u8,
    ack_delay: Nanos,
}

impl Request {
    pub(super) const SIZE: usize = 32 + 4 + 8;

    pub(super) fn new(class: Name, parameters: &Parameters) -> Self {
        let largest_cell = parameters.cell_size.try_into().unwrap_or(u16::MAX);
        // A server of version 1 reads the version as part of the cell size, and it must refuse a probe.
        let version = if largest_cell == 0 { 0 } else { NEWEST_VERSION };
        Self { class, largest_cell, version, ack_delay: parameters.ack_delay }
    }

    pub(super) fn emit(&self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        Writer(&mut bytes)
            .put(&self.class.to_bytes())
            .put(&self.largest_cell.to_le_bytes())
            .put(&[self.version, 0])
            .put(&self.ack_delay.to_le_bytes());
        bytes
    }

    pub(super) fn parse(r: &mut Reader<'_>) -> Option<Self> {
        let (class, largest_cell, [version, _]) = (Name::from_bytes(r.bytes()?)?, r.u16()?, r.bytes()?);
        let version = version.clamp(FIRST_VERSION, NEWEST_VERSION);
        Some(Self { class, largest_cell, version, ack_delay: r.u64()?.min(MAX_ACK_DELAY) })
    }

    /// The server's decision.
    pub(super) fn answer(
        &self,
        directory: &Directory,
        parameters: &Parameters,
        room: Room,
    ) -> Result<Terms, Refusal> {
        let &(class, options) = directory.class_named(&self.class).ok_or(DialError::UnknownClass)?;
        let own_size = options.cell_size.filter(|_| self.version > FIRST_VERSION);
        let cell_size = own_size.map_or(parameters.cell_size, usize::from);
        if usize::from(self.largest_cell) < cell_size {
            return Err(DialError::CellSize.into());
        }
        let needs_lane = matches!(class.schedule, Schedule::Steady(steady) if steady.lease.is_none() || room.leases_need_lane);
        if room.tunnel.is_err() || needs_lane && room.lane.is_err() {
            return Err(DialError::Full.into());
        }
        let (version, heartbeat, exchanges) = (self.version, parameters.heartbeat, room.exchanges);
        let (site, peer_ack_delay) = (parameters.site, self.ack_delay);
        Ok(Terms { version, class, options, cell_size, heartbeat, exchanges, site, peer_ack_delay })
    }
}

/// Why a server starts no tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub(crate) error: DialError,
    pub(crate) denial: Option<Denial>,
    /// The server's, if a client has read that.
    pub(crate) uptime: Option<Nanos>,
    /// Likewise, or else 0.
    pub(crate) site: u64,
}

impl From<DialError> for Refusal {
    fn from(error: DialError) -> Self {
        Self { error, denial: None, uptime: None, site: 0 }
    }
}

impl From<Denial> for Refusal {
    fn from(denial: Denial) -> Self {
        Self { denial: Some(denial), ..DialError::Forbidden.into() }
    }
}

/// A server's decision as bytes. One of version 1 ends before the options.
pub(super) struct Reply(pub(super) [u8; Self::SIZE]);

impl Reply {
    pub(super) const SIZE: usize = Self::len(NEWEST_VERSION);
    /// Refuses nothing and has no terms, as the answer to a renewal.
    pub(super) const BLANK: Self = Self([0; _]);

    pub(super) const fn len(version: u8) -> usize {
        BEFORE_CLASS
            + 8 * Class::WORDS
            + if version > FIRST_VERSION { 8 * ClassOptions::WORDS + 8 } else { 0 }
    }

    pub(super) fn new(decision: &Result<Terms, Refusal>, parameters: &Parameters) -> Self {
        let mut reply = Self::BLANK;
        match *decision {
            Ok(Terms { version, class, options, cell_size, heartbeat, exchanges, .. }) => {
                let (class, options) = if version > FIRST_VERSION {
                    (class, options)
                } else {
                    (options.flatten(class), ClassOptions::NONE)
                };
                Writer(&mut reply.0[4..])
                    .put(&parameters.wire_id.to_le_bytes())
                    .put(&cell_size.to_le_bytes()[..4])
                    .put(&exchanges.to_le_bytes())
                    .put(&heartbeat.to_le_bytes())
                    .put(&parameters.ack_delay.to_le_bytes())
                    .put(class.encode().map(u64::to_le_bytes).as_flattened())
                    .put(options.encode().map(u64::to_le_bytes).as_flattened())
                    .put(&parameters.site.to_le_bytes());
            }
            Err(Refusal { error, denial, .. }) => {
                Writer(&mut reply.0).put(&[error as u8, denial.map_or(0, |denial| denial as u8)]);
                Writer(&mut reply.0[BEFORE_CLASS..])
                    .put(&parameters.uptime.to_le_bytes())
                    .put(&parameters.site.to_le_bytes());
            }
        }
        reply
    }

    /// An authentic reply that is not valid is treated as no reply.
    pub(super) fn check(&self) -> Result<(), Refusal> {
        let [status @ 1..=u8::MAX, denial, ..] = self.0 else { return Ok(()) };
        let error = DialError::from_code(status.into()).ok_or(DialError::Silence)?;
        let [uptime, site] = Reader(&self.0[BEFORE_CLASS..]).words().unwrap_or_default();
        let uptime = Some(uptime).filter(|&uptime| uptime > 0);
        Err(Refusal { error, denial: Denial::from_code(denial.into()), uptime, site })
    }

    /// The terms, and the server's wire ID for the tunnel.
    pub(super) fn terms(&self, version: u8, parameters: &Parameters) -> Result<(Terms, u32), Refusal> {
        self.check()?;
        let (terms, wire_id) = self.parse(version).ok_or(DialError::Silence)?;
        // A server of version 1 cannot read this client's largest cell, and so does not refuse it.
        if terms.cell_size > parameters.cell_size {
            Err(DialError::CellSize.into())
        } else {
            Ok((terms, wire_id))
        }
    }

    fn parse(&self, version: u8) -> Option<(Terms, u32)> {
        let mut r = Reader(&self.0[4..]);
        let (wire_id, cell_size, exchanges) = (r.u32()?, r.u32()? as usize, r.u32()?);
        let (heartbeat, peer_ack_delay) = (r.u64()?, r.u64()?.min(MAX_ACK_DELAY));
        let (class, options) = (Class::decode(r.words()?)?, ClassOptions::decode(r.words()?)?);
        let valid = (ClassOptions::MIN_CELL_SIZE.into()..=MAX_CELL_SIZE).contains(&cell_size)
            && options.validate(&class).is_ok()
            && HEARTBEATS.contains(&heartbeat)
            && exchanges > 0;
        valid.then_some((
            Terms {
                version,
                class,
                options,
                cell_size,
                heartbeat,
                exchanges,
                site: r.u64()?,
                peer_ack_delay,
            },
            wire_id,
        ))
    }
}
