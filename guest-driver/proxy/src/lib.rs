//! The data path of `pacer serve` and `pacer connect`: relays TCP connections through a tunnel.
//!
//! A [`ClientProxy`] opens a flow for each local TCP connection, and a [`ServerProxy`] connects each flow to a back
//! end. The caller owns the tunnel's two ends, a [`pacer_user::Client`] and a [`pacer_user::Listener`]. A clean end
//! of stream is passed on only after every byte; any other ending is a reset.
//!
//! Events are logged through `tracing`. Messages name a setting by its flag in the `pacer` command.
//!
//! Windows and macOS have only the client's end.

#![cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "the server's end needs Linux"))]

mod address;
#[cfg(target_os = "linux")]
mod backend;
#[cfg(target_os = "linux")]
mod class;
mod client;
mod connection;
mod copy;
#[cfg(target_os = "linux")]
mod hold;
#[cfg(target_os = "linux")]
mod http;
#[cfg(target_os = "linux")]
mod identity;
#[cfg(target_os = "linux")]
mod peer;
mod relay;
mod resolved;
mod routes;
#[cfg(target_os = "linux")]
mod scope;
#[cfg(target_os = "linux")]
mod server;
mod socks;
mod stdio;
mod stdout;
mod tcp;
#[cfg(test)]
mod tests;
#[cfg(target_os = "linux")]
mod tun;
#[cfg(target_os = "linux")]
mod unix;

pub use crate::address::Address;
#[cfg(target_os = "linux")]
pub use crate::backend::Backend;
pub use crate::client::ClientProxy;
#[cfg(target_os = "linux")]
pub use crate::hold::{Hold, HoldRule, HoldWarning};
#[cfg(target_os = "linux")]
pub use crate::http::Http;
#[cfg(target_os = "linux")]
pub use crate::identity::Identity;
pub use crate::resolved::Resolved;
pub use crate::routes::{Routes, TunnelSpec, parse_lease_grid};
#[cfg(target_os = "linux")]
pub use crate::server::ServerProxy;
#[cfg(target_os = "linux")]
pub use crate::socks::{AllowList, AllowRule};
pub use crate::socks::{for_destinations, listener_keys, socks_key};
pub use crate::stdio::relay_stdio;
#[cfg(target_os = "linux")]
pub use crate::tun::{
    DeviceError, DeviceName, IpNet, Transport, TunClient, TunNetworks, TunRoute, TunServer, TunStatus,
    check_tun_device,
};
