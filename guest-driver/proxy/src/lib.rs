//! The data path of `pacer serve` and `pacer connect`: relays TCP connections through a tunnel.
//!
//! A [`ClientProxy`] opens a flow for each local TCP connection, and a [`ServerProxy`] connects each flow to a back
//! end. The caller owns the tunnel's two ends, a [`pacer_user::Client`] and a [`pacer_user::Listener`]. A clean end
//! of stream is passed on only after every byte; any other ending is a reset.
//!
//! Events are logged through `tracing`. Messages name a setting by its flag in the `pacer` command.

mod address;
#[cfg(target_os = "linux")]
mod backend;
mod class;
mod client;
mod connection;
mod hold;
mod http;
#[cfg(target_os = "linux")]
mod identity;
mod peer;
mod relay;
mod resolved;
mod routes;
#[cfg(target_os = "linux")]
mod scope;
mod server;
mod socks;
mod stdio;
mod tcp;
#[cfg(test)]
mod tests;
#[cfg(target_os = "linux")]
mod unix;

pub use crate::address::Address;
#[cfg(target_os = "linux")]
pub use crate::backend::Backend;
pub use crate::client::ClientProxy;
pub use crate::hold::{Hold, HoldRule, HoldWarning};
pub use crate::http::Http;
#[cfg(target_os = "linux")]
pub use crate::identity::Identity;
pub use crate::resolved::Resolved;
pub use crate::routes::{Routes, TunnelSpec, parse_lease_grid};
pub use crate::server::ServerProxy;
#[cfg(target_os = "linux")]
pub use crate::socks::{AllowList, AllowRule};
pub use crate::socks::{for_destinations, listener_keys, socks_key};
pub use crate::stdio::relay_stdio;
