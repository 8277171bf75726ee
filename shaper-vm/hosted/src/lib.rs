//! The Pacer shaper as a process.
//!
//! On Linux, a `Shaper` serves any number of tenants, in this process or in others. The [`portable`] shaper serves one
//! client in this process, on Windows and macOS too. Both run the loop of [`pacer_epoch`] on an *epoch thread*, which
//! takes no lock and allocates nothing per packet, and leave key agreement and logging to the same *worker*.

mod address;
mod bind;
mod entropy;
#[cfg(target_os = "linux")]
mod linux;
pub mod portable;
mod settings;
mod status;
mod worker;

pub use bind::{MAX_ADDRESSES, bind_tcp, bind_udp};
#[cfg(target_os = "linux")]
pub use linux::{
    Attachment, LaunchError, LaunchSupport, Mapping, RealtimeLimit, Region, Rehearsal, SOCKET_BUFFER, Shaper,
    check_region_protection, check_region_size, host_id, protect_region, sealed_region,
};
pub use pacer_carrier as carrier;
pub use pacer_engine::{Config, MAX_CORES, TenantConfig, TenantId};
#[cfg(not(target_os = "linux"))]
pub use portable::region::check_region_size;
pub use settings::{Options, Settings, allowed_cores};
pub use status::{Standing, Status};
