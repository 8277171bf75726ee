//! How fast a steady class carries a flow's bytes.

use std::time::Duration;

use pacer_abi::Schedule;
use pacer_core::{TunnelInfo, cell_capacity};

/// A steady class, as one end sees it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slots {
    /// The bytes of a flow that one cell carries.
    pub(super) capacity: usize,
    /// Between this end's slots.
    pub(super) spacing: Duration,
    /// Between the other end's.
    pub(super) peer_spacing: Duration,
    /// A lease may have phases, which are faster than `spacing`.
    pub(super) is_leased: bool,
}

impl Slots {
    /// `None` for an exchange class.
    pub(super) fn of_server(tunnel: &TunnelInfo) -> Option<Self> {
        let Schedule::Steady(steady) = tunnel.class.schedule else { return None };
        Some(Self {
            capacity: cell_capacity(tunnel.payload).max(1),
            spacing: Duration::from_nanos(steady.spacing),
            peer_spacing: Duration::from_nanos(steady.up_spacing),
            is_leased: steady.lease.is_some(),
        })
    }

    pub(super) fn of_client(tunnel: &TunnelInfo) -> Option<Self> {
        let server = Self::of_server(tunnel)?;
        Some(Self { spacing: server.peer_spacing, peer_spacing: server.spacing, ..server })
    }

    /// How long this end takes to send so many bytes.
    pub(super) fn time_for(&self, bytes: usize) -> Duration {
        self.spacing.mul_f64(bytes as f64 / self.capacity as f64)
    }

    /// How many bytes this end sends in that time.
    pub(super) fn bytes_in(&self, time: Duration) -> usize {
        scale(self.capacity, time, self.spacing)
    }

    /// The least time between this end's reports. They take no more than a part of each cell.
    pub(super) fn report_period(&self) -> Duration {
        self.spacing.max(MIN_REPORT_PERIOD)
    }

    pub(super) fn peer_report_period(&self) -> Duration {
        self.peer_spacing.max(MIN_REPORT_PERIOD)
    }
}

const MIN_REPORT_PERIOD: Duration = Duration::from_millis(4);

/// The bytes that pass in `time`, if `bytes` pass in each `period`.
pub(super) fn scale(bytes: usize, time: Duration, period: Duration) -> usize {
    ((bytes as u128).saturating_mul(time.as_nanos()) / period.as_nanos().max(1))
        .try_into()
        .unwrap_or(usize::MAX)
}

#[cfg(test)]
impl Slots {
    /// Cells of the default size, this far apart in both directions.
    pub(super) fn every(spacing: Duration) -> Self {
        Self { capacity: 1160, spacing, peer_spacing: spacing, is_leased: false }
    }
}
