//! `pacer audit`: acts as the observer. It tests whether the sizes, counts and times of captures go with their labels:
//! first exactly, and then with a classifier.

mod capture;
mod classify;
pub mod command;
mod dataset;
mod encapsulation;
mod exact;
mod export;
mod features;
mod fetch;
mod frame;
mod packet;
mod program;
mod report;
mod sighting;
mod stages;
mod statistics;
mod tcpdump;
mod urls;

pub use report::{Audit, Verdict};
pub use sighting::Sighting;
pub use urls::read_urls;
