//! The Pacer shaper as a Linux process.
//!
//! A [`Shaper`]'s *epoch thread* owns the engine and the sockets, and runs the loop of [`pacer_epoch`] over them.
//! It takes no lock and allocates nothing per packet. The *worker* does key agreement and logging, and a *waker* for
//! each tenant passes on its wake-ups. Whoever calls [`Shaper::add_tenant`] does the slow part of that, and gets an [`Attachment`] to hand to the
//! guest, in this process or another.

mod attachment;
mod bind;
mod clock;
mod control;
mod net;
mod notifier;
mod platform;
mod poller;
mod region;
mod rehearsal;
mod settings;
mod shaper;
mod status;
mod tenant;
mod tenants;
mod throttling;
mod tuning;
mod waker;
mod worker;

pub use attachment::Attachment;
pub use bind::{MAX_ADDRESSES, bind_tcp, bind_udp};
pub use net::SOCKET_BUFFER;
pub use pacer_engine::{Config, TenantConfig, TenantId};
pub use region::{
    Mapping, Region, check_region_protection, check_region_size, protect_region, sealed_region,
};
pub use rehearsal::Rehearsal;
pub use settings::Settings;
pub use shaper::Shaper;
pub use status::{Standing, Status};
pub use throttling::RealtimeLimit;
