//! What became of each packet.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};

/// The state of one end's device. Its counts depend on secrets.
#[derive(Clone, Debug)]
pub struct TunStatus {
    /// The device's name.
    pub device: String,
    /// This end's addresses. A client has none until its server has answered.
    pub addresses: Vec<IpAddr>,
    /// How many packets were sent, received, and dropped for each reason.
    pub packets: Vec<(&'static str, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Sent,
    Received,
    /// It waited too long, or its queue was full.
    Queue,
    /// No flow leads to its destination, or the device is down.
    Down,
    /// Its sender may not use its source address.
    Source,
    Destination,
    Malformed,
}

/// In the order of [`Fate`].
const NAMES: [&str; 7] = [
    "sent",
    "received",
    "dropped_queue",
    "dropped_down",
    "dropped_source",
    "dropped_destination",
    "dropped_malformed",
];

#[derive(Default)]
pub(super) struct Counters([AtomicU64; NAMES.len()]);

impl Counters {
    pub(super) fn add(&self, fate: Fate, packets: u64) {
        self.0[fate as usize].fetch_add(packets, Ordering::Relaxed);
    }

    pub(super) fn read(&self) -> Vec<(&'static str, u64)> {
        NAMES.into_iter().zip(self.0.iter().map(|count| count.load(Ordering::Relaxed))).collect()
    }
}
