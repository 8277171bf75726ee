//! What an observer of the network sees.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::process::wait_for;

/// The default size of a cell, and the size of a note, as the protocol's description gives them.
pub const CELL_SIZE: usize = 1232;
pub const NOTE_SIZE: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the client to the server.
    Up,
    Down,
}

#[derive(Clone, Debug)]
pub struct Packet {
    /// The time on the observer's own clock.
    pub at: Duration,
    pub direction: Direction,
    pub client: SocketAddr,
    pub payload: Vec<u8>,
}

impl Packet {
    pub fn is_note(&self) -> bool {
        self.payload.len() == NOTE_SIZE
    }
}

/// Something that records the packets between a server and its clients.
pub trait Observer {
    /// Every packet so far, in order.
    fn packets(&self) -> Result<Vec<Packet>>;

    /// The packets from the start of `action` until, after its end, nothing but notes has passed for `quiet`.
    fn during(&self, quiet: Duration, action: impl FnOnce() -> Result<()>) -> Result<Vec<Packet>> {
        let before = self.packets()?.len();
        action()?;
        let (mut count, mut since) = (0, Instant::now());
        wait_for("the wire to go quiet", || {
            let now = Instant::now();
            let packets = self.packets()?.split_off(before);
            let latest = packets.iter().filter(|packet| !packet.is_note()).count();
            if latest != count {
                (count, since) = (latest, now);
            }
            Ok((now.saturating_duration_since(since) >= quiet).then_some(packets))
        })
    }
}
