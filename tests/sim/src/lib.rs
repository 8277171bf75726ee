//! Both ends of Pacer and a faulty network on a virtual clock.
//!
//! A [`World`] runs the real engine and the real guest core, joined by real regions. Only the shells and the
//! applications are made up. A run is a pure function of its inputs and its seed.

mod apps;
mod network;
mod node;
mod rival;
mod shaper;
mod world;

pub use apps::{Flow, Outcome, Reading, Round, Start};
pub use network::{Bottleneck, Datagram, Link, Sighting};
pub use node::{Heap, Node, Region, SimGuest};
pub use rival::Tcp;
pub use shaper::Shaper;
pub use world::{KEY, Setup, World};
