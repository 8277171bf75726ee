//! Carries a shaper's datagrams over TCP, where UDP is blocked.
//!
//! A [`Carrier`] stands beside a shaper's UDP sockets, on its epoch thread. The engine does not know of it: it sees
//! datagrams from a peer's real address, and takes a change of carrier for a NAT's change of port.
//!
//! TCP answers a `read`, a `connect` and a `close` with packets, just as it does a `write`. So a carrier makes all of those
//! calls at a boundary, whose time is public, and never while the engine is working on secrets:
//!
//! | When | The shaper calls | Which |
//! | --- | --- | --- |
//! | It stages a batch | [`stage`](Carrier::stage) | Copies each datagram that goes by TCP |
//! | At the boundary | [`send`](Carrier::send) | Writes |
//! | Straight after | [`read`](Carrier::read) | Reads, accepts, connects and closes |
//! | It takes input | [`receive`](Carrier::receive), [`on_udp`](Carrier::on_udp) | Delivers what was read, and sends nothing |

mod admission;
mod carrier;
mod client;
mod connection;
mod connections;
pub mod frame;
mod inbox;
mod report;
mod route;
mod server;
mod socket;

pub use carrier::{Carrier, canonical};
pub use client::Fallback;
pub use report::{Event, Monitor, Status};
