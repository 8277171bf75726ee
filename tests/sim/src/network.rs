//! A network that delays, reorders, repeats and drops, and an observer who sees all that enters it.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use fastrand::Rng;
use pacer_abi::{MILLIS, Nanos, SECONDS};

use crate::rival::{Rival, SEGMENT, Tcp};

/// A queue in front of a slow link, shared by all that goes the same way.
#[derive(Clone, Copy, Debug)]
pub struct Bottleneck {
    /// Its rate.
    pub bits_per_second: u64,
    /// The longest that a packet waits in it. Later ones are dropped.
    pub queue: Nanos,
}

impl Bottleneck {
    fn time(self, bytes: usize) -> Nanos {
        bytes as u64 * 8 * SECONDS / self.bits_per_second
    }

    /// Queues a packet at `now` behind those that last until `free`, and returns whether there was room.
    fn admit(self, free: &mut Nanos, bytes: usize, now: Nanos) -> bool {
        let has_room = *free <= now + self.queue;
        if has_room {
            *free = now.max(*free) + self.time(bytes);
        }
        has_room
    }
}

/// What the network does, in each direction.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    /// The round trip.
    pub rtt: Nanos,
    /// A random extra delay, up to this, which reorders packets.
    pub jitter: Nanos,
    /// Packets lost, in percent.
    pub loss: u32,
    /// Packets that arrive twice, in percent.
    pub repeats: u32,
    /// Larger packets are dropped.
    pub mtu: usize,
    /// The narrowest point.
    pub bottleneck: Option<Bottleneck>,
    /// A TCP download that goes through the bottleneck too, with the same round trip.
    pub rival: Option<Tcp>,
}

impl Default for Link {
    fn default() -> Self {
        Self {
            rtt: 10 * MILLIS,
            jitter: 0,
            loss: 0,
            repeats: 0,
            mtu: usize::MAX,
            bottleneck: None,
            rival: None,
        }
    }
}

/// All that an observer learns of a packet, but for bytes that look random.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sighting {
    /// When it left.
    pub time: Nanos,
    /// Its source.
    pub from: SocketAddr,
    /// Its destination.
    pub to: SocketAddr,
    /// Its size.
    pub len: usize,
    /// Its bytes in the clear, up to the salt.
    pub header: [u8; 12],
}

/// A packet.
#[derive(Clone, Debug)]
pub struct Datagram {
    /// Its source.
    pub from: SocketAddr,
    /// Its destination.
    pub to: SocketAddr,
    /// Its UDP payload.
    pub bytes: Vec<u8>,
}

pub(crate) struct Network {
    rng: Rng,
    in_flight: BTreeMap<(Nanos, u64), Datagram>,
    sent: u64,
    /// When the bottleneck is next free: down, then up.
    free: [Nanos; 2],
    pub(crate) rival: Rival,
}

impl Network {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            in_flight: BTreeMap::new(),
            sent: 0,
            free: [0; 2],
            rival: Rival::new(),
        }
    }

    pub(crate) fn send(&mut self, link: &Link, upward: bool, datagram: Datagram, mut now: Nanos) {
        if self.rng.u32(0..100) < link.loss || datagram.bytes.len() > link.mtu {
            return;
        }
        if let Some(bottleneck) = link.bottleneck {
            if let Some(tcp) = link.rival {
                // It meets the tunnels only in the queue, so it need not run until they use that.
                self.rival.run(tcp, now, |time| {
                    let arrives = bottleneck.admit(&mut self.free[0], SEGMENT, time);
                    // Without some noise, the flows' phases would decide who finds the queue full.
                    let noise = self.rng.u64(..=2 * bottleneck.time(SEGMENT));
                    (self.free[0] + link.rtt + noise, arrives)
                });
            }
            let free = &mut self.free[usize::from(upward)];
            if !bottleneck.admit(free, datagram.bytes.len(), now) {
                return;
            }
            now = *free;
        }
        let repeat = (self.rng.u32(0..100) < link.repeats).then(|| datagram.clone());
        for copy in repeat.into_iter().chain([datagram]) {
            self.sent += 1;
            self.in_flight.insert((now + link.rtt / 2 + self.rng.u64(0..=link.jitter), self.sent), copy);
        }
    }

    pub(crate) fn next_arrival(&self) -> Option<Nanos> {
        self.in_flight.first_key_value().map(|(&(time, _), _)| time)
    }

    pub(crate) fn receive(&mut self, now: Nanos) -> Option<Datagram> {
        self.in_flight.first_entry().filter(|first| first.key().0 <= now).map(|first| first.remove())
    }
}
