//! Any IP traffic, between a TUN device at each end: `serve --tun` and `connect --tun`.
//!
//! A client's packets travel in one flow of a steady class. The shapers see only cells, so nothing here can change a
//! packet on the wire, except by beginning or renewing a lease, as any flow's data does.
//!
//! ```text
//! device -> checks -> fair queue -> pacer, window -> flow ~~~ flow -> checks -> device
//!                                            ^------------ reports ---'
//! ```
//!
//! A flow would buffer megabytes, and cannot drop any. So a packet enters it only when it will soon leave, and until then
//! waits in a queue that can drop it, or let another pass.

mod client;
mod codel;
mod counters;
mod device;
mod iproute;
mod link;
mod packet;
mod pool;
mod queue;
mod routing;
mod server;
mod slots;
mod window;
mod wire;

pub use ipnet::IpNet;

pub use self::client::{Transport, TunClient};
pub use self::counters::TunStatus;
pub use self::device::{DeviceError, DeviceName, check_tun_device};
pub use self::pool::TunNetworks;
pub use self::routing::TunRoute;
pub use self::server::TunServer;
pub(crate) use self::server::serve;
pub(crate) use self::wire::IP_FLOW;
