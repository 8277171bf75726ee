//! The planner's part of the provider's configuration, and of the tenant's.

use pacer_vocabulary::{Nanos, Policy};

use crate::TunnelId;

/// The most transmitter cores.
pub const MAX_CORES: usize = 16;

/// The shaper's settings, as they apply to one tenant.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The time between two boundaries at which a batch may leave.
    pub epoch: Nanos,
    /// The most packets in one core's batch.
    pub batch_limit: usize,
    /// How many cores transmit, from 1 to [`MAX_CORES`].
    pub cores: u32,
    /// The core of the first tunnel. The others take the cores in turn.
    pub first_core: u32,
    /// From a cell's arrival to the note that acknowledges it.
    pub ack_delay: Nanos,
    /// From the detection of a loss to its replacement slot.
    pub guest_delay: Nanos,
}

impl Settings {
    /// The core that sends all of a tunnel's packets, which so stay in order.
    #[inline]
    pub(crate) fn core(&self, tunnel: TunnelId) -> usize {
        if self.cores == 1 { 0 } else { ((self.first_core + tunnel.0) % self.cores) as usize }
    }
}

/// One tenant's limits.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most tunnels at once.
    pub tunnels: u32,
    /// The most exchanges at once.
    pub lanes: u32,
    /// The most cells in a lane.
    pub depth: u32,
    /// The cell buffers that may be reserved for responses.
    pub cells: u32,
    /// The most cells sent in a second.
    pub max_rate: Option<u32>,
    /// Whether its guest may open tunnels.
    pub outward: bool,
}

impl Limits {
    /// How many exchanges each inward tunnel may run at once.
    pub fn exchanges_per_tunnel(&self) -> u32 {
        (self.lanes / 4).clamp(1, 256)
    }

    /// The most slots of one exchange that may be in flight or wait for their replacement. The rest of its lane holds the
    /// cells that wait for their slots. A steady exchange keeps less for those, since a slot that finds none fails no flow.
    pub(crate) fn max_unsettled(&self, is_steady: bool) -> usize {
        self.depth as usize * if is_steady { 15 } else { 12 } / 16
    }
}

/// What a guest's configuration says about how its clients share it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sharing {
    /// The pace and the shares.
    pub policy: Policy,
    /// Whether it has one client at most.
    pub has_one_client: bool,
    /// The most cells of any class that an indicator may name.
    pub largest_nameable: u32,
}
