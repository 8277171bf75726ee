//! The shaper on Linux.
//!
//! A [`Shaper`]'s epoch thread owns the engine and the sockets, and a *waker* for each tenant passes on its wake-ups.
//! Whoever calls [`Shaper::add_tenant`] does the slow part of that, and gets an [`Attachment`] to hand to the guest, in
//! this process or another.

mod attachment;
mod clock;
mod control;
mod host;
mod net;
mod notifier;
mod platform;
mod poller;
mod region;
mod rehearsal;
mod shaper;
mod tcp;
mod tenant;
mod tenants;
mod throttling;
mod transmitters;
pub(crate) mod tuning;
mod waker;
mod xdp;

pub use attachment::Attachment;
pub use host::host_id;
pub use net::{LaunchError, LaunchSupport, SOCKET_BUFFER};
pub use region::{
    Mapping, Region, check_region_protection, check_region_size, protect_region, sealed_region,
};
pub use rehearsal::Rehearsal;
pub use shaper::Shaper;
pub use throttling::RealtimeLimit;
pub(crate) use xdp::Event as XdpEvent;
