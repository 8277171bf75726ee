//! What a provider configures.

use pacer_abi::{Geometry, GeometryError, MAX_CLASSES, MICROS, MILLIS, Name, Nanos, SECONDS};
use pacer_plan::Limits;

use crate::wire::{DEFAULT_CELL_SIZE, MAX_CELL_SIZE, MIN_CELL_SIZE};

/// The settings of a shaper. All of them are public.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// The UDP payload of a cell in an inward tunnel, and the largest accepted in an outward one.
    pub cell_size: usize,
    /// The time between two boundaries at which a batch may leave.
    pub epoch: Nanos,
    /// The most packets in a batch.
    pub batch_limit: usize,
    /// The time between notes in an idle tunnel. The server's value holds for both ends.
    pub heartbeat: Nanos,
    /// From a cell's arrival to the note that acknowledges it.
    pub ack_delay: Nanos,
    /// From the detection of a loss to its replacement slot: the time that the guest has to answer.
    pub guest_delay: Nanos,
    /// From a client's hello to the server's welcome.
    pub handshake_delay: Nanos,
    /// The age at which a sending key is renewed.
    pub renew_after: Nanos,
    /// The number of packets after which a sending key is renewed.
    pub renew_packets: u64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            cell_size: DEFAULT_CELL_SIZE,
            epoch: 250 * MICROS,
            batch_limit: 128,
            heartbeat: SECONDS,
            ack_delay: MILLIS,
            guest_delay: 5 * MILLIS,
            handshake_delay: 5 * MILLIS,
            renew_after: 120 * SECONDS,
            renew_packets: 1 << 17,
        }
    }
}

/// The limits of [`Config::heartbeat`].
pub(crate) const HEARTBEATS: core::ops::RangeInclusive<Nanos> = 10 * MILLIS..=60 * SECONDS;

impl Config {
    /// Checks each setting against its limits.
    pub fn validate(&self) -> Result<(), ConfigError> {
        let rules = [
            (
                (MIN_CELL_SIZE..=MAX_CELL_SIZE).contains(&self.cell_size),
                "cell_size must be from 1232 to 8972",
            ),
            ((10 * MICROS..=SECONDS).contains(&self.epoch), "epoch must be from 10 us to 1 s"),
            ((1..=4096).contains(&self.batch_limit), "batch_limit must be from 1 to 4096"),
            (HEARTBEATS.contains(&self.heartbeat), "heartbeat must be from 10 ms to 60 s"),
            (self.epoch <= self.heartbeat, "epoch must be no longer than heartbeat"),
            (self.ack_delay <= self.heartbeat, "ack_delay must be no longer than heartbeat"),
            ((MICROS..=10 * SECONDS).contains(&self.guest_delay), "guest_delay must be from 1 us to 10 s"),
            (self.handshake_delay <= SECONDS, "handshake_delay must be at most 1 s"),
            (
                (MILLIS..=86_400 * SECONDS).contains(&self.renew_after),
                "renew_after must be from 1 ms to 24 h",
            ),
            ((16..=1 << 22).contains(&self.renew_packets), "renew_packets must be from 16 to 4194304"),
        ];
        rules.iter().find(|(holds, _)| !holds).map_or(Ok(()), |&(_, rule)| Err(ConfigError::Limit(rule)))
    }

    /// Checks a tenant's [`interval`](TenantConfig::interval).
    pub fn validate_interval(&self, interval: Nanos) -> Result<(), ConfigError> {
        let rule = ConfigError::Limit("interval must be from 1 ms to 1 s, and no shorter than epoch");
        (MILLIS.max(self.epoch)..=SECONDS).contains(&interval).then_some(()).ok_or(rule)
    }
}

/// The settings of one tenant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TenantConfig {
    /// Its region's layout, which also limits its tunnels and exchanges.
    pub geometry: Geometry,
    /// Whether its guest may open tunnels. A client's does.
    pub outward: bool,
    /// The least spacing that its classes may have.
    pub min_spacing: Nanos,
    /// The most cells that it sends in a second. Slots beyond that wait.
    pub max_rate: Option<u32>,
    /// The most classes that it may have.
    pub max_classes: usize,
    /// Tenants of one family belong to one guest: a request to any of them starts the anchored exchanges of all.
    pub family: Option<Name>,
    /// If set, data crosses between its guest and its tunnels only this often.
    pub interval: Option<Nanos>,
}

impl TenantConfig {
    /// A server that nothing but its region limits.
    pub const fn new(geometry: Geometry) -> Self {
        Self {
            geometry,
            outward: false,
            min_spacing: 0,
            max_rate: None,
            max_classes: MAX_CLASSES,
            family: None,
            interval: None,
        }
    }

    pub(crate) fn planner_limits(&self) -> Limits {
        let Geometry { tunnels, lanes, depth, cells, .. } = self.geometry;
        let cells = cells - self.geometry.unreserved_cells();
        Limits { tunnels, lanes, depth, cells, max_rate: self.max_rate, outward: self.outward }
    }
}

/// A setting that the engine cannot run with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    /// A value is outside its limits; this is the rule.
    #[error("{0}")]
    Limit(&'static str),
    /// The region's layout is invalid, or does not fit.
    #[error(transparent)]
    Geometry(#[from] GeometryError),
}
