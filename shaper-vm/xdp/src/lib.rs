//! AF_XDP under the shaping VM's link layer, for the hosted shaper.
//!
//! The host keeps its interface, with its addresses and routes. An XDP program takes only the UDP datagrams for the
//! tenants' addresses and ports, and stamps each with its time of arrival. Frames to send are written to memory that the
//! kernel has mapped, but to which no published descriptor points. The release is one store of the ring's producer index,
//! and a kick.
//!
//! [`open`] returns two halves. The [`Port`] is the epoch thread's, and never blocks. The [`Steering`] makes the slow
//! system calls. Once both are dropped, or the process has ended, nothing is left on the interface.

#![cfg(target_os = "linux")]

mod driver;
mod error;
mod interface;
mod port;
mod program;
mod queues;
mod rings;
mod socket;
mod steering;
mod sys;
mod tap;

pub use error::Error;
pub use interface::Interface;
pub use pacer_nic::{Gateways, Route, SendError, TxQueue};
pub use port::Port;
pub use socket::{Loss, Transmitter};
pub use steering::{Endpoint, Mode, Steering, open};
