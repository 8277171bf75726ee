//! What a listener or a client reports about itself.

use pacer_abi::{Baseline, DialError, Ledger, Refusals, Traffic};
use pacer_core::{Counters, TunnelInfo};

/// A snapshot of one listener or client.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Whether a live shaper is on the other side of the region.
    pub attached: bool,
    /// What the present shaper has sent and received, up to 50 ms ago. An observer knows as much.
    pub traffic: Traffic,
    /// What the guest has done. These depend on secrets, so keep them from the provider.
    pub counters: Counters,
    /// The events that may have told an observer something, the guest's and the shaper's together.
    pub ledger: Ledger,
    /// What the ledger is to be read against.
    pub baseline: Baseline,
    /// How often each limit was met.
    pub refusals: Refusals,
    /// The state of the shaper, if it runs in this process.
    #[cfg(feature = "hosted")]
    pub shaper: Option<pacer_hosted::Status>,
}

/// The state of a client's tunnel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TunnelState {
    /// An attempt to bring it up is under way.
    #[default]
    Dialing,
    /// It is up, in the class that the server gave.
    Up(TunnelInfo),
    /// The last attempt failed, and another is under way.
    Failed(DialError),
}
