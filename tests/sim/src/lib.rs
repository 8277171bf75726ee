//! Both ends of Pacer and a faulty network on a virtual clock.
//!
//! A [`World`] runs the real epoch loop, engine and guest core, joined by real regions. Only the machines and the
//! applications are made up. A run is a pure function of its inputs and its seed.

mod apps;
mod balancer;
mod domain;
mod network;
mod node;
mod platform;
mod rival;
mod scope;
mod shaper;
mod stall;
mod world;

pub use apps::{COPY_TIME, Flow, Outcome, Reading, Round, Start};
pub use balancer::Balancer;
pub use domain::{Domain, Host};
pub use network::{Bottleneck, Datagram, Link, Sighting};
pub use node::{Heap, Node, Region, SimGuest};
pub use rival::Tcp;
pub use scope::is_in_epoch_loop;
pub use shaper::Shaper;
pub use stall::{Stall, Step};
pub use world::{DATE, KEY, Setup, World};
